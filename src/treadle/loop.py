"""The training loop: step, evaluate, save. There is one, and it knows a job only through its interfaces."""

from functools import partial
from pathlib import Path
from typing import Any

from treadle import collectives
from treadle.errors import Interrupted, TreadleError, notice
from treadle.job import Job
from treadle.ops.profiling import profile_range
from treadle.parallel.idling import idling_advice
from treadle.parallel.signals import SignalFlags
from treadle.run import spikes
from treadle.run.best import Results, early_evaluations, main_result, metric_of
from treadle.run.checkpoints import Checkpoints
from treadle.run.folder import RunFolder
from treadle.run.forking import copy_parents_best, load_parent
from treadle.run.model_card import model_card
from treadle.run.monitor import Monitor
from treadle.run.profiler import Profiler
from treadle.run.progress import Progress
from treadle.run.record import RECORD
from treadle.run.resuming import check_judged_alike
from treadle.run.saving import NotFinite, Saver, is_multiple
from treadle.run.shipping import MODEL, Candidate, ship
from treadle.run.step_result import StepResult
from treadle.run.summary import make_summary
from treadle.step import Trainer
from treadle.storage.pushing import push


def train(job: Job, out: Path) -> dict[str, Any]:
    """Start or resume the job in the run folder `out`, and return its summary. A signal raises `Interrupted`."""
    folder = RunFolder(out, job)
    folder.check_together()
    collectives.on_first_rank(lambda: check_judged_alike(job, out))
    summary = collectives.on_first_rank(folder.finished)
    if summary is None:
        trainer = Trainer(job)  # before the folder is touched, as it can still refuse
        at_fork = load_parent(folder.job, trainer.state(), Checkpoints(folder.checkpoints))
        if at_fork is not None:
            trainer.go_on_from(at_fork)
        first_results = evaluate_ahead(trainer, out, at_fork or Progress())
        with folder.claimed(), SignalFlags() as signals:
            summary = Run(job, trainer, folder, signals, first_results, at_fork).train()
    else:
        notice(f"{out} has already finished.")
    # Also of a finished run, whose last push may have failed.
    step = (summary.get("model") or {}).get("step", summary["steps"])
    push_model(job, out, step, summary.get("eval") or {})
    return summary


def evaluate_ahead(trainer: Trainer, out: Path, progress: Progress) -> Results | None:
    """A new run's first evaluation, if that can refuse it: for a misspelt --best, or a reward that fails."""
    job = trainer.job
    can_refuse = bool(job.tasks) or job.settings.best is not None
    if not can_refuse or collectives.on_first_rank((out / RECORD).exists):
        return None
    if job.tasks:
        notice("Scoring the tasks with the starting weights.")
    results = trainer.evaluate(progress.step)
    metric_of(job.settings).check(results)
    return results


class Run:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        folder: RunFolder,
        signals: SignalFlags,
        first_results: Results | None,
        at_fork: Progress | None,
    ) -> None:
        """`at_fork` is the progress of a branch that begins now. The trainer then holds its parent's state."""
        self.job = job
        self.at_fork = at_fork
        self.first_results = first_results
        self.settings = job.settings
        self.trainer = trainer
        self.folder = folder
        self.out = folder.path
        self.signals = signals
        self.checkpoints = Checkpoints(folder.checkpoints, background=job.settings.async_save)
        self.progress = at_fork or Progress(train_seconds=trainer.setup_seconds)
        self.resumed = at_fork is None and self.restore()
        self.saver = Saver(job, self.checkpoints, self.progress, trainer.state, folder.check_still_held)
        self.monitor = Monitor(job, trainer.layout.device, self.out, self.progress, self.resumed)
        self.early_evaluations = early_evaluations(job)
        self.shipped: Candidate | None = None

    def restore(self) -> bool:
        """Load the newest checkpoint, if there is one."""
        progress = self.checkpoints.restore(self.trainer.state())
        if progress is None:
            return False
        self.progress = Progress(**progress)
        self.trainer.go_on_from(self.progress)
        notice(f"Resuming after step {self.progress.step}.")
        return True

    def train(self) -> dict[str, Any]:
        with self.monitor:
            notice(f"Kernels: {self.trainer.layout.execution.describe()}.")
            self.record_execution()
            self.trainer.on_fallback = self.record_execution
            advice = idling_advice(self.job, self.trainer.layout.grid)
            if advice is not None:
                notice(advice)
            try:
                self.take_steps()
                status = self.conclude()
            except NotFinite:
                self.write_summary("failed")
                raise
            summary = self.write_summary(status)
            self.signals.agree()  # one may have come since the last step
            if self.signals.stopped_by is not None:
                notice(f"Interrupted after step {self.progress.step}. {self.saver.what_is_kept()}.")
                raise Interrupted(self.signals.stopped_by)
        return summary

    def take_steps(self) -> None:
        last_step = self.settings.stop_after or self.job.steps
        with Profiler(self.settings.profile, self.out, self.job.steps) as profiler:
            if not self.resumed:
                self.begin()
            while self.progress.step < last_step and not self.finished() and self.signals.stopped_by is None:
                profiler.before(self.progress.step)
                self.step()
                with profile_range("hooks"):
                    if self.evaluation_due():
                        self.evaluate()
                    asked_to_save = self.signals.agree(save=self.saver.overdue())
                    push_due = is_multiple(self.progress.step, self.settings.push_every)
                    if asked_to_save or push_due or self.saver.due():
                        self.saver.save()
                    if push_due:
                        self.push_so_far()
            self.saver.save()
            self.checkpoints.wait()

    def begin(self) -> None:
        wants_first_results = self.job.evaluate_first or self.job.tasks or self.settings.ships_best
        if wants_first_results and self.progress.results is None:
            self.evaluate(self.first_results)
        if self.at_fork is not None:
            if self.saver.keeps_best and self.settings.save:
                copy_parents_best(self.job, self.progress, self.checkpoints)
            self.saver.save()  # from here on the branch does not need its parent

    def finished(self) -> bool:
        patience = self.settings.patience
        out_of_patience = patience is not None and self.progress.since_best >= patience
        return self.progress.step >= self.job.steps or out_of_patience

    def step(self) -> None:
        progress = self.progress
        result = self.trainer.step(progress.step, partial(spikes.reason_to_skip, self.job, progress))
        spikes.remember(self.job, progress, result)
        progress.loss_scale = self.trainer.loss_scale.state()
        if result.finite or result.overflowed or result.skipped_because:
            progress.bad_steps_in_a_row = 0
        elif progress.bad_steps_in_a_row < self.settings.skip_bad_steps:
            progress.bad_steps_in_a_row += 1
        else:
            self.fail(result)
        progress.step += 1
        progress.updates = self.trainer.optimizer.updates
        self.monitor.step(result)

    def record_execution(self) -> None:
        layout = self.trainer.layout
        self.folder.record_execution(layout.execution.record(layout.micro))

    def fail(self, result: StepResult) -> None:
        if self.progress.updates > 0:
            self.saver.save(prune=False)  # these weights gave the bad step, so the earlier ones may be worth more
        self.checkpoints.wait()
        hint = ""
        if self.trainer.loss_scale.enabled:
            hint = " Some models leave the range of fp16, and need --precision fp32."
        raise NotFinite(
            f"Step {self.progress.step + 1} is not finite (loss {result.loss}, gradient norm {result.grad_norm}), so "
            f"it changed nothing. {self.saver.what_is_kept()}. "
            f"Lower --optim.lr, or let such steps pass with --skip-bad-steps N.{hint} "
            f"To see its batch: treadle data show {self.out} --step {self.progress.step + 1}"
        )

    def evaluation_due(self) -> bool:
        step, every = self.progress.step, self.settings.eval_every
        after_epoch = every > 0 and self.job.evaluate_first and self.job.stream.ends_epoch(step - 1)
        return step == self.job.steps or is_multiple(step, every) or after_epoch or step in self.early_evaluations

    def evaluate(self, made_ahead: Results | None = None) -> None:
        results = made_ahead or self.trainer.evaluate(self.progress.step)
        if not results:
            return
        self.monitor.evaluation(results)
        self.progress.note_evaluation(results)
        if self.progress.step == 0 and not self.settings.ships_best:
            return  # untrained weights ship only if the best were asked for
        if self.progress.note_if_best(metric_of(self.settings)) and self.saver.keeps_best:
            self.saver.save()
            if self.settings.ships_best:
                self.ship(self.progress.current_results)

    def conclude(self) -> str:
        """Ship the model, and return the run's status."""
        finished = self.finished()
        if self.signals.stopped_by is not None and not finished:
            return "interrupted"  # whoever sent the signal is waiting, and the checkpoint is enough
        if finished and self.progress.updates == 0 and self.progress.bad_steps_in_a_row > 0:
            raise NotFinite("No step was finite, so nothing was trained. Check the data and the starting weights.")
        if finished and self.progress.updates == 0 and self.progress.loss_scale is not None:
            raise NotFinite("Every step overflowed fp16, so nothing was trained. Use --precision fp32.")
        # An evaluation for a stop stays out of the progress, so that the stop changes nothing in the run.
        self.ship(self.progress.current_results or self.trainer.evaluate(self.progress.step))
        return "done" if finished else "stopped"

    def ship(self, results: Results | None) -> None:
        last = Candidate(self.progress.step, results or None)
        self.shipped = ship(self.job, self.checkpoints, self.progress, last, self.out)

    def push_so_far(self) -> None:
        ending = self.finished() or self.signals.stopped_by is not None
        if not self.settings.push_to or ending:
            return
        self.ship(self.progress.current_results)
        assert self.shipped is not None
        try:
            push_model(self.job, self.out, self.shipped.step, main_result(self.shipped.results))
        except TreadleError as error:
            notice(f"{error} Training goes on.")

    def write_summary(self, status: str) -> dict[str, Any]:
        trainer = self.trainer
        summary = make_summary(self.job, status, self.progress, trainer.layout.device, self.shipped, trainer.head_size)
        collectives.on_first_rank(lambda: self.folder.write_summary(summary))
        return summary


def push_model(job: Job, out: Path, step: int, figures: dict[str, Any]) -> None:
    """`step` and `figures` are those of the weights in model/."""
    repository = job.settings.push_to
    if repository:
        tag = f"step-{step}" if job.settings.push_every else None
        folder = out / MODEL
        collectives.on_first_rank(lambda: push(folder, repository, model_card(folder, out, step, figures), tag))
