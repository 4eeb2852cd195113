"""The start of a branch: checking that it can go on from its parent, saying what it changes, and loading the state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from treadle import collectives
from treadle.errors import InputError, SettingsError, notice
from treadle.job import Job
from treadle.models.decoder.pt_import import read_pt_training
from treadle.optim.schedule import ResolvedSchedule, rate_factor
from treadle.run.checkpoint_tensors import load_shards, stored_shapes
from treadle.run.checkpoints import MANIFEST, PROGRESS, Checkpoints, damage, damage_on_any_rank
from treadle.run.own_code import with_code_fingerprint
from treadle.run.progress import Progress
from treadle.run.record import BY_CONTENT, definition, differences
from treadle.settings.fork import Fork
from treadle.settings.optim import ScheduleSettings
from treadle.settings.values import changed
from treadle.storage.fingerprints import digest
from treadle.storage.remote import Folder, exists, get_json, locate_folder

FORK = "fork"
"""The name of the fingerprint by which a branch is tied to its parent's state."""
_SAME_LOSSES = ("optim.", "schedule.", "steps", "skip_")
"""If a branch changes only settings that begin so, --skip-spikes still compares its steps with the parent's last."""


def with_fork(job: Job) -> Job:
    """The job of a branch, checked, with its parent among the fingerprints."""
    fork = Fork.of(job.settings)
    if fork is None:
        return job
    if job.steps < fork.step or (job.steps == fork.step and _changes(job, fork)):
        raise SettingsError(
            f"The branch begins after step {fork.step:,}, and would end at step {job.steps:,}. Its length counts from "
            "the start of its parent: give a larger --steps, --epochs or --tokens, or an earlier checkpoint."
        )
    if job.settings.stop_after is not None and job.settings.stop_after < fork.step:
        raise SettingsError(f"--stop-after counts from the parent's start. Give a step after {fork.step:,}.")
    for key in ("tokenizer", "init", "base"):
        before, now = fork.definition.get(key + BY_CONTENT), job.fingerprints.get(key)
        if before is not None and before != now and job.settings.has_data:
            raise SettingsError(
                f"The {key} is not that of {fork.run}, whose weights depend on it. "
                f"Give the same, or start a new run from the weights alone with --init {fork.run}."
            )
    labels = list(getattr(job.model, "labels", ()))
    if labels and fork.labels and labels != fork.labels and job.settings.has_data:
        raise SettingsError(
            f"The data has the labels {labels}, and the head of {fork.run} is trained on {fork.labels}. "
            f"Give data with those, or train a new head with --init {fork.run}."
        )
    return replace(job, fingerprints={**job.fingerprints, FORK: digest(fork.content, fork.step)})


def _changes(job: Job, fork: Fork) -> list[str]:
    """A line for each thing in which the branch is defined otherwise than its parent."""
    if not fork.definition:
        return []
    before, now = dict(fork.definition), definition(with_code_fingerprint(job))
    for values in (before, now):
        values.pop(FORK + BY_CONTENT, None)
    return differences(before, now)


def parent_record(job: Job) -> dict[str, Any] | None:
    """What record.json says of the parent."""
    fork = Fork.of(job.settings)
    if fork is None:
        return None
    changes = [line.strip() for line in _changes(job, fork)]
    return {"run": fork.run, "checkpoint": fork.checkpoint, "step": fork.step, "changes": changes}


def load_parent(job: Job, state: Mapping[str, Tensor], own: Checkpoints) -> Progress | None:
    """On all ranks. Fills `state` and returns the progress, if the job is a branch that has not yet saved."""
    fork = Fork.of(job.settings)
    if fork is None:
        return None
    has_saved = any(step >= fork.step for step in collectives.on_first_rank(own.steps))
    if has_saved:
        return None
    if fork.run is None:
        progress = _load_pt_file(Path(fork.checkpoint), state)
    else:
        progress = _load_checkpoint(locate_folder(fork.checkpoint), state)
    _announce(job, fork)
    return _inherited(progress, job, fork)


def _load_checkpoint(checkpoint: Folder, state: Mapping[str, Tensor]) -> Progress:
    if not collectives.on_first_rank(partial(exists, checkpoint / MANIFEST)):
        raise InputError(f"{checkpoint} has gone before the branch could save. Branch again, into a new --out.")
    problem = damage_on_any_rank(checkpoint)
    if problem is not None:
        raise InputError(f"{problem} Give --from another checkpoint.")
    shapes = collectives.on_first_rank(partial(stored_shapes, checkpoint))
    wanted: dict[str, list[int]] = {}
    for of_one_rank in collectives.gather({name: list(tensor.shape) for name, tensor in state.items()}):
        wanted |= of_one_rank
    _check_same_tensors(checkpoint, shapes, wanted)
    load_shards(checkpoint, {name: tensor for name, tensor in state.items() if name in shapes})
    for name, tensor in state.items():
        if name not in shapes:  # a moving average that begins here
            collectives.local(tensor).copy_(collectives.local(state[name.replace("ema/", "model/", 1)]))
    return Progress(**collectives.on_first_rank(partial(get_json, checkpoint / PROGRESS)))


def _check_same_tensors(checkpoint: Folder, stored: dict[str, list[int]], wanted: dict[str, list[int]]) -> None:
    for name in stored | wanted:
        if stored.get(name) == wanted.get(name) or name.startswith("ema/"):
            continue
        advice = "Leave out the flags that change the model or the optimizer, or take only the weights with --init."
        if "embed_positions" in name:
            advice = "Learned positions cannot grow, so keep --seq-len within them."
        raise SettingsError(
            f"The branch cannot go on from {checkpoint}: the shape of {name} is {stored.get(name, 'absent')} there, "
            f"and {wanted.get(name, 'absent')} here. {advice}"
        )


def _load_pt_file(file: Path, state: Mapping[str, Tensor]) -> Progress:
    """The weights are in place already, as the file is also the run's --init."""
    training = read_pt_training(file)
    for name, tensor in state.items():
        if name.startswith("optimizer/"):
            rows = collectives.local_rows(tensor)
            values = training.state[name.removeprefix("optimizer/")]()
            collectives.local(tensor).copy_(values[rows.start : rows.stop])
    return Progress(step=training.steps, updates=training.updates)


def _announce(job: Job, fork: Fork) -> None:
    source = fork.run or fork.checkpoint
    changes = _changes(job, fork)
    if changes:
        notice(f"Branching from {source} after step {fork.step:,}, with these changes:\n" + "\n".join(changes))
    elif fork.definition:
        notice(f"Branching from {source} after step {fork.step:,}, with nothing changed.")
    else:
        notice(f"Branching from {source} after step {fork.step:,}.")
    if job.steps == fork.step:
        notice("No step is left to take. To train further, give a larger --steps.")
    elif fork.definition:
        before = _parents_rate(fork)
        now = job.optimizer.lr * job.optimizer.factor(fork.step)
        if abs(now - before) > 0.05 * before:
            notice(f"At the fork the learning rate goes from {before:.3g} to {now:.3g}.")


def _parents_rate(fork: Fork) -> float:
    """The learning rate that the parent would have had at the step after the fork."""
    values = fork.definition
    section = {key.removeprefix("schedule."): value for key, value in values.items() if key.startswith("schedule.")}
    schedule = cast(ResolvedSchedule, changed(ScheduleSettings(), section))
    return values["optim.lr"] * rate_factor(schedule, values["steps"], fork.step)


def _inherited(progress: Progress, job: Job, fork: Fork) -> Progress:
    """The parent's progress, as the branch starts with it. One that changes something forgets the evaluations."""
    progress = replace(progress, kept_steps=[], bad_steps_in_a_row=0)
    changes = _changes(job, fork)
    if not all(line.strip().startswith(_SAME_LOSSES) for line in changes):
        progress = replace(progress, recent_losses=[], recent_norms=[], first_results=None)
    is_judged_anew = bool(changes) or not fork.is_judged_alike
    if is_judged_anew:
        progress = replace(progress, results=None, evaluated_step=None)
    if is_judged_anew or not collectives.on_first_rank(partial(_has_best, progress, fork)):
        progress = replace(progress, best_results=None, best_step=None, since_best=0)
    return progress


def _best_checkpoint(progress: Progress, fork: Fork) -> Folder:
    return locate_folder(fork.checkpoint).parent / f"step-{progress.best_step}"


def _has_best(progress: Progress, fork: Fork) -> bool:
    return progress.best_step == fork.step or damage(_best_checkpoint(progress, fork)) is None


def copy_parents_best(job: Job, progress: Progress, own: Checkpoints) -> None:
    """A branch that changes nothing ships what its parent would, which may be a step before the fork."""
    fork = Fork.of(job.settings)
    if fork is not None and progress.best_step not in (None, fork.step):
        collectives.on_first_rank(partial(own.copy_in, _best_checkpoint(progress, fork)))
