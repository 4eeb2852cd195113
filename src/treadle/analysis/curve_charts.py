"""Charts of logged metrics over steps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from treadle.analysis.chart_style import PALETTE, Chart, Colours, figure_of, label_log_axis, new_axes, svg
from treadle.analysis.curves import Curve
from treadle.analysis.logged_metrics import LoggedMetric, marks
from treadle.analysis.run_groups import group_by

MOST_POINTS = 400
MOST_POINTS_IN_A_CROWD = 100
MOST_DOTS = 30
MOST_LABELLED_MARKS = 8
OTHER_AXES = {"tokens": ("tokens", 1.02), "flops": ("FLOPs", 1.02), "train_seconds": ("seconds", 1.1)}
"""What else the loss is drawn against: a label, and by what ratio runs must differ for that chart to show more."""


class CurveCharts:
    def __init__(self, colours: Colours) -> None:
        self.runs = list(colours)
        self.colours = list(colours.values())
        self.marks = marks(self.runs)
        self.last_step = max(run.curves["tokens"].steps.max(initial=0) for run in self.runs)

    def charts(self, metrics: Sequence[LoggedMetric]) -> list[Chart]:
        charts = []
        for family in group_by(metrics, lambda metric: metric.family):
            if len(family) > len(PALETTE):
                # The metrics of a whole evaluation or model must not be lost in the crowd of its parts.
                overall = [metric for metric in family if metric.name.count("/") == 1][: len(PALETTE)]
                charts += [self._single(metric) for metric in overall]
                charts.append(self._crowd([metric for metric in family if metric not in overall]))
            elif len(family) > 1 and len(set(self.colours)) == 1:
                charts.append(self._with_legend(family))
            else:  # the colours tell the runs apart, so each metric needs a chart
                charts += [self._single(metric) for metric in family]
            if family[0].name == "loss":
                charts += [self._loss_against(name) for name in self._further_axes()]
        return charts

    def _single(self, metric: LoggedMetric) -> Chart:
        axes = new_axes()
        for curve, colour in zip(metric.curves, self.colours, strict=True):
            self._draw_metric(axes, metric, curve, colour)
        note = _repeats([metric])
        if metric.name == "loss" and any("eval/loss" in run.curves for run in self.runs):
            for run, colour in zip(self.runs, self.colours, strict=True):
                _draw_dots(axes, *run.curves["eval/loss"], colour=colour)
            note = f"The dots are the held-out loss. {note}"
        self._finish_over_steps(axes, label_marks=metric.name == "loss")
        if metric.name in (*OTHER_AXES, "epoch"):  # a total that grows from 0 spans many powers of ten, yet is a line
            axes.set_yscale("linear")
        return Chart(metric.name, svg(axes), note)

    def _with_legend(self, family: Sequence[LoggedMetric]) -> Chart:
        axes = new_axes()
        for metric, colour in zip(family, PALETTE, strict=False):
            for curve in metric.curves:
                self._draw_metric(axes, metric, curve, colour)
            # The space keeps a label that begins with an underscore, which matplotlib would leave out.
            axes.plot([], [], color=colour, label=f" {_shortened(metric.name)}")
        figure_of(axes).legend(loc="outside lower center", ncols=2, frameon=False, fontsize=7)
        figure_of(axes).set_figheight(2.7 + 0.08 * len(family))
        self._finish_over_steps(axes)
        return Chart(family[0].family, svg(axes), _repeats(family))

    def _crowd(self, family: Sequence[LoggedMetric]) -> Chart:
        """One chart of more curves than there are colours. A tooltip names each."""
        axes = new_axes()
        tooltips: dict[str, str] = {}
        for metric in family:
            for run, curve, colour in zip(self.runs, metric.curves, self.colours, strict=True):
                gid = f"curve{len(tooltips)}"
                tooltips[gid] = f"{', '.join([metric.name, *metric.repeats])} of {run.name}"
                x, y, _, _ = _thinned(*curve, MOST_POINTS_IN_A_CROWD)
                axes.plot(x, y, color=colour, alpha=0.4, gid=gid)
        self._finish_over_steps(axes)
        return Chart(family[0].family, svg(axes, tooltips), f"{len(family):,} metrics. Point at a curve for its name.")

    def _draw_metric(self, axes: Axes, metric: LoggedMetric, curve: Curve, colour: str) -> None:
        steps, values = curve
        if metric.name.startswith("mixture/") and len(steps):  # a share is logged only when it changes
            steps = np.append(steps, max(steps[-1], self.last_step))
            axes.plot(steps, np.append(values, values[-1]), color=colour, drawstyle="steps-post")
        else:
            _draw(axes, steps, values, colour)

    def _further_axes(self) -> list[str]:
        """What else to draw the loss against. An axis that is a multiple of another in every run shows nothing new."""
        runs = [run for run in self.runs if "loss" in run.curves]
        shown = [np.array([run.curves["loss"].steps[-1] for run in runs])]
        further = []
        for name, (_, least_ratio) in OTHER_AXES.items():
            totals = np.array([run.curves[name].values.max(initial=0) for run in runs])
            if totals.all() and all(_spread(totals / other) > least_ratio for other in shown):
                shown.append(totals)
                further.append(name)
        return further

    def _loss_against(self, name: str) -> Chart:
        axes = new_axes()
        for run, colour in zip(self.runs, self.colours, strict=True):
            _draw(axes, *run.curves.against("loss", name), colour=colour)
            _draw_dots(axes, *run.curves.against("eval/loss", name), colour=colour)
        label = OTHER_AXES[name][0]
        _finish(axes, label)
        return Chart(f"loss against {label}", svg(axes))

    def _finish_over_steps(self, axes: Axes, label_marks: bool = False) -> None:
        for mark in self.marks:
            axes.axvline(mark.step, color="#999999", linestyle="--", linewidth=0.7, zorder=1)
        if label_marks and len(self.marks) <= MOST_LABELLED_MARKS:
            for at_one_step in group_by(self.marks, lambda mark: mark.step):
                label = ", ".join(mark.label for mark in at_one_step)
                place = {"transform": axes.get_xaxis_transform(), "rotation": 90, "ha": "right", "va": "top"}
                axes.text(at_one_step[0].step, 1, label, place, color="#666666", fontsize=7)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
        _finish(axes, "step")


def _finish(axes: Axes, x_label: str) -> None:
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if axes.dataLim.y1 > 100 * axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        label_log_axis(axes.yaxis, "{x:g}")


def _draw(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    means_x, means, lows, highs = _thinned(x, y, MOST_POINTS)
    axes.plot(means_x, means, color=colour, alpha=0.8, marker="." if len(x) <= MOST_DOTS else "")
    if len(means) < len(y):  # a mean alone would hide a spike
        axes.fill_between(means_x, lows, highs, color=colour, alpha=0.15, linewidth=0)


def _draw_dots(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    x, y, _, _ = _thinned(x, y, MOST_POINTS_IN_A_CROWD)
    axes.plot(x, y, "o", color=colour, markersize=5, markeredgecolor="white", markeredgewidth=0.5, zorder=3)


def _thinned(x: np.ndarray, y: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
    """The mean x, and the mean, lowest and highest y, of at most so many stretches."""
    if len(x) <= most:
        return x, y, y, y
    edges = np.linspace(0, len(x), most + 1).astype(int)
    starts, sizes = edges[:-1], np.diff(edges)
    means = [np.add.reduceat(values, starts, dtype=float) / sizes for values in (x, y)]
    return *means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def _spread(values: np.ndarray) -> float:
    return float(values.max() / values.min())


def _repeats(metrics: Sequence[LoggedMetric]) -> str:
    sentences = []
    for metric in metrics:
        if metric.repeats:
            sentences.append(f"The curve of {metric.name} is also that of {', '.join(metric.repeats)}.")
    return " ".join(sentences)


def _shortened(name: str) -> str:
    return name if len(name) < 36 else f"…{name[-34:]}"
