"""Variants against a baseline: which runs are the baseline, effective speedups, fitted laws and the two gates."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.analysis import laws
from treadle.analysis.formatting import brief
from treadle.analysis.method import Method, higher_is_better
from treadle.analysis.run_groups import (
    RunGroup,
    by_interest,
    group_by,
    nearest_scale,
    split_by_settings,
    tells_more_apart,
)
from treadle.analysis.runs import LoggedRun, differing
from treadle.analysis.speedups import is_faster, speedup
from treadle.errors import SettingsError

Baselines = Mapping[float, RunGroup]
"""By scale, the smallest first."""


def choose_baselines(groups: Sequence[RunGroup], method: Method) -> Baselines:
    """The groups that --baseline picks. Every other group moves to the nearest of their scales."""
    if not method.baseline:
        return {}
    chosen = []
    for group in groups:
        if any(_is_baseline(run, method) for run in group.runs):
            chosen.append(group)
    if not chosen:
        typed = " ".join(method.baseline)
        raise SettingsError(f"--baseline {typed} picks no run. Give a run's folder, or SETTING=VALUE.")
    for same_scale in group_by(chosen, lambda group: group.scale):
        if len(same_scale) > 1:
            raise SettingsError(
                f"--baseline picks both {same_scale[0].name} and {same_scale[1].name}, which have one budget and "
                "differ in more than the seed. Name it more narrowly."
            )
    scales = [group.scale for group in chosen]
    for group in groups:
        if group not in chosen:
            group.scale = nearest_scale(group.budget, scales)
    chosen.sort(key=lambda group: group.scale)
    return {group.scale: group for group in chosen}


def _is_baseline(run: LoggedRun, method: Method) -> bool:
    """A run must match every SETTING=VALUE, and lie in one of the folders if any is named."""
    folders = method.baseline_folders
    for word in method.baseline:
        if word not in folders and not _has_setting(run, word):
            return False
    if not folders:
        return True
    return any(Path(folder).resolve() in (run.path, run.path.parent) for folder in folders)


def _has_setting(run: LoggedRun, word: str) -> bool:
    key, _, typed = word.partition("=")
    key = key.replace("-", "_")
    if key not in run.settings:
        return False
    try:
        return run.settings[key] == float(typed)
    except ValueError:
        return brief(run.settings[key]) == typed


def fitted_laws(groups: Sequence[RunGroup], baselines: Baselines, method: Method) -> list[dict[str, Any]]:
    """The baseline's fit, then each variant's, made the same way, with its gates."""
    if not baselines or higher_is_better(groups[0].metric):
        return []
    baseline_fit = _fit("baseline", list(baselines.values()), method)
    fits = [baseline_fit]
    scales = sorted(method.scales or baselines)
    for name, series in _variants(groups, baselines).items():
        fit = _fit(name, series, method)
        wins = {group.scale: is_faster(speedup(group, baselines[group.scale], method)) for group in series}
        # Either has no predictions if it was trained at one budget only.
        predictions = zip(fit["predicted"], baseline_fit["predicted"], strict=False)
        stays_lower = all(ours["score"] < theirs["score"] for ours, theirs in predictions)

        gate_1 = _gate(wins, scales[:2], fewest_scales=2)
        gate_2 = _gate(wins, scales, fewest_scales=2 if method.scales else 4)
        if gate_2 == "passed" and not stays_lower:
            gate_2 = "failed"
        for key, verdict in (("gate_1", gate_1), ("gate_2", gate_2)):
            fit[key] = {"passed": True, "failed": False}.get(verdict)
            fit[f"{key}_verdict"] = verdict
        fits.append(fit)
    return fits


def _gate(wins: Mapping[float, bool | None], scales: Sequence[float], fewest_scales: int) -> str:
    """Whether the variant is faster at all these scales. A win of None is within noise."""
    known = [wins[scale] for scale in scales if scale in wins]
    if False in known:
        return "failed"
    if len(known) < max(len(scales), fewest_scales):
        return "needs more scales"
    if None in known:
        return "undecided"
    return "passed"


def _fit(name: str, series: Sequence[RunGroup], method: Method) -> dict[str, Any]:
    budgets = [group.budget for group in series]
    scores = [group.score for group in series]
    fit: dict[str, Any] = {"name": name, "budgets": budgets, "scores": scores, "law": None, "predicted": []}
    if len(set(budgets)) > 1:
        law = laws.fit_law(budgets, scores, method.asymptote or 0)
        fit["law"] = asdict(law)
        fit["predicted"] = [{"budget": budget, "score": law(budget)} for budget in method.horizons]
    return fit


def _variants(groups: Sequence[RunGroup], baselines: Baselines) -> dict[str, list[RunGroup]]:
    """Each change, followed over the scales, under a name that says what it is."""
    others = [group for group in groups if group not in baselines.values()]
    changed = []
    for group in others:
        changed += differing([group.settings, baselines[group.scale].settings])
    candidates = by_interest(groups, dict.fromkeys(changed))
    # A setting that the baseline itself changes with scale, such as its rate, is the last to tell variants apart.
    scaled = differing([group.settings for group in baselines.values()])
    candidates.sort(key=lambda key: key in scaled)

    keys: list[str] = []
    for key in candidates:
        if not keys or tells_more_apart(others, keys, key):
            keys.append(key)
        if all(map(_has_one_group_a_scale, split_by_settings(others, keys))):
            break

    variants = {}
    for series in split_by_settings(others, keys):
        name = " ".join(f"{key}={brief(series[0].settings.get(key))}" for key in keys)
        variants[name] = series
    return variants


def _has_one_group_a_scale(series: Sequence[RunGroup]) -> bool:
    return len({group.scale for group in series}) == len(series)
