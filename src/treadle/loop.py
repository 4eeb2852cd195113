"""The training loop: step, evaluate, save. There is one, and it knows a job only through its interfaces."""

import time
from dataclasses import asdict, replace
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
from treadle.run.step_result import StepResult
from treadle.step import Trainer
from treadle.storage.hub import push


def train(job: Job, out: Path) -> dict[str, Any]:
    """Start or resume the job in the run folder `out`, and return its summary."""
    folder = RunFolder(out, job)
    folder.check_together()
    summary = collectives.on_first_rank(folder.finished)
    if summary is not None:
        notice(f"{out} has already finished.")
        return summary
    trainer = Trainer(job)  # before the folder is touched, as it can still refuse
    with folder.claimed(), SignalFlags() as signals:
        return Run(job, trainer, folder).train(signals)


class Run:
    def __init__(self, job: Job, trainer: Trainer, folder: RunFolder) -> None:
        self.job = job
        self.settings = job.settings
        self.trainer = trainer
        self.folder = folder
        self.checkpoints = Checkpoints(folder.checkpoints, background=job.settings.async_save)
        self.progress = Progress(train_seconds=job.setup_seconds)
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()
        self.resumed = self.restore()
        self.monitor = Monitor(job, trainer.layout.device, folder.path, self.progress, self.resumed)

    def restore(self) -> bool:
        """Load the newest checkpoint, if there is one."""
        progress = self.checkpoints.restore(self.trainer.state())
        if progress is None:
            return False
        self.progress = Progress(**progress)
        self.saved_step = self.progress.step
        self.trainer.optimizer.updates = self.progress.updates
        self.trainer.optimizer.publish()
        notice(f"Resuming after step {self.progress.step}.")
        return True

    def train(self, signals: SignalFlags) -> dict[str, Any]:
        last_step = self.settings.stop_after or self.job.steps
        interrupted = False
        with self.monitor, Profiler(self.settings.profile, self.folder.path, self.job.steps) as profiler:
            if not self.resumed and (self.job.evaluate_first or self.settings.tracks_best):
                self.evaluate()
            while self.progress.step < last_step and not self.finished() and not interrupted:
                profiler.before(self.progress.step)
                self.step()
                with profile_range("hooks"):
                    if self.evaluation_due():
                        self.evaluate()
                    interrupted, asked_to_save = signals.agreed(save=self.save_overdue())
                    if asked_to_save or self.save_due():
                        self.save()
            self.save()
            self.checkpoints.wait()

        if self.finished():
            status = "done"
        elif interrupted:
            status = "interrupted"
        else:
            status = "stopped"
        if status != "interrupted":  # whoever sent a signal is waiting, and the checkpoint is enough
            self.export()
        return self.write_summary(status)

    def finished(self) -> bool:
        patience = self.settings.patience
        out_of_patience = patience is not None and self.progress.since_best >= patience
        return self.progress.step >= self.job.steps or out_of_patience

    def step(self) -> None:
        progress = self.progress
        result = self.trainer.step(progress.step)
        if result.finite:
            progress.bad_steps_in_a_row = 0
        else:
            progress.bad_steps_in_a_row += 1
        if progress.bad_steps_in_a_row > self.settings.skip_bad_steps:
            self.fail(result)
        progress.step += 1
        progress.updates = self.trainer.optimizer.updates
        self.monitor.step(result)

    def fail(self, result: StepResult) -> None:
        self.checkpoints.wait()
        self.write_summary("failed")
        kept = "There is no checkpoint" if self.saved_step is None else f"Step {self.saved_step} is kept"
        raise RunFailed(
            f"Step {self.progress.step + 1} is not finite (loss {result.loss}, gradient norm {result.grad_norm}), so "
            f"it changed nothing. {kept}. Lower --optim.lr, or let such steps pass with --skip-bad-steps N."
        )

    def write_summary(self, status: str) -> dict[str, Any]:
        return self.folder.write_summary(status, self.progress, self.trainer.layout.device)

    def evaluation_due(self) -> bool:
        step, every = self.progress.step, self.settings.eval_every
        after_epoch = every > 0 and self.job.evaluate_first and self.job.stream.ends_epoch(step - 1)
        return step == self.job.steps or _is_multiple(step, every) or after_epoch

    def evaluate(self) -> None:
        results = self.trainer.evaluate(self.progress.step)
        if not results:
            return
        self.monitor.evaluation(results)
        is_best = self.progress.note_evaluation(results)
        if is_best and self.settings.tracks_best:
            self.save()
            self.export()

    def save_due(self) -> bool:
        return _is_multiple(self.progress.step, self.settings.save_every) or self.kept_for_good(self.progress.step)

    def save_overdue(self) -> bool:
        """By the clock, which each rank reads for itself."""
        minutes = self.settings.save_minutes
        return minutes > 0 and time.monotonic() - self.saved_at > minutes * 60

    def kept_for_good(self, step: int) -> bool:
        if self.settings.tracks_best and step == self.progress.best_step:
            return True
        return step in self.settings.keep_steps or _is_multiple(step, self.settings.keep_every)

    def save(self) -> None:
        step = self.progress.step
        if step == self.saved_step:
            return
        self.trainer.optimizer.clear_gradients()  # their memory is of more use to the writer
        self.checkpoints.wait()
        steps = [*collectives.on_first_rank(self.checkpoints.steps), step]
        keep = [*steps[-self.settings.keep_last :], *filter(self.kept_for_good, steps)]
        files = self.model_files(step)
        self.checkpoints.save(
            step, self.trainer.state(), asdict(self.progress), lambda folder: describe_model(folder, files), keep
        )
        self.saved_step = step
        self.saved_at = time.monotonic()
        if self.settings.push_to:
            self.export()
            collectives.on_first_rank(self.push)

    def model_files(self, step: int) -> ModelFiles:
        defaults = {**self.job.inference_defaults, "step": step}
        for key, results in (("first_loss", self.progress.first_results), ("best_loss", self.progress.best_results)):
            if results:
                defaults[key] = main_result(results).get("loss")
        return ModelFiles(self.job.model, self.job.weights, self.job.tokenizer, defaults)

    def export(self) -> None:
        """model/ is made from a checkpoint, a tensor at a time, so it is the same under every layout."""
        self.checkpoints.wait()
        step = self.progress.step
        if self.settings.tracks_best and self.progress.best_step is not None:
            step = self.progress.best_step

        def write() -> None:
            weights = self.job.weights | checkpoint_weights(self.checkpoints.path(step))
            write_model(self.folder.path / "model", replace(self.model_files(step), weights=weights))

        collectives.on_first_rank(write)

    def push(self) -> None:
        try:
            push(self.folder.path / "model", str(self.settings.push_to))
        except TreadleError as error:
            notice(f"{error} Training goes on.")


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
