"""The last steps of every recipe's `build`: the fingerprints, the optimizer and the job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.read.sources import absolute
from treadle.data.stream import Stream
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.job import Evaluation, Job
from treadle.models.base import Model
from treadle.models.weights import LazyStateDict
from treadle.objectives.base import Objective
from treadle.optim.optimizer import Optimizer
from treadle.recipes.shared.rates import Rates, resolve_rates
from treadle.settings.run import Settings, resolved
from treadle.storage.fingerprints import digest


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def make_fingerprints(
    *, data: tuple[object, ...], eval_data: tuple[object, ...], tokenizer: Tokenizer | None, **models: str
) -> dict[str, str]:
    """What a run must find unchanged to resume. `models` are the hashes of frozen models, by their part in the run.

    `data` and `eval_data` hold whatever tells the content of each. Stopped runs have stored the results, so a recipe
    may not change what it puts there, nor the order.
    """
    fingerprints = {"data": digest(*data), "eval_data": digest(*eval_data), **models}
    if tokenizer is not None:
        fingerprints["tokenizer"] = tokenizer.fingerprint
    return fingerprints


def make_job(
    settings: Settings,
    *,
    steps: int,
    rates: Rates,
    model: Model,
    weights: LazyStateDict,
    objective: Objective,
    stream: Stream,
    evaluations: Sequence[Evaluation],
    tokenizer: Tokenizer | None,
    inference_defaults: Mapping[str, Any],
    fingerprints: Mapping[str, str],
    facts: Mapping[str, Any],
    evaluate_first: bool = False,
    setup_seconds: float = 0.0,
    epilogue: Callable[[Any], dict[str, Any]] | None = None,
) -> Job:
    """Builds the optimizer, and writes what was worked out into the settings. See Job for the other parameters."""
    model.adopt(weights)
    optimizer = Optimizer(resolve_rates(settings.optim, rates), settings.schedule, steps)
    final_settings = replace(
        settings,
        steps=steps,
        epochs=None,
        tokens=None,
        optim=optimizer.settings,
        schedule=optimizer.schedule,
        data=tuple(map(absolute, settings.data)),
        eval_data=tuple(map(absolute, settings.eval_data)),
        init=absolute_if_local(settings.init),
        tokenizer=absolute_if_local(settings.tokenizer),
    )
    return Job(
        settings=resolved(final_settings),
        model=model,
        objective=objective,
        stream=stream,
        optimizer=optimizer,
        evaluations=evaluations,
        evaluate_first=evaluate_first,
        weights=weights,
        tokenizer=tokenizer,
        inference_defaults=_with_special_tokens(inference_defaults, settings),
        fingerprints=fingerprints,
        facts=facts,
        setup_seconds=setup_seconds,
        epilogue=epilogue,
    )


def absolute_if_local(name: str | None) -> str | None:
    """A path then holds from any folder. A Hub name, or the name of a built-in tokenizer, stays as it is."""
    if not name or name == "bytes" or not Path(name).exists():
        return name
    return str(Path(name).resolve())


def _with_special_tokens(inference_defaults: Mapping[str, Any], settings: Settings) -> Mapping[str, Any]:
    """A model that was trained on spelled tokens as ids is given them in that way too."""
    if settings.special_tokens == "text":
        return inference_defaults
    return {**inference_defaults, "special_tokens": settings.special_tokens}
