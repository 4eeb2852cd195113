"""One step, taken in ways that must agree."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from treadle.checks.checked_job import CheckedJob, quiet
from treadle.checks.results import UPDATES, CheckResult, compared, distance, measured, skipped
from treadle.objectives.totals import add, loss_terms
from treadle.ops import device as devices
from treadle.ops.cpu.workers import Workers
from treadle.ops.twins import slow_twins
from treadle.optim.optimizer import Optimizer
from treadle.parallel.microbatch import can_work_side_by_side, is_stateless
from treadle.step import Trainer

BF16 = 2e-2
"""The limit on the loss in bf16, which keeps about three digits."""


def check_gradients(checked: CheckedJob) -> Iterator[CheckResult]:
    reference = _plain_backward(checked)
    yield _operators(checked, reference)
    yield _microbatches(checked, reference)
    yield _recomputation(checked)
    yield _precision(checked, reference)


def _operators(checked: CheckedJob, reference: Mapping[str, Tensor]) -> CheckResult:
    slow = _plain_backward(checked, slow=True)
    return compared("operators", reference, slow, "loss and gradients of the fast operators, and of their definitions")


def _microbatches(checked: CheckedJob, reference: Mapping[str, Tensor]) -> CheckResult:
    trainer = Trainer(checked.job())
    layout = trainer.layout
    row_group = trainer.job.model.row_group
    tokens = None
    if not row_group and checked.stream.size(0) == 1:  # a lone row can still be cut between its documents
        tokens = max(1, checked.seq_len // 3)
    if not row_group and checked.settings.draws_completions:  # they may all be packed into one row
        tokens = 1
    layout.micro = replace(layout.micro, rows=row_group or 1, tokens=tokens)
    count = len(trainer.prepare(0, trainer.read(0)).batches)
    if count == 1:
        return skipped("microbatches", "a step is too small to be cut")
    may_use_workers = can_work_side_by_side(layout.model, layout.settings, layout.device)
    if layout.micro.workers == 1 and may_use_workers and is_stateless(layout.objective):
        layout.workers = Workers(2, list(layout.trained().values()))  # as the run may, with all of its rows
    got = _trainer_backward(trainer)
    return compared("microbatches", got, reference, f"{count} microbatches, and one backward pass")


def _recomputation(checked: CheckedJob) -> CheckResult:
    if not checked.original.model.blocks():
        return skipped("recomputation", "this model lists no blocks")
    on = _trainer_backward(Trainer(checked.job(recompute="all")))
    off = _trainer_backward(Trainer(checked.job(recompute="none")))
    return compared("recomputation", on, off, "on, and off")


def _precision(checked: CheckedJob, reference: Mapping[str, Tensor]) -> CheckResult:
    dtype = devices.compute_dtype(checked.device, checked.settings.precision)
    if dtype == torch.float32:
        return skipped("precision", "the run is in float32")
    if checked.settings.draws_completions:
        return skipped("precision", "another precision may generate other completions")
    precision = devices.precision_of(dtype)
    rounded = _trainer_backward(Trainer(checked.job(precision=precision)))
    terms = [key for key in reference if key.startswith("loss/")]
    got = torch.stack([rounded[key] for key in terms]).sum()
    want = torch.stack([reference[key] for key in terms]).sum()
    return measured("precision", distance(got, want), f"the loss in {precision}, and in float32", BF16)


def _plain_backward(checked: CheckedJob, slow: bool = False) -> dict[str, Tensor]:
    """A step's loss, statistics and gradients as they are defined, with no trainer or layout involved."""
    job = checked.job()
    batches = checked.batches()
    model = checked.placed_model(job).train()
    counts: dict[str, float] = {}
    for batch in batches:
        add(counts, job.objective.counts(batch))
    tensors: dict[str, Tensor] = {}
    with slow_twins() if slow else nullcontext():
        for batch in batches:
            output = model(batch)
            terms = {}
            for name, total in loss_terms(job.objective.terms(model, batch, output)).items():
                terms[name] = total / (counts[name] or torch.inf)  # a term without targets counts for nothing
            torch.stack(list(terms.values())).sum().backward()
            add(tensors, {f"loss/{name}": term.detach() for name, term in terms.items()})
            add(tensors, _prefixed("statistic", output.statistics))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            tensors[f"gradient/{name}"] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return tensors


def _trainer_backward(trainer: Trainer) -> dict[str, Tensor]:
    """The same, as training finds them."""
    sums = trainer.backward(0).sums
    tensors = {f"loss/{name}": torch.tensor(term) for name, term in sums.terms.items()}
    tensors |= _prefixed("statistic", sums.statistics)
    tensors |= _prefixed("gradient", trainer.optimizer.gradients())
    return tensors


def _prefixed(kind: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{kind}/{name}": tensor for name, tensor in tensors.items()}


def check_preparation(checked: CheckedJob) -> Iterator[CheckResult]:
    """The checks that a post-training job brings itself, such as of its reference model."""
    if checked.original.prepare is None:
        return
    job = checked.job()
    assert job.prepare is not None
    batch = checked.batches()[0]
    checked.placed_model(job)
    with torch.no_grad(), quiet():
        twins = job.prepare.twins(job, batch)
    for twin in twins:
        yield measured(twin.name, distance(twin.fast, twin.slow), twin.description)


def check_optimizer(checked: CheckedJob) -> CheckResult:
    """Both ways get the very same gradients, so that only the update is compared."""
    trainer = Trainer(checked.job())
    grad_norm = trainer.backward(0).grad_norm
    gradients = {name: grad.clone() for name, grad in trainer.optimizer.gradients().items()}
    with trainer.layout.execution.kernels.active():
        fast = _weight_change(trainer.optimizer, gradients, grad_norm, checked.steps, slow=False)
    del trainer  # makes room for the next
    slow = _weight_change(Trainer(checked.job()).optimizer, gradients, grad_norm, checked.steps, slow=True)
    return measured("optimizer", distance(fast, slow), "fused and batched updates, and their definitions", UPDATES)


def _weight_change(
    optimizer: Optimizer, gradients: Mapping[str, Tensor], grad_norm: float, steps: int, slow: bool
) -> Tensor:
    before = _flat_weights(optimizer)
    for step in range(steps):
        for name, grad in optimizer.gradients().items():
            grad.copy_(gradients[name].roll(step))  # they differ from step to step, or momentum could not show
        with slow_twins() if slow else nullcontext():
            optimizer.clip_gradients(grad_norm)
            optimizer.update(0)
    return _flat_weights(optimizer) - before


def _flat_weights(optimizer: Optimizer) -> Tensor:
    return torch.cat([weight.flatten().cpu() for weight in optimizer.masters.values()])
