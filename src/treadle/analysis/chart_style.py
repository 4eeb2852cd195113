"""What the page's charts share: colours, style, and turning matplotlib's axes into SVG."""

import html
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullFormatter

from treadle.analysis.runs import LoggedRun
from treadle.terminal import escaped

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555", "#8c564b", "#9a9a00")
STYLE = {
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


class Chart(NamedTuple):
    title: str
    picture: str
    note: str = ""


def new_axes() -> Axes:
    return Figure(figsize=(4.2, 2.7), layout="constrained").subplots()


def figure_of(axes: Axes) -> Figure:
    return cast(Figure, axes.figure)  # never a SubFigure


def svg(axes: Axes, tooltips: Mapping[str, str] | None = None) -> str:
    """`tooltips` are by the gid of a line. A browser shows one when the pointer rests on that line."""
    for label in figure_of(axes).findobj(Text):  # matplotlib fails on a name that is not UTF-8
        label.set_text(escaped(label.get_text()))
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure_of(axes).savefig(buffer, format="svg", metadata=no_metadata)
    # Within HTML it needs no preamble, and takes its size from the page.
    text = re.sub(r'\A.*?<svg [^>]*(viewBox="[^"]*")[^>]*>', r"<svg \1>", buffer.getvalue(), flags=re.DOTALL)
    if not tooltips:
        return text

    def with_title(match: re.Match[str]) -> str:
        return f'<g class="curve"><title>{html.escape(tooltips[match[1]])}</title>'

    return re.sub(r'<g id="(curve\d+)">', with_title, text)


def label_log_axis(axis: Any, formatter: Any) -> None:
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())
    low, high = axis.get_view_interval()
    if high < 20 * low:  # too few powers of ten to read it by
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
