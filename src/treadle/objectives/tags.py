"""From each evaluation set's sums to figures for the whole, for each set and for each tag."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.objectives.base import Objective


def summarize_sets(
    objective: Objective, sums: Mapping[str, Mapping[str, Tensor]], tags: Mapping[str, Sequence[str]] | None = None
) -> dict[str, Any]:
    """Plain figures pool the sets' sums; macro ones give each set that has targets one vote."""
    each = {name: objective.summarize(found) for name, found in sums.items()}

    def pooled(names: Sequence[str]) -> dict[str, Any]:
        figures = objective.summarize({key: sum(sums[n][key] for n in names) for key in sums[names[0]]})  # type: ignore[misc]
        for key in [key for key in ("loss", "bpb") if key in figures]:
            values = [each[name][key] for name in names if each[name][key] is not None]
            figures[f"macro_{key}"] = statistics.fmean(values) if values else None
        return figures

    members = defaultdict(list)
    for name in sums:
        paths = [tag.split("/") for tag in (name, *(tags or {}).get(name, ()))]
        for tag in sorted({"/".join(path[: n + 1]) for path in paths for n in range(len(path))} - {name}):
            members[tag].append(name)
    by_tag = {tag: pooled([tag] * (tag in sums) + names) for tag, names in members.items()}
    by_tag = {tag: {"micro_loss": figures["loss"], **figures} for tag, figures in by_tag.items()}
    return {**pooled(list(sums)), "sources": each, **({"tags": by_tag} if by_tag else {})}


def as_metrics(prefix: str, result: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers of a result under flat keys: eval/loss, eval/TAG/loss, and so on."""
    metrics = {f"{prefix}/{key}": value for key, value in result.items() if not isinstance(value, dict | list)}
    for name, figures in (result.get("sources", {}) | result.get("tags", {})).items():
        metrics |= as_metrics(f"{prefix}/{name}", figures)
    return metrics
