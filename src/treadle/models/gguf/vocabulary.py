"""A tokenizer as llama.cpp takes it. It has its own code for splitting text, so ours must be one that it knows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, pre_tokenizers

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice

SPACE_MARK = "▁"
_PROBE = "It'S McDonald's 12345 é字!\n\n\n357  (ok)/\n/ \t\r\n  x.y "
"""Each of the known ways cuts this text differently."""
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_PATTERNS = {
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "llama-bpe": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
_WITHOUT_WHOLE_WORDS = {"llama-bpe": "smaug-bpe"}
"""The same splitting, for a tokenizer that applies its merges even to a word that is a token itself."""
_MOST_STOP_IDS = 3


class UnknownTokenizer(InputError):
    """llama.cpp would give other ids."""


def add_vocabulary(writer: Any, tokenizer: Tokenizer, vocab_size: int, chat_start: Sequence[int] | None) -> None:
    """`chat_start` are the first ids of a rendered conversation, if the model has a chat template."""
    description = json.loads(tokenizer.backend.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise UnknownTokenizer(f"its tokenizer is of the type {model['type']}, not BPE")
    normalizer = tokenizer.backend.normalizer
    if normalizer is not None and normalizer.normalize_str("Éﬁ²").removeprefix(SPACE_MARK) != "Éﬁ²":
        raise UnknownTokenizer("its tokenizer changes the text before splitting it, as by putting it in lower case")

    tokens = [tokenizer.backend.id_to_token(index) or f"[PAD{index}]" for index in range(vocab_size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        _add_sentencepiece(writer, tokenizer, tokens, merges, is_chat=chat_start is not None)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_of_splitting(tokenizer, model))
        # llama.cpp insists on a merge. No byte is spelled with this mark, so this one never applies.
        writer.add_token_merges([" ".join(merge) for merge in merges] or [f"{SPACE_MARK} {SPACE_MARK}"])
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(tokenizer, tokens, model))

    if len(tokenizer.start_ids) > 1:
        raise UnknownTokenizer("its tokenizer puts several tokens before a text")
    writer.add_add_bos_token(adds_start_token(tokenizer, chat_start))
    writer.add_add_eos_token(False)
    # Without one, llama.cpp would take GPT-2's id 11.
    for start in (*tokenizer.start_ids, tokenizer.special_id("bos"), tokenizer.eos_id):
        if start is not None and start < vocab_size:
            writer.add_bos_token_id(start)
            break


def adds_start_token(tokenizer: Tokenizer, chat_start: Sequence[int] | None) -> bool:
    """llama.cpp treats a conversation like any text, so for a chat model the template decides."""
    if not tokenizer.start_ids:
        return False
    return chat_start is None or chat_start[0] == tokenizer.start_ids[0]


def add_stop_ids(writer: Any, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
    """The tokenizer's own end token stays the first, as a chat template may write `eos_token`."""
    ordered = sorted(stop_ids, key=lambda token: token != tokenizer.eos_id)
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for setter, token in zip(setters, ordered, strict=False):
        setter(token)
    if len(ordered) > _MOST_STOP_IDS:
        others = " ".join(tokenizer.spelling(token) for token in ordered[_MOST_STOP_IDS:])
        notice(f"A GGUF file names three stop tokens. In llama.cpp, give the others as stop strings: {others}")


def _name_of_splitting(tokenizer: Tokenizer, model: Mapping[str, Any]) -> str:
    own = tokenizer.backend.pre_tokenizer
    pieces = own.pre_tokenize_str(_PROBE) if own is not None else []
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if not model["merges"] and pieces == only_bytes.pre_tokenize_str(_PROBE):
        return "gpt-2"  # without merges, it does not matter where the text is cut

    like_gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Digits(individual_digits=True)
    known = {"gpt-2": like_gpt2, "smollm": pre_tokenizers.Sequence([digits, like_gpt2])}
    for name, pattern in _PATTERNS.items():
        known[name] = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), only_bytes])
    for name, splitter in known.items():
        if splitter.pre_tokenize_str(_PROBE) == pieces:
            return name if model.get("ignore_merges") else _WITHOUT_WHOLE_WORDS.get(name, name)
    raise UnknownTokenizer("its tokenizer splits text in a way that treadle cannot name to llama.cpp")


def _add_sentencepiece(
    writer: Any, tokenizer: Tokenizer, tokens: Sequence[str], merges: Sequence[Sequence[str]], is_chat: bool
) -> None:
    """llama.cpp merges the pair whose result has the highest score, so a score is the merge's place, negated."""
    if not {f"<0x{byte:02X}>" for byte in range(256)} <= set(tokens):
        raise UnknownTokenizer("its tokenizer lacks a token for some byte")
    places: dict[str, int] = {}
    for place, merge in enumerate(merges):
        places.setdefault("".join(merge), place)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(places.get(token, len(merges))) for token in tokens])

    # llama.cpp puts a space before the text and after every special token, or else in neither place.
    at_the_start = tokenizer.backend.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE_MARK)
    only_at_the_start = at_the_start and '"prepend_scheme":"first"' in tokenizer.backend.to_str()
    writer.add_add_space_prefix(at_the_start and not (is_chat and only_at_the_start))
    if is_chat and only_at_the_start:
        notice("The file splits conversations as treadle does. In llama.cpp, begin a plain prompt with a space.")
    if tokenizer.special_id("unk") is not None:
        writer.add_unk_token_id(tokenizer.special_id("unk"))


def _token_types(tokenizer: Tokenizer, tokens: Sequence[str], model: Mapping[str, Any]) -> list[int]:
    from gguf import TokenType

    added = tokenizer.backend.get_added_tokens_decoder()
    bytes_as_tokens = {f"<0x{byte:02X}>" for byte in range(256)} if model.get("byte_fallback") else set()
    types = []
    for index, token in enumerate(tokens):
        if token in bytes_as_tokens:
            types.append(TokenType.BYTE)
        elif index in added:
            types.append(TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED)
        elif token not in model["vocab"]:
            types.append(TokenType.UNUSED)
        else:
            types.append(TokenType.NORMAL)
    return types
