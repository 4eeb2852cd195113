"""LoRA on any model: attaching it, PEFT's folder format, and merging."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import InputError, SettingsError, suggestion
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, ModelFiles, OpenModel
from treadle.models.low_rank import LowRank
from treadle.models.parameters import Linear, Role, specs
from treadle.models.weights import LazyStateDict, derived, in_dtype, model_tensors, read_file, write_file
from treadle.storage.files import check_format, read_json, write_json
from treadle.storage.hub import locate

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, BASE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_base.json"
_GPT2_NAMES = {
    "model.layers": "transformer.h",
    r"self_attn.[qkv]_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_NOT_PLAIN = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "alora_invocation_tokens")
_NOT_PLAIN_EITHER = ("target_parameters", "trainable_token_indices", "layer_replication")


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    base_name: str
    """A Hub name or an absolute path."""
    base_changes: Mapping[str, Any]
    """Settings with which the base is opened."""
    base: Model | None = None
    """The architecture without the adapter."""
    base_fingerprint: str = ""
    modules: Mapping[str, list[str]] | None = None
    """The adapted modules, by their name in transformers. GPT-2 has one matrix where the decoder has three."""


class Adapted(Model):
    """Mixed into the model's own class, so that it keeps its names and every layout that it can take."""

    adapter: Adapter

    def borrowed(self) -> set[str]:
        return {name for name in model_tensors(self) if ".low_rank." not in name}

    def merged(self, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        base, scale = copy.deepcopy(self.adapter.base), self.adapter.alpha / self.adapter.rank
        assert base is not None
        # All in fp32: a narrower base would round the change away.
        whole = in_dtype({name: weights[name] for name in model_tensors(base)}, torch.float32)
        for names in (self.adapter.modules or {}).values():
            for name in names:
                add = partial(_merge, scale, _flipped(base.get_submodule(name)))
                factors = weights[_factor(names[0], "A")], weights[_factor(name, "B")]
                whole[f"{name}.weight"] = derived(add, whole[f"{name}.weight"], *factors)
        return base, whole

    def write_config(self, folder: Path) -> None:
        adapter, modules = self.adapter, self.adapter.modules or {}
        first = next(iter(modules.values()))[0]
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": adapter.base_name}
        config |= {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": list(modules)}  # type: ignore[dict-item]
        flipped = first not in modules or _flipped(self.get_submodule(first))
        write_json(folder / CONFIG_FILE, config | {"fan_in_fan_out": flipped, "inference_mode": True})
        about = {"fingerprint": adapter.base_fingerprint, "changes": adapter.base_changes}
        write_json(folder / BASE_FILE, {"format_version": FORMAT_VERSION, **about})

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        self.write_config(folder)
        tensors = {}
        for module, names in (self.adapter.modules or {}).items():
            tensors[_stored(module, "A")] = weights[_factor(names[0], "A")]().contiguous()
            tensors[_stored(module, "B")] = torch.cat([weights[_factor(name, "B")]() for name in names])
        write_file(folder / WEIGHTS_FILE, tensors)


def adapt(base: ModelFiles, adapter: Adapter, targets: Sequence[str] = ()) -> Adapted:
    """Freezes `base.model` and gives it the adapter, in place. `targets` are the ends of the matrices' names."""
    model = base.model
    if base.path is None or not (base.path / "config.json").exists() or not base.weights:
        raise SettingsError(
            f"An adapter needs a model folder with weights to stay beside it, and {adapter.base_name} is not one. "
            "Write one with `treadle export RUN --out DIR`, and give that."
        )
    modules = _choose(model, targets, gpt2=read_json(base.path / "config.json").get("model_type") == "gpt2")
    last = base.weights[f"{list(modules.values())[-1][0]}.weight"]()
    fingerprint = hashlib.sha256(last.float().contiguous().numpy().tobytes()).hexdigest()
    adapter = replace(adapter, base=copy.deepcopy(model), base_fingerprint=fingerprint, modules=modules)
    model.requires_grad_(False)
    for names in modules.values():
        layers: list[Any] = [model.get_submodule(name) for name in names]
        for layer in layers:
            inputs, outputs = layer.weight.shape if _flipped(layer) else layer.weight.shape[::-1]
            layer.low_rank = LowRank(inputs, outputs, adapter.rank, adapter.alpha / adapter.rank)
            layer.low_rank.lora_A = layers[0].low_rank.lora_A
            layer.register_forward_hook(_add_change)
    model.__class__ = type(f"Adapted{type(model).__name__}", (Adapted, type(model)), {})
    assert isinstance(model, Adapted)
    model.adapter = adapter
    return model


def open_folder(
    folder: Path, config: Mapping[str, Any], options: LoadOptions, open_base: OpenModel
) -> tuple[Model, LazyStateDict]:
    """treadle's adapters, and PEFT's where they are plain LoRA."""
    about = read_json(folder / BASE_FILE) if (folder / BASE_FILE).exists() else {}
    check_format(about, FORMAT_VERSION, folder / BASE_FILE)
    rank, name = config.get("r"), config.get("base_model_name_or_path")
    unusual = [key for key in (*_NOT_PLAIN, *_NOT_PLAIN_EITHER) if config.get(key)]
    if config.get("peft_type") != "LORA" or unusual or not isinstance(rank, int) or not name:
        raise InputError(
            f"{folder / CONFIG_FILE} is not plain LoRA on a named base{f' (it has {unusual[0]})' if unusual else ''}. "
            "Merge it with PEFT's merge_and_unload, save that, and give its folder."
        )
    changes = {**about.get("changes", {}), **options.changes}
    try:
        base = open_base(locate(name, weights=True), LoadOptions(changes, options.trust_remote_code))
    except SettingsError:
        raise
    except InputError as error:
        raise InputError(f"{folder / CONFIG_FILE} names a base model that cannot be opened: {error}") from error
    stored = {} if options.weights_follow else read_file(folder / WEIGHTS_FILE)
    targets = [re.sub(r"^base_model\.model\.|\.lora_A\.weight$", "", key) for key in stored if ".lora_A." in key]
    alpha = config.get("lora_alpha", 8) * (rank**0.5 if config.get("use_rslora") else 1)
    model = adapt(base, Adapter(rank, alpha, name, changes), targets or config["target_modules"])
    if about.get("fingerprint", model.adapter.base_fingerprint) != model.adapter.base_fingerprint:
        raise InputError(
            f"{name} has other weights than when the adapter in {folder} was trained on it. "
            f"Restore them, or name their new place in {CONFIG_FILE}."
        )
    return model, base.weights | ({} if options.weights_follow else _from_peft(model, stored, folder))


def _from_peft(model: Adapted, stored: LazyStateDict, folder: Path) -> LazyStateDict:
    modules, weights = model.adapter.modules or {}, {}
    if odd := stored.keys() ^ {_stored(module, factor) for module in modules for factor in "AB"}:
        raise InputError(f"{folder / WEIGHTS_FILE}: {min(odd)} is missing or unknown. Merge it with PEFT instead.")
    for module, names in modules.items():
        weights[_factor(names[0], "A")] = stored[_stored(module, "A")]
        for n, name in enumerate(names):
            weights[_factor(name, "B")] = derived(partial(_chunk, n, len(names)), stored[_stored(module, "B")])
    return weights


def _choose(model: Model, targets: Sequence[str], gpt2: bool) -> dict[str, list[str]]:
    roles, in_blocks = specs(model), {module for block in model.blocks() for module in block.modules()}
    modules: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if module in in_blocks and (type(module) in (Linear, nn.Linear) or _flipped(module)):
            routes = name.endswith((".gate", ".router")) or roles[f"{name}.weight"].role is Role.GATE
            public = name
            for ours, theirs in _GPT2_NAMES.items() if gpt2 else ():
                public = re.sub(ours, theirs, public)
            if any(f".{public}".endswith(f".{target}") for target in targets) if targets else not routes:
                modules.setdefault(public, []).append(name)
    for target in targets or [""] * (not modules):
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            known = {name.rpartition(".")[2] for name in _choose(model, (), gpt2)} if target else ()
            advice = suggestion(target, known) or "Train it in full."
            raise SettingsError(f"The model's blocks have no matrix {target} for an adapter to target. {advice}")
    return modules


def _chunk(index: int, count: int, fused: Tensor) -> Tensor:
    return fused.chunk(count)[index]


def _merge(scale: float, flipped: bool, matrix: Tensor, a: Tensor, b: Tensor) -> Tensor:
    change = scale * b.float() @ a.float()
    return matrix + (change.T if flipped else change)


def _add_change(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.low_rank(inputs[0])


def _flipped(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose matrix is [in, out]."""
    return type(layer).__name__ == "Conv1D"


def _factor(name: str, factor: str) -> str:
    return f"{name}.low_rank.lora_{factor}.weight"


def _stored(module: str, factor: str) -> str:
    return f"base_model.model.{module}.lora_{factor}.weight"
