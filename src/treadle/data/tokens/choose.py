"""Turning the value of --tokenizer into a tokenizer, learning one from the data if it asks for that."""

from collections.abc import Iterator, Mapping, Sequence

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source, fingerprint
from treadle.data.tokens.tokenizer import END_OF_TEXT, Tokenizer
from treadle.errors import SettingsError
from treadle.storage.cache import cached, digest

SAMPLE_CHARACTERS = 2**26
"""More text than this hardly changes the merges."""
CHARACTERS_PER_ID = 512
"""Nor does more than this for each id of a small vocabulary."""
PIECE_CHARACTERS = 2**12


def choose_tokenizer(
    name: str,
    sources: Sequence[Source],
    options: ReadOptions,
    *,
    holdout: float = 0.0,
    specials: Mapping[str, str] = END_OF_TEXT,
    lowercase: bool = False,
) -> Tokenizer:
    """A learned tokenizer does not see the last `holdout` of each source."""
    if name == "bytes":
        return Tokenizer.of_bytes(specials)
    if not name.startswith("bpe:"):
        return Tokenizer.load(name)
    size, least = name.removeprefix("bpe:"), 256 + len(specials)
    if not size.isdecimal() or int(size) < least:
        raise SettingsError(f"--tokenizer {name}: give bpe:N with a whole N of at least {least}, such as bpe:4096.")

    def texts() -> Iterator[str]:
        pieces = [p for source in sources for p in _sample(source, options, SAMPLE_CHARACTERS // len(sources), holdout)]
        return iter(pieces[:: max(1, sum(map(len, pieces)) // (CHARACTERS_PER_ID * int(size)))])

    key = digest(2, [fingerprint(s.files) for s in sources], size, options, holdout, specials, lowercase)
    folder = cached("tokenizers", key, lambda into: Tokenizer.learn(texts(), int(size), specials, lowercase).save(into))
    tokenizer = Tokenizer.load(folder)
    tokenizer.name = name
    return tokenizer


def learned_for_size(size: int, most_ids: int = 32768) -> str:
    """For a text of so many bytes: a vocabulary whose rarest tokens are still seen often enough to be learned."""
    return f"bpe:{min(32768, most_ids, max(512, 2 ** round(0.75 * (size or 1).bit_length() - 4)))}"


def _sample(source: Source, options: ReadOptions, limit: int, holdout: float) -> Iterator[str]:
    texts, total = [], 0
    for record in read_records(source.files, options):
        texts.append(" ".join(record.fields[key] for key in ("text", "text_pair") if record.fields.get(key)))
        total += len(texts[-1])
        if total >= limit:
            break
    left = total - int(total * holdout)
    for text in texts:
        text = text[:left]
        left -= len(text)
        yield from (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
