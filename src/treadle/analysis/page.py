"""One HTML page about some runs. It loads nothing and has no script, and the template escapes all that users wrote."""

import itertools
from collections.abc import Sequence
from importlib import resources

import jinja2

from treadle.analysis.chart_style import PALETTE
from treadle.analysis.compare import compare
from treadle.analysis.compare_text import comparison_table, findings
from treadle.analysis.formatting import brief
from treadle.analysis.logged_metrics import LoggedMetric, logged_metrics, marks
from treadle.analysis.method import Method
from treadle.analysis.page_charts import sections
from treadle.analysis.run_groups import group_seeds
from treadle.analysis.runs import LoggedRun, differing


def render(runs: Sequence[LoggedRun], method: Method) -> str:
    """All runs are drawn, and those that have finished are compared."""
    # Against a baseline an unfinished run is refused, as dropping a bad seed would flatter a change.
    compared = runs if method.baseline else [run for run in runs if run.status == "done"]
    comparison = compare(compared, method) if compared else None
    colours = _colours(runs)

    header: list[str] = []
    groups = []
    remarks = []
    if comparison:
        colour_by_name = {run.name: colour for run, colour in colours.items()}
        header, *rows = comparison_table(comparison)
        for group, cells in zip(comparison["groups"], rows, strict=True):
            groups.append((colour_by_name[group["runs"][0]], cells))
        if len(runs) > 1:
            remarks = findings(comparison)

    unfinished = []
    samples = []
    all_settings = []
    for run in runs:
        if run.status != "done":
            unfinished.append((colours[run], run.name, _progress(run)))
        for text in run.summary.get("epilogue", {}).get("samples", ()):
            samples.append((run.name, text))
        samples += _last_completions(run)
        settings = run.config | run.settings
        settings.pop("out", None)
        all_settings.append(settings)

    differing_keys = differing(all_settings)
    differing_rows = []
    for run, settings in zip(runs, all_settings, strict=True):
        cells = [brief(settings.get(key)) for key in differing_keys]
        differing_rows.append((colours[run], run.name, cells))
    shared = {key: brief(value) for key, value in all_settings[0].items() if key not in differing_keys}

    drawn, flat = logged_metrics(runs)
    template = resources.files("treadle.analysis").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        header=header,
        groups=groups,
        findings=remarks,
        unfinished=unfinished,
        marks=marks(runs),
        sections=sections(colours, drawn, comparison),
        run_names=[run.name for run in runs],
        flat={metric.name: _values(metric) for metric in flat},
        samples=samples,
        differing_keys=differing_keys,
        differing_rows=differing_rows,
        shared=shared,
    )


def _last_completions(run: LoggedRun) -> list[tuple[str, str]]:
    """A caption and a text for each sample that the run logged last, if it trains on its own completions."""
    step, logged = run.curves.last_lists.get("samples", (0, []))
    samples = []
    for sample in logged:
        if not isinstance(sample, dict):  # a metric of that name from the user's own objective
            continue
        caption = f"{run.name}, step {step:,}"
        if sample.get("reward") is not None:
            caption += f", reward {brief(sample['reward'])}"
        if sample.get("finished") is False:
            caption += ", unfinished"
        samples.append((caption, f"{sample.get('prompt')}\n\n{sample.get('completion')}"))
    return samples


def _colours(runs: Sequence[LoggedRun]) -> dict[LoggedRun, str]:
    """Runs that differ only in their seeds share one."""
    colours: dict[LoggedRun, str] = {}
    for group, colour in zip(group_seeds(runs), itertools.cycle(PALETTE)):
        colours |= dict.fromkeys(group, colour)
    return {run: colours[run] for run in runs}


def _values(metric: LoggedMetric) -> list[str]:
    """Each run's one value."""
    cells = []
    for curve in metric.curves:
        cells.append(f"{curve.values[-1]:,.6g}" if len(curve.values) else "")
    return cells


def _progress(run: LoggedRun) -> str:
    loss = run.curves["loss"]
    if not len(loss.steps):
        return f"{run.status}: no step yet"
    return f"{run.status}: step {loss.steps[-1]:,} of {run.settings.get('steps', 0):,}, loss {loss.values[-1]:.4f}"
