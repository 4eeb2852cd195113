"""The matrix product on a CPU. N rows, which are tokens and may differ from call to call; K inputs; M outputs.

PyTorch multiplies fp32 with MKL, which is at its best only on Intel's processors. It multiplies bf16 with oneDNN, which
is very slow without the instructions for it, and cannot give the sums in fp32. `choose_library` picks what is fastest.
None of this is seen by autograd.
"""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu import compiled, processor
from treadle.ops.cpu.heap import fresh

Library = Literal["torch", "onednn", "kernel"]

SMALL_WORK = 2**20
"""Multiplications. Below this, calling anything but `torch.mm` costs more than it saves."""
ONEDNN_MIN_WORK = 2**23
MIN_ROWS = 8
"""With fewer rows a product only waits for its matrix to be read, whatever the library."""
FEW_ROWS = 64
ONEDNN_DEPTH = 32
"""With AMX, oneDNN reads a row of bf16 up to a multiple of this. A NaN that lies past the row's end spoils the sum."""
LARGE_GROUP = 2**26
"""Multiplications from which one group of a grouped product is worth a call of its own."""


def choose_library(dtype: torch.dtype, rows: int, matrix_values: int) -> Library:
    cpu = processor.current()
    work = rows * matrix_values
    if dtype == torch.bfloat16 and _has_amx_kernel():
        return "kernel"
    if dtype != torch.float32 or not cpu.amd or work < SMALL_WORK or rows < MIN_ROWS:
        return "torch"
    if compiled.available():
        return "kernel"
    if cpu.avx512 and work >= ONEDNN_MIN_WORK and has_onednn():
        return "onednn"
    return "torch"


def describe(dtype: torch.dtype) -> str:
    """What takes the large products."""
    names = {"torch": "PyTorch", "onednn": "oneDNN", "kernel": "treadle"}
    if dtype == torch.bfloat16 and not processor.current().bf16:
        return f"{describe(torch.float32)} in fp32, as this processor has no bf16 instructions"
    return names[choose_library(dtype, 1024, ONEDNN_MIN_WORK)]


def has_onednn() -> bool:
    """PyTorch reaches oneDNN's fp32 product only through this private operator, or through a global setting."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(x: Tensor, matrix: Tensor, add_to: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """x [N, K] @ matrix [K, M], in `dtype` or else in theirs. With `add_to`, it is added to that, which is returned."""
    dtype = dtype or x.dtype
    if _lacks_instructions(x.dtype):
        return _accumulate(product(x.float(), matrix.float()).to(x.dtype), add_to, dtype)
    library = choose_library(x.dtype, len(x), matrix.numel())
    if library == "kernel" and len(x) <= FEW_ROWS and matrix.stride(0) == 1 and add_to is None:
        # The kernel rearranges its second operand, which should be the smaller one.
        return _multiply(library, matrix.T, x.T, None, dtype).T.contiguous()
    if _keeps_shapes(library, x) and rounded_rows(len(x)) != len(x):
        return _accumulate(_multiply(library, _padded(x), matrix, None, x.dtype)[: len(x)], add_to, dtype)
    return _multiply(library, x, matrix, add_to, dtype)


def weight_gradient(grad: Tensor, x: Tensor, add_to: Tensor | None = None) -> Tensor:
    """grad [N, M] transposed @ x [N, K], in fp32 at least. With `add_to`, it is added to that, which is returned."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if _lacks_instructions(x.dtype):
        return _accumulate(weight_gradient(grad.float(), x.float()).to(x.dtype), add_to, dtype)
    library = choose_library(x.dtype, len(x), grad.shape[1] * x.shape[1])
    if _keeps_shapes(library, x):
        grad, x = _padded(grad), _padded(x)
    return _multiply(library, grad.T, x, add_to, dtype)


def grouped_product(x: Tensor, stack: Tensor, edges: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Rows [edges[g], edges[g + 1]) of x [N, K] @ stack[g] [K, M], for each group g -> [N, M].

    Where `kernel_takes_groups`, the stack may be in fp32 while x is in bf16. It is then rounded as it is read.
    """
    groups, inputs, outputs = stack.shape
    result = fresh(len(x), outputs, like=x) if add_to is None else add_to
    if kernel_takes_groups(x.dtype, len(x), groups, inputs * outputs):
        x, stack = _readable(x), _readable(stack)
        operands = (_operand(x), _operand(stack), stack.stride(0), _operand(result))
        compiled.call("grouped_product", x.dtype, groups, edges, outputs, inputs, *operands, add_to is not None)
        return result
    if add_to is None:
        result.zero_()
    for matrix, (start, stop) in zip(stack, pairwise(edges.tolist()), strict=True):
        product(x[start:stop], matrix, add_to=result[start:stop])
    return result


def grouped_weight_gradient(grad: Tensor, x: Tensor, edges: Tensor) -> Tensor:
    """`weight_gradient` of each group of rows -> [groups, M, K], in fp32."""
    groups, outputs, inputs = len(edges) - 1, grad.shape[1], x.shape[1]
    result = fresh(groups, outputs, inputs, like=x, dtype=torch.float32)
    if kernel_takes_groups(x.dtype, len(x), groups, inputs * outputs):
        grad, x = _readable(grad), _readable(x)
        operands = (_operand(grad.T), _operand(x), _operand(result))
        compiled.call("product_by_group", x.dtype, groups, edges, outputs, inputs, *operands)
        return result
    for matrix, (start, stop) in zip(result, pairwise(edges.tolist()), strict=True):
        matrix.copy_(weight_gradient(grad[start:stop], x[start:stop]))
    return result


def stacked_product(a: Tensor, b: Tensor) -> Tensor:
    """a [S, N, K] @ b [S, K, M] -> [S, N, M]"""
    count, rows, _ = a.shape
    if _lacks_instructions(a.dtype):
        return stacked_product(a.float(), b.float()).to(a.dtype)
    if choose_library(a.dtype, rows, b.numel()) == "torch":
        return torch.bmm(a, b)
    edges = torch.arange(count + 1) * rows
    return grouped_product(a.flatten(0, 1), b, edges).unflatten(0, (count, rows))


def rounded_rows(rows: int) -> int:
    """oneDNN keeps a kernel for each shape that it has met, so it is shown only 8 row counts between n and 2n."""
    if rows <= 16:
        return rows
    step = max(16, 2 ** (rows.bit_length() - 4))
    return -(-rows // step) * step


def pads_bf16_rows() -> bool:
    return processor.current().bf16 and not _has_amx_kernel()


def _has_amx_kernel() -> bool:
    return processor.current().amx and compiled.uses_amx()


def _padded(x: Tensor) -> Tensor:
    missing = rounded_rows(len(x)) - len(x)
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def _keeps_shapes(library: Library, x: Tensor) -> bool:
    return library == "onednn" or (library == "torch" and x.dtype == torch.bfloat16)


def _lacks_instructions(dtype: torch.dtype) -> bool:
    """bf16 values are exact in fp32, so the product can be taken there and rounded, with the same result."""
    return dtype == torch.bfloat16 and not processor.current().bf16


def kernel_takes_groups(dtype: torch.dtype, rows: int, groups: int, matrix_values: int) -> bool:
    """The kernel gives each thread whole groups. That suits many small ones, on any maker's processor."""
    if _lacks_instructions(dtype) or not compiled.multiplies(dtype):
        return False
    is_small = rows * matrix_values < groups * LARGE_GROUP
    takes_large = choose_library(dtype, rows, matrix_values) == "kernel"
    return is_small or (takes_large and groups >= 4 * torch.get_num_threads())


def _multiply(library: Library, a: Tensor, b: Tensor, add_to: Tensor | None, dtype: torch.dtype) -> Tensor:
    if library == "onednn":
        return _accumulate(torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], ""), add_to, dtype)
    if add_to is not None:
        dtype = add_to.dtype
    # Anything unusual goes to PyTorch, which either takes it or says what is wrong.
    fits = a.shape[1] == len(b) and a.dtype == b.dtype and dtype in (a.dtype, torch.float32)
    if library == "kernel" and fits and (add_to is None or add_to.stride(1) == 1):
        result = fresh(len(a), b.shape[1], like=a, dtype=dtype) if add_to is None else add_to
        a, b = _readable(a), _readable(b)
        operands = (_operand(a), _operand(b), _operand(result))
        compiled.call("product", a.dtype, len(a), b.shape[1], len(b), *operands, add_to is not None)
        return result
    if a.dtype == torch.bfloat16 and len(b) % ONEDNN_DEPTH:
        a, b = _without_gaps(a), _without_gaps(b)
    if add_to is not None and add_to.dtype == a.dtype:
        return add_to.addmm_(a, b)
    return _accumulate(torch.mm(a, b, out=fresh(len(a), b.shape[1], like=a)), add_to, dtype)


def _without_gaps(x: Tensor) -> Tensor:
    return x if x.T.is_contiguous() else x.contiguous()


def _accumulate(x: Tensor, total: Tensor | None, dtype: torch.dtype) -> Tensor:
    """total += x, where x may be narrower. With no total, it is x in `dtype`."""
    if total is None:
        return x if x.dtype == dtype else fresh(*x.shape, like=x, dtype=dtype).copy_(x)
    widening = x.dtype == torch.bfloat16 and total.dtype == torch.float32 and x.shape == total.shape
    if widening and x.is_contiguous() and total.is_contiguous() and compiled.available(x.dtype):
        compiled.call("add_to_sum", x.dtype, x.numel(), x, total)
        return total
    return total.add_(x)


def _readable(x: Tensor) -> Tensor:
    """The kernel wants either the rows or the columns to be contiguous."""
    return x if 1 in x.stride()[-2:] else x.contiguous()


def _operand(x: Tensor) -> compiled.Operand:
    return compiled.Operand(x.data_ptr(), *x.stride()[-2:], x.itemsize)
