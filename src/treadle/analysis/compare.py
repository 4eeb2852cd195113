"""Finished runs side by side: seeds grouped, ranked if they were scored on the same text, and judged against noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.analysis import laws
from treadle.analysis.baselines import Baselines, choose_baselines, fitted_laws
from treadle.analysis.method import LOWER_IS_BETTER, Method, higher_is_better, is_task_figure
from treadle.analysis.run_groups import (
    RunGroup,
    by_interest,
    finite_score,
    group_by,
    group_seeds,
    scales_of,
    tells_more_apart,
)
from treadle.analysis.runs import LoggedRun, differing, find_runs, is_run
from treadle.analysis.speedups import speedup
from treadle.errors import InputError, SettingsError, notice, suggestion

FORMAT_VERSION = 1
LLAMA3_VOCABULARY = 128_256


def runs_to_compare(paths: Sequence[str | Path], method: Method) -> list[LoggedRun]:
    """A sweep's unfinished runs need not hide the rest, so they are named and left out."""
    runs = find_runs(paths, method.baseline_folders)
    finished = [run for run in runs if run.status == "done"]
    # Not so against a baseline, where dropping a bad seed would flatter a change, nor if the user named single runs.
    if method.baseline or any(map(is_run, paths)) or not finished:
        return runs
    for run in runs:
        if run.status != "done":
            notice(f"{run.name} is left out: it has not finished ({run.status}).")
    return finished


def compare(runs: Sequence[LoggedRun], method: Method) -> dict[str, Any]:
    """What `treadle compare --json` prints."""
    for run in runs:
        if run.status != "done":
            raise InputError(f"{run.path} has not finished ({run.status}). Train it to its end, or leave it out.")
    if not all(number > 0 for number in (method.exponent, *method.scales, *method.horizons)):
        raise SettingsError("--exponent, --scales and --horizons must be above 0.")
    metric = _metric(runs, method)
    why_not_ranked = _why_not_ranked(runs, metric)
    ranked = why_not_ranked is None
    has_speedups = bool(method.baseline) and not higher_is_better(metric)
    if has_speedups:
        if method.asymptote is None:
            method = replace(method, asymptote=_default_asymptote(runs, metric))
        _check_speedups_possible(runs, why_not_ranked, metric, method.asymptote or 0)

    groups = [RunGroup(members, metric) for members in group_seeds(runs)]
    scales = scales_of([group.budget for group in groups], method.scales)
    for group, scale in zip(groups, scales, strict=True):
        group.scale = scale
    baselines = choose_baselines(groups, method)
    if baselines:
        groups.sort(key=lambda group: (group.scale, group.rank_key))
    elif ranked:
        groups.sort(key=lambda group: group.rank_key)

    keys = differing([group.settings for group in groups])
    rows = []
    for group in groups:
        row = _row(group, keys)
        if ranked:
            row |= _judged(group, groups[0], baselines, method)
        rows.append(row)
    return {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "asymptote": method.asymptote if has_speedups else None,
        "ranked": ranked,
        "why_not_ranked": why_not_ranked,
        "telling_settings": _telling_settings(groups, keys),
        "groups": rows,
        "laws": fitted_laws(groups, baselines, method),
        "isoflop": _isoflops(groups, method) if ranked and not higher_is_better(metric) else [],
    }


def _metric(runs: Sequence[LoggedRun], method: Method) -> str:
    if method.metric is None:
        return _default_metric(runs, method)
    metric = method.metric.removeprefix("eval/")
    known = []
    for run in runs:
        known += [key for key in run.scores if key.endswith(LOWER_IS_BETTER) or higher_is_better(key)]
    if metric not in known:
        raise SettingsError(f"--metric {metric} is not a held-out figure of these runs. {suggestion(metric, known)}")
    return metric


def _default_metric(runs: Sequence[LoggedRun], method: Method) -> str:
    if all("macro_f1" in run.scores for run in runs):  # they are classifiers
        return "accuracy"
    if not _share_tokenizer(runs):
        return "bpb"
    # The gates are defined on the macro loss, in which a large source does not drown a small one.
    if method.baseline and all(len(run.result.get("sources", ())) > 1 for run in runs):
        return "macro_loss"
    return "loss"


def _default_asymptote(runs: Sequence[LoggedRun], metric: str) -> float:
    """Marin's figure is a loss for each Llama 3 token, and says nothing about other tokens."""
    has_llama3_vocabulary = runs[0].settings.get("model.vocab_size") == LLAMA3_VOCABULARY
    tokenizer = str(runs[0].config.get("tokenizer")).lower()
    names_llama3 = "llama-3" in tokenizer or tokenizer.endswith("marin-tokenizer")
    if metric.endswith("loss") and (has_llama3_vocabulary or names_llama3):
        return laws.ASYMPTOTE
    return 0.0


def _share_tokenizer(runs: Sequence[LoggedRun]) -> bool:
    return len({run.fingerprints.get("tokenizer") for run in runs}) == 1


def _scored_on(run: LoggedRun) -> tuple[Any, ...]:
    """The text, the share of it that was held out, and if only some of its rows were scored, what picked them."""
    holdout = None if run.config.get("eval_data") else run.settings.get("holdout")
    eval_rows = run.config.get("eval_rows")
    seq_len = run.settings.get("seq_len", 1)
    sample = None
    if isinstance(eval_rows, int):
        sources = run.result.get("sources", {}).values()
        most_tokens = max((source.get("tokens", 0) for source in sources), default=0)
        reached_the_limit = most_tokens > (eval_rows - 1) * (seq_len - 1)
        if reached_the_limit:
            sample = (eval_rows, seq_len, run.fingerprints.get("tokenizer"))
    return run.fingerprints.get("eval_data"), holdout, sample


def _holdout_rule(run: LoggedRun) -> str | None:
    """The fingerprint of held-out data is that of the whole source, and does not tell which records were taken."""
    return None if run.config.get("eval_data") else run.settings.get("holdout_by")


def _why_not_ranked(runs: Sequence[LoggedRun], metric: str) -> str | None:
    """Why the runs' scores cannot be set against each other."""
    for run in runs:
        if finite_score(run, metric) is None:
            return f"{run.name} has no held-out {metric}"
    if is_task_figure(metric):
        return _why_tasks_differ(runs, metric)
    share_tokenizer = _share_tokenizer(runs)
    is_classifier = "macro_f1" in runs[0].scores  # whose figures are per example, whatever the tokenizer
    if not share_tokenizer and not is_classifier and not metric.endswith("bpb"):
        return f"their tokenizers differ, and {metric} is per token"

    def amount_scored(run: LoggedRun) -> float:
        tokens = run.result.get("tokens", 0)
        if share_tokenizer or is_classifier:
            return tokens
        return tokens * run.result["loss"] / run.result["bpb"]  # the bytes, times ln 2

    first, *others = runs
    for run in others:
        same_text = _scored_on(run) == _scored_on(first)
        if not same_text or not math.isclose(amount_scored(run), amount_scored(first), rel_tol=0.02):
            return f"{first.name} and {run.name} were scored on different text"
        if _holdout_rule(run) != _holdout_rule(first):
            return f"{first.name} and {run.name} differ in --holdout-by, so they may have held out different text"
    return None


def _why_tasks_differ(runs: Sequence[LoggedRun], metric: str) -> str | None:
    """A task's figures do not depend on the tokenizer or on the held-out text, only on its records and rewards."""

    def scored_on(run: LoggedRun) -> list[tuple[str, Any]]:
        names = [name for name in run.fingerprints if metric.startswith(f"{name}/")]
        return [(run.fingerprints[name], run.scores.get(f"{name}/items")) for name in names]

    first, *others = runs
    for run in others:
        if scored_on(run) != scored_on(first):
            return f"{first.name} and {run.name} were scored on different records, or with different rewards"
    return None


def _check_speedups_possible(runs: Sequence[LoggedRun], obstacle: str | None, metric: str, asymptote: float) -> None:
    seq_lens = {run.settings.get("seq_len") for run in runs}
    if not _share_tokenizer(runs):
        obstacle = "the runs' tokenizers differ"
    elif len(seq_lens) > 1:
        obstacle = f"the runs differ in --seq-len ({', '.join(map(str, seq_lens))})"
    if obstacle:
        raise InputError(
            f"No speedup can be given: {obstacle}. "
            "Train them with one --tokenizer, --eval-data and --seq-len, or leave out --baseline."
        )
    for run in runs:
        score = run.scores[metric]
        if score <= asymptote:
            raise SettingsError(
                f"{run.name} has a {metric} of {score:.4f}, which is not above the asymptote of {asymptote}. "
                "Give a lower --asymptote."
            )


def _telling_settings(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[str]:
    """Enough of the differing settings to tell the groups apart."""
    telling: list[str] = []
    for key in by_interest(groups, keys):
        if tells_more_apart(groups, telling, key):
            telling.append(key)
    return telling


def _row(group: RunGroup, keys: Sequence[str]) -> dict[str, Any]:
    return {
        "runs": [run.name for run in group.runs],
        "settings": {key: group.settings.get(key) for key in keys},
        "seeds": len(group.scores) or len(group.runs),
        "score": group.score if group.scores else None,
        "spread": statistics.stdev(group.scores) if len(group.scores) > 1 else None,
        "loss": group.mean_score("loss"),
        "bpb": group.mean_score("bpb"),
        "accuracy": group.mean_score("accuracy"),
        "macro_f1": group.mean_score("macro_f1"),
        "active_parameters": group.mean_summary("active_parameters"),
        "tokens": group.mean_summary("tokens"),
        "flops": group.mean_summary("flops"),
        "train_seconds": group.mean_summary("train_seconds"),
        "budget": group.budget,
        "tokens_per_s": group.speed,
        "verdict": None,
    }


def _judged(group: RunGroup, best: RunGroup, baselines: Baselines, method: Method) -> dict[str, Any]:
    """A group against the baseline of its scale, or without baselines against the best."""
    if baselines:
        baseline = baselines[group.scale]
        if group is baseline:
            return {"verdict": "baseline"}
        if higher_is_better(group.metric):  # no scaling law turns accuracy into compute
            return _verdict(group, baseline)
        return _verdict(group, baseline) | speedup(group, baseline, method)
    if group is best:
        return {"verdict": "best"}
    return _verdict(group, best)


def _verdict(group: RunGroup, reference: RunGroup) -> dict[str, Any]:
    difference = group.score - reference.score
    p = laws.p_value(group.scores, reference.scores)
    if p is None:
        verdict = "noise unknown"
    elif p > laws.SIGNIFICANCE:
        verdict = "within noise"
    elif group.rank_key < reference.rank_key:
        verdict = "better"
    else:
        verdict = "worse"
    return {"difference": difference, "p": p, "verdict": verdict}


def _isoflops(groups: Sequence[RunGroup], method: Method) -> list[dict[str, Any]]:
    """In a small model the head is much of the work, so runs may have been matched without it or with it."""
    without_head = [group.scale for group in groups]
    with_head = scales_of([group.mean_summary("flops") for group in groups], method.scales)
    return _isoflops_at(groups, without_head) or _isoflops_at(groups, with_head)


def _isoflops_at(groups: Sequence[RunGroup], scales: Sequence[float]) -> list[dict[str, Any]]:
    fits = []
    for budget in sorted(set(scales)):
        peers = [group for group, scale in zip(groups, scales, strict=True) if scale == budget]
        best_by_size = []
        for same_size in group_by(peers, _size):
            best_by_size.append(min(same_size, key=lambda group: group.score))
        if len(best_by_size) >= 3:  # a parabola needs three points
            fits.append(_isoflop(budget, sorted(best_by_size, key=_size)))
    return fits


def _isoflop(budget: float, groups: Sequence[RunGroup]) -> dict[str, Any]:
    sizes = [_size(group) for group in groups]
    scores = [group.score for group in groups]
    parabola, best_size = laws.best_size(sizes, scores)
    winner = min(groups, key=lambda group: group.score)
    return {
        "budget": budget,
        "sizes": sizes,
        "scores": scores,
        "parabola": parabola,
        "best_size": best_size,
        "best_size_tried": _size(winner),
        "best_run": winner.name,
    }


def _size(group: RunGroup) -> float:
    return group.mean_summary("active_parameters")
