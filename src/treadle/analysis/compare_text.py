"""A comparison in words and cells, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

from treadle.analysis.formatting import aligned, brief


def comparison_text(comparison: Mapping[str, Any]) -> str:
    parts = [aligned(comparison_table(comparison))]
    lines = findings(comparison)
    if lines:
        parts.append("\n".join(lines))
    groups = comparison["groups"]
    other_settings = []
    for key in groups[0]["settings"]:
        if key not in comparison["telling_settings"]:
            values = [brief(group["settings"][key]) for group in groups]
            other_settings.append([f"  {key}", *values])
    if other_settings:
        parts.append(f"These differ too, row by row:\n{aligned(other_settings)}")
    return "\n\n".join(parts)


def comparison_table(comparison: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each group. A column that would be empty is left out."""
    all_cells = [_cells(group, comparison) for group in comparison["groups"]]
    header = []
    for column in all_cells[0]:
        if any(cells[column] for cells in all_cells):
            header.append(column)
    table = [header]
    for cells in all_cells:
        table.append([cells[column] for column in header])
    return table


def _cells(group: Mapping[str, Any], comparison: Mapping[str, Any]) -> dict[str, str]:
    def cell(key: str, form: str) -> str:
        return "" if group.get(key) is None else form.format(group[key])

    cells = {key: brief(group["settings"][key]) for key in comparison["telling_settings"]}
    cells["seeds"] = cell("seeds", "{}")
    cells["loss"] = cell("loss", "{:.4f}")
    cells["bpb"] = cell("bpb", "{:.4f}")
    cells["accuracy"] = cell("accuracy", "{:.2%}")
    cells["macro_f1"] = cell("macro_f1", "{:.2%}")
    digits = ".2%" if comparison["metric"].endswith(("accuracy", "accuracy_norm", "f1")) else ".4f"
    # This may replace one of the four above.
    cells[comparison["metric"]] = cell("score", "{:" + digits + "}") + cell("spread", " ± {:" + digits + "}")
    cells["FLOPs"] = cell("flops", "{:.2e}")
    cells["seconds"] = cell("train_seconds", "{:,.1f}")
    cells["difference"] = cell("difference", "{:+" + digits + "}")
    cells["p"] = cell("p", "{:.3f}")
    cells["verdict"] = cell("verdict", "{}")
    cells["loss factor"] = cell("loss_factor", "{:.4g}")
    cells["speedup"] = cell("speedup", "{:.4g}")
    cells["95% interval"] = cell("interval", "{0[0]:.3g} to {0[1]:.3g}")
    cells["run"] = group["runs"][0]
    if len(group["runs"]) > 1:
        cells["run"] += ", ..."
    return cells


def findings(comparison: Mapping[str, Any]) -> list[str]:
    """What the table does not say."""
    groups = comparison["groups"]
    lines = []
    if not comparison["ranked"]:
        lines.append(f"Not ranked: {comparison['why_not_ranked']}.")
    if any(group["verdict"] == "noise unknown" for group in groups):
        lines.append("One seed cannot tell a difference from noise. Train more with sweep --vary seed=0,1,2.")
    if any("loss_factor" in group and group["speedup"] is None for group in groups):
        lines.append("Where the hardware differs there is only the loss factor, and the gates go by that.")
    if comparison["asymptote"] == 0:
        lines.append("The speedups take the loss's asymptote as 0, which understates differences. See --asymptote.")
    for group in groups:
        ratio = group.get("budget_ratio", 1)
        if not 0.8 <= ratio <= 1.25:
            name = group["runs"][0]
            lines.append(f"{name} has {ratio:.3g} times its baseline's budget, so its speedup leans on the exponent.")
    for fit in comparison["laws"]:
        clauses = _law_clauses(fit, comparison["metric"])
        if clauses:
            lines.append(f"{fit['name']}: {'; '.join(clauses)}.")
    lines += [_isoflop_sentence(fit) for fit in comparison["isoflop"]]
    return lines


def _law_clauses(fit: Mapping[str, Any], metric: str) -> list[str]:
    clauses = []
    if "gate_1" in fit:  # the baseline has no gates
        clauses.append(f"gate 1 {fit['gate_1_verdict']}")
        clauses.append(f"gate 2 {fit['gate_2_verdict']}")
    law = fit["law"]
    if law:
        clauses.append(f"{metric} = {law['asymptote']:g} + {law['coefficient']:.4g} C^{-law['exponent']:.4g}")
        clauses.append(", ".join(f"{point['score']:.4f} at {point['budget']:.3g}" for point in fit["predicted"]))
    return clauses


def _isoflop_sentence(fit: Mapping[str, Any]) -> str:
    if fit["best_size"]:
        outcome = f"the best size is about {fit['best_size']:,.0f} active parameters"
    else:
        outcome = "the parabola has no lowest point among these sizes, so try a wider range"
    tried = f"The best tried is {fit['best_size_tried']:,.0f} ({fit['best_run']})."
    return f"At {fit['budget']:.3g} FLOPs {outcome}. {tried}"
