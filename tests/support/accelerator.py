"""Taking an accelerator's branches on a CPU."""

import functools
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from treadle.job import Prepared
from treadle.ops import device, kernels
from treadle.ops.device import Card
from treadle.step import Trainer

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
        # Operators are compiled once in a process, and would keep another test's backend.
        mock.patch.object(kernels, "compiled_operator", functools.cache(kernels.compiled)),
    ]
    torch.compiler.reset()
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield counter
    torch.compiler.reset()


class FirstStep(NamedTuple):
    loss: float
    gradients: dict
    prepared: Prepared


def first_step(job, like=None):
    """At the first loss scale that does not overflow. It trains on the completions of `like`, if it draws any."""
    trainer = Trainer(job)
    if like is not None and job.settings.draws_completions:  # another precision may draw others
        prepared = like.prepared
    else:
        prepared = trainer.prepare(0, trainer.read(0))
    result = trainer.gradients(0, prepared)
    while result.overflowed:
        trainer.loss_scale.update(overflowed=True)
        result = trainer.gradients(0, prepared)
    return FirstStep(result.loss, {name: grad.cpu() for name, grad in trainer.optimizer.gradients().items()}, prepared)
