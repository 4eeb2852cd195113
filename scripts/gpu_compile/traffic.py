"""Counting operators, and the bytes that they read and write: of the loss, of MuonH, and of joined projections."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import cases
import torch
from absent_card import Kernel, lowering
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from treadle.models.moe.model import Moe
from treadle.models.precision import StepCasts
from treadle.ops import kernels, updates
from treadle.recipes.registry import preset

TOKENS = 48 * 1024
WIDTH = 1024
"""With `cases.VOCAB_SIZE`, a microbatch of the `dense` preset on an H100."""
BLOCK_ROWS = 16

_ACCESS = re.compile(r"tl\.(?:load|store)\((\w+) \+ \(([^,]*)\)")
_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "i64": 8}
_NO_TRAFFIC = ("empty", "new_empty", "empty_like", "device", "_unsafe_view")


class OperatorBytes(TorchDispatchMode):
    """Adds up the size of each operator's inputs and outputs."""

    total = 0
    operators = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _NO_TRAFFIC:
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            self.total += sum(tensor.nbytes for tensor in tensors) + _written_in_place(name, args, result)
            self.operators += 1
        return result


def _written_in_place(name: str, args: Any, result: Any) -> int:
    """Operators on lists return nothing. The fused Adam writes the weights and both moments."""
    if result is not None:
        return 0
    written = (args[0], args[2], args[3]) if name == "_fused_adamw_" else args[0]
    return sum(tensor.nbytes for tensor in tree_leaves(written))


def kernel_bytes(kernel: Kernel) -> int:
    """For each logit: every load and store whose address depends on both the token and the vocabulary."""
    # In Inductor's kernels, x names the axes that are kept and r0_ the one that is reduced.
    is_pointwise = "r0_numel" not in kernel.source
    total = 0
    for pointer, address in _ACCESS.findall(kernel.source):
        spans_both_axes = "r0_" in address and re.search(r"\bx\d", address)
        if is_pointwise or spans_both_axes:
            dtype = re.search(rf"'{pointer}': '\*(\w+)'", kernel.source)
            assert dtype is not None
            total += _BYTES[dtype[1]]
    return total


def bytes_a_logit() -> float:
    """The generated kernels are read, and the operators around them are counted as they run."""
    with lowering() as generated:
        cases.cross_entropy(tokens=TOKENS, width=WIDTH)

    def without_traffic(products: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        per_token = products.new_empty(len(products), 1, dtype=torch.float32)
        return per_token, per_token, torch.empty_like(products)

    no_kernel = mock.patch.object(kernels, "compiled_operator", return_value=without_traffic)
    with lowering(), no_kernel, OperatorBytes() as counter:
        cases.cross_entropy(tokens=TOKENS, width=WIDTH).backward()
    return sum(map(kernel_bytes, generated.kernels)) + counter.total / (TOKENS * cases.VOCAB_SIZE)


def comparisons() -> list[str]:
    """A line for each fast path, beside its plain one."""
    joined = _block_cost()
    with mock.patch.object(StepCasts, "_join", lambda _: {}):
        apart = _block_cost()
    return [
        f"An update of moe-d512: {_update_cost(compiled=True)} compiled; {_update_cost(compiled=False)} uncompiled.",
        f"A Llama block on {BLOCK_ROWS * cases.LENGTH:,} tokens: {joined} with joined projections; {apart} without.",
    ]


def _described(operators: int, size: int) -> str:
    return f"{operators:,} operators and {size / 1e9:.2f} GB"


def _block_cost() -> str:
    """Forward and backward."""
    with lowering() as generated:
        cases.blocks(partial(cases.llama, 128), [(BLOCK_ROWS, cases.LENGTH)], whole_rows=True)
    return _described(generated.operators, generated.bytes)


def _update_cost(compiled: bool) -> str:
    """One update of the `moe-d512` preset by MuonH."""
    counter = OperatorBytes()
    with lowering() as generated:
        optimizer, choice = cases.muonh(lambda: Moe(preset("moe-d512").model))
        costs: dict[object, tuple[int, int]] = {}

        def counted(function: Callable, *tensors: torch.Tensor, **options: Any) -> Any:
            """In place of a compiled call. Each shape is compiled once, as the compiler counts for fixed sizes."""
            key = (function, *((tensor.shape, tensor.dtype) for tensor in tensors))
            with _pop_mode_temporarily():
                if key not in costs:
                    generated.operators = generated.bytes = 0
                    torch.compile(function, dynamic=False)(*tensors, **options)
                    costs[key] = (generated.operators, generated.bytes)
                result = function(*tensors, **options)
            counter.operators += costs[key][0]
            counter.total += costs[key][1]
            return result

        choice = replace(choice, compiled_updates=compiled)
        with choice.active(), mock.patch.object(updates, "_run", counted), counter:
            optimizer.update(0)
    return _described(counter.operators, counter.total)
