"""Tokenizers for encoders: the four special tokens, and texts framed as CLS first SEP second SEP."""

import copy
import string
from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, processors

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source
from treadle.data.tokens.choose import choose_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError

SPELLINGS = {"cls": ("[CLS]", "<s>"), "sep": ("[SEP]", "</s>"), "pad": ("[PAD]", "<pad>"), "mask": ("[MASK]", "<mask>")}
"""By role. Many tokenizers leave it to their Python class to say which token has which."""
SPECIALS = {f"{role}_token": spellings[0] for role, spellings in SPELLINGS.items()}
RESIDUES = "residues"


def choose_framed(name: str, sources: Sequence[Source], options: ReadOptions, lowercase: bool) -> Tokenizer:
    """As `choose_tokenizer`, with one more name: `residues` makes a token of each letter of a FASTA sequence."""
    if name != RESIDUES:
        return framed(choose_tokenizer(name, sources, options, specials=SPECIALS, lowercase=lowercase))
    symbols = [*SPECIALS.values(), "[UNK]", *string.ascii_uppercase, *"*.-"]
    backend = tokenizers.Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, [], unk_token="[UNK]"))
    backend.add_special_tokens(symbols[: len(SPECIALS) + 1])
    backend.decoder = decoders.Fuse()
    return framed(Tokenizer(backend, SPECIALS | {"unk_token": "[UNK]"}, name))


def framed(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that begins a document with CLS and ends it with SEP. One that already does keeps its form for pairs."""
    backend, config = copy.deepcopy(tokenizer.backend), dict(tokenizer.config)
    for role, spellings in SPELLINGS.items():
        known = [text for text in (tokenizer.special(role), *spellings) if backend.token_to_id(text or "") is not None]
        if not known:
            raise SettingsError(
                f"The tokenizer {tokenizer.name} has no {role.upper()} token, and an encoder needs CLS, SEP, PAD and "
                "MASK. Name one that has them with --tokenizer, or learn one with --tokenizer bpe:N."
            )
        config[f"{role}_token"] = known[0]
    cls, sep = ends = config["cls_token"], config["sep_token"]
    if backend.encode("").tokens != [cls, sep]:
        ids = [(text, backend.token_to_id(text)) for text in ends]
        backend.post_processor = processors.TemplateProcessing([cls, "$A", sep], [cls, "$A", sep, "$B", sep], ids)
    return Tokenizer(backend, config | {"eos_token": sep}, tokenizer.name)


def special_ids(tokenizer: Tokenizer) -> set[int]:
    added = {index for index, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
    return added | {index for role in SPELLINGS if (index := tokenizer.special_id(role)) is not None}


class Framer:
    """Encodes texts and pairs in at most `limit` ids. The longer text of a pair is cut first, and every SEP stays."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.backend, self.limit = framed(tokenizer).backend, limit
        if limit < (least := self.backend.num_special_tokens_to_add(True) + 2):
            raise SettingsError(f"--seq-len {limit} leaves no room for text. Give at least {least}.")

    def __call__(self, texts: Sequence[str | tuple[str, str]]) -> list[tuple[list[int], bool]]:
        """The ids of each, and whether it was cut."""
        self.backend.no_truncation()
        whole = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]
        self.backend.enable_truncation(self.limit)
        return [
            (ids, False) if len(ids) <= self.limit else (self.backend.encode_batch_fast([text])[0].ids, True)
            for text, ids in zip(texts, whole, strict=True)
        ]
