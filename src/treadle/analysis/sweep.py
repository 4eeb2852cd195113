"""A grid of ordinary runs: from `--vary` to each run's name and settings."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from treadle.errors import SettingsError
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import Amount, checked, convert, flag, flatten

if TYPE_CHECKING:
    from treadle.job import Job

BUDGET = "flops"
"""Not a setting, but it can be varied like one: it fixes each run's steps."""
LENGTHS = ("steps", "epochs", "tokens", "minutes")


@dataclass(frozen=True)
class Point:
    name: str
    settings: Settings
    budget: float | None

    def sized(self, build: Callable[[Settings], "Job"]) -> Settings:
        """With a budget, as many tokens as it buys this model. Budgets leave out the head."""
        if self.budget is None:
            return self.settings
        from treadle.analysis.minutes import trial_job

        job = trial_job(self.settings, build)
        per_token = 3 * (job.model.flops(job.seq_len).nominal - 2 * job.model.head().weight.numel())
        return override(self.settings, {"tokens": self.budget / per_token})


def grid(base: Settings, vary: Sequence[str]) -> list[Point]:
    """Every combination. A wrong key or value is refused here, before the first run."""
    if not vary:
        raise SettingsError("A sweep needs something to vary. Add, for example, --vary seed=0,1,2.")
    if not base.save:
        raise SettingsError("A sweep keeps its runs, to resume and compare them. Leave out --no-save.")
    axes: dict[str, dict[str, Any]] = {}
    for word in vary:
        key, values = _axis(base, word)
        if key in axes:
            raise SettingsError(f"--vary names {key} twice. List all its values at once: {key}=A,B.")
        axes[key] = values
    if BUDGET in axes and (length := next((key for key in LENGTHS if key in axes), None)):
        raise SettingsError(f"{BUDGET} and {flag(length)} both set the length of a run. Vary one.")
    out, points = base.out or f"runs/{base.recipe}-sweep", []
    for typed in itertools.product(*axes.values()):
        values = {key: axes[key][word] for key, word in zip(axes, typed, strict=True)}
        name, budget = _folder_name(dict(zip(axes, typed, strict=True))), values.pop(BUDGET, None)
        places = {"out": f"{out}/{name}"} | ({"checkpoints": f"{base.checkpoints}/{name}"} if base.checkpoints else {})
        points.append(Point(name, override(base, values | places), budget))
    return points


def _axis(base: Settings, word: str) -> tuple[str, dict[str, Any]]:
    """A key, and its values by how they were typed."""
    key, _, listed = word.partition("=")
    key, words = key.strip().lower().replace("-", "_"), [part.strip() for part in listed.split(",")]
    if not all(words) or key in ("out", "recipe", "save", "checkpoints"):
        raise SettingsError(f"--vary {word} does not list values of a run's setting. Write it as optim.lr=0.01,0.02.")
    values = {typed: _value(base, key, typed) for typed in words}
    if len({repr(value) for value in values.values()}) < len(words):
        raise SettingsError(f"--vary {word} has a value twice. List each once.")
    return key, values


def _value(base: Settings, key: str, typed: str) -> Any:
    if key == BUDGET:
        return convert(typed, Amount, key)
    if isinstance(flatten(base).get(key), tuple):
        return checked(base, {key: typed.split()})[key]
    return checked(base, {key: {"true": True, "false": False}.get(typed.lower(), typed)})[key]


def _folder_name(typed: dict[str, str]) -> str:
    name = ",".join(f"{key}={quote(word, safe='')}" for key, word in typed.items())
    return name if len(name) <= 200 else f"{name[:190]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
