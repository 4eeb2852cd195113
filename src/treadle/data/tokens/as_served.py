"""What transformers adds to tokenizer.json from tokenizer_config.json. A model must train on the ids it is served."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def as_served(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """A changed copy, or `backend` itself if the configuration adds nothing."""
    in_file = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    missing = [token for _, token in listed if token["content"] not in in_file]
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    # The older files put a space after every special token. The class does so only if it is told to, by `legacy`.
    has_extra_spaces = is_llama and not config.get("legacy") and "Prepend" in repr(backend.normalizer)
    if not missing and not has_extra_spaces:
        return backend

    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if has_extra_spaces:
        scheme = "never" if config.get("add_prefix_space") is False else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    for token in missing:
        options = {key: token[key] for key in _TOKEN_OPTIONS if key in token}
        backend.add_tokens([tokenizers.AddedToken(**options)])
    return backend
