"""Variants against a baseline: which runs are the baseline, effective speedups, fitted laws and the two gates."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.analysis import laws
from treadle.analysis.formatting import brief
from treadle.analysis.method import Method
from treadle.analysis.run_groups import (
    RunGroup,
    by_interest,
    group_by,
    nearest_scale,
    split_by_settings,
    tells_more_apart,
)
from treadle.analysis.runs import LoggedRun, differing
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


def speedup(variant: RunGroup, baseline: RunGroup, method: Method) -> dict[str, Any]:
    """The baseline's time to the variant's loss, over the variant's. Times on unlike hardware say nothing."""
    factor = laws.loss_factor(baseline.score, variant.score, method.asymptote, method.exponent)
    figures = {"loss_factor": factor, "budget_ratio": variant.budget / baseline.budget, "speedup": None}
    hardware = {repr(run.record.get("hardware")) for run in (*variant.runs, *baseline.runs)}
    if len(hardware) == 1:
        baseline_seconds = baseline.mean_summary("tokens") / baseline.speed
        variant_seconds = variant.mean_summary("tokens") / variant.speed
        figures["speedup"] = factor * baseline_seconds / variant_seconds
    return figures


def fitted_laws(groups: Sequence[RunGroup], baselines: Baselines, method: Method) -> list[dict[str, Any]]:
    """The baseline's fit, then each variant's, made the same way, with its gates."""
    if not baselines:
        return []
    baseline_fit = _fit("baseline", list(baselines.values()), method)
    fits = [baseline_fit]
    scales = sorted(method.scales or baselines)
    for name, series in _variants(groups, baselines).items():
        fit = _fit(name, series, method)
        is_faster = {}
        for group in series:
            figures = speedup(group, baselines[group.scale], method)
            is_faster[group.scale] = (figures["speedup"] or figures["loss_factor"]) > 1
        # Either has no predictions if it was trained at one budget only.
        predictions = zip(fit["predicted"], baseline_fit["predicted"], strict=False)
        stays_lower = all(ours["score"] < theirs["score"] for ours, theirs in predictions)

        fit["gate_1"] = _gate(is_faster, scales[:2], fewest_scales=2)
        fit["gate_2"] = _gate(is_faster, scales, fewest_scales=2 if method.scales else 4)
        if fit["gate_2"] and not stays_lower:
            fit["gate_2"] = False
        fits.append(fit)
    return fits


def _gate(is_faster: Mapping[float, bool], scales: Sequence[float], fewest_scales: int) -> bool | None:
    """Whether the variant is faster at all these scales. None if it has lost at none, but some are missing."""
    wins = [is_faster[scale] for scale in scales if scale in is_faster]
    if not all(wins):
        return False
    if len(wins) < max(len(scales), fewest_scales):
        return None
    return True


def _fit(name: str, series: Sequence[RunGroup], method: Method) -> dict[str, Any]:
    budgets = [group.budget for group in series]
    scores = [group.score for group in series]
    fit: dict[str, Any] = {"name": name, "budgets": budgets, "scores": scores, "law": None, "predicted": []}
    if len(set(budgets)) > 1:
        law = laws.fit_law(budgets, scores, method.asymptote)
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
