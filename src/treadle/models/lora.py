"""A LoRA adapter on any model: attaching it, PEFT's folder format, and merging."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.models import token_rows
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, ModelFiles, OpenModel
from treadle.models.identity import model_digest
from treadle.models.lora_targets import choose_modules, is_named, name_in_peft
from treadle.models.low_rank import attach_lora, is_transposed
from treadle.models.new_tokens import NewRows, with_new_rows
from treadle.models.peft_config import check_plain_lora
from treadle.models.quantizing import layers_to_quantize
from treadle.models.reward import SCORE, has_score_head, with_score_head
from treadle.models.token_rows import add_to_rows, attach_rows, vocabulary_layers
from treadle.models.weights import (
    LazyStateDict,
    in_dtype,
    lazy_apply,
    lazy_chunks,
    model_tensors,
    read_file,
    write_file,
)
from treadle.ops.loss import Head
from treadle.storage.files import check_format, read_json, write_json
from treadle.storage.hub import locate, split_revision, weights_are_optional
from treadle.storage.local_paths import where_it_is_now

FORMAT_VERSION = 1
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
BASE_FILE = "adapter_base.json"
LORA_CHILD = "low_rank"
"""The name of a layer's LoRA, and so a part of the tensors' names in checkpoints."""
PEFT_SCORE = f"base_model.model.{SCORE}"


@dataclass(frozen=True)
class Adapter:
    """The caller gives the fields before `base`, and `adapt` fills in the rest."""

    rank: int
    alpha: float
    base_name: str
    """A Hub name or an absolute path."""
    base_changes: Mapping[str, Any]
    """Settings with which the base is opened."""
    tokens: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the name of the embedding or the head, the tokens whose rows are trained too."""
    rank_stabilised: bool = False
    """Its folder scaled by alpha / sqrt(rank). `alpha` is the plain one that gives the same scale."""
    base: Model | None = None
    """The architecture without the adapter."""
    base_tokenizer: Tokenizer | None = None
    new_rows: NewRows = field(default_factory=dict)
    """The tokens that were added to the base."""
    is_gpt2: bool = False
    head_layer: str = ""
    """The layer whose matrix is the head, if any tokens' rows are trained."""
    base_fingerprint: str = ""
    """Of one matrix. It is all that 0.1 recorded."""
    base_digest: str = ""
    """Of all the base's weights and its configuration."""
    modules: Mapping[str, list[str]] = field(default_factory=dict)
    """From a module's name in PEFT to the names of the adapted layers. GPT-2 has one where the decoder has three."""

    @property
    def token_ids(self) -> set[int]:
        return {token for ids in self.tokens.values() for token in ids}


class Adapted(Model):
    """How a model with an adapter is saved and merged.

    It is mixed into the model's own class, so that the model keeps its names and every layout that it can take.
    """

    adapter: Adapter

    def borrowed(self) -> set[str]:
        own_parts = {LORA_CHILD, token_rows.CHILD}
        return {name for name in model_tensors(self) if own_parts.isdisjoint(name.split(".")) and name != SCORE}

    def head(self) -> Head:
        head = super().head()
        layer = self.adapter.head_layer
        if layer not in self.adapter.tokens:
            return head
        rows: Any = self.get_submodule(f"{layer}.{token_rows.CHILD}")
        return head._replace(weight=rows.added_to(head.weight))

    def merged(self, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        assert self.adapter.base is not None
        base = copy.deepcopy(self.adapter.base)
        scale = self.adapter.alpha / self.adapter.rank
        # All in fp32: a base in bf16 would round the change away.
        merged = in_dtype({name: weights[name] for name in model_tensors(base)}, torch.float32)
        for layers in self.adapter.modules.values():
            a = weights[_own_name(layers[0], "A")]
            for layer in layers:
                b = weights[_own_name(layer, "B")]
                merge = partial(_merge, scale, is_transposed(base.get_submodule(layer)))
                merged[f"{layer}.weight"] = lazy_apply(merge, merged[f"{layer}.weight"], a, b)
        for layer, ids in self.adapter.tokens.items():
            matrix = merged[f"{layer}.weight"]
            merged[f"{layer}.weight"] = lazy_apply(partial(add_to_rows, ids), matrix, weights[_own_rows(layer)])
        base.generation_config = self.generation_config
        return base, merged

    def write_config(self, folder: Path) -> None:
        adapter = self.adapter
        assert adapter.base is not None
        first_layer = next(iter(adapter.modules.values()))[0]
        # Only a native GPT-2's layers have other names in PEFT, and there its matrices are transposed.
        transposed = first_layer not in adapter.modules or is_transposed(adapter.base.get_submodule(first_layer))
        base_name, revision = split_revision(adapter.base_name)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "r": adapter.rank,
            "lora_alpha": adapter.alpha,
            "target_modules": list(adapter.modules),
            "fan_in_fan_out": transposed,
            "inference_mode": True,
        }
        if has_score_head(self):
            config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        if revision:
            config["revision"] = revision
        if adapter.tokens:
            by_module = {name_in_peft(layer, adapter.is_gpt2): list(ids) for layer, ids in adapter.tokens.items()}
            config["trainable_token_indices"] = by_module
        write_json(folder / CONFIG_FILE, config)
        base_record = {
            "format_version": FORMAT_VERSION,
            "fingerprint": adapter.base_fingerprint,
            "content": adapter.base_digest,
            "changes": adapter.base_changes,
            "quantize": "nf4" if self.quantized_layers else "off",
        }
        if adapter.new_rows:
            base_record["new_rows"] = adapter.new_rows
        if self.task == "classifier":
            base_record["labels"] = self.labels
        write_json(folder / BASE_FILE, base_record)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        self.write_config(folder)
        tensors = {}
        for module, layers in self.adapter.modules.items():
            tensors[_peft_name(module, "A")] = weights[_own_name(layers[0], "A")]().contiguous()
            tensors[_peft_name(module, "B")] = torch.cat([weights[_own_name(layer, "B")]() for layer in layers])
        for layer, ids in self.adapter.tokens.items():  # PEFT stores the new rows, not their change
            rows = weights[f"{layer}.weight"]()[list(ids)].float() + weights[_own_rows(layer)]()
            tensors[_peft_rows(layer, self.adapter.is_gpt2)] = rows
        if has_score_head(self):
            tensors[PEFT_SCORE] = weights[SCORE]().contiguous()
        write_file(folder / WEIGHTS_FILE, tensors)


def adapt(base: ModelFiles, adapter: Adapter, targets: Sequence[str] = ()) -> Adapted:
    """Freezes `base.model` and gives it the adapter, in place. `targets` are the ends of the layers' names."""
    model = base.model
    lacks_weights = not base.weights and not weights_are_optional()
    if base.path is None or not (base.path / "config.json").exists() or lacks_weights:
        raise SettingsError(
            f"An adapter needs a model folder with weights to stay beside it, and {adapter.base_name} is not one. "
            "Write one with `treadle export RUN --out DIR`, and give that."
        )
    is_gpt2 = _is_gpt2(base)
    modules = choose_modules(model, targets, is_gpt2)
    adapter = replace(
        adapter,
        base=copy.deepcopy(model),
        base_tokenizer=base.tokenizer,
        new_rows=base.new_rows,
        is_gpt2=is_gpt2,
        head_layer=vocabulary_layers(model)[-1] if adapter.tokens else "",
        base_fingerprint=_base_fingerprint(base.weights, modules) if base.weights else "",
        base_digest=model_digest(base.path),
        modules=modules,
    )

    model.requires_grad_(False)
    if has_score_head(model):
        model.get_parameter(SCORE).requires_grad_()
    for layer, ids in adapter.tokens.items():
        attach_rows(model.get_submodule(layer), ids)
    for layers in modules.values():
        loras = [attach_lora(model.get_submodule(name), LORA_CHILD, adapter.rank, adapter.alpha) for name in layers]
        for lora in loras[1:]:
            lora.lora_A = loras[0].lora_A  # they are one matrix in PEFT, so they have one A
    model.__class__ = type(f"Adapted{type(model).__name__}", (Adapted, type(model)), {})
    assert isinstance(model, Adapted)
    model.adapter = adapter
    return model


def open_folder(
    folder: Path, config: Mapping[str, Any], options: LoadOptions, open_base: OpenModel
) -> tuple[Model, LazyStateDict]:
    """treadle's adapters, and PEFT's where they are plain LoRA."""
    base_record = {}
    if (folder / BASE_FILE).exists():
        base_record = read_json(folder / BASE_FILE)
        check_format(base_record, FORMAT_VERSION, folder / BASE_FILE)
    check_plain_lora(config, folder / CONFIG_FILE)
    base_name = config["base_model_name_or_path"]
    if "fingerprint" in base_record:
        base_name = where_it_is_now(base_name, folder)
    if config.get("revision") and not Path(base_name).exists():
        base_name += f"@{config['revision']}"
    rank = config["r"]
    alpha = config.get("lora_alpha", 8)
    rank_stabilised = bool(config.get("use_rslora"))
    if rank_stabilised:
        alpha *= rank**0.5  # its scale is alpha / sqrt(rank)

    changes = {**base_record.get("changes", {}), **options.changes}
    base_options = LoadOptions(changes, options.trust_remote_code, options.task_heads)
    try:
        base = open_base(locate(base_name, weights=True), base_options)
    except SettingsError:
        raise
    except InputError as error:
        raise InputError(f"{folder / CONFIG_FILE} names a base model that cannot be opened: {error}") from error

    base = with_new_rows(base, {int(token): pieces for token, pieces in base_record.get("new_rows", {}).items()})
    peft_weights = {} if options.weights_follow else read_file(folder / WEIGHTS_FILE)
    if options.task_heads:
        peft_weights.pop(PEFT_SCORE, None)
    elif config.get("task_type") == "SEQ_CLS" and base.model.causal:
        base = with_score_head(base, options.trust_remote_code, base_record.get("labels", ()))
    targets = _modules_in(peft_weights) or config["target_modules"]
    tokens = _tokens_in(config, base.model, _is_gpt2(base), folder / CONFIG_FILE)
    model = adapt(base, Adapter(rank, alpha, base_name, changes, tokens, rank_stabilised), targets)
    if base.weights and not _is_recorded_base(model.adapter, base_record):
        raise InputError(
            f"{base_name} has other weights or settings than when the adapter in {folder} was trained on it. "
            f"Restore them, or name their new place in {CONFIG_FILE}."
        )
    if base_record.get("quantize") not in (None, "off", "nf4"):
        raise InputError(f"{folder / BASE_FILE}: quantize is {base_record['quantize']!r}. It must be nf4 or off.")
    model.quantized_layers = layers_to_quantize(model, base_record.get("quantize"))
    if options.weights_follow:
        return model, base.weights
    return model, base.weights | _from_peft(model.adapter, peft_weights, base.weights, folder / WEIGHTS_FILE)


def _is_recorded_base(adapter: Adapter, base_record: Mapping[str, Any]) -> bool:
    """PEFT records no hash of the base, and 0.1 only the fingerprint."""
    found = {"fingerprint": adapter.base_fingerprint, "content": adapter.base_digest}
    return all(base_record[key] == value for key, value in found.items() if key in base_record)


def _tokens_in(config: Mapping[str, Any], model: Model, is_gpt2: bool, file: Path) -> dict[str, list[int]]:
    """For `Adapter.tokens`. PEFT takes a list for the embedding, or lists by the ends of the layers' names."""
    chosen = config.get("trainable_token_indices")
    if not chosen:
        return {}
    layers = {name_in_peft(layer, is_gpt2): layer for layer in vocabulary_layers(model)}
    if not isinstance(chosen, dict):
        chosen = {next(iter(layers), "embed_tokens"): chosen}
    tokens = {}
    for target, ids in chosen.items():
        named = [layer for module, layer in layers.items() if is_named(module, target)]
        if not named:
            raise InputError(f"{file}: treadle cannot apply trainable_token_indices to {target}. Merge it with PEFT.")
        tokens[named[0]] = ids
    return tokens


def _is_gpt2(base: ModelFiles) -> bool:
    if base.path is None or not (base.path / "config.json").exists():
        return False
    return read_json(base.path / "config.json").get("model_type") == "gpt2"


def _base_fingerprint(weights: LazyStateDict, modules: Mapping[str, list[str]]) -> str:
    """A hash of the last adapted module's matrix."""
    layers = list(modules.values())[-1]
    matrix = weights[f"{layers[0]}.weight"]()
    return hashlib.sha256(matrix.float().contiguous().numpy().tobytes()).hexdigest()


def _modules_in(peft_weights: LazyStateDict) -> list[str]:
    a_names = [name for name in peft_weights if ".lora_A." in name]
    return [name.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for name in a_names]


def _from_peft(adapter: Adapter, peft_weights: LazyStateDict, base_weights: LazyStateDict, file: Path) -> LazyStateDict:
    """The adapter's tensors under the model's own names."""
    expected = {_peft_name(module, factor) for module in adapter.modules for factor in "AB"}
    expected |= {_peft_rows(layer, adapter.is_gpt2) for layer in adapter.tokens}
    has_scores = adapter.base is not None and has_score_head(adapter.base)
    if has_scores:
        expected.add(PEFT_SCORE)
    mismatched = peft_weights.keys() ^ expected
    if mismatched:
        raise InputError(f"{file}: {min(mismatched)} is missing or unknown. Merge it with PEFT instead.")
    weights = {SCORE: peft_weights[PEFT_SCORE]} if has_scores else {}
    for module, layers in adapter.modules.items():
        weights[_own_name(layers[0], "A")] = peft_weights[_peft_name(module, "A")]
        chunks = lazy_chunks(peft_weights[_peft_name(module, "B")], len(layers))
        for layer, chunk in zip(layers, chunks, strict=True):
            weights[_own_name(layer, "B")] = chunk
    for layer, ids in adapter.tokens.items():
        rows = peft_weights[_peft_rows(layer, adapter.is_gpt2)]
        weights[_own_rows(layer)] = lazy_apply(partial(_change_of_rows, ids), rows, base_weights[f"{layer}.weight"])
    return weights


def _merge(scale: float, transposed: bool, matrix: Tensor, a: Tensor, b: Tensor) -> Tensor:
    change = scale * b.float() @ a.float()
    return matrix + (change.T if transposed else change)


def _change_of_rows(ids: Sequence[int], rows: Tensor, matrix: Tensor) -> Tensor:
    return rows.float() - matrix[list(ids)].float()


def _own_rows(layer: str) -> str:
    return f"{layer}.{token_rows.CHILD}.change"


def _peft_rows(layer: str, is_gpt2: bool) -> str:
    return f"base_model.model.{name_in_peft(layer, is_gpt2)}.token_adapter.trainable_tokens_delta"


def _own_name(layer: str, factor: str) -> str:
    return f"{layer}.{LORA_CHILD}.lora_{factor}.weight"


def _peft_name(module: str, factor: str) -> str:
    return f"base_model.model.{module}.lora_{factor}.weight"
