"""The .pt checkpoints of FareedKhan-dev/train-llm-from-scratch, whose GPT is the `dense` recipe's."""

import functools
import re
from pathlib import Path

import torch

from treadle.errors import InputError
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.folder import LoadOptions
from treadle.models.weights import LazyStateDict, derived, held
from treadle.settings.values import changed

_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
_SHAPE = {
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
            stored = torch.load(path, map_location="cpu", weights_only=True)
        config = changed(DecoderSettings(), {ours: stored["cfg"][theirs] for theirs, ours in _SHAPE.items()})
        found = {_PREFIXES.sub("", name): read for name, read in held(stored["model_state_dict"]).items()}
    except Exception as error:  # a damaged or foreign pickle can raise anything
        raise InputError(
            f"{path}: not a whole checkpoint of plain tensors with model_state_dict and cfg "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0][:100]}). "
            "Give a model folder, or copy it again."
        ) from error
    advice = "Check that the weights belong to its cfg."
    if config.num_hidden_layers * config.num_attention_heads > len(found):
        raise InputError(f"{path} has too few weights for so many blocks and heads. {advice}")
    weights = {}
    for name, _ in Decoder(config).named_parameters():
        pattern = functools.reduce(lambda text, pair: text.replace(*pair), _NAMES.items(), name)
        parts = dict.fromkeys(pattern.format(head) for head in range(config.num_attention_heads))
        if missing := [part for part in parts if part not in found]:
            raise InputError(f"{path} lacks the weight {missing[0]}. {advice}")
        weights[name] = derived(lambda *heads: torch.cat(heads), *map(found.pop, parts))
    if extra := [name for name in found if name != "pos_idxs" and not name.endswith(".tril")]:
        raise InputError(f"{path} has the unknown weight {extra[0]}. {advice}")
    return Decoder(options.adjust(config, has_weights=True)), weights
