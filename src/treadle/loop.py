"""The training loop. There is one, and it knows a job only through its interfaces."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from treadle import collectives
from treadle.errors import RunFailed, TreadleError, notice
from treadle.job import Job
from treadle.models.folder import ModelFiles, describe_model, write_model
from treadle.ops.profiling import profile_range
from treadle.parallel.signals import SignalFlags
from treadle.run.checkpoints import Checkpoints
from treadle.run.finding import checkpoint_weights
from treadle.run.folder import RunFolder
from treadle.run.monitor import Monitor
from treadle.run.profiler import Profiler
from treadle.run.progress import Progress, main_result
from treadle.step import Trainer
from treadle.storage.hub import push


def train(job: Job, out: Path) -> dict[str, Any]:
    """Start or resume the job in the run folder `out`, and return its summary."""
    folder = RunFolder(out, job)
    folder.check_together()
    if (summary := collectives.on_first_rank(folder.finished)) is not None:
        notice(f"{out} has already finished.")
        return summary
    trainer = Trainer(job)  # before the folder is touched, as it can still refuse
    with folder.claimed(), SignalFlags() as requests:
        return Run(job, trainer, folder).go(requests)


class Run:
    def __init__(self, job: Job, trainer: Trainer, folder: RunFolder) -> None:
        self.job, self.settings, self.trainer, self.folder = job, job.settings, trainer, folder
        self.checkpoints = Checkpoints(folder.checkpoints, background=job.settings.async_save)
        self.progress = Progress(train_seconds=job.setup_seconds)
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()
        if (stored := self.checkpoints.restore(trainer.state())) is not None:
            self.progress = Progress(**stored)
            self.saved_step = self.progress.step
            trainer.optimizer.updates = self.progress.updates
            trainer.optimizer.publish()
            notice(f"Resuming after step {self.progress.step}.")
        self.monitor = Monitor(job, trainer.layout.device, folder.path, self.progress, resumed=stored is not None)

    def go(self, requests: SignalFlags) -> dict[str, Any]:
        job, settings, progress = self.job, self.settings, self.progress
        interrupted = False
        with self.monitor, Profiler(settings.profile, self.folder.path, job.steps) as profiler:
            if self.saved_step is None and (job.evaluate_first or settings.tracks_best):
                self.evaluate()
            while not (self.finished() or interrupted or progress.step >= (settings.stop_after or job.steps)):
                profiler.before(progress.step)
                self.step()
                with profile_range("hooks"):
                    if self.evaluation_due():
                        self.evaluate()
                    overdue = 0 < settings.save_minutes * 60 < time.monotonic() - self.saved_at
                    interrupted, asked_to_save = requests.agreed(save=overdue)
                    if asked_to_save or self.save_due():
                        self.save()
            self.save()
            self.checkpoints.wait()
        if self.finished() or not interrupted:  # whoever sent a signal is waiting, and the checkpoint is enough
            self.export()
        status = "done" if self.finished() else "interrupted" if interrupted else "stopped"
        return self.folder.write_summary(status, progress, self.trainer.layout.device)

    def finished(self) -> bool:
        patience = self.settings.patience
        return self.progress.step >= self.job.steps or (patience is not None and self.progress.since_best >= patience)

    def step(self) -> None:
        progress = self.progress
        done = self.trainer.step(progress.step)
        progress.bad_steps_in_a_row = 0 if done.finite else progress.bad_steps_in_a_row + 1
        if progress.bad_steps_in_a_row > self.settings.skip_bad_steps:
            self.checkpoints.wait()
            self.folder.write_summary("failed", progress, self.trainer.layout.device)
            kept = "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is kept"
            raise RunFailed(
                f"Step {progress.step + 1} is not finite (loss {done.loss}, gradient norm {done.grad_norm}), so it "
                f"changed nothing. {kept}. Lower --optim.lr, or let such steps pass with --skip-bad-steps N."
            )
        progress.step += 1
        progress.updates = self.trainer.optimizer.updates
        self.monitor.step(done)

    def evaluation_due(self) -> bool:
        step, every = self.progress.step, self.settings.eval_every
        after_epoch = every > 0 and self.job.evaluate_first and self.job.stream.ends_epoch(step - 1)
        return step == self.job.steps or _is_multiple(step, every) or after_epoch

    def evaluate(self) -> None:
        results = self.trainer.evaluate(self.progress.step)
        if not results:
            return
        self.monitor.evaluation(results)
        if self.progress.note_evaluation(results) and self.settings.tracks_best:
            self.save()
            self.export()

    def save_due(self) -> bool:
        return _is_multiple(self.progress.step, self.settings.save_every) or self.kept_for_good(self.progress.step)

    def kept_for_good(self, step: int) -> bool:
        s = self.settings
        best = s.tracks_best and step == self.progress.best_step
        return best or step in s.keep_steps or _is_multiple(step, s.keep_every)

    def save(self) -> None:
        step = self.progress.step
        if step == self.saved_step:
            return
        self.trainer.optimizer.clear_gradients()  # their memory is of more use to the writer
        self.checkpoints.wait()
        steps = [*collectives.on_first_rank(self.checkpoints.steps), step]
        keep = [*steps[-self.settings.keep_last :], *filter(self.kept_for_good, steps)]
        describe = partial(describe_model, stored=self.stored(step))
        self.checkpoints.save(step, self.trainer.state(), asdict(self.progress), describe, keep)
        self.saved_step, self.saved_at = step, time.monotonic()
        if self.settings.push_to:
            self.export()
            collectives.on_first_rank(self.push)

    def stored(self, step: int) -> ModelFiles:
        job, results = self.job, {"first_loss": self.progress.first_results, "best_loss": self.progress.best_results}
        losses = {name: main_result(found).get("loss") for name, found in results.items() if found}
        return ModelFiles(job.model, job.weights, job.tokenizer, {**job.inference_defaults, "step": step, **losses})

    def export(self) -> None:
        """model/ is made from a checkpoint, a tensor at a time, so it is the same under every layout."""
        self.checkpoints.wait()
        best = self.progress.best_step
        step = best if self.settings.tracks_best and best is not None else self.progress.step

        def write() -> None:
            weights = self.job.weights | checkpoint_weights(self.checkpoints.path(step))
            write_model(self.folder.path / "model", replace(self.stored(step), weights=weights))

        collectives.on_first_rank(write)

    def push(self) -> None:
        try:
            push(self.folder.path / "model", str(self.settings.push_to))
        except TreadleError as error:
            notice(f"{error} Training goes on.")


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
