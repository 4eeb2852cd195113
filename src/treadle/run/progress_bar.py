"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
from datetime import timedelta

from treadle.errors import mute, notice
from treadle.run import log


class ProgressBar:
    def __init__(self, steps: int, done: int) -> None:
        self.steps = steps
        self.bar = None
        if sys.stderr.isatty():
            from rich import console, progress

            columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TextColumn("{task.description}"))
            self.bar = progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=2)
            self.task = self.bar.add_task("", total=steps, completed=done)
            self.bar.start()

    def step(self, step: int, headline: str, tokens_per_s: float, seconds_per_step: float, logged: bool) -> None:
        """The bar shows every step. A step that is `logged` also gets a line, on stderr or else only in the log."""
        left = timedelta(seconds=round((self.steps - step) * seconds_per_step))
        text = f"{headline}  {tokens_per_s:,.0f} tokens/s  {left} left"
        if self.bar is not None:
            self.bar.update(self.task, completed=step, description=text)
        if not logged:
            return
        line = f"step {step}/{self.steps}  {text}"
        if self.bar is None:
            notice(line, "progress")
        else:
            log.add("progress", line)

    def close(self) -> None:
        if self.bar is not None:
            try:
                self.bar.stop()
            except OSError:  # the terminal has hung up
                mute(sys.__stderr__)
