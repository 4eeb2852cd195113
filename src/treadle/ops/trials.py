"""Trying each fast kernel against its slow twin before a run trusts it. One that fails gives way to a plainer one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle import collectives
from treadle.batch import Batch
from treadle.errors import notice
from treadle.ops import updates
from treadle.ops.attention import Mask, attend
from treadle.ops.experts import run_experts
from treadle.ops.kernels import CompileFailed, Kernels, Shapes, short_cause
from treadle.ops.loss import Head, cross_entropy
from treadle.ops.twins import slow_twins

LIMIT = 0.03
"""On the relative error of each result and gradient. Rounding to bf16 gives under 0.01."""
TOKENS = 256
"""Two of flex attention's blocks, so that it meets whole, partial and empty ones."""
VOCAB_SIZE = 1024

Trial = Callable[[Kernels, Shapes, torch.device], float]
"""Gives the largest relative error."""


def proven(kernels: Kernels, shapes: Shapes, device: torch.device, *, all_ranks: bool = False) -> Kernels:
    """These kernels, without any that fail here. With `all_ranks`, every rank calls this, and they decide alike."""

    def fails(name: str, trial: Trial, instead: str) -> bool:
        problem = _problem(trial, kernels, shapes, device)
        problems = collectives.gather(problem) if all_ranks else [problem]
        first_problem = next(filter(None, problems), None)
        if first_problem is not None:
            notice(f"{name} failed its trial on this device ({first_problem}), so {instead}.")
        return first_problem is not None

    if kernels.compile and fails("The compiled loss", try_loss, "nothing is compiled"):
        kernels = kernels.without_compiler()
    if kernels.attention == "flex" and fails("Flex attention", try_attention, "SDPA takes its place"):
        kernels = replace(kernels, attention="sdpa")
    if kernels.attention == "sdpa" and shapes.head_size and fails("SDPA", try_attention, "attention runs unfused"):
        kernels = replace(kernels, attention="math")
    has_grouped_experts = shapes.experts and kernels.experts == "grouped"
    if has_grouped_experts and fails("The grouped expert kernel", try_experts, "the experts run one after another"):
        kernels = replace(kernels, experts="sorted")
    has_compiled_updates = shapes.update_dtype is not None and kernels.compiled_updates
    if has_compiled_updates and fails("The compiled optimizer", try_updates, "the optimizer runs uncompiled"):
        kernels = replace(kernels, compiled_updates=False)
    return kernels


def _problem(trial: Trial, kernels: Kernels, shapes: Shapes, device: torch.device) -> str | None:
    """Why the trial failed, or None if it passed."""
    try:
        difference = trial(kernels, shapes, device)
    except CompileFailed as error:
        return error.cause
    except Exception as error:  # drivers and kernels raise errors of many kinds
        return short_cause(error)
    if difference <= LIMIT:
        return None
    return f"it differs from its definition by {difference:.2g}, and the limit is {LIMIT}"


def try_attention(kernels: Kernels, shapes: Shapes, device: torch.device) -> float:
    """On whole rows, and on packed rows."""
    length = min(shapes.seq_len, TOKENS)
    head_counts = (shapes.heads, shapes.key_heads, shapes.key_heads)
    inputs = _draw([(2, length, heads, shapes.head_size) for heads in head_counts], device)
    whole = Batch.of_documents([[0] * length] * 2)
    in_second_document = torch.arange(length) > length // 3
    packed = replace(whole, documents=in_second_document.long().repeat(2, 1))

    def attention(batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, Mask(batch.to(device).documents, causal=shapes.causal))

    errors = [_difference(partial(attention, batch), inputs, kernels) for batch in (whole, packed)]
    return _worst(errors)


def try_experts(kernels: Kernels, shapes: Shapes, device: torch.device) -> float:
    """At the run's own widths, with a few experts, of which the last gets no token."""
    count = 4
    stack = (count, shapes.expert_width, shapes.width)
    x, scores, gate, up, down = _draw([(TOKENS, shapes.width), (TOKENS, 2), stack, stack, stack], device)
    scale = shapes.width**-0.5
    inputs = [x, scores, gate * scale, up * scale, down.mT.contiguous() * scale]
    choices = torch.arange(2 * TOKENS, device=device).view(TOKENS, 2) % (count - 1)
    return _difference(lambda x, *others: run_experts(x, choices, *others), inputs, kernels)


def try_loss(kernels: Kernels, shapes: Shapes, device: torch.device) -> float:
    hidden, weight = _draw([(1, TOKENS, 64), (VOCAB_SIZE, 64)], device)
    batch = Batch.of_documents([range(TOKENS)]).to(device)

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        return cross_entropy(hidden, Head(weight), batch.targets, batch.weights, z_weight=1e-4)[0]

    return _difference(loss, [hidden, weight / 8], kernels)


def try_updates(kernels: Kernels, shapes: Shapes, device: torch.device) -> float:
    """On one matrix and on a stack. The sizes are typical, as the compiler tunes its kernels to the first it sees."""
    assert shapes.update_dtype is not None
    errors = []
    for shape in ((1024, 512), (8, 256, 512)):
        weight, grad, buffer = _draw([shape] * 3, device)
        want_buffer = buffer.lerp(grad, 0.1)
        want_weight = weight.clone()
        updates.sphere_step(want_weight, grad.lerp(want_buffer, 0.8), lr=0.5)
        with kernels.active(), torch.no_grad():
            directions = updates.compiled_look_aheads([grad], [buffer], 0.9, 0.8, shapes.update_dtype)
            updates.compiled_sphere_steps([weight], directions, lr=0.5)
        errors += [_relative_error(buffer, want_buffer), _relative_error(weight, want_weight)]
    return _worst(errors)


def _draw(shapes: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).to(device) for shape in shapes]


def _difference(function: Callable[..., Tensor], inputs: Sequence[Tensor], kernels: Kernels) -> float:
    """The error of the fast path in the run's dtype against the definition in fp32, on the same rounded inputs."""
    device = inputs[0].device

    def results(kernels: Kernels, values: Sequence[Tensor]) -> list[Tensor]:
        leaves = [value.detach().to(kernels.dtype).requires_grad_() for value in values]
        with kernels.active(), torch.enable_grad():
            with kernels.autocast(device):
                output = function(*leaves)
            varied = torch.arange(output.numel(), device=device).cos()  # the same for both paths
            grads = torch.autograd.grad(output, leaves, varied.view_as(output).to(output.dtype))
        return [output.detach(), *grads]

    rounded = [value.to(kernels.dtype) for value in inputs]
    got = results(kernels, rounded)
    with slow_twins():
        want = results(Kernels(), rounded)
    return _worst([_relative_error(a, b) for a, b in zip(got, want, strict=True)])


def _relative_error(got: Tensor, want: Tensor) -> float:
    # A row of one token gives its query no gradient, which the floor allows for.
    return float((got.float() - want).norm() / want.norm().clamp(min=1.0))


def _worst(errors: list[float]) -> float:
    return float(torch.tensor(errors).max())  # Python's max can pass over a NaN
