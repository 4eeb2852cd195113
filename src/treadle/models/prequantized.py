"""Models that were published in bitsandbytes' format. Their matrices are read as ordinary ones, one at a time.

Quantizing such a matrix to NF4 again gives back its codes, so nothing is lost on the way to `quantizing`.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.errors import InputError, import_extra
from treadle.storage.files import read_json

Stored = Mapping[str, Callable[[], Tensor]]

_PART = re.compile(
    r"(?P<layer>.+?)\.(?P<part>weight\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)|SCB|weight_format)"
)
"""The tensors that describe a layer's quantized matrix, in 4 bits or in 8."""
_NF4_STATE = ".weight.quant_state.bitsandbytes__nf4"
_TRANSPOSED_TYPES = ("gpt2", "openai-gpt")
"""Their matrices are [in, out], which bitsandbytes stores as [out, in]."""


def is_bitsandbytes(config: Mapping[str, Any]) -> bool:
    """`config` is config.json."""
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict):
        return False
    return quantization.get("quant_method", "bitsandbytes") == "bitsandbytes"


def dequantized(stored: Stored, folder: Path) -> dict[str, Callable[[], Tensor]]:
    """The stored tensors, with a matrix in fp32 in place of each quantized one and its scales."""
    weights = dict(stored)
    parts: dict[str, dict[str, Callable[[], Tensor]]] = {}
    for name in stored:
        match = _PART.fullmatch(name)
        if match and f"{match['layer']}.weight" in stored:
            parts.setdefault(match["layer"], {})[match["part"]] = weights.pop(name)
    if not parts:
        return weights
    import_extra("bitsandbytes", "quantize", f"The quantized model in {folder}")
    transposed = read_json(folder / "config.json").get("model_type") in _TRANSPOSED_TYPES
    for layer, own_parts in parts.items():
        name = f"{layer}.weight"
        weights[name] = partial(_read_matrix, stored[name], own_parts, transposed, f"{folder}: {name}")
    return weights


def nf4_layers(stored: Stored) -> list[str]:
    """By their stored names. A publisher may have left sensitive layers unquantized."""
    return [name.removesuffix(_NF4_STATE) for name in stored if name.endswith(_NF4_STATE)]


def _read_matrix(read_codes: Callable[[], Tensor], parts: Stored, transposed: bool, place: str) -> Tensor:
    from bitsandbytes import functional

    tensors = {name: read() for name, read in parts.items()}
    try:
        if "SCB" in tensors:
            matrix = functional.int8_vectorwise_dequant(read_codes(), tensors["SCB"])
        else:
            state = functional.QuantState.from_dict(tensors, torch.device("cpu"))
            state.dtype = torch.float32
            matrix = functional.dequantize_4bit(read_codes(), state)
    except (KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{place} cannot be dequantized ({error!r}). Download the model again.") from error
    return matrix.T if transposed else matrix
