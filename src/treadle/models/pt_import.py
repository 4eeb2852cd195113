"""The .pt checkpoints of FareedKhan-dev/train-llm-from-scratch, whose GPT is the `dense` recipe's."""

import re
from pathlib import Path

import torch

from treadle.errors import InputError
from treadle.models.weights import Weights, derived, held
from treadle.settings.decoder import DecoderSettings
from treadle.settings.values import changed

_SHAPE = {
    "vocab_size": "vocab_size",
    "context_length": "context_length",
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
    "n_blocks": "num_hidden_layers",
}
_NAMES = {
    "token_embed": "model.embed_tokens",
    "position_embed": "model.embed_positions",
    "layer_norm": "model.norm",
    "attn_blocks": "model.layers",
    "ln1": "input_layernorm",
    "ln2": "post_attention_layernorm",
    "attn.proj": "self_attn.o_proj",
    "mlp.hidden": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}


def read_pt(path: Path) -> tuple[DecoderSettings, Weights]:
    try:
        with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        shape, tensors = {ours: stored["cfg"][theirs] for theirs, ours in _SHAPE.items()}, stored["model_state_dict"]
    except Exception as error:  # a damaged or foreign pickle can raise anything
        raise InputError(
            f"{path}: not a whole checkpoint of plain tensors with model_state_dict and cfg "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0][:100]}). Give a model folder, or copy it again."
        ) from error
    config = changed(DecoderSettings(), shape)
    found = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): read for name, read in held(tensors).items()}
    weights = {}
    for layer in range(config.num_hidden_layers):
        for part in ("query", "key", "value"):
            names = [f"attn_blocks.{layer}.attn.heads.{h}.{part}.weight" for h in range(config.num_attention_heads)]
            if missing := [name for name in names if name not in found]:
                raise InputError(f"{path} lacks the weight {missing[0]}. Check that the weights belong to its cfg.")
            joined = derived(lambda *heads: torch.cat(heads), *map(found.pop, names))
            weights[f"model.layers.{layer}.self_attn.{part[0]}_proj.weight"] = joined
    for name, read in found.items():
        if name != "pos_idxs" and not name.endswith(".tril"):
            for theirs, ours in _NAMES.items():
                name = name.replace(theirs + ".", ours + ".") if not name.startswith(ours) else name
            weights[name] = read
    return config, weights
