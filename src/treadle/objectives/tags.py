"""From each evaluation set's sums to figures for the whole, for each set and for each tag."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from treadle.objectives.base import Objective
from treadle.objectives.totals import add

MAIN_TAG = "*"
"""If some sets have this tag, the figures of the whole are theirs alone."""


def summarize_sets(
    objective: Objective, sums: Mapping[str, Mapping[str, Tensor]], tags: Mapping[str, Sequence[str]] | None = None
) -> dict[str, Any]:
    """The figures of all sets together, with each set's under `sources` and each tag's under `tags`."""
    members = _sets_by_tag(list(sums), tags or {})
    main_sets = members.pop(MAIN_TAG, list(sums))
    result = _pooled(objective, [sums[name] for name in main_sets])
    result["sources"] = {name: objective.summarize(set_sums) for name, set_sums in sums.items()}
    by_tag = {}
    for tag, names in members.items():
        figures = _pooled(objective, [sums[name] for name in names])
        by_tag[tag] = {"micro_loss": figures["loss"], **figures}
    if by_tag:
        result["tags"] = by_tag
    return result


def _pooled(objective: Objective, sets: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    """Plain figures add the sets' sums up; macro ones give each set that has targets one vote."""
    totals: dict[str, Any] = {}
    for set_sums in sets:
        add(totals, set_sums)
    figures = objective.summarize(totals)

    by_set = [objective.summarize(set_sums) for set_sums in sets]
    for key in ("loss", "bpb"):
        if key in figures:
            values = [set_figures[key] for set_figures in by_set if set_figures[key] is not None]
            figures[f"macro_{key}"] = statistics.fmean(values) if values else None
    return figures


def _sets_by_tag(names: Sequence[str], tags: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Names and tags are paths: a set that is named or tagged "a/b/c" also has the tags "a" and "a/b"."""
    members = defaultdict(list)
    for name in names:
        own_tags = set()
        for path in (name, *tags.get(name, ())):
            parts = path.split("/")
            for depth in range(1, len(parts) + 1):
                own_tags.add("/".join(parts[:depth]))
        for tag in sorted(own_tags - {name}):
            members[tag].append(name)
    for tag, tagged in members.items():
        if tag in names:  # a set whose name others have as a tag belongs with them
            tagged.insert(0, tag)
    return members


def as_metrics(prefix: str, result: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers of a result under flat keys: eval/loss, eval/TAG/loss, and so on."""
    metrics = {}
    for key, value in result.items():
        if not isinstance(value, dict | list):
            metrics[f"{prefix}/{key}"] = value
    parts = result.get("sources", {}) | result.get("tags", {})
    for name, figures in parts.items():
        metrics |= as_metrics(f"{prefix}/{name}", figures)
    return metrics
