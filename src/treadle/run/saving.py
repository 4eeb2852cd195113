"""When a run saves, and which checkpoints it keeps."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from torch import Tensor

from treadle import collectives
from treadle.errors import RunFailed
from treadle.job import Job
from treadle.models.finite import is_finite
from treadle.models.folder import ModelFiles, describe_model
from treadle.run.best import keeps_best, main_result
from treadle.run.checkpoints import Checkpoints
from treadle.run.progress import Progress


class NotFinite(RunFailed):
    """Training has diverged. All ranks raise it together."""


class Saver:
    def __init__(
        self,
        job: Job,
        checkpoints: Checkpoints,
        progress: Progress,
        state: Callable[[], dict[str, Tensor]],
        check_held: Callable[[], None],
    ) -> None:
        self.job = job
        self.settings = job.settings
        self.checkpoints = checkpoints
        self.progress = progress
        self.state = state
        self.check_held = check_held
        self.keeps_best = keeps_best(job)
        self.saved_step = max(collectives.on_first_rank(checkpoints.steps), default=None)
        self.saved_at = time.monotonic()

    def due(self) -> bool:
        """By the step."""
        step = self.progress.step
        return is_multiple(step, self.settings.save_every) or self._asked_to_keep(step)

    def overdue(self) -> bool:
        """By the clock, which each rank reads for itself."""
        minutes = self.settings.save_minutes
        return minutes > 0 and time.monotonic() - self.saved_at > minutes * 60

    def save(self, prune: bool = True) -> None:
        """Save this step, unless that is done, and then delete the checkpoints that need no longer be kept."""
        step = self.progress.step
        if step == self.saved_step:
            return
        self.job.optimizer.clear_gradients()  # their memory is of more use to the writer
        self.checkpoints.wait()
        self._check_finite()
        if self.settings.save:
            collectives.on_first_rank(self.check_held)
            keep = self._steps_to_keep()
            describe = partial(describe_model, files=model_files(self.job, self.progress, step))
            self.checkpoints.save(step, self.state(), asdict(self.progress), describe, keep if prune else None)
            self.saved_step = step
        self.saved_at = time.monotonic()

    def what_is_kept(self) -> str:
        return "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is kept"

    def _check_finite(self) -> None:
        """A finite gradient can still give an update that is not."""
        optimizer = self.job.optimizer
        tensors = [*optimizer.masters.values(), *optimizer.slots.values()]
        sound = all(is_finite(collectives.local(tensor)) for tensor in tensors)
        if not all(collectives.gather(sound)):
            raise NotFinite(
                f"After step {self.progress.step} the weights are not finite, so they were not saved. "
                f"{self.what_is_kept()}. Lower --optim.lr, and check the other --optim settings."
            )

    def _steps_to_keep(self) -> list[int]:
        progress = self.progress
        steps = [*collectives.on_first_rank(self.checkpoints.steps), progress.step]
        # The marks are saved with the checkpoint, so they outlast the flags that made them.
        progress.kept_steps = [step for step in steps if step in progress.kept_steps or self._asked_to_keep(step)]
        keep = [*steps[-self.settings.keep_last :], *progress.kept_steps]
        if self.keeps_best and progress.best_step is not None:
            keep.append(progress.best_step)
        return keep

    def _asked_to_keep(self, step: int) -> bool:
        return step in self.settings.keep_steps or is_multiple(step, self.settings.keep_every)


def model_files(job: Job, progress: Progress, step: int) -> ModelFiles:
    """The description of the job's model at a step. Its weights are the starting ones."""
    defaults = {**job.inference_defaults, "step": step}
    for key, results in (("first_loss", progress.first_results), ("best_loss", progress.best_results)):
        if results:
            defaults[key] = main_result(results).get("loss")
    return ModelFiles(job.model, job.weights, job.tokenizer, defaults)


def is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
