"""What `chat` and the recipes that follow it share: the model, its template, its adapter and its learning rates."""

import sys
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.data.chat.templates import Template
from treadle.data.read.sources import Source, fingerprint
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.opening import can_stretch, ready_to_tune
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.lora import Adapted
from treadle.models.new_tokens import add_tokens
from treadle.models.quantizing import quantize
from treadle.recipes.shared.init_model import model_tokenizer
from treadle.recipes.shared.job import make_fingerprints
from treadle.recipes.shared.markers import Markers, markers_to_train
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, holdout_share
from treadle.recipes.shared.tuning import rates_like, tuning_rate
from treadle.run.finding import find_model
from treadle.settings.dialogue import DialogueSettings
from treadle.storage.hub import may_lack_weights

S = TypeVar("S", bound=DialogueSettings)
Part = TypeVar("Part", bound=Sized)

LOOPED_RATE = 1e-5
POLICY_RATE_FACTOR = 0.1
"""Preference tuning and reinforcement learning take this share of `chat`'s learning rate."""
ENOUGH_HELD_OUT = 20
"""On small data, the held-out share grows towards this many records."""
LARGEST_DEFAULT_HOLDOUT = 0.1


def open_decoder(settings: DialogueSettings, tasks: Sequence[str] = ("decoder",)) -> ModelFiles:
    """The model of --init, as it is stored but for --add-tokens. The settings are checked first."""
    settings.check()
    opened = find_model(str(settings.init), LoadOptions(trust_remote_code=settings.trust_remote_code))
    model = opened.model
    if not model.causal or model.task not in tasks:
        raise SettingsError(
            f"--init {settings.init} is of the kind {model.task!r}. {settings.recipe} needs a causal decoder."
        )
    if settings.model.projection != "auto" and not model.looped:
        raise SettingsError(f"--model.projection is for looped models, and {settings.init} is not one. Leave it out.")
    return _with_added_tokens(settings, opened)


def _with_added_tokens(settings: DialogueSettings, files: ModelFiles) -> ModelFiles:
    if not settings.add_tokens:
        return files
    return add_tokens(replace(files, tokenizer=model_tokenizer(settings, files)), settings.add_tokens)


def open_template(settings: DialogueSettings, opened: ModelFiles) -> Template:
    tokenizer = opened.tokenizer if opened.new_rows else None  # that of --tokenizer lacks the new tokens
    tokenizer = tokenizer or model_tokenizer(settings, opened)
    template = Template(tokenizer, settings.template_kwargs, settings.template, settings.template_date)
    template.end_id  # noqa: B018 (a template that ends no reply is refused before the data is read)
    return template


def longest_example(settings: DialogueSettings, opened: ModelFiles) -> int:
    """The most tokens that the model can be trained on at once. A --max-example-len above that is refused."""
    context = opened.model.context_length
    if context is None or can_stretch(opened):
        return sys.maxsize
    check_fits_context(settings, context)
    return context


def check_fits_context(settings: DialogueSettings, context: int) -> None:
    limit = settings.max_example_len
    if limit is not None and limit > context:
        raise SettingsError(f"--max-example-len {limit} is more than the model's context. Give {context} or less.")


def without_empty_parts(data: Split[Part], explanation: str) -> Split[Part]:
    """Once examples have been dropped. A run can do without a held-out part, but not without a training source."""
    for name, part in data.train.items():
        if not len(part):
            raise InputError(f"{name} has no example left to train on: {explanation}")
    held_out = {}
    for name, part in data.held_out.items():
        if len(part):
            held_out[name] = part
        else:
            notice(f"Warning: {name} leaves no example to evaluate on.")
    return Split(data.train, held_out)


def grown_context(model: Model, longest: int, limit: int) -> dict[str, int]:
    """For `make_tunable`: the model's context grows to `limit` if the longest example needs that."""
    if model.context_length is None or longest <= model.context_length:
        return {}
    notice(f"The model's context grows from {model.context_length:,} to {limit:,} tokens, to fit the data.")
    return {"context_length": limit}


def make_tunable(
    settings: DialogueSettings,
    opened: ModelFiles,
    markers: Markers | None = None,
    wanted: Mapping[str, Any] | None = None,
) -> ModelFiles:
    """The model without dropout, and with the adapter that the settings ask for. `wanted` changes its config."""
    wanted = dict(wanted or {})
    if "model.projection" in settings.given:
        wanted["projection"] = settings.model.projection
    tokens = settings.adapter.tokens
    if tokens is None and settings.adapter.rank and markers and not isinstance(opened.model, Adapted):
        tokens = markers_to_train(markers, opened)
    return ready_to_tune(settings, opened, wanted, tokens or ())


def open_frozen(settings: DialogueSettings, key: str, policy: Model, tokenizer: Tokenizer | None) -> ModelFiles:
    """The model that the setting `key` names, such as "teacher", or else --init as it was before this run.

    An adapter of its own stays on. It is refused unless it gives each id the token that `tokenizer` does.
    """
    name = getattr(settings, key)
    frozen = find_model(name or str(settings.init), LoadOptions(trust_remote_code=settings.trust_remote_code))
    if name is None:
        frozen = _with_added_tokens(settings, frozen)
        quantize(frozen.model, "nf4" if policy.quantized_layers else "off")
        return frozen
    if not frozen.model.causal or frozen.model.task != "decoder":
        raise SettingsError(f"--{key} {name} is of the kind {frozen.model.task!r}. Give a causal decoder.")
    if not frozen.weights and not may_lack_weights(name):
        raise SettingsError(f"--{key} {name} has a configuration but no weights. Give a trained model.")
    if tokenizer is not None:
        _check_same_tokens(f"--{key} {name}", frozen, tokenizer, policy.vocab_size)
    quantize(frozen.model, settings.quantize)
    return frozen


def _check_same_tokens(flag: str, frozen: ModelFiles, tokenizer: Tokenizer, vocab_size: int) -> None:
    advice = "Give a model with the same tokenizer as --init."
    if frozen.tokenizer is None:
        raise SettingsError(f"{flag} has no tokenizer, so nothing says that its ids mean the same. {advice}")
    size = min(tokenizer.size, vocab_size)
    for token in range(size):
        ours = tokenizer.backend.id_to_token(token)
        theirs = frozen.tokenizer.backend.id_to_token(token)
        if ours != theirs:
            raise SettingsError(f"{flag} has the token {theirs!r} at id {token}, where --init has {ours!r}. {advice}")
    if frozen.model.vocab_size < size:
        raise SettingsError(f"{flag} knows only {frozen.model.vocab_size:,} of the {size:,} tokens. {advice}")


def with_choices(settings: S, model: Model) -> S:
    """The settings with the adapter as it turned out, and a path to the template that holds from any folder."""
    template = settings.template
    if template is not None and template != "default":
        template = str(Path(template).expanduser().resolve())
    if isinstance(model, Adapted):
        adapter = replace(settings.adapter, alpha=model.adapter.alpha, tokens=tuple(sorted(model.adapter.token_ids)))
    else:
        adapter = replace(settings.adapter, tokens=())
    return replace(settings, adapter=adapter, template=template)


def dialogue_rates(model: Model, factor: float = 1.0) -> Rates:
    """`chat`'s learning rates, times a factor."""
    rate = LOOPED_RATE if model.looped else tuning_rate(model)
    if not isinstance(model, Adapted):
        return rates_like(factor * rate)
    rates = rates_like(factor * min(3e-3, 10 * rate))  # LoRA wants ten times as much
    if not model.adapter.tokens:
        return rates
    # A step then moves an untrained token's logit by about a half, whatever the width.
    row_rate = float(f"{factor * 0.6 / model.head().weight.shape[1]:.1e}")
    return {optimizer: {**values, "embed_lr": row_rate} for optimizer, values in rates.items()}


def grown_holdout(settings: DialogueSettings, records: int) -> float:
    """The share to hold out: the user's, or a default that grows on small data."""
    if not holdout_share(settings) or "holdout" in settings.given:
        return settings.holdout
    enough = round(ENOUGH_HELD_OUT / records + 5e-5, 4)  # rounded up
    return max(settings.holdout, min(LARGEST_DEFAULT_HOLDOUT, enough))


def dialogue_defaults(settings: DialogueSettings, init: ModelFiles, template: Template, seq_len: int) -> dict[str, Any]:
    """For `Job.inference_defaults`."""
    stop_ids = [*template.stop_ids, template.tokenizer.eos_id, *init.inference_defaults.get("stop_ids", ())]
    return {
        "stop_ids": [token for token in dict.fromkeys(stop_ids) if token is not None],
        "isolate_documents": True,
        "seq_len": min(seq_len, init.model.context_length or seq_len),
        "template_kwargs": settings.template_kwargs,
    }


def dialogue_fingerprints(
    settings: DialogueSettings, model: Model, sources: Split[Source], trained: list[str], tokenizer: Tokenizer
) -> dict[str, str]:
    """`trained` has a hash of each source's training examples.

    The held-out part is known by its files, so that runs from different models can be told to be comparable.
    """
    evaluated = list(sources.held_out.values())
    share: float | bool = False
    if not settings.eval_data:
        evaluated += sources.train.values()
        share = settings.holdout
    models = {}
    if isinstance(model, Adapted):
        models["base"] = model.adapter.base_fingerprint
    return make_fingerprints(
        data=(trained,),
        eval_data=([fingerprint(source.files) for source in evaluated], share, settings.columns),
        tokenizer=tokenizer,
        **models,
    )
