"""What one step of a run read. The stream is a pure function, so building the job again gives the same rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.recipes.rebuilding import build_again, run_of
from treadle.settings.compute import Compute
from treadle.settings.fork import Fork


def rows_of_step(name: str | Path, step: int, trust_remote_code: bool = False) -> Iterator[dict[str, Any]]:
    """For each row: its source and place, its ids, and its text if the run has a tokenizer. Steps count from 1."""
    run = run_of(name)
    if run is None:
        raise SettingsError(f"--step shows a step of a run, and {name} is not a run folder. Give the --out of one.")
    job = build_again(run, Compute(device="cpu"), trust_remote_code, "batches")
    fork = Fork.of(job.settings)
    if fork is not None and step <= fork.step:
        raise SettingsError(
            f"{run} begins after step {fork.step:,}. For step {step:,}, give its parent: {fork.run or fork.checkpoint}."
        )
    if step > job.steps:
        raise SettingsError(f"--step is {step:,}, and {run} has {job.steps:,} steps. Give one of those.")
    for number, origin in enumerate(job.stream.origins(step - 1)):
        batch = job.stream.rows(step - 1, number, number + 1)
        yield {"step": step, "index": number, **origin, **_contents(job, batch)}


def _contents(job: Job, batch: Batch) -> dict[str, Any]:
    """One row of a stream can be several of a batch, which may continue a shared context."""
    ids = batch.tokens[batch.real].tolist()
    if batch.prefix is not None:
        ids = batch.prefix.tokens[batch.prefix.real].tolist() + ids
    contents = {"targets": int(batch.weights.count_nonzero()), "input_ids": ids}
    if job.tokenizer is not None:
        contents["text"] = job.tokenizer.decode(ids, specials=True)
    return contents
