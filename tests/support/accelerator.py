"""Taking an accelerator's branches on a CPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from treadle.ops import attention, device, kernels, loss
from treadle.ops.device import Card

H100 = Card(9, 232_448)
A100 = Card(8, 166_912)
RTX_4090 = Card(8, 101_376)
T4 = Card(7, 65_536)


@contextmanager
def as_accelerator(card=H100, memory=2**33, backend="aot_eager"):
    """The CPU passes for this card. Yields the compiler, which counts graphs and generates no code."""
    counter = CompileCounterWithBackend(backend)
    real_compile = torch.compile

    def compile_counted(function, **options):
        return real_compile(function, **(options | {"backend": counter}))

    patches = [
        mock.patch.object(device, "is_accelerator", lambda _: True),
        mock.patch.object(device, "card", lambda _: card),
        mock.patch.object(device, "synchronize", lambda _: None),
        mock.patch.object(device, "total_memory", lambda *_: memory),
        mock.patch.object(kernels, "has_triton", lambda: True),
        mock.patch.object(torch, "compile", compile_counted),
        # These are compiled once in a process, and would keep another test's backend.
        mock.patch.object(attention, "_compiled", kernels.compiled),
        mock.patch.object(loss, "_compiled_softmax_gradient", kernels.compiled(loss.softmax_gradient)),
        mock.patch.object(loss, "_compiled_plain_loss", kernels.compiled(loss._plain_loss)),
    ]
    torch.compiler.reset()
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield counter
    torch.compiler.reset()
