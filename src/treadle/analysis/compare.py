"""Finished runs side by side: seeds grouped, ranked if they were scored on the same text, and judged against noise."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from treadle.analysis import laws
from treadle.analysis.runs import SEEDS, LoggedRun, brief, differing
from treadle.errors import InputError, SettingsError, suggestion
from treadle.settings.values import Amount

FORMAT_VERSION = 1
SAME_SCALE = 1.25
"""Budgets within this ratio are one scale: steps are whole, and a change moves the cost of a token a little."""
NOISE = 0.05


@dataclass(frozen=True, kw_only=True)
class Method:
    baseline: tuple[str, ...] = ()
    """The runs to judge the others against: their folders, or settings that pick them, such as optim.name=adamw."""
    metric: str | None = None
    """A held-out figure of which less is better, such as macro_loss or SOURCE/bpb. Default: loss, or bpb."""
    scales: tuple[Amount, ...] = ()
    """Budgets in FLOPs; a run counts at the nearest. Default: runs within 25% of each other are one scale."""
    asymptote: Amount = laws.ASYMPTOTE
    """The loss that endless compute would reach."""
    exponent: Amount = laws.EXPONENT
    """Of the scaling law that turns a lower loss into a speedup."""
    horizons: tuple[Amount, ...] = (1e21, 1e23)
    """Budgets at which gate 2 compares the fitted laws."""

    @property
    def baseline_folders(self) -> list[str]:
        return [name for name in self.baseline if os.path.exists(name)]


class RunGroup:
    """Runs that differ only in their seeds."""

    def __init__(self, runs: list[LoggedRun], metric: str) -> None:
        self.runs, self.settings = runs, {key: value for key, value in runs[0].settings.items() if key not in SEEDS}
        # A repeat of one seed says nothing about noise.
        by_seed = {tuple(run.settings.get(key) for key in SEEDS): run for run in runs}
        self.scores = [score for run in by_seed.values() if (score := _score(run, metric)) is not None]
        self.score = statistics.fmean(self.scores) if self.scores else math.nan
        self.budget = self.scale = statistics.fmean(run.budget for run in runs)

    def mean(self, figure: Callable[[LoggedRun], float | None]) -> Any:
        values = [value for run in self.runs if (value := figure(run)) is not None]
        return statistics.fmean(values) if values else None

    def total(self, key: str) -> Any:
        return self.mean(lambda run: run.summary.get(key))


def compare(runs: Sequence[LoggedRun], method: Method) -> dict[str, Any]:
    """What `treadle compare --json` prints."""
    for run in runs:
        if run.status != "done":
            raise InputError(f"{run.path} has not finished ({run.status}). Train it to its end, or leave it out.")
    if not all(number > 0 for number in (method.exponent, *method.scales, *method.horizons)):
        raise SettingsError("--exponent, --scales and --horizons must be above 0.")
    metric = _metric(runs, method)
    obstacle = _obstacle(runs, metric)
    if method.baseline:
        _refuse_unlike(runs, obstacle, metric, method.asymptote)
    groups = [RunGroup(members, metric) for members in _by(runs, lambda run: run.kind)]
    for group, scale in zip(groups, _scales([group.budget for group in groups], method.scales), strict=True):
        group.scale = scale
    baselines = _baselines(groups, method)
    if not obstacle:
        groups.sort(key=lambda group: (group.scale if baselines else 0, group.score))
    keys = differing([group.settings for group in groups])
    rows = [_row(group, keys) for group in groups]
    for group, row in zip(groups, rows, strict=True) if not obstacle else ():
        reference = baselines.get(group.scale) if baselines else groups[0]
        if reference is group:
            row["verdict"] = "baseline" if baselines else "best"
        elif reference is not None:
            row |= _verdict(group, reference) | (_speedup(group, reference, method) if baselines else {})
    return {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "ranked": not obstacle,
        "why_not_ranked": obstacle,
        "telling_settings": _telling(groups, keys),
        "groups": rows,
        "laws": _laws(groups, baselines, method) if baselines else [],
        "isoflop": [] if obstacle else _isoflops(groups, method),
    }


def _by(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def _score(run: LoggedRun, metric: str) -> float | None:
    score = run.scores.get(metric)
    return score if score is not None and math.isfinite(score) else None


def _metric(runs: Sequence[LoggedRun], method: Method) -> str:
    if method.metric is None:
        return "loss" if _one_tokenizer(runs) else "bpb"
    metric = method.metric.removeprefix("eval/")
    known = [key for run in runs for key in run.scores if key.endswith(("loss", "bpb", "perplexity"))]
    if metric not in known:
        raise SettingsError(f"--metric {metric} is not a held-out loss of these runs. {suggestion(metric, known)}")
    return metric


def _one_tokenizer(runs: Sequence[LoggedRun]) -> bool:
    return len({run.fingerprints.get("tokenizer") for run in runs}) == 1


def _scored_on(run: LoggedRun) -> tuple[Any, ...]:
    """The text, the share of it that was held out, and if only some of its rows were scored, what picked them."""
    limit, length = run.config.get("eval_rows"), run.settings.get("seq_len") or 1
    largest = max((source.get("tokens", 0) for source in run.result.get("sources", {}).values()), default=0)
    sampled = isinstance(limit, int) and largest > (limit - 1) * (length - 1)
    share = None if run.config.get("eval_data") else run.settings.get("holdout")
    return run.fingerprints.get("eval_data"), share, sampled and (limit, length, run.fingerprints.get("tokenizer"))


def _obstacle(runs: Sequence[LoggedRun], metric: str) -> str | None:
    """Why the runs' scores cannot be set against each other."""
    for run in runs:
        if _score(run, metric) is None:
            return f"{run.name} has no held-out {metric}"
    if not metric.endswith("bpb") and not _one_tokenizer(runs):
        return f"their tokenizers differ, and {metric} is per token"

    def amount(run: LoggedRun) -> float:
        """Targets scored, or a multiple of their bytes."""
        tokens = run.result.get("tokens", 0)
        return tokens if _one_tokenizer(runs) else tokens * run.result["loss"] / run.result["bpb"]

    for run in runs[1:]:
        if _scored_on(run) != _scored_on(runs[0]) or not math.isclose(amount(run), amount(runs[0]), rel_tol=0.02):
            return f"{runs[0].name} and {run.name} were scored on different text"
    return None


def _refuse_unlike(runs: Sequence[LoggedRun], obstacle: str | None, metric: str, asymptote: float) -> None:
    if not _one_tokenizer(runs):
        obstacle = "the runs' tokenizers differ"
    elif len(lengths := {run.settings.get("seq_len") for run in runs}) > 1:
        obstacle = f"the runs differ in --seq-len ({', '.join(map(str, lengths))})"
    if obstacle:
        raise InputError(
            f"No speedup can be given: {obstacle}. "
            "Train them with one --tokenizer, --eval-data and --seq-len, or leave out --baseline."
        )
    for run in runs:
        if (score := _score(run, metric) or 0) <= asymptote:
            raise SettingsError(
                f"{run.name} has a {metric} of {score:.4f}, which is not above the asymptote of {asymptote}. "
                "Give a lower --asymptote."
            )


def _scales(budgets: Sequence[float], given: Sequence[float]) -> list[float]:
    """The scale at which each budget counts."""
    if given:
        return [min(given, key=lambda scale: abs(math.log(scale / budget))) for budget in budgets]
    found, scale = {}, 0.0
    for budget in sorted(budgets):
        found[budget] = scale = budget if budget > SAME_SCALE * scale else scale
    return [found[budget] for budget in budgets]


def _baselines(groups: Sequence[RunGroup], method: Method) -> dict[float, RunGroup]:
    """By scale, to the nearest of which the other groups move. Any of the folders picks a run, and all the settings."""
    if not (names := method.baseline):
        return {}
    folders = {Path(name).resolve() for name in method.baseline_folders}
    wanted = [name.partition("=") for name in names if name not in method.baseline_folders]

    def picked(run: LoggedRun) -> bool:
        found = all(_equal(run.settings.get(key.replace("-", "_"), ...), value) for key, _, value in wanted)
        return found and (not folders or bool(folders & {run.path, run.path.parent}))

    chosen = [group for group in groups if any(map(picked, group.runs))]
    if not chosen:
        raise SettingsError(f"--baseline {' '.join(names)} picks no run. Give a run's folder, or SETTING=VALUE.")
    for same in _by(chosen, lambda group: group.scale):
        if len(same) > 1:
            raise SettingsError(
                f"--baseline picks both {same[0].runs[0].name} and {same[1].runs[0].name}, which have one budget and "
                "differ in more than the seed. Name it more narrowly."
            )
    for group, scale in zip(groups, _scales([g.budget for g in groups], [g.scale for g in chosen]), strict=True):
        group.scale = group.scale if group in chosen else scale
    return {group.scale: group for group in sorted(chosen, key=lambda group: group.scale)}


def _equal(value: object, typed: str) -> bool:
    try:
        return value == float(typed)
    except ValueError:
        return brief(value) == typed


def _by_interest(groups: Sequence[RunGroup], keys: Iterable[str]) -> list[str]:
    """The settings that the user chose come before those that followed from them."""
    given = {key for group in groups for run in group.runs for key in run.record.get("given", ())}
    length = {"steps"} if given & {"steps", "epochs", "tokens"} else set()  # it may follow from a budget, so comes last
    return sorted(keys, key=lambda key: (key != "recipe", key not in given | length, key in length))


def _split(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[list[RunGroup]]:
    return _by(groups, lambda group: repr([group.settings.get(key) for key in keys]))


def _telling(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[str]:
    """Enough of the differing settings to tell the groups apart."""
    telling: list[str] = []
    for key in _by_interest(groups, keys):
        if len(_split(groups, [*telling, key])) > len(_split(groups, telling)):
            telling.append(key)
    return telling


def _row(group: RunGroup, keys: Sequence[str]) -> dict[str, Any]:
    return {
        "runs": [run.name for run in group.runs],
        "settings": {key: group.settings.get(key) for key in keys},
        "seeds": len(group.scores) or len(group.runs),
        "score": group.score if group.scores else None,
        "spread": statistics.stdev(group.scores) if len(group.scores) > 1 else None,
        **{key: group.mean(lambda run, key=key: _score(run, key)) for key in ("loss", "bpb", "accuracy")},  # type: ignore[misc]
        **{key: group.total(key) for key in ("active_parameters", "tokens", "flops", "train_seconds")},
        "budget": group.budget,
        "tokens_per_s": group.mean(lambda run: run.speed),
        "verdict": None,
    }


def _verdict(group: RunGroup, reference: RunGroup) -> dict[str, Any]:
    difference, chance = group.score - reference.score, laws.chance_of_difference(group.scores, reference.scores)
    verdict = "better" if difference < 0 else "worse"
    verdict = "noise unknown" if chance is None else "within noise" if chance > NOISE else verdict
    return {"difference": difference, "p": chance, "verdict": verdict}


def _speedup(variant: RunGroup, baseline: RunGroup, method: Method) -> dict[str, Any]:
    """The baseline's time to the variant's loss, over the variant's. Times on unlike hardware say nothing."""
    factor = laws.loss_factor(baseline.score, variant.score, method.asymptote, method.exponent)
    found = {"loss_factor": factor, "budget_ratio": variant.budget / baseline.budget}
    if len({repr(run.record.get("hardware")) for run in (*variant.runs, *baseline.runs)}) > 1:
        return found | {"speedup": None}
    before, after = (group.total("tokens") / group.mean(lambda run: run.speed) for group in (baseline, variant))
    return found | {"speedup": factor * before / after}


def _variants(groups: Sequence[RunGroup], baselines: dict[float, RunGroup]) -> dict[str, list[RunGroup]]:
    """Each change, followed over the scales, under a name that says what it is."""
    others = [group for group in groups if group not in baselines.values()]
    growing = differing([group.settings for group in baselines.values()])
    changed = {key: 0 for g in others for key in differing([g.settings, baselines[g.scale].settings])}
    keys: list[str] = []
    # A setting that the baseline itself changes with scale, such as its rate, is the last to tell variants apart.
    for key in sorted(_by_interest(groups, changed), key=lambda key: key in growing):
        if not keys or len(_split(others, [*keys, key])) > len(_split(others, keys)):
            keys.append(key)
        if all(len({group.scale for group in series}) == len(series) for series in _split(others, keys)):
            break
    return {
        " ".join(f"{k}={brief(series[0].settings.get(k))}" for k in keys): series for series in _split(others, keys)
    }


def _laws(groups: Sequence[RunGroup], baselines: dict[float, RunGroup], method: Method) -> list[dict[str, Any]]:
    """The baseline's fit, then each variant's, made the same way, with its gates. None is "cannot be said"."""

    def fitted(name: str, series: Sequence[RunGroup]) -> dict[str, Any]:
        budgets, scores = [group.budget for group in series], [group.score for group in series]
        law = laws.fit_law(budgets, scores, method.asymptote) if len(set(budgets)) > 1 else None
        predicted = [{"budget": budget, "score": law(budget)} for budget in method.horizons] if law else []
        return {"name": name, "budgets": budgets, "scores": scores, "law": law and asdict(law), "predicted": predicted}

    fits, scales = [fitted("baseline", list(baselines.values()))], sorted(method.scales or baselines)
    for name, series in _variants(groups, baselines).items():
        fit = fitted(name, series)
        figures = {group.scale: _speedup(group, baselines[group.scale], method) for group in series}
        faster = {scale: (found["speedup"] or found["loss_factor"]) > 1 for scale, found in figures.items()}
        lower = [a["score"] < b["score"] for a, b in zip(fit["predicted"], fits[0]["predicted"], strict=False)]
        for gate, needed, least, more in (
            ("gate_1", scales[:2], 2, []),
            ("gate_2", scales, 2 if method.scales else 4, lower),
        ):
            wins = [faster[scale] for scale in needed if scale in faster]
            complete = len(wins) == len(needed) >= least
            fit[gate] = all(wins + more) if complete else None if all(wins) else False
        fits.append(fit)
    return fits


def _isoflops(groups: Sequence[RunGroup], method: Method) -> list[dict[str, Any]]:
    """In a small model the head is much of the work, so runs may have been matched with it or without."""
    for scales in ([g.scale for g in groups], _scales([g.total("flops") for g in groups], method.scales)):
        at_one = {scale: [g for g, own in zip(groups, scales, strict=True) if own == scale] for scale in sorted(scales)}
        if fits := [{"budget": scale, **fit} for scale, same in at_one.items() if (fit := _isoflop(same))]:
            return fits
    return []


def _isoflop(groups: Sequence[RunGroup]) -> dict[str, Any] | None:
    """Over the sizes at one budget, each at its best."""
    best = [min(same, key=lambda g: g.score) for same in _by(groups, lambda g: g.total("active_parameters"))]
    if len(best) < 3:
        return None
    best.sort(key=lambda group: group.total("active_parameters"))
    sizes, scores = [group.total("active_parameters") for group in best], [group.score for group in best]
    parabola, lowest = laws.best_size(sizes, scores)
    winner = min(best, key=lambda group: group.score)
    fit = {"sizes": sizes, "scores": scores, "parabola": parabola, "best_size": lowest}
    return fit | {"best_size_tried": winner.total("active_parameters"), "best_run": winner.runs[0].name}
