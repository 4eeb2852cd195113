"""The largest numbers that treadle takes. All lie far above real use, so that a slip is refused before it costs time.

docs/limits.md states them.
"""

import re
from typing import Any, NamedTuple

from treadle.errors import InputError, SettingsError


class Limit(NamedTuple):
    names: str
    """A pattern for the last part of the keys that it holds for."""
    most: int
    what: str


MOST_WHOLE_NUMBER = 2**64

OF_MODELS = (
    Limit(r"depth|(n|num)_(\w+_)?layers?|(en|de)coder_layers", 2**10, "layers"),
    Limit(r"(n|num)_(local_|routed_|shared_)?experts", 2**14, "experts in a layer"),
    Limit(r"(n|num)_(attention_|key_value_)?heads?", 2**12, "attention heads"),
    Limit(r"hidden_size|\w*intermediate_size|head_dim|n_embd|n_inner|d_model", 2**20, "values in a layer's width"),
    Limit(r"vocab_size|num_labels", 2**24, "tokens or classes in a vocabulary"),
    Limit(r"(eval_|n_recurrent_)?loops", 2**10, "loops"),
)
"""These hold in a model's config.json too."""

OF_RUNS = (
    Limit(r"steps", 10**12, "steps"),
    Limit(r"(max_)?epochs", 10**6, "epochs"),
    Limit(r"tokens", 10**18, "tokens"),
    Limit(r"seq_len|max_example_len", 2**24, "tokens in a sequence"),
    Limit(r"(batch|micro|block)_rows|batch_size", 2**20, "rows in a batch"),
    Limit(r"samples|group_size|sample_replies", 2**14, "completions of a prompt"),
    Limit(r"(writer_|gated_norm_)?rank", 2**16, "as the rank of a matrix"),
    Limit(r"ranks|shard|expert|pipeline", 2**16, "ranks"),
    Limit(r"updates|refill|ns_steps", 2**10, "rounds within a step"),
)

MOST_TEMPLATE_CHARACTERS = 2**18
TEMPLATE_OPERATIONS = 500_000
TEMPLATE_OPERATIONS_PER_CHARACTER = 500
"""One rendering may take the first number, and this many more for each character of the conversation."""
TEMPLATE_OUTPUT = 2**18
TEMPLATE_OUTPUT_PER_CHARACTER = 16
"""Likewise the characters that it writes, or holds in any one value."""
MOST_MESSAGES = 2**14
MOST_EXAMPLE_CHARACTERS = 2**22
"""Of a rendered conversation. It is tokenized whole, which takes over 100 bytes for each character."""


def check_setting(key: str, value: float) -> None:
    limit = _exceeded(key, value, OF_MODELS + OF_RUNS)
    if limit is not None:
        raise SettingsError(_too_large(key, value, limit))
    if isinstance(value, int) and abs(value) > MOST_WHOLE_NUMBER:
        raise SettingsError(f"{key} is too large. treadle takes whole numbers up to {MOST_WHOLE_NUMBER:,}.")


def check_model_config(config: dict[str, Any], place: object) -> None:
    """Before anything is built from it. Some models keep their sizes in a table within the table."""
    for key, value in config.items():
        if isinstance(value, dict):
            check_model_config(value, place)
        elif isinstance(value, int | float):
            limit = _exceeded(key, value, OF_MODELS)
            if limit is not None:
                raise InputError(f"{place}: {_too_large(key, value, limit)}")


def _exceeded(key: str, value: float, limits: tuple[Limit, ...]) -> Limit | None:
    name = key.rpartition(".")[2]
    for limit in limits:
        if value > limit.most and re.fullmatch(limit.names, name):
            return limit
    return None


def _too_large(key: str, value: float, limit: Limit) -> str:
    shown = f"{value:,.0f}" if value < 10**21 else "a number of more than 20 digits"
    return f"{key} is {shown}, and treadle takes at most {limit.most:,} {limit.what}. Lower it."
