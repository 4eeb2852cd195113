"""The .pt checkpoints of FareedKhan-dev/train-llm-from-scratch, whose GPT is the `dense` recipe's."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from treadle.errors import InputError
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.folder import LoadOptions
from treadle.models.weights import LazyStateDict, lazy_cat, lazy_state_dict
from treadle.settings.values import changed

_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
_SETTINGS = {
    "vocab_size": "vocab_size",
    "context_length": "context_length",
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
    "n_blocks": "num_hidden_layers",
}
_NAMES = {
    "model.embed_tokens.": "token_embed.",
    "model.embed_positions.": "position_embed.",
    "model.norm.": "layer_norm.",
    "model.layers.": "attn_blocks.",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    "self_attn.o_proj": "attn.proj",
    "self_attn.q_proj": "attn.heads.{}.query",
    "self_attn.k_proj": "attn.heads.{}.key",
    "self_attn.v_proj": "attn.heads.{}.value",
    "up_proj": "hidden",
    "down_proj": "proj",
}


def open_pt(path: Path, options: LoadOptions) -> tuple[Decoder, LazyStateDict]:
    try:
        checkpoint = _load(path)
        config = _config(checkpoint)
        unused = {
            _PREFIXES.sub("", name): read for name, read in lazy_state_dict(checkpoint["model_state_dict"]).items()
        }
    except Exception as error:  # a damaged or foreign pickle can raise anything
        cause = str(error).partition("\n")[0][:100]
        raise InputError(
            f"{path}: not a whole checkpoint of plain tensors with model_state_dict and cfg "
            f"({type(error).__name__}: {cause}). Give a model folder, or copy it again."
        ) from error
    advice = "Check that the weights belong to its cfg."
    if config.num_hidden_layers * config.num_attention_heads > len(unused):
        raise InputError(f"{path} has too few weights for so many blocks and heads. {advice}")
    weights = {}
    for name, _ in Decoder(config).named_parameters():
        parts = _names_in_checkpoint(name, config.num_attention_heads)
        for part in parts:
            if part not in unused:
                raise InputError(f"{path} lacks the weight {part}. {advice}")
        weights[name] = lazy_cat([unused.pop(part) for part in parts])
    for name in unused:
        if not _is_buffer(name):
            raise InputError(f"{path} has the unknown weight {name}. {advice}")
    return Decoder(options.adjust(config, has_weights=True)), weights


class PtTraining(NamedTuple):
    """What the file holds beside the weights."""

    steps: int
    """Those that are done."""
    updates: int
    optim: dict[str, float]
    """AdamW's settings, under treadle's names."""
    state: LazyStateDict
    """AdamW's, by PARAMETER/SLOT."""


def read_pt_training(path: Path) -> PtTraining:
    open_pt(path, LoadOptions())  # which refuses a file whose weights are wrong
    try:
        return _training(_load(path))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} has no step, or no AdamW state that fits its weights ({type(error).__name__}: {error}). "
            "Take only its weights, with --init."
        ) from error


def _training(checkpoint: dict[str, Any]) -> PtTraining:
    tensors = {_PREFIXES.sub("", name): tensor for name, tensor in checkpoint["model_state_dict"].items()}
    parameters = [name for name in tensors if not _is_buffer(name)]
    numbered = sorted(parameters, key=lambda name: tensors[name].ndim < 2)  # the group with weight decay comes first
    optimizer = checkpoint["optimizer_state_dict"]
    entries = {name: optimizer["state"][number] for number, name in enumerate(numbered)}

    config = _config(checkpoint)
    state = {}
    for slot in ("exp_avg", "exp_avg_sq"):
        for name, entry in entries.items():
            if entry[slot].shape != tensors[name].shape or not entry[slot].isfinite().all():
                raise ValueError(f"the {slot} of {name} has another shape, or is not finite")
        values = lazy_state_dict({name: entry[slot] for name, entry in entries.items()})
        for name, _ in Decoder(config).named_parameters():
            parts = _names_in_checkpoint(name, config.num_attention_heads)
            state[f"{name}/{slot}"] = lazy_cat([values[part] for part in parts])

    updates = int(entries[numbered[0]]["step"])
    steps = int(checkpoint["step"])
    if updates > steps:  # in mid-run the file holds the index, from 0, of the step just finished
        steps += 1
    group = optimizer["param_groups"][0]
    beta1, beta2 = group["betas"]
    optim = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "weight_decay": group["weight_decay"]}
    return PtTraining(steps, updates, optim, state)


def _load(path: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _config(checkpoint: dict[str, Any]) -> DecoderSettings:
    return changed(DecoderSettings(), {ours: checkpoint["cfg"][theirs] for theirs, ours in _SETTINGS.items()})


def _is_buffer(name: str) -> bool:
    return name == "pos_idxs" or name.endswith(".tril")


def _names_in_checkpoint(name: str, heads: int) -> list[str]:
    """One name, or for the query, key and value projections one for each head."""
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    if "{}" in name:
        return [name.format(head) for head in range(heads)]
    return [name]
