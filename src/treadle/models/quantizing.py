"""Holding frozen matrices in 4 bits (NF4, Dettmers et al. 2023), through bitsandbytes.

`quantize` is a pass over a model that has no memory yet. The weights that fill the model stay unquantized: each is
packed as it is placed, so the whole model is never in memory, and an adapter still merges into the exact base.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import SettingsError, import_extra, notice
from treadle.models.base import Model
from treadle.models.low_rank import is_linear, is_transposed
from treadle.models.parameters import Packing, Role, Spec, dense_shapes, set_spec, specs
from treadle.ops.layers import product_dtype
from treadle.settings.compute import Quantize

BLOCK_SIZE = 64
"""The values that share a scale."""
CODE_BYTES = BLOCK_SIZE // 2
SCALE_BYTES = 4
PIECE_SIZE = 2**18
"""Values that are quantized at once. bitsandbytes needs about 20 bytes of scratch memory for each."""
_USED_WITHOUT_FORWARD = (".dt_proj",)
"""Mamba multiplies by this layer's matrix itself."""


class QuantizedLinear(nn.Module):
    """`weight` is bytes: the 4-bit codes of all blocks, and then their scales in fp32."""

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int

    def forward(self, x: Tensor) -> Tensor:
        import bitsandbytes

        dtype = product_dtype(x)
        count = self.out_features * self.in_features
        codes = self.weight[: (count + 1) // 2]
        scales = self.weight[_block_count(count) * CODE_BYTES :].view(torch.float32)
        state = bitsandbytes.functional.QuantState(
            scales, (self.out_features, self.in_features), blocksize=BLOCK_SIZE, quant_type="nf4", dtype=dtype
        )
        bias = None if self.bias is None else self.bias.to(dtype)
        return bitsandbytes.matmul_4bit(x.to(dtype), codes, state, bias=bias)


def quantize(model: Model, choice: Quantize | None) -> None:
    """Convert the model's layers in place. Without a `choice`, it is as the model was trained or published."""
    model.quantized_layers = layers_to_quantize(model, choice)
    if choice == "nf4" and not model.quantized_layers:
        raise SettingsError("--quantize nf4 is for the linear layers of a decoder, and this has none. Leave it out.")
    if not model.quantized_layers:
        return
    import_extra("bitsandbytes", "quantize", "A model in 4 bits")
    for name in model.quantized_layers:
        _convert(model.get_submodule(name))
    _mention_experts(model)


def layers_to_quantize(model: Model, choice: Quantize | None) -> tuple[str, ...]:
    if choice == "off" or not model.causal or model.task == "writer":
        return ()
    if choice == "nf4" and not model.quantized_layers:
        return quantizable_layers(model)
    return model.quantized_layers


def quantizable_layers(model: Model) -> tuple[str, ...]:
    """The blocks' linear layers. Routers and adapters are left out, and so are the embedding and the head."""
    in_blocks = {module for block in model.blocks() for module in block.modules()}
    parameter_specs = specs(model)
    names = []
    for name, layer in model.named_modules():
        if not is_linear(layer) or layer not in in_blocks or name.endswith(_USED_WITHOUT_FORWARD):
            continue
        spec = parameter_specs.get(f"{name}.weight")  # a tied matrix has one only under its first name
        if spec is not None and spec.role in (Role.MATRIX, Role.EXPERT):
            names.append(name)
    return tuple(names)


def _convert(layer: Any) -> None:
    """The layer stays the same object, so it keeps its name, its bias and its adapter."""
    if isinstance(layer, QuantizedLinear):
        return
    shape = layer.weight.shape
    transposed = is_transposed(layer)
    layer.out_features, layer.in_features = reversed(shape) if transposed else shape
    packing = Packing(shape, partial(_pack, transposed))
    if layer.weight.is_meta:
        size = _block_count(shape.numel()) * (CODE_BYTES + SCALE_BYTES)
        packed = torch.empty(size, dtype=torch.uint8, device="meta")
    else:
        packed = packing.pack(layer.weight.detach().cpu())
    layer.__class__ = QuantizedLinear
    layer.weight = nn.Parameter(packed, requires_grad=False)
    set_spec(layer, "weight", Spec(Role.MATRIX, None, packing=packing))


def _block_count(values: int) -> int:
    return (values + BLOCK_SIZE - 1) // BLOCK_SIZE


def _pack(transposed: bool, matrix: Tensor) -> Tensor:
    """Always on the CPU, so that a run has the same codes on every device."""
    from bitsandbytes.functional import quantize_4bit

    if transposed:
        matrix = matrix.T
    values = matrix.flatten()
    blocks = _block_count(len(values))
    packed = torch.empty(blocks * (CODE_BYTES + SCALE_BYTES), dtype=torch.uint8)
    codes = packed[: blocks * CODE_BYTES].split(PIECE_SIZE // 2)
    scales = packed[blocks * CODE_BYTES :].view(torch.float32).split(PIECE_SIZE // BLOCK_SIZE)
    for piece, own_codes, own_scales in zip(values.split(PIECE_SIZE), codes, scales, strict=True):
        whole_blocks = nn.functional.pad(piece.float(), (0, -len(piece) % BLOCK_SIZE))
        piece_codes, state = quantize_4bit(whole_blocks, blocksize=BLOCK_SIZE, quant_type="nf4")
        own_codes.copy_(piece_codes.flatten())
        own_scales.copy_(state.absmax)
    return packed


def _mention_experts(model: Model) -> None:
    shapes = dense_shapes(model)
    values = sum(shapes[name].numel() for name, spec in specs(model).items() if spec.role is Role.EXPERT)
    if values:
        notice(
            f"The routed experts, {values / model.parameter_count():.0%} of the parameters, are not quantized: "
            "bitsandbytes handles only linear layers."
        )
