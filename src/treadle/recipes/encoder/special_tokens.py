"""Tokenizers for encoders: the four special tokens, and texts encoded as CLS first SEP second SEP."""

import copy
import string
from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, processors

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError

SPELLINGS = {"cls": ("[CLS]", "<s>"), "sep": ("[SEP]", "</s>"), "pad": ("[PAD]", "<pad>"), "mask": ("[MASK]", "<mask>")}
"""By role. Many tokenizers leave it to their Python class to say which token has which."""
SPECIALS = {f"{role}_token": spellings[0] for role, spellings in SPELLINGS.items()}
RESIDUES = "residues"
_SHORTEN_ABOVE = 2**17
"""Characters."""


def residue_tokenizer() -> Tokenizer:
    """A token for each letter of a FASTA sequence."""
    specials = SPECIALS | {"unk_token": "[UNK]"}
    symbols = [*specials.values(), *string.ascii_uppercase, *"*.-"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    backend.add_special_tokens(list(specials.values()))
    backend.decoder = decoders.Fuse()
    return Tokenizer(backend, specials, RESIDUES)


def add_cls_sep(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that begins a document with CLS and ends it with SEP. One that already does keeps its form for pairs."""
    backend = copy.deepcopy(tokenizer.backend)
    config = dict(tokenizer.config)
    for role in SPELLINGS:
        config[f"{role}_token"] = _special_token(tokenizer, role)
    cls = config["cls_token"]
    sep = config["sep_token"]
    if backend.encode("").tokens != [cls, sep]:
        ids = [(cls, backend.token_to_id(cls)), (sep, backend.token_to_id(sep))]
        backend.post_processor = processors.TemplateProcessing([cls, "$A", sep], [cls, "$A", sep, "$B", sep], ids)
    return Tokenizer(backend, config | {"eos_token": sep}, tokenizer.name)


def _special_token(tokenizer: Tokenizer, role: str) -> str:
    for text in (tokenizer.special(role), *SPELLINGS[role]):
        if text is not None and tokenizer.backend.token_to_id(text) is not None:
            return text
    raise SettingsError(
        f"The tokenizer {tokenizer.name} has no {role.upper()} token, and an encoder needs CLS, SEP, PAD and "
        "MASK. Name one that has them with --tokenizer, or learn one with --tokenizer bpe:N."
    )


def special_ids(tokenizer: Tokenizer) -> set[int]:
    ids = {index for index, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
    for role in SPELLINGS:
        index = tokenizer.special_id(role)
        if index is not None:
            ids.add(index)
    return ids


def truncation_side(tokenizer: Tokenizer) -> str:
    return tokenizer.config.get("truncation_side") or "right"


class TruncatingTokenizer:
    """Encodes texts and pairs in at most `limit` ids. The longer text of a pair is cut first, and every SEP stays.

    The end of a text is cut off, unless the tokenizer's `truncation_side` is "left".
    """

    def __init__(self, tokenizer: Tokenizer, limit: int, special_ids: bool = False) -> None:
        """With `special_ids`, text that spells a special token is that token."""
        self.backend = copy.deepcopy(tokenizer.backend)  # truncation is a state of the backend
        self.backend.encode_special_tokens = not special_ids
        self.eos_id = tokenizer.eos_id or 0
        self.limit = limit
        self.side = truncation_side(tokenizer)
        least = self.backend.num_special_tokens_to_add(True) + 2  # a token for each text of a pair
        if limit < least:
            raise SettingsError(f"--seq-len {limit} leaves no room for text. Give at least {least}.")

    def encode(self, texts: Sequence[str | tuple[str, str]]) -> list[tuple[list[int], bool]]:
        """The ids of each, and whether it was cut."""
        self.backend.no_truncation()
        texts = list(map(self._shortened_input, texts))
        whole = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]
        self.backend.enable_truncation(self.limit, direction=self.side)
        encoded = []
        for text, ids in zip(texts, whole, strict=True):
            too_long = len(ids) > self.limit
            if too_long:
                ids = self.backend.encode_batch_fast([text])[0].ids
            encoded.append((ids or [self.eos_id], too_long))  # a decoder's tokenizer may add nothing to an empty text
        return encoded

    def _shortened_input(self, text: str | tuple[str, str]) -> str | tuple[str, str]:
        if isinstance(text, str):
            return self._shortened(text)
        return self._shortened(text[0]), self._shortened(text[1])

    def _shortened(self, text: str) -> str:
        """Without the far end of a very long text, which would be tokenized only to be cut off."""
        length = max(_SHORTEN_ABOVE, 16 * self.limit)
        if len(text) <= length:
            return text
        near = text[:length] if self.side == "right" else text[-length:]
        has_plenty = len(self.backend.encode(near).ids) > 2 * self.limit
        return near if has_plenty else text
