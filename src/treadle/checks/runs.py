"""Short runs through the real loop: stopped and resumed, exported, and spread over ranks."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from treadle import collectives, loop
from treadle.checks.checked_job import CheckedJob, quiet
from treadle.checks.exports import check_exports
from treadle.checks.results import ROUNDING, UPDATES, CheckResult, compared, distance, failed, measured, skipped
from treadle.errors import RunFailed
from treadle.job import Job
from treadle.ops import device as devices
from treadle.parallel import launch
from treadle.run.checkpoint_tensors import read_shards
from treadle.run.checkpoints import Checkpoints
from treadle.run.metrics import read_metrics


def check_short_run(checked: CheckedJob, scratch: Path) -> Iterator[CheckResult]:
    """In one process: its model folder, and the same run stopped and resumed after every step."""
    unbroken = scratch / "unbroken"
    resumed = scratch / "resumed"
    job = checked.job(dropout=True)
    try:
        _train(job, unbroken)
    except RunFailed as error:
        yield failed("resume", str(error))
        return
    yield from check_exports(checked, job, unbroken / "model")
    del job  # makes room for the next
    if checked.steps == 1:
        yield skipped("resume", "the run has one step")
        return
    for stop in range(1, checked.steps + 1):
        _train(checked.job(dropout=True, stop_after=stop), resumed)
    got = _checkpoint(resumed, checked.steps)
    want = _checkpoint(unbroken, checked.steps)
    limit = 10 * ROUNDING if devices.is_accelerator(checked.device) else 0.0  # its kernels add in no fixed order
    yield compared("resume", got, want, "weights and optimizer state after a stop, and without", limit)


def check_layout(checked: CheckedJob, scratch: Path) -> list[CheckResult]:
    """The run on all ranks, against one process. Every rank must call it, and gets the first's results."""
    if checked.ranks == 1:
        return [skipped(name, "the run has one process") for name in ("layout", "layout update")]
    if checked.is_first_rank:
        _train(checked.job(keep_steps=(1,)), scratch / "one")
    job = checked.job(single_process=False, keep_steps=(1,))
    launch.join(checked.settings)
    shared = collectives.on_first_rank(lambda: scratch)
    _train(job, shared / "all")
    results = collectives.on_first_rank(lambda: _compare_layouts(checked, shared / "all", shared / "one"))
    launch.leave()
    return results


def _compare_layouts(checked: CheckedJob, on_ranks: Path, in_one_process: Path) -> list[CheckResult]:
    got, got_update = _outcome(checked, on_ranks)
    want, wanted_update = _outcome(checked, in_one_process)
    where = f"on {collectives.ranks()} ranks, and in one process"
    return [
        compared("layout", got, want, f"losses and gradients {where}"),
        measured("layout update", distance(got_update, wanted_update), f"the change of the weights {where}", UPDATES),
    ]


def _outcome(checked: CheckedJob, run: Path) -> tuple[dict[str, Tensor], Tensor]:
    """A run's losses and gradients by name, and the first step's change of the weights as one vector."""
    metrics = read_metrics(run)
    figures = {f"loss {line['step']}": torch.tensor(line["loss"]) for line in metrics}
    figures["gradient norm"] = torch.tensor(metrics[0]["grad_norm"])
    # After one step the optimizer's state is the gradient, which a checkpoint so gives whole under any layout.
    state = _checkpoint(run, 1)
    for key, tensor in state.items():
        if key.startswith("optimizer/"):
            name, _, slot = key.removeprefix("optimizer/").rpartition("/")
            figures[f"{slot}/{name}"] = tensor
    updates = []
    for key in sorted(state):
        if key.startswith("model/"):
            name = key.removeprefix("model/")
            update = state[key]
            if name in checked.weights:
                update = update - checked.weights[name]()
            updates.append(update.flatten())
    return figures, torch.cat(updates)


def _train(job: Job, out: Path) -> None:
    with quiet():
        loop.train(job, out)


def _checkpoint(run: Path, step: int) -> dict[str, Tensor]:
    return {name: read() for name, read in read_shards(Checkpoints(run / "checkpoints").path(step)).items()}
