"""Bringing the settings that an older version stored up to date, so that they still describe the same run."""

from collections.abc import Mapping
from typing import Any

SETTINGS_VERSION = 2
"""Of config.toml and of the definition in record.json. Raise it in a release that adds to the table below."""

_PRETRAINING = {"keep_dropout": True, "balance_weight": 0.0}
_NO_TASKS = {"reward": [], "reward_weights": [], "max_tokens": 512, "samples": 1, "best": None}

ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "*": {
            **_NO_TASKS,
            "holdout_by": "position",
            "data_split": None,
            "eval_split": None,
            "data_config": None,
            "limit": None,
            "special_tokens": "text",
            "skip_steps": [],
            "skip_spikes": False,
            "reader_version": 1,
            "order_version": 1,
        },
        "demo": {**_PRETRAINING, "model.rope_theta": None, "model.qk_norm": False},
        "quick": {**_PRETRAINING, "model.rope_theta": None, "model.qk_norm": False},
        "dense": {**_PRETRAINING, "loops": [], "loop_probs": []},
        "chat": {
            "add_tokens": [],
            "adapter.targets_out_proj": True,
            "quantize": None,
            "adapter.tokens": [],
            "balance_weight": 0.0,
        },
        "moe": {**_PRETRAINING, "lr_defaults": "large-model"},
        "moe-laptop": {"lr_defaults": "small-model"},
        "encoder": {"lr_defaults": "large-model", "default_tokenizer": "modernbert", "reference_steps": 50_000},
        "encoder-laptop": {"lr_defaults": "small-model", "default_tokenizer": "learned", "reference_steps": 2000},
        "classifier": {
            "adapter.rank": None,
            "adapter.alpha": 32.0,
            "adapter.targets": [],
            "adapter.tokens": None,
            "adapter.targets_out_proj": False,
            "quantize": None,
            "labels_are_classes": True,
            "lr_defaults": "by-width",
            "default_tokenizer": "learned",
            "reference_steps": 2000,
            "muon_weight_decay": 0.1,
            "cut_side": "right",
            "token_types": "init",
            "row_examples": 0,
        },
        "classifier-mnli": {"lr_defaults": "fixed", "default_tokenizer": "modernbert", "muon_weight_decay": 0.0},
    },
}
"""By version, the settings that it added, each with the value that does what older versions did.

They are listed under a preset's name, a recipe's name or "*". The more particular wins.
"""


def upgrade(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """`values` are by dotted key, as `version` stored them."""
    preset = str(values.get("recipe", "")).lower()
    recipe = preset.partition("-")[0]
    missing: dict[str, Any] = {}
    for newer in range(version + 1, SETTINGS_VERSION + 1):
        for name in ("*", recipe, preset):
            missing |= ADDED[newer].get(name, {})
    upgraded = missing | dict(values)
    had_patience = isinstance(values.get("patience"), int)
    if version < 2 and had_patience and values.get("keep_best") is False:
        upgraded["keep_best"] = None  # false was only the default then, and did not overrule --patience
    return upgraded


def upgrade_file(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The same for a config file, which also holds the settings that do not define a run."""
    if version < 2:
        values = {"cpu_precision": "fp32", **values}
    return upgrade(values, version)
