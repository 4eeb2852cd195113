"""Text to ids and back. Bytes, learned and Hub tokenizers are one class, and all save as transformers reads them."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from treadle.data.tokens.as_served import as_served
from treadle.errors import InputError
from treadle.storage.files import read_json, read_text, write_json
from treadle.storage.hub import locate

END_OF_TEXT = {"eos_token": "<|endoftext|>"}
TEMPLATE_FILE = "chat_template.jinja"
FURTHER_TEMPLATES = "additional_chat_templates"
"""The folder in which transformers keeps a tokenizer's other templates, such as tool_use.jinja."""


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any], name: str) -> None:
        """`config` is as in tokenizer_config.json: special tokens by role, and the chat template."""
        self.backend = backend
        self.config = dict(config)
        self.name = name
        self.as_in_file = self
        """The same without what its configuration adds to tokenizer.json, which is how 0.1 read it."""
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # text that spells a special token stays text

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend.encode_special_tokens = True  # the library does not pickle it

    @staticmethod
    def named(name: str, vocab_size: int | None = None, specials: Mapping[str, str] = END_OF_TEXT) -> Tokenizer:
        """`bytes`, a path or a Hub name. A vocabulary of exactly 256 has no room for a token that ends a text."""
        if name == "bytes":
            return Tokenizer.of_bytes({} if vocab_size == 256 else specials)
        return Tokenizer.load(name)

    @staticmethod
    def load(name: str | Path) -> Tokenizer:
        path = locate(name, weights=False)
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.exists():
            raise InputError(
                f"{name} has no tokenizer.json. Name another with --tokenizer, or convert this one: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        text = read_text(file)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{file}: not a tokenizer ({error}). Copy or download it again.") from error
        config: dict[str, Any] = {}
        for extra in (file.with_name("special_tokens_map.json"), file.with_name("tokenizer_config.json")):
            if extra.exists():
                config |= read_json(extra)
        if file.with_name(TEMPLATE_FILE).exists():
            config["chat_template"] = read_text(file.with_name(TEMPLATE_FILE))
        if "eos_token" not in config and backend.token_to_id(END_OF_TEXT["eos_token"]) is not None:
            config |= END_OF_TEXT  # GPT-2 leaves it to its Python class
        as_in_file = Tokenizer(backend, config, str(name))
        further = {other.stem: read_text(other) for other in sorted(file.parent.glob(f"{FURTHER_TEMPLATES}/*.jinja"))}
        if further and isinstance(config.get("chat_template"), str):
            config["chat_template"] = {"default": config["chat_template"], **further}
        if not file.with_name("treadle.json").exists():  # a model from here has learned the ids of the file itself
            backend = as_served(backend, config)
        tokenizer = Tokenizer(backend, config, str(name))
        tokenizer.as_in_file = as_in_file
        return tokenizer

    @staticmethod
    def of_bytes(specials: Mapping[str, str] = END_OF_TEXT) -> Tokenizer:
        """A byte's id is its value. The special tokens follow."""
        # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        symbols = {chr(byte): byte for byte in printable}
        symbols |= {chr(256 + n): byte for n, byte in enumerate(others)}
        backend = _byte_level(models.BPE(symbols, []), split_words=False)
        backend.add_special_tokens(list(dict.fromkeys(specials.values())))
        return Tokenizer(backend, specials, "bytes")

    @staticmethod
    def learn(
        texts: Iterable[str], size: int, specials: Mapping[str, str] = END_OF_TEXT, lowercase: bool = False
    ) -> Tokenizer:
        """Byte-level BPE with at most `size` ids."""
        backend = _byte_level(models.BPE(), split_words=True)
        if lowercase:
            backend.normalizer = tokenizers.normalizers.Lowercase()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=list(dict.fromkeys(specials.values())),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return Tokenizer(backend, specials, f"bpe:{size}")

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.config}
        if config["tokenizer_class"] in ("GPT2Tokenizer", "GPT2TokenizerFast"):
            config["tokenizer_class"] = "PreTrainedTokenizerFast"  # GPT-2's class ignores how the file splits text
        if isinstance(config.get("chat_template"), dict):  # transformers stores several as a list
            named = config["chat_template"].items()
            config["chat_template"] = [{"name": name, "template": source} for name, source in named]
        if isinstance(config.get("chat_template"), str):
            (folder / TEMPLATE_FILE).write_text(config.pop("chat_template"), encoding="utf-8")
        write_json(folder / "tokenizer_config.json", config)

    def with_tokens(self, texts: Sequence[str]) -> Tokenizer:
        """A copy with further tokens. Like Qwen's <think>, they are ids wherever they are spelled, and are shown."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in texts])
        config = dict(self.config)
        if "added_tokens_decoder" in config:
            added = json.loads(backend.to_str())["added_tokens"]
            config["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
        return Tokenizer(backend, config, self.name)

    def splits_as_qwen2(self) -> bool:
        """Beside a Qwen2 model, transformers' AutoTokenizer splits text by Qwen's rules, whatever the files say."""
        normalizer = self.backend.normalizer
        pre_tokenizer = self.backend.pre_tokenizer
        if normalizer is None or pre_tokenizer is None or normalizer.normalize_str("E\u0301") != "É":
            return False
        pieces = [piece for piece, _ in pre_tokenizer.pre_tokenize_str("It'S 12!\n\n(ok")]
        return pieces == ["It", "'S", "Ġ", "1", "2", "!ĊĊ", "(ok"]

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id, added tokens included."""
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.backend.to_str()} {self.eos_id}".encode()).hexdigest()

    def spelling(self, token: int) -> str:
        """A token as the vocabulary writes it."""
        text = self.backend.id_to_token(token)
        if text is None:
            raise InputError(f"The tokenizer has no token with the id {token}. Check the model's stop ids.")
        return text

    def special(self, role: str) -> str | None:
        """The text of the token with a role such as "eos" or "mask"."""
        token = self.config.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token

    def named_specials(self) -> dict[str, str]:
        """The tokens that a chat template knows by a name, such as eos_token or a model's own boi_token."""
        named = {key: value for key, value in self.config.items() if key.endswith("_token")}
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(self.config.get(key), dict):
                named |= self.config[key]
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if text and isinstance(text, str)}

    def special_id(self, role: str) -> int | None:
        token = self.special(role)
        return None if token is None else self.backend.token_to_id(token)

    @property
    def eos_id(self) -> int | None:
        return self.special_id("eos")

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a text, such as Llama's BOS. Documents and prompts both begin with it."""
        marked = self.backend.encode("a")
        if 0 not in marked.special_tokens_mask:
            return []
        first_of_text = marked.special_tokens_mask.index(0)
        return marked.ids[:first_of_text]

    def encode(self, text: str) -> list[int]:
        """With no special token added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        """The same on all cores."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int], specials: bool = False) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=not specials)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """How many bytes of text each id stands for. Decoding single tokens would miscount parts of characters."""
        decoder = json.dumps(json.loads(self.backend.to_str())["decoder"])

        def length(token: str) -> int:
            if "ByteLevel" in decoder:
                return len(token)
            if "WordPiece" in decoder:
                if token.startswith("##"):  # it continues a word
                    return len(token.encode()) - 2
                return len(token.encode()) + 1  # with the space before it
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):  # one raw byte
                return 1
            return len(token.replace("▁", " ").encode())

        lengths = np.zeros(self.size, dtype=np.int64)
        for token, index in self.backend.get_vocab().items():
            lengths[index] = length(token)
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths


def _byte_level(model: models.Model, split_words: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    backend.decoder = decoders.ByteLevel()
    return backend
