"""The training loop: step, evaluate, save. Every recipe runs this one, which sees only the recipe's `Job`.

All ranks run all of this file. `on_first_rank` marks what only one of them does, such as writing to the run folder.
"""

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
from treadle.run.finding import shipped_step
from treadle.run.folder import RunFolder
from treadle.run.forking import copy_parents_best, load_parent
from treadle.run.monitor import Monitor
from treadle.run.profiler import Profiler
from treadle.run.progress import Progress
from treadle.run.record import RECORD
from treadle.run.resuming import check_evaluation_unchanged
from treadle.run.saving import NotFinite, Saver, is_multiple
from treadle.run.shipping import Candidate, push_model, ship
from treadle.run.step_result import StepResult
from treadle.run.summary import make_summary
from treadle.step import Trainer


def train(job: Job, out: Path) -> dict[str, Any]:
    """Start or resume the job in the run folder `out`, and return its summary. A signal raises `Interrupted`."""
    folder = RunFolder(out, job)
    folder.check_together()
    collectives.on_first_rank(partial(check_evaluation_unchanged, job, out))
    summary = collectives.on_first_rank(folder.finished)
    if summary is None:
        run = Run(job, folder)
        with folder.claimed(), SignalFlags() as signals:
            summary = run.train(signals)
    else:
        notice(f"{out} has already finished.")
    # A finished run is pushed again, as its last push may have failed.
    push_model(job, out, shipped_step(summary), summary.get("eval") or {})
    return summary


class Run:
    """One start of a run, from its newest checkpoint to its end or to an interruption."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        """Does all that can still refuse the job, and writes nothing."""
        self.job = job
        self.settings = job.settings
        self.folder = folder
        self.out = folder.path
        self.trainer = Trainer(job)
        self.checkpoints = Checkpoints(folder.checkpoints, background=job.settings.async_save)
        self.progress = Progress(train_seconds=self.trainer.setup_seconds)
        inherited = load_parent(folder.job, self.trainer.state(), self.checkpoints)
        self.is_new_branch = inherited is not None
        if inherited is not None:
            self.resume_from(inherited)
        self.first_results = self.check_first_evaluation()
        self.early_evaluations = early_evaluations(job)
        self.shipped: Candidate | None = None

    def train(self, signals: SignalFlags) -> dict[str, Any]:
        """Call it while holding the run folder. Returns the summary."""
        self.signals = signals
        resumed = not self.is_new_branch and self.load_checkpoint()
        self.saver = Saver(self.job, self.checkpoints, self.progress, self.trainer.state, self.folder.check_still_held)
        self.monitor = Monitor(self.job, self.trainer.layout.device, self.out, self.progress, resumed)
        with self.monitor:
            self.announce_execution()
            try:
                if not resumed:
                    self.begin()
                self.take_steps()
                status = self.conclude()
            except NotFinite:
                self.write_summary("failed")
                raise
            summary = self.write_summary(status)
            signals.agree()  # one may have come since the last step
            if signals.stopped_by is not None:
                notice(f"Interrupted after step {self.progress.step}. {self.saver.what_is_kept()}.")
                raise Interrupted(signals.stopped_by)
        return summary

    # The loop

    def take_steps(self) -> None:
        with Profiler(self.settings.profile, self.out, self.job.steps) as profiler:
            while not self.should_stop():
                profiler.before(self.progress.step)
                self.step()
                with profile_range("hooks"):
                    if self.evaluation_due():
                        self.evaluate()
                    # Signals and clocks differ from rank to rank, so the ranks agree on them after each step.
                    asked_to_save = self.signals.agree(save=self.saver.overdue())
                    push_due = is_multiple(self.progress.step, self.settings.push_every)
                    if asked_to_save or push_due or self.saver.due():
                        self.saver.save()
                    if push_due:
                        self.push_so_far()
            self.saver.save()
            self.checkpoints.wait()

    def should_stop(self) -> bool:
        stop_after = self.settings.stop_after
        reached_stop = stop_after is not None and self.progress.step >= stop_after
        return self.finished() or reached_stop or self.signals.stopped_by is not None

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

    def fail(self, result: StepResult) -> None:
        """End the run at a step whose loss or gradient is not finite."""
        if self.progress.updates > 0:
            self.saver.save(prune=False)  # these weights gave the bad step, so the earlier ones may be worth more
        self.checkpoints.wait()
        bad_step = self.progress.step + 1
        hint = ""
        if self.trainer.loss_scale.enabled:
            hint = " Some models leave the range of fp16, and need --precision fp32."
        raise NotFinite(
            f"Step {bad_step} is not finite (loss {result.loss}, gradient norm {result.grad_norm}), so "
            f"it changed nothing. {self.saver.what_is_kept()}. "
            f"Lower --optim.lr, or let such steps pass with --skip-bad-steps N.{hint} "
            f"To see its batch: treadle data show {self.out} --step {bad_step}"
        )

    def evaluation_due(self) -> bool:
        step, every = self.progress.step, self.settings.eval_every
        after_epoch = every > 0 and self.job.evaluate_first and self.job.stream.ends_epoch(step - 1)
        return step == self.job.steps or is_multiple(step, every) or after_epoch or step in self.early_evaluations

    def evaluate(self, known_results: Results | None = None) -> None:
        """Evaluate and log this step. If it is the best so far, and the run keeps its best, save it."""
        results = known_results or self.trainer.evaluate(self.progress.step)
        if not results:
            return
        self.monitor.evaluation(results)
        self.progress.note_evaluation(results)
        if self.progress.step == 0 and not self.settings.ships_best:
            return  # untrained weights can be the best only under --keep-best
        is_best = self.progress.note_if_best(metric_of(self.settings))
        if is_best and self.saver.keeps_best:
            self.saver.save()
            if self.settings.ships_best:
                self.ship(self.progress.current_results)

    def push_so_far(self) -> None:
        is_ending = self.finished() or self.signals.stopped_by is not None
        if not self.settings.push_to or is_ending:
            return
        shipped = self.ship(self.progress.current_results)
        try:
            push_model(self.job, self.out, shipped.step, main_result(shipped.results))
        except TreadleError as error:
            notice(f"{error} Training goes on.")

    # Before the first step

    def check_first_evaluation(self) -> Results | None:
        """Evaluate a new run early if that can refuse it, for a misspelt --best or a reward that fails."""
        can_refuse = bool(self.job.tasks) or self.settings.best is not None
        if not can_refuse or collectives.on_first_rank((self.out / RECORD).exists):
            return None
        if self.job.tasks:
            notice("Scoring the tasks with the starting weights.")
        results = self.trainer.evaluate(self.progress.step)
        metric_of(self.settings).check(results)
        return results

    def load_checkpoint(self) -> bool:
        """Load the newest one. Returns False if there is none."""
        stored = self.checkpoints.restore(self.trainer.state())
        if stored is None:
            return False
        self.resume_from(Progress(**stored))
        notice(f"Resuming after step {self.progress.step}.")
        return True

    def resume_from(self, progress: Progress) -> None:
        self.progress = progress
        self.trainer.resume_from(progress)

    def announce_execution(self) -> None:
        """Say which kernels run, and keep that in record.json even if a step has to fall back to others."""
        notice(f"Kernels: {self.trainer.layout.execution.describe()}.", "progress")
        self.record_execution()
        self.trainer.on_fallback = self.record_execution
        advice = idling_advice(self.job, self.trainer.layout.grid)
        if advice is not None:
            notice(advice)

    def record_execution(self) -> None:
        layout = self.trainer.layout
        self.folder.record_execution(layout.execution.record(layout.micro))

    def begin(self) -> None:
        """What only a run's first start does: the first evaluation, and a branch's first checkpoint."""
        wants_first_results = self.job.evaluate_first or self.job.tasks or self.settings.ships_best
        if wants_first_results and self.progress.results is None:
            self.evaluate(self.first_results)
        if self.is_new_branch:
            if self.saver.keeps_best and self.settings.save:
                copy_parents_best(self.job, self.progress, self.checkpoints)
            self.saver.save()  # from here on the branch does not need its parent

    # After the last step

    def conclude(self) -> str:
        """Write the final model, and return the run's status."""
        finished = self.finished()
        if self.signals.stopped_by is not None and not finished:
            return "interrupted"  # whoever sent the signal is waiting, and the checkpoint is enough
        if finished and self.progress.updates == 0:
            if self.progress.bad_steps_in_a_row > 0:
                raise NotFinite("No step was finite, so nothing was trained. Check the data and the starting weights.")
            if self.progress.loss_scale is not None:
                raise NotFinite("Every step overflowed fp16, so nothing was trained. Use --precision fp32.")
        # An evaluation for --stop-after stays out of the progress, so that stopping changes nothing in the run.
        self.ship(self.progress.current_results or self.trainer.evaluate(self.progress.step))
        return "done" if finished else "stopped"

    def ship(self, results: Results | None) -> Candidate:
        """Write model/ from this step, whose evaluations are `results`, or from the best step."""
        last = Candidate(self.progress.step, results or None)
        self.shipped = ship(self.job, self.checkpoints, self.progress, last, self.out)
        return self.shipped

    def write_summary(self, status: str) -> dict[str, Any]:
        trainer = self.trainer
        summary = make_summary(self.job, status, self.progress, trainer.layout.device, self.shipped, trainer.head_size)
        collectives.on_first_rank(partial(self.folder.write_summary, summary))
        return summary
