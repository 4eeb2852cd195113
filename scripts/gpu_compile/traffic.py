"""The bytes that the loss reads and writes for each logit, forward and backward."""

import re
from typing import Any
from unittest import mock

import cases
import torch
from absent_card import Kernel, lowering
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.ops import loss

TOKENS = 48 * 1024
WIDTH = 1024
"""With `cases.VOCAB_SIZE`, a microbatch of the `dense` preset on an H100."""

_ACCESS = re.compile(r"tl\.(?:load|store)\((\w+) \+ \(([^,]*)\)")
_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "i64": 8}
_NO_TRAFFIC = ("empty", "new_empty", "empty_like", "device", "_unsafe_view")


class OperatorBytes(TorchDispatchMode):
    """Adds up the size of each operator's inputs and outputs."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _NO_TRAFFIC:
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            self.total += sum(tensor.nbytes for tensor in tensors)
        return result


def kernel_bytes(kernel: Kernel) -> int:
    """For each logit: every load and store whose address depends on both the token and the vocabulary."""
    total = 0
    for pointer, address in _ACCESS.findall(kernel.source):
        is_pointwise = "r0_numel" not in kernel.source
        if is_pointwise or ("r0_" in address and re.search(r"\bx\d", address)):
            dtype = re.search(rf"'{pointer}': '\*(\w+)'", kernel.source)
            assert dtype is not None
            total += _BYTES[dtype[1]]
    return total


def bytes_a_logit() -> float:
    """The generated kernels are read, and the operators around them are counted as they run."""
    with lowering() as kernels, cases.compiling_afresh():
        cases.cross_entropy(tokens=TOKENS, width=WIDTH)

    def without_traffic(products: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
        per_token = products.new_empty(len(products), 1, dtype=torch.float32)
        return per_token, per_token, torch.empty_like(products)

    with lowering(), mock.patch.object(loss, "_compiled_softmax_gradient", without_traffic), OperatorBytes() as counter:
        cases.cross_entropy(tokens=TOKENS, width=WIDTH).backward()
    return sum(map(kernel_bytes, kernels)) + counter.total / (TOKENS * cases.VOCAB_SIZE)
