"""Which linear layers a LoRA adapter goes on, and what PEFT calls them."""

import re
from collections.abc import Sequence

from treadle.errors import SettingsError, suggestion
from treadle.models.base import Model
from treadle.models.low_rank import is_linear
from treadle.models.parameters import Role, specs

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_GPT2_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    r"self_attn.[qkv]_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}


def targets_that_peft_takes(model: Model) -> list[str]:
    """The default targets of a model with Mamba layers, whose out_proj PEFT refuses. Empty for any other model."""
    config = model.attention_config()
    if getattr(config, "model_type", None) not in _MAMBA_TYPES:
        return []
    return [module for module in choose_modules(model, (), is_gpt2=False) if not is_named(module, "out_proj")]


def choose_modules(model: Model, targets: Sequence[str], is_gpt2: bool) -> dict[str, list[str]]:
    """For `Adapter.modules`: the linear layers that `targets` name, or without targets all but routers and gates."""
    linear_layers = _linear_layers(model, is_gpt2)
    parameter_specs = specs(model)
    by_default = {}
    for module, layers in linear_layers.items():
        is_gate = layers[0].endswith((".gate", ".router")) or parameter_specs[f"{layers[0]}.weight"].role is Role.GATE
        if not is_gate:
            by_default[module] = layers
    if not targets:
        if not by_default:
            raise SettingsError("The model's blocks have no matrix for an adapter to target. Train it in full.")
        return by_default

    chosen = {}
    for module, layers in linear_layers.items():
        if any(is_named(module, target) for target in targets):
            chosen[module] = layers
    for target in targets:
        if not any(is_named(module, target) for module in chosen):
            known = {module.rpartition(".")[2] for module in by_default}
            advice = suggestion(target, known) or "Train it in full."
            raise SettingsError(f"The model's blocks have no matrix {target} for an adapter to target. {advice}")
    return chosen


def _linear_layers(model: Model, is_gpt2: bool) -> dict[str, list[str]]:
    """The names of the blocks' linear layers, by their module's name in PEFT."""
    in_blocks = {module for block in model.blocks() for module in block.modules()}
    layers: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if is_linear(layer) and layer in in_blocks:
            layers.setdefault(name_in_peft(name, is_gpt2), []).append(name)
    return layers


def name_in_peft(name: str, is_gpt2: bool) -> str:
    """Only GPT-2's layers have other names in transformers than in the native decoder."""
    if not is_gpt2:
        return name
    for ours, theirs in _GPT2_NAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def is_named(module: str, target: str) -> bool:
    """PEFT's rule: a target is a module's whole name, or its last parts."""
    return module == target or module.endswith(f".{target}")
