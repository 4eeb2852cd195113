"""The small operators between the large ones: projections, norms, rotations and gates.

An accelerator gets the plain definitions, which the compiler fuses. A CPU gets the hand-written paths of cpu/.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops import device as devices
from treadle.ops.cpu import compiled, fused, product
from treadle.ops.cpu.heap import is_plain
from treadle.ops.cpu.linear import Projections
from treadle.ops.twins import slow


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def product_dtype(x: Tensor) -> torch.dtype:
    """What autocast would make of x in a matrix product, for operators that it does not cover."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def by_hand(x: Tensor) -> bool:
    """Whether to take a hand-written CPU path."""
    if slow() or torch.compiler.is_compiling() or not is_plain(x) or devices.is_accelerator(x.device):
        return False
    return product_dtype(x) in (torch.float32, torch.float64, torch.bfloat16)


def by_kernel(x: Tensor) -> bool:
    """Whether to take one of the CPU's compiled kernels."""
    return by_hand(x) and x.numel() > 0 and compiled.available(x.dtype)


def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """x [N, K] @ matrix [K, M], within an operator that takes its own gradients."""
    if by_hand(x) and is_plain(matrix):
        return product.product(x, matrix)
    return x @ matrix


def stacked_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a [S, N, K] @ b [S, K, M], without gradients."""
    if by_hand(a):
        return product.stacked_product(a, b)
    return a @ b


def add_weight_gradient(total: Tensor | None, grad: Tensor, x: Tensor) -> Tensor:
    """total [M, K] += grad [N, M] transposed @ x [N, K]. With no total, a new one is started, in fp32 at least."""
    if by_hand(x):
        result = product.weight_gradient(grad, x, add_to=total)
    elif total is None:
        result = grad.T @ x
    elif total.dtype == x.dtype:
        result = total.addmm_(grad.T, x)
    else:  # the product is in bf16 and the sum in fp32, which addmm_ cannot mix
        result = total.add_(grad.T @ x)
    return at_least_fp32(result)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linears(x, [weight], [bias])[0]


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Several projections of one input, which a CPU takes together."""
    if not _projects_by_hand(x, weights):
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    outputs = list(Projections.apply(x, product_dtype(x), *weights))
    for index, bias in enumerate(biases):
        if bias is not None:
            outputs[index] = outputs[index] + bias.to(outputs[index].dtype)
    return outputs


def _projects_by_hand(x: Tensor, weights: Sequence[Tensor]) -> bool:
    if not by_hand(x) or x.numel() == 0 or not all(map(is_plain, weights)):
        return False
    dtype = product_dtype(x)
    if dtype == torch.bfloat16:
        return True
    rows = x.numel() // x.shape[-1]
    values = sum(weight.numel() for weight in weights)
    if torch.is_grad_enabled():
        return rows * values >= product.SMALL_WORK
    return product.choose_library(dtype, rows, values) != "torch"


def embed(ids: Tensor, table: Tensor) -> Tensor:
    rows = F.embedding(ids, table)
    return rows.float() if rows.dtype == torch.float16 else rows  # the residual stream outgrows fp16's range


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) over the last axis. It is computed in fp32, and has the dtype of x."""
    if by_kernel(x):
        return fused.RmsNorm.apply(x, weight, eps)
    x_fp32 = at_least_fp32(x)
    normed = x_fp32 * torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = normed * weight
    return normed.to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if by_kernel(gate) and gate.dtype == up.dtype and gate.shape == up.shape:
        return fused.Swiglu.apply(gate, up)
    return F.silu(gate) * up


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    if by_kernel(gate) and x.dtype == torch.float32 and x.shape == gate.shape:
        return fused.SigmoidGate.apply(x, gate)
    return x * gate.sigmoid()


class Rotation:
    """Rotary angles for a batch: made once in a forward pass and shared by the layers."""

    def __init__(self, positions: Tensor, frequencies: Tensor) -> None:
        """positions [B, T], frequencies [P]. Channels j and j + P turn together; those from 2P on stay."""
        angles = positions[..., None, None].float() * frequencies.float()  # [B, T, 1, P]
        self.cos = angles.cos()
        self.sin = angles.sin()


def rotary_frequencies(pairs: int, theta: float, device: torch.device) -> Tensor:
    return 1.0 / theta ** (torch.arange(pairs, device=device).float() / pairs)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x [B, T, H, E]: each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    cos, sin = rotation.cos, rotation.sin
    if by_kernel(x):
        return fused.Rotate.apply(x, cos, sin)
    pairs = cos.shape[-1]
    a, b, rest = x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
