"""The .pt checkpoints of FareedKhan-dev/train-llm-from-scratch, whose GPT is the `dense` recipe's."""

import re
from pathlib import Path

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
        with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        config = changed(DecoderSettings(), {ours: checkpoint["cfg"][theirs] for theirs, ours in _SETTINGS.items()})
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
        is_buffer = name == "pos_idxs" or name.endswith(".tril")
        if not is_buffer:
            raise InputError(f"{path} has the unknown weight {name}. {advice}")
    return Decoder(options.adjust(config, has_weights=True)), weights


def _names_in_checkpoint(name: str, heads: int) -> list[str]:
    """One name, or for the query, key and value projections one for each head."""
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    if "{}" in name:
        return [name.format(head) for head in range(heads)]
    return [name]
