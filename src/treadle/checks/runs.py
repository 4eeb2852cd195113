"""Short runs through the real loop: stopped and resumed, exported, and spread over ranks."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from treadle import collectives, loop
from treadle.checks import exports
from treadle.checks.lines import ROUNDING, UPDATES, CheckResult, compared, distance, measured, skipped
from treadle.checks.subject import CheckedJob, quiet
from treadle.errors import RunFailed
from treadle.job import Job
from treadle.ops import device as devices
from treadle.parallel import launch
from treadle.run.checkpoint_tensors import read_shards
from treadle.run.checkpoints import Checkpoints
from treadle.run.metrics import read_metrics


def alone(subject: CheckedJob, scratch: Path) -> Iterator[CheckResult]:
    try:
        job = _train(subject.job(dropout=True), scratch / "unbroken")
    except RunFailed as error:
        yield CheckResult("resume", None, 0.0, "fail", str(error))
        return
    yield from exports.lines(subject, job, scratch / "unbroken" / "model")
    del job
    if subject.steps == 1:
        yield skipped("resume", "the run has one step")
        return
    for stop in range(1, subject.steps + 1):
        _train(subject.job(dropout=True, stop_after=stop), scratch / "resumed")
    got, want = (_state(scratch / name, subject.steps) for name in ("resumed", "unbroken"))
    limit = 10 * ROUNDING if devices.is_accelerator(subject.device) else 0.0  # its kernels add in no fixed order
    yield compared("resume", got, want, "weights and optimizer state after a stop, and without", limit)


def layout(subject: CheckedJob, scratch: Path, first: bool) -> list[CheckResult]:
    """On all ranks, of which the first compares."""
    if subject.ranks == 1:
        return [skipped(name, "the run has one process") for name in ("layout", "layout update")]
    if first:
        _train(subject.job(keep_steps=(1,)), scratch / "one")
    job = subject.job(alone=False, keep_steps=(1,))
    launch.join(subject.settings)
    scratch, what = collectives.on_first_rank(lambda: scratch), f"on {collectives.ranks()} ranks, and in one process"
    _train(job, scratch / "all")

    def compare() -> list[CheckResult]:
        (got, moved), (want, wanted) = (_outcome(subject, scratch / name) for name in ("all", "one"))
        update = measured("layout update", distance(moved, wanted), f"the change of the weights {what}", UPDATES)
        return [compared("layout", got, want, f"losses and gradients {what}"), update]

    lines = collectives.on_first_rank(compare)
    launch.leave()
    return lines


def _outcome(subject: CheckedJob, run: Path) -> tuple[dict[str, Tensor], Tensor]:
    """After one step the optimizer's state is the gradient, which a checkpoint so gives whole under any layout."""
    state, metrics = _state(run, 1), read_metrics(run)
    found = {f"loss {line['step']}": torch.tensor(line["loss"]) for line in metrics}
    found["gradient norm"] = torch.tensor(metrics[0]["grad_norm"])
    for key in (key for key in state if key.startswith("optimizer/")):
        name, _, slot = key.removeprefix("optimizer/").rpartition("/")
        found[f"{slot}/{name}"] = state[key]
    weights = {key.removeprefix("model/"): state[key] for key in sorted(state) if key.startswith("model/")}
    moves = [
        values - subject.weights[name]() if name in subject.weights else values for name, values in weights.items()
    ]
    return found, torch.cat([move.flatten() for move in moves])


def _train(job: Job, out: Path) -> Job:
    with quiet():
        loop.train(job, out)
    return job


def _state(run: Path, step: int) -> dict[str, Tensor]:
    return {name: read() for name, read in read_shards(Checkpoints(run / "checkpoints").path(step)).items()}
