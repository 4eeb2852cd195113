"""The page's charts, as SVG. Each is left out if no run has anything to show in it."""

import io
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from treadle.analysis.laws import Law
from treadle.analysis.runs import LoggedRun

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555", "#8c564b", "#9a9a00")
FIT_COLOURS = ("#222222", "#999999", *PALETTE)
FIT_MARKERS = "osD^v"
MOST_POINTS = 400
MOST_SOURCES = 24
MOST_LOAD_MAPS = 3
_X_LABELS = {"tokens": "tokens", "train_seconds": "seconds", "flops": "FLOPs"}
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name with two dollar signs is not a formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
}

Colours = Mapping[LoggedRun, str]
Chart = tuple[str, str]
"""A title and a picture."""


def sections(colours: Colours, comparison: Mapping[str, Any] | None) -> dict[str, list[Chart]]:
    """The charts under each heading."""
    with matplotlib.rc_context(_STYLE):
        losses = {}
        for against, label in _X_LABELS.items():
            losses[f"Against {label}"] = _curves(colours, "loss", against)
        held_out = {
            "Loss by source": loss_by_source(colours),
            "Loss by loop count": loss_by_loops(colours),
            "Accuracy": _curves(colours, "eval/accuracy"),
        }
        if comparison:
            held_out["Scaling laws"] = _scaling_laws(comparison)
            held_out["Sizes at one budget"] = _isoflops(comparison)
        rates = {
            "Learning rate": _curves(colours, "lr"),
            "Gradient norm": _curves(colours, "grad_norm", log=True),
            "Tokens a second": _curves(colours, "tokens_per_s"),
            "Norm of the parameters": _curves(colours, "norm/parameters"),
            "Norm of the updates": _curves(colours, "norm/updates"),
        }
        experts = {"Busiest expert over the mean": _curves(colours, "router/busiest"), **_load_maps(list(colours))}
        by_heading = {
            "Loss: lines in training, dots held out": _charts(losses),
            "Held out": _charts(held_out),
            "Rates and norms": _charts(rates),
            "Experts": _charts(experts),
        }
    return {heading: charts for heading, charts in by_heading.items() if charts}


def _new_axes() -> Axes:
    return Figure(figsize=(4.2, 2.7), layout="constrained").subplots()


def _figure_of(axes: Axes) -> Figure:
    return cast(Figure, axes.figure)  # never a SubFigure


def _charts(axes_by_title: Mapping[str, Axes]) -> list[Chart]:
    return [(title, _svg(axes)) for title, axes in axes_by_title.items() if axes.has_data()]


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    _figure_of(axes).savefig(text, format="svg", metadata=no_metadata)
    # Within HTML it needs no preamble, and takes its size from the page.
    return re.sub(r'\A.*?<svg [^>]*(viewBox="[^"]*")[^>]*>', r"<svg \1>", text.getvalue(), flags=re.DOTALL)


def _curves(colours: Colours, key: str, against: str = "tokens", log: bool = False) -> Axes:
    """With `log`, values that span a wide range get a logarithmic axis."""
    axes = _new_axes()
    for run, colour in colours.items():
        x, y = run.series(key, against)
        if x:
            marker = "." if len(x) < 3 else ""
            axes.plot(_thinned(x), _thinned(y), color=colour, alpha=0.7, marker=marker)
        if key == "loss":
            x, y = run.series("eval/loss", against)
            if x:
                axes.plot(x, y, "o", color=colour, markeredgecolor="white", markeredgewidth=0.5, zorder=3)
    axes.set_xlabel(_X_LABELS[against])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if log and axes.has_data() and axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        _label_log_axis(axes.yaxis, "{x:g}")
    return axes


def _thinned(values: list[float]) -> list[float]:
    if len(values) <= MOST_POINTS:
        return values
    return [part.mean() for part in np.array_split(values, MOST_POINTS)]


def _label_log_axis(axis: Any, formatter: Any) -> None:
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())
    low, high = axis.get_view_interval()
    if high < 20 * low:  # too few powers of ten to read it by
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))


def _last_line_with(run: LoggedRun, ending: str) -> dict[str, Any]:
    """The last line of metrics that has a key with this ending."""
    for line in reversed(run.metrics):
        if any(key.endswith(ending) for key in line):
            return line
    return {}


def _held_out_losses(run: LoggedRun) -> tuple[dict[str, float], dict[str, float]]:
    """The latest losses by evaluation, and those of the main evaluation by source."""
    line = _last_line_with(run, "/loss")
    evaluations = {}
    sources = {}
    for key, loss in line.items():
        if not key.endswith("/loss") or loss is None:
            continue
        name = key.removesuffix("/loss")
        # A source has a loss alone. An evaluation has a macro loss too, and a tag a micro loss as well.
        if f"{name}/macro_loss" not in line:
            sources[name] = loss
        elif f"{name}/micro_loss" not in line:
            evaluations[name] = loss

    prefixes = [f"{name}/" for name in evaluations]
    main_prefix = prefixes[0] if prefixes else "/"
    other_prefixes = tuple(prefixes[1:])
    main_sources = {}
    for name, loss in sources.items():
        if not name.startswith(other_prefixes):
            main_sources[name.removeprefix(main_prefix)] = loss
    return evaluations, main_sources


def loss_by_source(colours: Colours) -> Axes:
    axes = _new_axes()
    losses_by_run = {}
    for run in colours:
        _, losses_by_run[run] = _held_out_losses(run)
    names = list(dict.fromkeys(itertools.chain(*losses_by_run.values())))
    if len(names) > MOST_SOURCES:
        axes.set_ylabel(f"the first {MOST_SOURCES} of {len(names)}")
        names = names[:MOST_SOURCES]
    for run, losses in losses_by_run.items():
        rows = [row for row, name in enumerate(names) if name in losses]
        if rows:
            axes.plot([losses[names[row]] for row in rows], rows, "o", color=colours[run], alpha=0.8)
    labels = [name if len(name) < 25 else f"…{name[-23:]}" for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="loss", ylim=(max(1, len(names)) - 0.5, -0.5))
    _figure_of(axes).set_figheight(max(2.7, 0.18 * len(names)))
    return axes


def loss_by_loops(colours: Colours) -> Axes:
    axes = _new_axes()
    for run, colour in colours.items():
        evaluations, _ = _held_out_losses(run)
        points = []
        for name, loss in evaluations.items():
            match = re.search(r"loops?\D?(\d+)$", name)
            if match:
                points.append((int(match[1]), loss))
        if points:
            loop_counts, losses = zip(*sorted(points), strict=True)
            axes.plot(loop_counts, losses, "o-", color=colour)
    axes.set_xlabel("loops")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _load_maps(runs: Sequence[LoggedRun]) -> dict[str, Axes]:
    maps: dict[str, Axes] = {}
    for run in runs:
        line = _last_line_with(run, "/counts")
        if line and len(maps) < MOST_LOAD_MAPS:
            counts = np.array([value for key, value in line.items() if key.endswith("/counts")])
            maps[f"Loads at step {line['step']:,} of {run.name}"] = _load_map(counts)
    return maps


def _load_map(counts: np.ndarray) -> Axes:
    """counts [layers, experts]: the tokens that each expert took."""
    axes = _new_axes()
    loads = counts / counts.mean(1, keepdims=True)
    image = axes.imshow(loads, aspect="auto", cmap="RdBu_r", vmin=0, vmax=2, interpolation="none")
    axes.figure.colorbar(image, label="tokens over the mean", extend="max")
    axes.set(xlabel="expert", ylabel="layer")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


@dataclass(frozen=True)
class _FittedCurve:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    fitted_x: Any
    fitted_y: Any


def _scaling_laws(comparison: Mapping[str, Any]) -> Axes:
    curves = []
    for fit in comparison["laws"]:
        if fit["law"]:
            budgets = _range_around(fit["budgets"])
            law = Law(**fit["law"])
            curves.append(_FittedCurve(fit["name"], fit["budgets"], fit["scores"], budgets, law(budgets)))
    return _fitted_curves(curves, "FLOPs, without the head", comparison["metric"])


def _isoflops(comparison: Mapping[str, Any]) -> Axes:
    curves = []
    for fit in comparison["isoflop"]:
        sizes = _range_around(fit["sizes"])
        parabola = np.polyval(fit["parabola"], np.log(sizes))
        curves.append(_FittedCurve(f"{fit['budget']:.2g} FLOPs", fit["sizes"], fit["scores"], sizes, parabola))
    return _fitted_curves(curves, "active parameters", comparison["metric"])


def _range_around(values: Sequence[float]) -> Any:
    return np.geomspace(min(values) / 1.2, max(values) * 1.2, 40)


def _fitted_curves(curves: Sequence[_FittedCurve], x_label: str, y_label: str) -> Axes:
    axes = _new_axes()
    if not curves:
        return axes
    for curve, colour, marker in zip(curves, itertools.cycle(FIT_COLOURS), itertools.cycle(FIT_MARKERS)):
        axes.plot(curve.fitted_x, curve.fitted_y, color=colour)
        # The space keeps a label that begins with an underscore, which matplotlib would leave out of the legend.
        axes.plot(curve.x, curve.y, marker, color=colour, label=f" {curve.label}")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.legend(frameon=False)
    axes.set_xscale("log")
    _label_log_axis(axes.xaxis, EngFormatter(sep=""))
    return axes
