"""One step, taken in ways that must agree."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from treadle.checks.lines import UPDATES, CheckResult, compared, distance, measured, skipped
from treadle.checks.subject import CheckedJob
from treadle.objectives.totals import add
from treadle.ops import device as devices
from treadle.ops.cpu.workers import Workers
from treadle.ops.twins import slow_twins
from treadle.parallel.microbatch import can_work_side_by_side
from treadle.step import Trainer

BF16 = 2e-2


def gradients(subject: CheckedJob) -> Iterator[CheckResult]:
    plain = _defined(subject, slow=False)
    what = "loss and gradients of the fast operators, and of their definitions"
    yield compared("operators", plain, _defined(subject, slow=True), what)

    trainer = Trainer(subject.job())
    group, layout = trainer.job.model.row_group, trainer.layout
    # A lone row can still be cut between its documents.
    tokens = None if group or subject.stream.size(0) > 1 else max(1, subject.width // 3)
    layout.micro = replace(layout.micro, rows=group or 1, tokens=tokens)
    if (count := len(layout.microbatches(subject.stream, 0))) == 1:
        yield skipped("microbatches", "a step is too small to be cut")
    else:
        if layout.micro.workers == 1 and can_work_side_by_side(layout.model, layout.settings, layout.device):
            layout.workers = Workers(2, list(layout.trained().values()))  # as the run may, with all of its rows
        yield compared("microbatches", _trained(trainer), plain, f"{count} microbatches, and one backward pass")
    del trainer, layout

    if subject.original.model.blocks():
        recomputed = _trained(Trainer(subject.job(recompute="all")))
        yield compared("recomputation", recomputed, _trained(Trainer(subject.job(recompute="none"))), "on, and off")
    else:
        yield skipped("recomputation", "this model lists no blocks")

    if devices.compute_dtype(subject.device, subject.settings.precision) == torch.float32:
        yield skipped("precision", "the run is in float32")
    else:
        narrow = _trained(Trainer(subject.job(precision="bf16")))
        got, want = (torch.stack([found[k] for k in plain if k.startswith("loss/")]).sum() for found in (narrow, plain))
        yield measured("precision", distance(got, want), "the loss in bf16, and in float32", BF16)


def _defined(subject: CheckedJob, slow: bool) -> dict[str, Tensor]:
    """A step's loss and gradients as they are defined, with no layout involved."""
    job, batches, counts, found = subject.job(), subject.batches(), dict[str, float](), dict[str, Tensor]()
    model = subject.placed(job).train()
    for batch in batches:
        add(counts, job.objective.counts(batch))
    with slow_twins() if slow else nullcontext():
        for batch in batches:
            output = model(batch)
            terms = {n: t / (counts[n] or torch.inf) for n, t in job.objective.terms(model, batch, output).items()}
            torch.stack(list(terms.values())).sum().backward()
            add(found, {f"loss/{name}": term.detach() for name, term in terms.items()})
            add(found, _statistics(dict(output.statistics)))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return found | {f"gradient/{n}": torch.zeros_like(p) if p.grad is None else p.grad for n, p in trained.items()}


def _trained(trainer: Trainer) -> dict[str, Tensor]:
    """The same as training finds them."""
    sums = trainer.backward(0).sums
    found = {f"loss/{name}": torch.tensor(term) for name, term in sums.terms.items()} | _statistics(sums.statistics)
    return found | {f"gradient/{name}": grad for name, grad in trainer.optimizer.gradients().items()}


def _statistics(statistics: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"statistic/{name}": value for name, value in statistics.items()}


def optimizer(subject: CheckedJob) -> CheckResult:
    """Both ways get the very same gradients, so that only the update is compared."""
    updates, grads = [], None
    for way in (nullcontext, slow_twins):
        trainer = Trainer(subject.job())
        optimizer = trainer.optimizer
        if grads is None:
            norm, grads = trainer.backward(0).grad_norm, {n: g.clone() for n, g in optimizer.gradients().items()}
        before = torch.cat([weight.flatten().cpu() for weight in optimizer.masters.values()])
        for step in range(subject.steps):
            for name, grad in optimizer.gradients().items():
                grad.copy_(grads[name].roll(step))  # they differ from step to step, or momentum could not show
            with way():
                optimizer.clip_gradients(norm)
                optimizer.update(0)
        updates.append(torch.cat([weight.flatten().cpu() for weight in optimizer.masters.values()]) - before)
    fast, slow = updates
    return measured("optimizer", distance(fast, slow), "fused and batched updates, and their definitions", UPDATES)
