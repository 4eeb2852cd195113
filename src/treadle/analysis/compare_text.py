"""A comparison in words and cells, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.analysis.runs import brief

_GATES = {True: "passed", False: "failed", None: "needs more scales"}


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def comparison_table(comparison: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each group. A column that would be empty is left out."""
    groups, metric = comparison["groups"], comparison["metric"]

    def column(key: str, form: str) -> list[str]:
        return ["" if group.get(key) is None else form.format(group[key]) for group in groups]

    columns = {key: [brief(group["settings"][key]) for group in groups] for key in comparison["telling_settings"]}
    columns |= {"seeds": column("seeds", "{}"), "loss": column("loss", "{:.4f}"), "bpb": column("bpb", "{:.4f}")}
    columns[metric] = [a + b for a, b in zip(column("score", "{:.4f}"), column("spread", " ± {:.4f}"), strict=True)]
    columns |= {"accuracy": column("accuracy", "{:.2%}"), "FLOPs": column("flops", "{:.2e}")}
    columns |= {"seconds": column("train_seconds", "{:,.1f}"), "difference": column("difference", "{:+.4f}")}
    columns |= {"p": column("p", "{:.3f}"), "verdict": column("verdict", "{}")}
    columns |= {"loss factor": column("loss_factor", "{:.4g}"), "speedup": column("speedup", "{:.4g}")}
    columns["run"] = [group["runs"][0] + ", ..." * (len(group["runs"]) > 1) for group in groups]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def findings(comparison: Mapping[str, Any]) -> list[str]:
    """What the table does not say."""
    groups, lines = comparison["groups"], []
    if not comparison["ranked"]:
        lines.append(f"Not ranked: {comparison['why_not_ranked']}.")
    if any(group["verdict"] == "noise unknown" for group in groups):
        lines.append("One seed cannot tell a difference from noise. Train more with sweep --vary seed=0,1,2.")
    if any("loss_factor" in group and group["speedup"] is None for group in groups):
        lines.append("Where the hardware differs there is only the loss factor, and the gates go by that.")
    for group in groups:
        if not 0.8 <= (ratio := group.get("budget_ratio", 1)) <= 1.25:
            name = group["runs"][0]
            lines.append(f"{name} has {ratio:.3g} times its baseline's budget, so its speedup leans on the exponent.")
    for fit in comparison["laws"]:
        said = [f"gate {n} {_GATES[fit[f'gate_{n}']]}" for n in (1, 2) if f"gate_{n}" in fit]
        if law := fit["law"]:
            said.append(
                f"{comparison['metric']} = {law['asymptote']:g} + {law['coefficient']:.4g} C^{-law['exponent']:.4g}"
            )
            said.append(", ".join(f"{point['score']:.4f} at {point['budget']:.3g}" for point in fit["predicted"]))
        lines += [f"{fit['name']}: {'; '.join(said)}."] if said else []
    for fit in comparison["isoflop"]:
        tried = f"The best tried is {fit['best_size_tried']:,.0f} ({fit['best_run']})."
        found = "the parabola has no lowest point among these sizes, so try a wider range"
        if fit["best_size"]:
            found = f"the best size is about {fit['best_size']:,.0f} active parameters"
        lines.append(f"At {fit['budget']:.3g} FLOPs {found}. {tried}")
    return lines


def comparison_text(comparison: Mapping[str, Any]) -> str:
    groups = comparison["groups"]
    rest = [key for key in groups[0]["settings"] if key not in comparison["telling_settings"]]
    also = [[f"  {key}", *(brief(group["settings"][key]) for group in groups)] for key in rest]
    parts = [aligned(comparison_table(comparison)), "\n".join(findings(comparison))]
    parts.append(f"These differ too, row by row:\n{aligned(also)}" if also else "")
    return "\n\n".join(filter(None, parts))
