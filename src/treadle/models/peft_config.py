"""Which of PEFT's adapters treadle can run. Every key of the configuration is honoured, inert or refused."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import InputError

_HONOURED = (
    "peft_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "use_rslora",
    "trainable_token_indices",
)
# These say which layers were chosen, which the tensors' names tell too, or they matter only with a key that is refused.
_INERT = re.compile(
    r"(target|exclude)_modules|layers_(to_transform|pattern)|fan_in_fan_out|lora_dropout|inference_mode|task_type"
    r"|auto_mapping|peft_version|format_version|runtime_config|megatron_core|qalora_group_size|ensure_weight_tying"
    r"|(loftq|eva|corda|astra|lora_ga)_config|unsloth_\w+|_\w+"
)
_PLAIN_VALUES = {
    # PiSSA, OLoRA, CorDA, LoftQ and their like also change the base's weights, each time that PEFT loads them.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    "bias": ("none",),
}


def check_plain_lora(config: Mapping[str, Any], file: Path) -> None:
    is_lora = config.get("peft_type") == "LORA" and isinstance(config.get("r"), int)
    if not is_lora or not config.get("base_model_name_or_path"):
        raise _not_plain(file, "")
    for key, value in config.items():
        if not value or key in _HONOURED or _INERT.fullmatch(key) or value in _PLAIN_VALUES.get(key, ()):
            continue
        if key == "modules_to_save" and config.get("task_type") == "SEQ_CLS" and set(value) <= {"score", "classifier"}:
            continue  # a reward model's head. PEFT lists both of the names that one may have
        raise _not_plain(file, f" (it has {key} = {value!r})")


def _not_plain(file: Path, reason: str) -> InputError:
    return InputError(
        f"{file} is not plain LoRA on a named base{reason}. "
        "Merge it with PEFT's merge_and_unload, save that, and give its folder."
    )
