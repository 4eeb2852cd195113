"""Which tokenizer a command uses, and learning one from the data where it asks for that."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from treadle.data.read.records import READER_VERSION, ReadOptions, read_records
from treadle.data.read.sources import Source, cache_key
from treadle.data.read.tally import Tally
from treadle.data.tokens.store import prepared_folders, record_files
from treadle.data.tokens.token_files import is_token_file, open_token_file, tokenizer_folder
from treadle.data.tokens.tokenizer import END_OF_TEXT, Tokenizer
from treadle.errors import SettingsError
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest

GPT2_TOKENIZER = "openai-community/gpt2"
_TIKTOKEN_NAMES = {"r50k_base": GPT2_TOKENIZER, "gpt2": GPT2_TOKENIZER}
MOST_LEARNED_IDS = 2**21
SAMPLE_CHARACTERS = 2**26
"""More text than this hardly changes the merges."""
CHARACTERS_PER_ID = 512
"""Nor does more than this for each id of a small vocabulary."""
PIECE_CHARACTERS = 2**12


@dataclass(frozen=True, kw_only=True)
class TokenizerRules:
    """What recipes differ in when a tokenizer is chosen."""

    default: Callable[[Sequence[str]], str | None] | None = None
    """Names the recipe's tokenizer for these files of text, or gives None if it has none that suits --init.

    A recipe without it cannot change which ids its model knows.
    """
    named_by_data: Callable[[], str | None] | None = None
    """Names the tokenizer that the data was prepared with, if it says."""
    further_names: Mapping[str, Callable[[], Tokenizer]] = field(default_factory=dict)
    specials: Mapping[str, str] = field(default_factory=lambda: END_OF_TEXT)
    """Those of `bytes` and of a learned tokenizer."""
    vocab_size: int | None = None
    """The model's, if that is fixed."""
    holdout: float = 0.0
    """A learned tokenizer does not see this share at the end of each source."""
    lowercase: bool = False
    """A learned tokenizer ignores letter case."""
    learning_flag: str | None = None
    """A flag that the user gave, and that only a learned tokenizer would heed."""


class ChosenTokenizer(NamedTuple):
    tokenizer: Tokenizer | None
    learning_seconds: float = 0.0


def resolve_tokenizer(
    name: str | None,
    inherited: Tokenizer | None,
    sources: Sequence[Source],
    options: ReadOptions,
    rules: TokenizerRules,
) -> ChosenTokenizer:
    """That of --tokenizer `name`, else the `inherited` one of --init, else the data's own, else the recipe's.

    There is none if the data holds only ids and names none.
    """
    if name is None and inherited is None:
        name = _default_name(sources, options, rules)
    if name is not None and is_learned(name):
        started = time.perf_counter()
        tokenizer = _learn(name, sources, options, rules)
        return ChosenTokenizer(tokenizer, time.perf_counter() - started)
    if rules.learning_flag:
        raise SettingsError(f"{rules.learning_flag} would have no effect: no tokenizer is learned. Leave it out.")
    if not name:
        chosen = inherited
    elif name in rules.further_names:
        chosen = rules.further_names[name]()
    else:
        chosen = Tokenizer.named(name, rules.vocab_size, rules.specials)
    if chosen is not None and options.reader_version == 1:
        chosen = chosen.as_in_file
    return ChosenTokenizer(chosen)


def is_learned(name: str) -> bool:
    return name.startswith("bpe:")


def learned_for_size(size: int, most_ids: int = 32768) -> str:
    """For a text of so many bytes: a vocabulary whose rarest tokens are still seen often enough to be learned."""
    exponent = round(0.75 * max(size, 1).bit_length() - 4)  # ids grow as the bytes to the power 3/4
    ids = max(512, 2**exponent)
    return f"bpe:{min(ids, most_ids, 32768)}"


def prepared_with(sources: Sequence[Source]) -> str | None:
    """The tokenizer that a prepared folder holds, or that a flat token file names."""
    for source in sources:
        folders = prepared_folders(source)
        for folder in folders:
            if (folder / "tokenizer.json").exists():
                return str(folder)
        if not folders and is_token_file(source.files[0]):
            name = open_token_file(source.files[0], by_ranges=True).tokenizer
            beside = tokenizer_folder(Path(source.files[0]))
            if name and name.endswith(beside.suffix) and beside.is_dir():  # the two may have moved together
                return str(beside)
            if name and not is_learned(name):  # learning again, on other text, would give other ids
                return _TIKTOKEN_NAMES.get(name, name)
    return None


def text_sources(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """The sources that hold text, without their files of ids."""
    texts = []
    for source in sources:
        files = record_files(source)
        if not files:
            continue
        first_record = next(read_records(files, replace(options.for_source(source), pieces=True)))
        if first_record.kind != "ids":
            texts.append(replace(source, files=tuple(files)))
    return texts


def _default_name(sources: Sequence[Source], options: ReadOptions, rules: TokenizerRules) -> str | None:
    name = rules.named_by_data() if rules.named_by_data else None
    if name is None and rules.default is not None:
        files = [file for source in text_sources(sources, options) for file in source.files]
        if not files:
            return None
        name = rules.default(files)
    if name is None:
        raise SettingsError("The model of --init has no tokenizer, and the data is text. Name it with --tokenizer.")
    return name


def _learn(name: str, sources: Sequence[Source], options: ReadOptions, rules: TokenizerRules) -> Tokenizer:
    if rules.default is None:
        raise SettingsError(f"--tokenizer {name} would learn ids that the model does not know. Name the model's own.")
    texts = text_sources(sources, options)
    if not texts:
        raise SettingsError(f"--tokenizer {name} is learned from text, and the data holds only ids. Leave it out.")
    size = name.removeprefix("bpe:")
    least = 256 + len(rules.specials)
    if not size.isdecimal() or not least <= float(size) <= MOST_LEARNED_IDS:
        raise SettingsError(
            f"--tokenizer {name}: give bpe:N with a whole N from {least} to {MOST_LEARNED_IDS:,}, such as bpe:4096."
        )

    def learn_into(folder: Path) -> None:
        pieces: list[str] = []
        for source in texts:
            pieces.extend(_sample(source, options, SAMPLE_CHARACTERS // len(texts), rules.holdout))
        stride = max(1, sum(map(len, pieces)) // (CHARACTERS_PER_ID * int(size)))
        Tokenizer.learn(pieces[::stride], int(size), rules.specials, rules.lowercase).save(folder)

    contents = [(cache_key(source.files), source.split, source.limit) for source in texts]
    key = digest(2, READER_VERSION, contents, size, options, rules.holdout, rules.specials, rules.lowercase)
    tokenizer = Tokenizer.load(cached("tokenizers", key, learn_into))
    tokenizer.name = name
    return tokenizer


def _sample(source: Source, options: ReadOptions, limit: int, holdout: float) -> Iterator[str]:
    """About the first `limit` characters, in pieces, without the last `holdout` of them."""
    texts = []
    total = 0
    for record in read_records(source.files, options.for_source(source), Tally()):  # tokenizing will give the notices
        text = " ".join(record.fields[key] for key in ("text", "text_pair") if record.fields.get(key))
        texts.append(text)
        total += len(text)
        if total >= limit:
            break
    remaining = total - int(total * holdout)
    for text in texts:
        text = text[:remaining]
        remaining -= len(text)
        for start in range(0, len(text), PIECE_CHARACTERS):
            yield text[start : start + PIECE_CHARACTERS]
