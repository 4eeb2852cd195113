"""One HTML page about some runs. It loads nothing and has no script, and the template escapes all that users wrote."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from treadle.analysis.compare_text import comparison_table, findings
from treadle.analysis.page_charts import PALETTE, sections
from treadle.analysis.runs import LoggedRun, brief, differing


def render(runs: Sequence[LoggedRun], comparison: Mapping[str, Any] | None) -> str:
    """`comparison` is of those that have finished."""
    kinds = list(dict.fromkeys(run.kind for run in runs))
    colours = {run: PALETTE[kinds.index(run.kind) % len(PALETTE)] for run in runs}
    by_name = {run.name: colour for run, colour in colours.items()}
    header, *rows = comparison_table(comparison) if comparison else [[]]
    settings = [{k: v for k, v in (run.config | run.settings).items() if k != "out"} for run in runs]
    unlike = differing(settings)
    template = resources.files("treadle.analysis").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        header=header,
        groups=list(zip((by_name[g["runs"][0]] for g in (comparison or {}).get("groups", ())), rows, strict=True)),
        findings=findings(comparison) if comparison and len(runs) > 1 else [],
        unfinished=[(colours[run], run.name, _progress(run)) for run in runs if run.status != "done"],
        sections=sections(colours, comparison),
        samples=[(run.name, text) for run in runs for text in run.summary.get("epilogue", {}).get("samples", ())],
        unlike=unlike,
        own=[
            (colours[run], run.name, [brief(s.get(k)) for k in unlike]) for run, s in zip(runs, settings, strict=True)
        ],
        shared={key: brief(value) for key, value in settings[0].items() if key not in unlike},
    )


def _progress(run: LoggedRun) -> str:
    last = next((line for line in reversed(run.metrics) if line.get("loss") is not None), None)
    where = (
        f"step {last['step']:,} of {run.settings.get('steps', 0):,}, loss {last['loss']:.4f}" if last else "no step yet"
    )
    return f"{run.status}: {where}"
