"""Making a decoder ready to be fine-tuned: without dropout, and with an adapter if one is asked for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import SettingsError, notice
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.lora import Adapted, Adapter, adapt
from treadle.models.lora_targets import targets_that_peft_takes
from treadle.models.new_tokens import with_new_rows
from treadle.models.quantizing import quantize
from treadle.models.reward import has_score_head, with_score_head
from treadle.models.token_rows import vocabulary_layers
from treadle.run.finding import find_model
from treadle.settings.tuning import TuningSettings
from treadle.storage.hub import without_scheme

_FOR_TUNING = {"embed_dropout": 0, "attention_dropout": 0, "residual_dropout": 0, "freeze_bias": True}


def ready_to_tune(
    settings: TuningSettings,
    opened: ModelFiles,
    wanted: Mapping[str, Any],
    tokens: Sequence[int] = (),
    labels: Sequence[str] = (),
) -> ModelFiles:
    """The passes that convert a model between building and placing it. `opened` is what --init gave.

    `wanted` are settings of the architecture; those that it lacks are passed over. An adapter also trains the rows
    of `tokens`. With `labels`, the model becomes a classifier.
    """
    opened, changes = _reconfigured(settings, opened, wanted)
    if settings.trains_reward_model or labels:
        opened = _with_score_head(settings, opened, labels)
    opened = _with_adapter(settings, opened, changes, tokens)
    if settings.adapter.rank is not None:
        quantize(opened.model, settings.quantize)
    elif opened.model.quantized_layers:
        notice(f"{settings.init} is dequantized, to be trained in full. To keep it in 4 bits, add --adapter.rank 16.")
        quantize(opened.model, "off")
    return opened


def _reconfigured(
    settings: TuningSettings, opened: ModelFiles, wanted: Mapping[str, Any]
) -> tuple[ModelFiles, dict[str, Any]]:
    """The model, which is opened again only if its configuration must change, and the changes."""
    config = getattr(opened.model, "config", None)
    changes = {}
    for key, value in {**_FOR_TUNING, **wanted}.items():
        if hasattr(config, key) and getattr(config, key) != value:
            changes[key] = value
    if changes:
        again = find_model(str(settings.init), LoadOptions(changes, settings.trust_remote_code))
        opened = with_new_rows(replace(again, tokenizer=opened.tokenizer), opened.new_rows)
    return opened, changes


def _with_score_head(settings: TuningSettings, opened: ModelFiles, labels: Sequence[str]) -> ModelFiles:
    if isinstance(opened.model, Adapted) and not has_score_head(opened.model, labels):
        if settings.adapter.rank is not None:
            raise SettingsError(
                f"{settings.init} has an adapter for another task, and a new head needs a new one. "
                "Merge it first with `treadle export`, and give that folder as --init."
            )
        model, weights = opened.model.merged(opened.weights)
        opened = replace(opened, model=model, weights=weights)
    return with_score_head(opened, settings.trust_remote_code, labels)


def _with_adapter(
    settings: TuningSettings, opened: ModelFiles, changes: Mapping[str, Any], tokens: Sequence[int]
) -> ModelFiles:
    """An adapter that `opened` has is trained further and keeps its alpha, or is merged for a full fine-tuning."""
    name = str(settings.init)
    rank, alpha, targets = settings.adapter.rank, settings.adapter.alpha, settings.adapter.targets
    if not isinstance(opened.model, Adapted):
        if rank is not None:
            rows = _rows_to_train(opened, [*tokens, *opened.new_rows])
            if not targets and not settings.adapter.targets_out_proj:
                targets = tuple(targets_that_peft_takes(opened.model))
            adapt(opened, Adapter(rank, alpha, lasting_name(name, opened), changes, rows), targets)
        return opened
    if rank is None:
        model, weights = opened.model.merged(opened.weights)
        return replace(opened, model=model, weights=weights)
    adapter = opened.model.adapter
    # A rank-stabilised adapter's own alpha is smaller than the plain one of the same scale.
    own_alphas = (adapter.alpha, adapter.alpha / adapter.rank**0.5) if adapter.rank_stabilised else (adapter.alpha,)
    same_alpha = "adapter.alpha" not in settings.given or any(math.isclose(alpha, own) for own in own_alphas)
    same_tokens = not tokens or set(tokens) == adapter.token_ids
    if rank != adapter.rank or not same_alpha or not same_tokens or targets:
        raise SettingsError(
            f"{name} has an adapter already. Train it on with --adapter.rank {adapter.rank} and no other "
            "--adapter flag, or merge it first with `treadle export`."
        )
    notice(f"Training the adapter of {name} further.")
    return opened


def _rows_to_train(opened: ModelFiles, tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    if not tokens:
        return {}
    layers = vocabulary_layers(opened.model)
    if not layers:
        raise SettingsError(
            "The output head is not a plain matrix, so its tokens cannot be trained. Drop --adapter.tokens."
        )
    if max(tokens) >= opened.model.vocab_size:
        raise SettingsError(
            f"--adapter.tokens has {max(tokens)}. Give ids below the vocabulary size, {opened.model.vocab_size}."
        )
    return dict.fromkeys(layers, sorted(set(tokens)))


def lasting_name(name: str, opened: ModelFiles) -> str:
    """How an adapter or a writer refers to the frozen model that it is built on: an absolute path, or a Hub name."""
    if opened.path and Path(name).expanduser().exists():
        return str(opened.path.resolve())
    return without_scheme(name)


def can_stretch(opened: ModelFiles) -> bool:
    """True for a rotary model that treadle pretrained, whose context is only the length of its rows then."""
    config = getattr(opened.model, "config", None)
    is_rotary = getattr(config, "positions", None) == "rotary"
    return is_rotary and opened.inference_defaults.get("seq_len") == opened.model.context_length
