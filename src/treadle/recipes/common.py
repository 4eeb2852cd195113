"""The steps that every recipe takes in putting a job together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.data.read.sources import absolute
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError
from treadle.job import Job
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.optim.optimizer import Optimizer
from treadle.run.finding import find_model
from treadle.settings.optim import RATES, OptimSettings
from treadle.settings.run import Settings, resolved
from treadle.settings.values import flatten

S = TypeVar("S", bound=Settings)

USUAL_RATES: dict[str, dict[str, float]] = {
    "adamw": {"lr": 3e-4},
    "muon": {"lr": 0.02, "adam_lr": 3e-3},
    "muonh": {"lr": 0.01, "adam_lr": 2.3e-3},
    "adamh": {"lr": 0.01, "adam_lr": 2.3e-3},
}
"""For an optimizer that a recipe has no rates of its own for."""


def open_init(settings: Settings) -> ModelFiles | None:
    """The model of --init, with the user's --model.* settings."""
    if settings.init is None:
        return None
    changes = {k.removeprefix("model."): v for k, v in flatten(settings).items() if k.startswith("model.")}
    changes = {name: value for name, value in changes.items() if f"model.{name}" in settings.given}
    start = find_model(settings.init, LoadOptions(changes, settings.trust_remote_code))
    if start.model.task == "writer" and settings.recipe != "writer":
        raise SettingsError(f"--init {settings.init} is a writer, which only that recipe can train. Give its reader.")
    return start


def model_tokenizer(settings: Settings, start: ModelFiles) -> Tokenizer:
    """For a recipe that cannot change which ids the model of --init knows."""
    name = settings.tokenizer
    if name is not None and name.startswith("bpe:"):
        raise SettingsError(f"--tokenizer {name} would learn ids that the model does not know. Name the model's own.")
    tokenizer = start.tokenizer if name is None else Tokenizer.named(name, start.model.vocab_size)
    if tokenizer is None:
        raise SettingsError(f"{settings.init} has no tokenizer.json. Name its tokenizer with --tokenizer.")
    tokenizer.name = name or str(settings.init)
    check_fits(tokenizer, start.model.vocab_size, "first enlarge the model with transformers' resize_token_embeddings")
    return tokenizer


def check_fits(tokenizer: Tokenizer | None, vocab_size: int, remedy: str = "raise --model.vocab-size") -> None:
    if tokenizer is not None and tokenizer.size > vocab_size:
        raise SettingsError(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, and the model's vocabulary only "
            f"{vocab_size:,}. Name another with --tokenizer, or {remedy}."
        )


def check_length(model: Model, seq_len: int) -> None:
    if model.context_length is not None and seq_len > model.context_length:
        raise SettingsError(
            f"--seq-len {seq_len} is longer than the model's context of {model.context_length}. Give that or less."
        )


def resolve_rates(optim: OptimSettings, rates: Mapping[str, Mapping[str, float]]) -> OptimSettings:
    """`rates` are the recipe's, by optimizer. Those that the user did not give scale with the main one."""
    usual = rates.get(optim.name, USUAL_RATES[optim.name])
    scale = 1.0 if optim.lr is None else optim.lr / usual["lr"]
    chosen: dict[str, Any] = {key: usual[key] * scale for key in RATES if key in usual and getattr(optim, key) is None}
    return replace(optim, **chosen)


def make_job(settings: Settings, steps: int, rates: Mapping[str, Mapping[str, float]], **parts: Any) -> Job:
    """Builds the optimizer, and writes what was worked out into the settings. `parts` are the other fields of Job."""
    parts["model"].adopt(parts.get("weights", {}))
    optimizer = Optimizer(resolve_rates(settings.optim, rates), settings.schedule, steps)
    chosen = replace(
        settings,
        steps=steps,
        epochs=None,
        tokens=None,
        optim=optimizer.settings,
        schedule=optimizer.schedule,
        data=tuple(map(absolute, settings.data)),
        eval_data=tuple(map(absolute, settings.eval_data)),
        init=_absolute(settings.init),
        tokenizer=_absolute(settings.tokenizer),
    )
    return Job(settings=resolved(chosen), optimizer=optimizer, **parts)


def _absolute(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and name != "bytes" and Path(name).exists() else name
