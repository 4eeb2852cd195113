"""The commands that plan, time and compare runs, as functions. Each returns what its command prints with --json.

Modules that need torch are imported on use, so that `compare` and `report` start at once.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.analysis import compare as comparing
from treadle.analysis.method import Method
from treadle.analysis.runs import find_runs
from treadle.analysis.sweep import SweepPoint, Values, recipes_on, sweep_axes, sweep_points
from treadle.errors import InputError, SettingsError
from treadle.recipes import registry
from treadle.recipes.custom.recipe_file import defaults_of
from treadle.recipes.load_settings import load_settings
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import changed, flatten
from treadle.storage.outputs import local_output, writing_file

if TYPE_CHECKING:
    from treadle.analysis.sweep_training import SweepOutcome

BENCH_STEPS = 4


def plan(
    recipe: str | Path | Settings,
    *,
    devices: str | None = None,
    device_memory: float | None = None,
    mfu: float = 0.3,
    time: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """What `train` would do with the same arguments, without doing it."""
    from treadle.recipes import building

    settings = building.with_parent(load_settings(recipe, changes))
    if devices and (time or settings.minutes is not None):
        raise SettingsError("--minutes and --time measure this machine, and --devices names others. Give one.")
    if time and settings.ranks > 1:
        raise SettingsError("--time measures one process. For several ranks use `treadle bench`.")
    if device_memory is not None and not devices:
        raise SettingsError("--device-memory would have no effect without --devices. Give both or neither.")
    if not 0 < mfu <= 1:
        raise SettingsError(f"--mfu is {mfu:g}. Give a share of the peak rate, such as 0.3.")
    from treadle.analysis.planning import plan_run

    defaults = defaults_of(settings)
    return plan_run(
        settings, building.build, defaults, devices=devices, device_memory=device_memory, mfu=mfu, timed=time
    )


def bench(
    recipe: str | Path | Settings, *, warmup: int = 1, bf16_parameters: bool = False, **changes: Any
) -> dict[str, Any]:
    """Time the run's first steps: four, unless `steps` is among the changes."""
    settings = load_settings(recipe, changes)
    # A file's length is that of a whole run, which nobody wants to wait for here.
    steps_given = changes.get("steps") is not None
    steps = (settings.steps if steps_given else None) or BENCH_STEPS
    if steps <= warmup:
        raise SettingsError(f"--warmup {warmup} leaves none of {steps} steps to time. Raise --steps.")
    if bf16_parameters:
        if settings.precision == "fp32":
            raise SettingsError("--bf16-parameters computes in bf16. Leave out --precision fp32.")
        settings = override(settings, {"precision": "bf16"})
    from treadle.analysis import bench as timing
    from treadle.parallel import launch
    from treadle.parallel.choose import check_job
    from treadle.parallel.results import hand_back, launch_for_result
    from treadle.recipes import building

    job = timing.job_to_bench(settings, building.build, steps, bf16_parameters)
    if launch.needs_launcher(settings):
        check_job(job)
        flags = [f"--warmup={warmup}"]  # the ranks get the settings in a file, and these as words
        if steps_given:
            flags.append(f"--steps={steps}")
        if bf16_parameters:
            flags.append("--bf16-parameters")
        return launch_for_result(settings, "bench", *flags)
    launch.join(settings)
    result = timing.bench(job, steps, warmup)
    hand_back(result)
    return result


def sweep(
    recipe: str | Path | Settings,
    *,
    vary: Values = (),
    pair: Values | Sequence[Values] = (),
    dry_run: bool = False,
    **changes: Any,
) -> dict[str, Any] | None:
    """Train every combination, and compare the runs that finish. With `dry_run`, list the runs and their cost.

    sweep("quick", data="book.txt", vary={"optim.lr": [0.01, 0.02], "seed": [0, 1, 2]})
    The settings of `pair` move together. For several such axes, give a list of them.
    """
    is_one_axis = isinstance(pair, Mapping) or any(isinstance(word, str) for word in pair)
    pairs: Any = [pair] if is_one_axis else pair
    points = points_of_sweep(recipe, changes, vary, pairs)
    if dry_run:
        return cost_of_sweep(points)
    outcome, comparison = run_sweep(points)
    outcome.raise_failures()
    return comparison


def points_of_sweep(
    recipe: str | Path | Settings, changes: Mapping[str, Any], vary: Values, pairs: Sequence[Values]
) -> list[SweepPoint]:
    axes = sweep_axes(vary, pairs)
    before_changes = load_settings(recipe, _trust_of(changes))
    base = override(before_changes, changes)
    # What the user chose goes to every recipe of the axis. The defaults that a recipe file declares do not.
    values = flatten(base)
    chosen_keys = (before_changes.given - defaults_of(base).given) | override(type(base)(), changes).given
    chosen = {key: values[key] for key in chosen_keys & base.given}

    by_name = {name: load_settings(name, _trust_of(changes)) for name in recipes_on(axes)}
    added: set[str] = set()  # the settings that recipe files add to their presets
    for settings in by_name.values():
        added |= flatten(settings).keys() - flatten(registry.preset(settings.recipe)).keys()

    def for_recipe(name: str) -> tuple[Settings, set[str]]:
        lacking = added - flatten(by_name[name]).keys()
        try:
            return override(by_name[name], {key: chosen[key] for key in chosen.keys() - lacking}), lacking
        except SettingsError as error:
            raise SettingsError(f"recipe={name}: {error}") from error

    return sweep_points(base, axes, for_recipe)


def _trust_of(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key == "trust_remote_code"}


def cost_of_sweep(points: Sequence[SweepPoint]) -> dict[str, Any]:
    from treadle.analysis.sweep_cost import sweep_cost
    from treadle.recipes import building

    return sweep_cost(points, plan, building.build)


def run_sweep(points: Sequence[SweepPoint]) -> tuple["SweepOutcome", dict[str, Any] | None]:
    """The outcome, and the comparison of the runs that finished, if any did."""
    from treadle import api
    from treadle.analysis.sweep_training import train_sweep
    from treadle.recipes import building

    outcome = train_sweep(points, api.train, building.build)
    return outcome, compare(*outcome.finished) if outcome.finished else None


def compare(*runs: str | Path, **method: Any) -> dict[str, Any]:
    """Runs, or folders of them, side by side. The keywords are the command's flags, such as `baseline`."""
    chosen = changed(Method(), method)
    return comparing.compare(comparing.runs_to_compare(runs, chosen), chosen)


def report(*runs: str | Path, out: str | Path = "report.html", **method: Any) -> Path:
    """Write one page of charts about the runs, which may still be training."""
    chosen = changed(Method(), method)
    out = local_output(out)
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not an HTML file. Give a name such as report.html.")
    found = find_runs(runs, chosen.baseline_folders)
    from treadle.analysis.page import render

    with writing_file(out, "an earlier report", _is_report) as scratch:
        scratch.write_text(render(found, chosen), encoding="utf-8", errors="backslashreplace")
    return out


def _is_report(file: Path) -> bool:
    with file.open("rb") as page:
        return b"<title>treadle: " in page.read(4096)
