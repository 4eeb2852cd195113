"""The steps that every recipe takes in putting a job together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import absolute
from treadle.data.stream import Stream
from treadle.data.tokens.choose import TokenizerRules, resolve_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.job import Evaluation, Job
from treadle.models.base import Model
from treadle.models.changed import Changed
from treadle.models.decoder.model import Decoder
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.weights import LazyStateDict
from treadle.objectives.base import Objective
from treadle.optim.optimizer import Optimizer
from treadle.run.finding import find_model
from treadle.settings.optim import RATES, OptimSettings
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings, resolved
from treadle.settings.values import flatten
from treadle.storage.fingerprints import digest

Rates = Mapping[str, Mapping[str, float]]
"""A recipe's default learning rates: by the optimizer's name, and then by the setting's."""

USUAL_RATES: Rates = {
    "adamw": {"lr": 3e-4},
    "muon": {"lr": 0.02, "adam_lr": 3e-3},
    "muonh": {"lr": 0.01, "adam_lr": 2.3e-3},
    "adamh": {"lr": 0.01, "adam_lr": 2.3e-3},
}
"""For an optimizer that a recipe has no rates of its own for."""
ENLARGE = "first enlarge the model with transformers' resize_token_embeddings"
DROPOUTS = ("embed_dropout", "attention_dropout", "residual_dropout")


def open_init(
    settings: Settings, keep_dropout: bool = False, wanted: Mapping[str, Any] | None = None
) -> ModelFiles | None:
    """The model of --init, with the user's --model.* settings, and those of `wanted` that its architecture has.

    Dropout and a frozen router bias were an earlier run's choices, so they are off unless the user asks for them.
    """
    if settings.init is None:
        return None
    changes = {}
    for key, value in flatten(settings).items():
        if key.startswith("model.") and key in settings.given:
            changes[key.removeprefix("model.")] = value
    init = find_model(settings.init, LoadOptions(changes, settings.trust_remote_code))
    if init.model.task == "writer":
        raise SettingsError(f"--init {settings.init} is a writer, which only that recipe can train. Give its reader.")
    if init.model.task == "reward":
        raise SettingsError(f"--init {settings.init} is a reward model. Train it further with `treadle train reward`.")
    if isinstance(init.model, Changed) and not init.model.causal and recipe_file_of(settings) is None:
        # The encoder recipes build their model anew from its config, which would drop the change.
        raise SettingsError(
            f"--init {settings.init} is an encoder that a recipe file changed. Train it from a recipe file that "
            f"makes the same change, with RECIPE = {settings.recipe!r}."
        )
    resets = dict(wanted or {})
    if isinstance(init.model, Decoder) and not keep_dropout:
        resets |= dict.fromkeys(DROPOUTS, 0.0)
    if not init.model.borrowed() and not keep_dropout:
        resets["freeze_bias"] = False
    config = getattr(init.model, "config", None)
    resets = {key: value for key, value in resets.items() if getattr(config, key, value) != value}
    if resets.keys() - changes.keys():
        init = find_model(settings.init, LoadOptions(resets | changes, settings.trust_remote_code))
    return init


def model_tokenizer(settings: Settings, init: ModelFiles) -> Tokenizer:
    """For a recipe that cannot change which ids the model of --init knows."""
    vocab_size = init.model.vocab_size
    rules = TokenizerRules(vocab_size=vocab_size)
    tokenizer = resolve_tokenizer(settings.tokenizer, init.tokenizer, (), ReadOptions.of(settings), rules).tokenizer
    if tokenizer is None:
        raise SettingsError("--tokenizer is empty. Give a name, or leave it out.")
    tokenizer.name = settings.tokenizer or str(settings.init)
    check_fits(tokenizer, vocab_size, ENLARGE, spare_tokens=True)
    return tokenizer


def check_fits(
    tokenizer: Tokenizer | None, vocab_size: int, remedy: str = "raise --model.vocab-size", spare_tokens: bool = False
) -> None:
    """With `spare_tokens`, added tokens may lie beyond the vocabulary. The caller then refuses data that uses one."""
    if tokenizer is None or tokenizer.size <= vocab_size:
        return
    beyond = set(range(vocab_size, tokenizer.size))
    spare = tokenizer.backend.get_added_tokens_decoder().keys() - {tokenizer.eos_id, *tokenizer.start_ids}
    if not spare_tokens or not beyond <= spare:
        raise SettingsError(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, and the model's vocabulary only "
            f"{vocab_size:,}. Name another with --tokenizer, or {remedy}."
        )


def check_ids_fit(largest_id: int, place: str, tokenizer: Tokenizer, vocab_size: int) -> None:
    if largest_id >= vocab_size:
        raise InputError(
            f"{place} needs the token {tokenizer.backend.id_to_token(largest_id)!r}, whose id {largest_id:,} is beyond "
            f"the model's vocabulary of {vocab_size:,}. Leave it out, or {ENLARGE}."
        )


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def resolve_rates(optim: OptimSettings, rates: Rates) -> OptimSettings:
    """The rates that the user did not give are the recipe's, scaled as the main one is."""
    defaults = rates.get(optim.name, USUAL_RATES[optim.name])
    scale = 1.0 if optim.lr is None else optim.lr / defaults["lr"]
    chosen: dict[str, Any] = {}
    for key in RATES:
        if key in defaults and getattr(optim, key) is None:
            chosen[key] = defaults[key] * scale
    return replace(optim, **chosen)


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
    if not name or name == "bytes" or not Path(name).exists():
        return name
    return str(Path(name).resolve())


def _with_special_tokens(inference_defaults: Mapping[str, Any], settings: Settings) -> Mapping[str, Any]:
    """A model that was trained on spelled tokens as ids is given them in that way too."""
    if settings.special_tokens == "text":
        return inference_defaults
    return {**inference_defaults, "special_tokens": settings.special_tokens}
