"""The page's charts, as SVG. Each is left out if no run has anything to show in it."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from treadle.analysis.runs import LoggedRun

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555", "#8c564b", "#9a9a00")
MOST_POINTS = 400
MOST_SOURCES = 24
MOST_LOAD_MAPS = 3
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

Chart = tuple[str, str]
"""A title and a picture."""


def sections(colours: Mapping[LoggedRun, str], comparison: Mapping[str, Any] | None) -> dict[str, list[Chart]]:
    def curves(title: str, key: str, against: str = "tokens", log: bool = False) -> list[Chart]:
        return _chart(title, lambda axes: _curves(axes, colours, key, against, log))

    watched = [(f"Norm of the {part}", f"norm/{part}") for part in ("parameters", "updates")]
    axes_of_loss = {"tokens": "tokens", "seconds": "train_seconds", "FLOPs": "flops"}
    with matplotlib.rc_context(_STYLE):
        found = {
            "Loss: lines in training, dots held out": [
                chart for name, key in axes_of_loss.items() for chart in curves(f"Against {name}", "loss", key)
            ],
            "Held out": [
                *_chart("Loss by source", lambda axes: _by_source(axes, colours)),
                *_chart("Loss by loop count", lambda axes: _by_loops(axes, colours)),
                *curves("Accuracy", "eval/accuracy"),
                *(_fits(comparison) if comparison else ()),
            ],
            "Rates and norms": [
                *curves("Learning rate", "lr"),
                *curves("Gradient norm", "grad_norm", log=True),
                *curves("Tokens a second", "tokens_per_s"),
                *(chart for title, key in watched for chart in curves(title, key)),
            ],
            "Experts": [*curves("Busiest expert over the mean", "router/busiest"), *_load_maps(list(colours))],
        }
    return {title: charts for title, charts in found.items() if charts}


def _chart(title: str, draw: Callable[[Any], object]) -> list[Chart]:
    figure = Figure(figsize=(4.2, 2.7), layout="constrained")
    draw(axes := figure.subplots())
    if not axes.has_data():
        return []
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Within HTML it needs no preamble, and takes its size from the page.
    return [(title, re.sub(r'\A.*?<svg [^>]*(viewBox="[^"]*")[^>]*>', r"<svg \1>", text.getvalue(), flags=re.DOTALL))]


def _curves(axes: Any, colours: Mapping[LoggedRun, str], key: str, against: str, log: bool) -> None:
    for run, colour in colours.items():
        x, y = run.series(key, against)
        if len(x) > MOST_POINTS:
            x, y = ([part.mean() for part in np.array_split(values, MOST_POINTS)] for values in (x, y))
        if x:
            axes.plot(x, y, color=colour, alpha=0.7, marker="." if len(x) < 3 else "")
        if key == "loss" and (held_out := run.series("eval/loss", against))[0]:
            axes.plot(*held_out, "o", color=colour, markeredgecolor="white", markeredgewidth=0.5, zorder=3)
    axes.set_xlabel({"train_seconds": "seconds", "flops": "FLOPs"}.get(against, against))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if log and axes.has_data() and axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
        _logarithmic(axes, "y")


def _logarithmic(axes: Any, side: str) -> None:
    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    axis.set_major_formatter(EngFormatter(sep="") if side == "x" else "{x:g}")
    narrow = axis.get_view_interval()[1] < 20 * axis.get_view_interval()[0]
    axis.set_minor_formatter(NullFormatter())
    if narrow:
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))


def _latest(run: LoggedRun, ending: str) -> dict[str, Any]:
    """The last line of metrics that has a key with this ending."""
    return next((line for line in reversed(run.metrics) if any(key.endswith(ending) for key in line)), {})


def _held_out(run: LoggedRun) -> tuple[dict[str, float], dict[str, float]]:
    """The latest losses by evaluation, and those of the main one by source. Only a pool of sets has a macro loss."""
    line = _latest(run, "/loss")
    losses = {
        key.removesuffix("/loss"): loss for key, loss in line.items() if key.endswith("/loss") and loss is not None
    }
    pools = [name for name in losses if f"{name}/macro_loss" in line]
    evaluations = {name: losses[name] for name in pools if f"{name}/micro_loss" not in line}
    inside_others = tuple(f"{name}/" for name in list(evaluations)[1:])
    sources = [name for name in losses if name not in pools and not name.startswith(inside_others)]
    return evaluations, {name.removeprefix(f"{next(iter(evaluations), '')}/"): losses[name] for name in sources}


def _by_source(axes: Any, colours: Mapping[LoggedRun, str]) -> None:
    losses = {run: _held_out(run)[1] for run in colours}
    names = list(dict.fromkeys(name for found in losses.values() for name in found))
    if len(names) > MOST_SOURCES:
        axes.set_ylabel(f"the first {MOST_SOURCES} of {len(names)}")
    names = names[:MOST_SOURCES]
    for run, found in losses.items():
        if rows := [row for row, name in enumerate(names) if name in found]:
            axes.plot([found[names[row]] for row in rows], rows, "o", color=colours[run], alpha=0.8)
    axes.set_yticks(range(len(names)), [name if len(name) < 25 else f"…{name[-23:]}" for name in names])
    axes.set(xlabel="loss", ylim=(max(1, len(names)) - 0.5, -0.5))
    axes.figure.set_figheight(max(2.7, 0.18 * len(names)))


def _by_loops(axes: Any, colours: Mapping[LoggedRun, str]) -> None:
    for run, colour in colours.items():
        counts = {re.search(r"loops?\D?(\d+)$", name): loss for name, loss in _held_out(run)[0].items()}
        if points := sorted((int(count[1]), loss) for count, loss in counts.items() if count):
            axes.plot(*zip(*points, strict=True), "o-", color=colour)
    axes.set_xlabel("loops")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _load_maps(runs: Sequence[LoggedRun]) -> Iterator[Chart]:
    def draw(axes: Any, counts: np.ndarray) -> None:
        loads = counts / counts.mean(1, keepdims=True)
        image = axes.imshow(loads, aspect="auto", cmap="RdBu_r", vmin=0, vmax=2, interpolation="none")
        axes.figure.colorbar(image, label="tokens over the mean", extend="max")
        axes.set(xlabel="expert", ylabel="layer")
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    for run in [run for run in runs if _latest(run, "/counts")][:MOST_LOAD_MAPS]:
        line = _latest(run, "/counts")
        counts = np.array([value for key, value in line.items() if key.endswith("/counts")])
        yield from _chart(f"Loads at step {line['step']:,} of {run.name}", lambda axes, c=counts: draw(axes, c))  # type: ignore[misc]


def _fits(comparison: Mapping[str, Any]) -> Iterator[Chart]:
    def draw(axes: Any, name: str, curves: Mapping[str, tuple[Sequence[float], Sequence[float], Callable]]) -> None:
        for number, (label, (x, y, fitted)) in enumerate(curves.items()):
            smooth, colour = np.geomspace(min(x) / 1.2, max(x) * 1.2, 40), ("#222222", "#999999", *PALETTE)[number % 12]
            axes.plot(smooth, fitted(smooth), color=colour)
            axes.plot(x, y, "osD^v"[number % 5], color=colour, label=f" {label}")
        if curves:
            axes.set(xlabel=name, ylabel=comparison["metric"])
            axes.legend(frameon=False)
            _logarithmic(axes, "x")

    def law(asymptote: float, coefficient: float, exponent: float) -> Callable:
        return lambda budgets: asymptote + coefficient * budgets**-exponent

    def parabola(coefficients: Sequence[float]) -> Callable:
        return lambda sizes: np.polyval(coefficients, np.log(sizes))

    laws = {f["name"]: (f["budgets"], f["scores"], law(**f["law"])) for f in comparison["laws"] if f["law"]}
    sizes = {
        f"{f['budget']:.2g} FLOPs": (f["sizes"], f["scores"], parabola(f["parabola"])) for f in comparison["isoflop"]
    }
    yield from _chart("Scaling laws", lambda axes: draw(axes, "FLOPs, without the head", laws))
    yield from _chart("Sizes at one budget", lambda axes: draw(axes, "active parameters", sizes))
