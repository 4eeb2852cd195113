"""The page's charts. Each is left out if no run has anything to show in it. curve_charts.py draws those over steps."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from treadle.analysis.chart_style import PALETTE, STYLE, Chart, Colours, figure_of, label_log_axis, new_axes, svg
from treadle.analysis.curve_charts import CurveCharts
from treadle.analysis.laws import Law
from treadle.analysis.logged_metrics import EXPERTS, HEADINGS, HELD_OUT, LoggedMetric
from treadle.analysis.runs import LoggedRun

FIT_COLOURS = ("#222222", "#999999", *PALETTE)
FIT_MARKERS = "osD^v"
MOST_SOURCES = 24
MOST_LOAD_MAPS = 3


def sections(
    colours: Colours, metrics: Sequence[LoggedMetric], comparison: Mapping[str, Any] | None
) -> dict[str, list[Chart]]:
    """The charts under each heading."""
    curves = CurveCharts(colours)
    by_heading = {}
    with matplotlib.rc_context(STYLE):
        for heading in HEADINGS:
            by_heading[heading] = curves.charts([metric for metric in metrics if metric.heading == heading])
        held_out = {"Last loss by source": loss_by_source(colours), "Last loss by loop count": loss_by_loops(colours)}
        if len(colours) == 1 and any(metric.family == "eval/*/loss" for metric in metrics):
            del held_out["Last loss by source"]  # these are the ends of its curves
        if comparison:
            held_out["Scaling laws"] = _scaling_laws(comparison)
            held_out["Sizes at one budget"] = _isoflops(comparison)
        by_heading[HELD_OUT] += _charts(held_out)
        by_heading[EXPERTS] += _charts(_load_maps(list(colours)))
    return {heading: charts for heading, charts in by_heading.items() if charts}


def _charts(axes_by_title: Mapping[str, Axes]) -> list[Chart]:
    return [Chart(title, svg(axes)) for title, axes in axes_by_title.items() if axes.has_data()]


def _held_out_losses(run: LoggedRun) -> tuple[dict[str, float], dict[str, float]]:
    """The latest losses by evaluation, and those of the main evaluation by source."""
    evaluations = {}
    sources = {}
    for key in run.curves.names:
        if not key.endswith("/loss"):
            continue
        name = key.removesuffix("/loss")
        loss = float(run.curves[key].values[-1])
        # A source has a loss alone. An evaluation has a macro loss too, and a tag a micro loss as well.
        if f"{name}/macro_loss" not in run.curves:
            sources[name] = loss
        elif f"{name}/micro_loss" not in run.curves:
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
    axes = new_axes()
    losses_by_run = {}
    for run in colours:
        _, losses_by_run[run] = _held_out_losses(run)
    names = list(dict.fromkeys(itertools.chain(*losses_by_run.values())))
    if len(names) < 2:  # one source's loss is the held-out loss
        return axes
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
    figure_of(axes).set_figheight(max(2.7, 0.18 * len(names)))
    return axes


def loss_by_loops(colours: Colours) -> Axes:
    axes = new_axes()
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
        layers = [last for key, last in run.curves.last_lists.items() if key.endswith("/counts")]
        if layers and len(maps) < MOST_LOAD_MAPS:
            steps, counts = zip(*layers, strict=True)
            maps[f"Loads at step {steps[0]:,} of {run.name}"] = _load_map(np.array(counts))
    return maps


def _load_map(counts: np.ndarray) -> Axes:
    """counts [layers, experts]: the tokens that each expert took."""
    axes = new_axes()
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
    axes = new_axes()
    if not curves:
        return axes
    for curve, colour, marker in zip(curves, itertools.cycle(FIT_COLOURS), itertools.cycle(FIT_MARKERS)):
        axes.plot(curve.fitted_x, curve.fitted_y, color=colour)
        # The space keeps a label that begins with an underscore, which matplotlib would leave out of the legend.
        axes.plot(curve.x, curve.y, marker, color=colour, label=f" {curve.label}")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.legend(frameon=False)
    axes.set_xscale("log")
    label_log_axis(axes.xaxis, EngFormatter(sep=""))
    return axes
