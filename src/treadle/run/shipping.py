"""The model that a run ships in model/: the very weights that were evaluated, read from a verified checkpoint."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from treadle import collectives
from treadle.errors import RunFailed, notice
from treadle.job import Job
from treadle.models.finite import refusing_non_finite
from treadle.models.folder import ModelFiles, write_model
from treadle.models.weights import LazyStateDict
from treadle.run.best import Results, has_overfitted, keeps_best, main_result, metric_of
from treadle.run.checkpoints import PROGRESS, Checkpoints, damage_on_any_rank
from treadle.run.finding import checkpoint_weights
from treadle.run.model_card import model_card
from treadle.run.progress import Progress
from treadle.run.record import MODEL
from treadle.run.saving import NotFinite, model_files
from treadle.storage.pushing import push
from treadle.storage.remote import get_json


@dataclass(frozen=True)
class Candidate:
    """A step whose weights could become the run's model."""

    step: int
    results: Results | None
    """The evaluations of this very step, if there were any."""


def ships_ema(job: Job) -> bool:
    return job.settings.ema is not None and job.settings.eval_weights == "ema"


def ship(job: Job, checkpoints: Checkpoints, progress: Progress, last: Candidate, run: Path) -> Candidate:
    """Write model/, and return what it holds. All ranks call it, after saving the `last` step."""
    checkpoints.wait()
    chosen = _choose(job, last, Candidate(progress.best_step or 0, progress.best_results))
    loss = main_result(chosen.results).get("loss")
    if loss is not None and not math.isfinite(loss):
        raise NotFinite(f"The held-out loss after step {chosen.step} is {loss}, so no model ships. Lower --optim.lr.")
    if not job.settings.save:
        return chosen
    problem = damage_on_any_rank(checkpoints.path(chosen.step))
    if problem is not None:
        if chosen.step == last.step:
            raise RunFailed(f"{problem} Check the disk, and run the same command again.")
        chosen = _choose(job, last, _best_sound(job, checkpoints, last))
        notice(f"{problem} Of the sound ones, step {chosen.step} ships in its place.")
    collectives.on_first_rank(partial(_write, job, checkpoints, progress, chosen.step, run / MODEL))
    return chosen


def push_model(job: Job, run: Path, step: int | None, figures: dict[str, Any]) -> None:
    """Upload model/ if --push-to asks for that. `step` and `figures` are those of its weights."""
    repository = job.settings.push_to
    if repository:
        tag = f"step-{step}" if job.settings.push_every else None
        folder = run / MODEL
        collectives.on_first_rank(lambda: push(folder, repository, model_card(folder, run, step, figures), tag))


def unsaved_model(job: Job, summary: dict[str, Any]) -> ModelFiles | None:
    """Under --no-save: the model in memory, if it is whole on this rank and is the one that the summary describes."""
    if job.settings.layout.degree > 1 or summary["model"] != {"step": summary["steps"], "weights": "live"}:
        return None
    weights: LazyStateDict = {name: master.detach for name, master in job.optimizer.masters.items()}
    return ModelFiles(job.model.float(), weights, job.tokenizer, job.inference_defaults)


def _choose(job: Job, last: Candidate, best: Candidate) -> Candidate:
    """Under --keep-best, the better of the two. By default the last, unless it has clearly overfitted."""
    if best.results is None or not keeps_best(job):
        return last
    metric = metric_of(job.settings)
    if job.settings.ships_best:
        return last if metric.cost(last.results) < metric.cost(best.results) else best
    overfitted = last.results is not None and has_overfitted(metric, last.results, best.results)
    return best if overfitted else last


def _best_sound(job: Job, checkpoints: Checkpoints, last: Candidate) -> Candidate:
    """Among the checkpoints that hold figures of their own step."""
    candidates = []
    for step in collectives.on_first_rank(checkpoints.steps):
        if damage_on_any_rank(checkpoints.path(step)) is not None:
            continue
        if step == last.step:
            candidates.append(last)
            continue
        stored = Progress(**collectives.on_first_rank(partial(get_json, checkpoints.path(step) / PROGRESS)))
        if stored.current_results is not None:
            candidates.append(Candidate(step, stored.current_results))
    if last not in candidates:
        raise RunFailed(f"{checkpoints.path(last.step)} is damaged. Check the disk, and run the same command again.")
    metric = metric_of(job.settings)
    return min(candidates, key=lambda candidate: metric.cost(candidate.results))


def _write(job: Job, checkpoints: Checkpoints, progress: Progress, step: int, folder: Path) -> None:
    """From a checkpoint, a tensor at a time, so it is the same under every layout."""
    checkpoint = checkpoints.path(step)
    trained = checkpoint_weights(checkpoint, ema=ships_ema(job))
    weights = job.weights | refusing_non_finite(job.model, trained, checkpoint)
    write_model(folder, replace(model_files(job, progress, step), weights=weights))
