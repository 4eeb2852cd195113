"""Making a decoder ready to be fine-tuned: without dropout, and with an adapter if one is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import SettingsError, notice
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.lora import Adapted, Adapter, adapt
from treadle.run.finding import find_model

_FOR_TUNING = {"embed_dropout": 0, "attention_dropout": 0, "residual_dropout": 0, "freeze_bias": True}


def ready_to_tune(
    name: str,
    opened: ModelFiles,
    wanted: Mapping[str, Any],
    *,
    rank: int | None,
    alpha: float,
    targets: Sequence[str],
    trust_remote_code: bool,
) -> ModelFiles:
    """`opened` is what `name` gave. It is opened again only if its configuration must change.

    `wanted` are settings of the architecture; those that it lacks are passed over. A `rank` asks for LoRA.
    """
    config = getattr(opened.model, "config", None)
    changes = {}
    for key, value in {**_FOR_TUNING, **wanted}.items():
        if hasattr(config, key) and getattr(config, key) != value:
            changes[key] = value
    if changes:
        opened = find_model(name, LoadOptions(changes, trust_remote_code))

    if not isinstance(opened.model, Adapted):
        if rank is not None:
            adapt(opened, Adapter(rank, alpha, lasting_name(name, opened), changes), targets)
        return opened
    if rank is None:
        model, weights = opened.model.merged(opened.weights)
        return replace(opened, model=model, weights=weights)
    adapter = opened.model.adapter
    if (rank, alpha) != (adapter.rank, adapter.alpha) or targets:
        raise SettingsError(
            f"{name} has an adapter already. Train it on with --adapter.rank {adapter.rank} --adapter.alpha "
            f"{adapter.alpha:g} and no targets, or merge it first with `treadle export`."
        )
    notice(f"Training the adapter of {name} further.")
    return opened


def lasting_name(name: str, opened: ModelFiles) -> str:
    """How an adapter or a writer refers to the frozen model that it is built on: an absolute path, or a Hub name."""
    if opened.path and Path(name).expanduser().exists():
        return str(opened.path.resolve())
    return name


def can_stretch(opened: ModelFiles) -> bool:
    """True for a rotary model that treadle pretrained, whose context is only the length of its rows then."""
    config = getattr(opened.model, "config", None)
    is_rotary = getattr(config, "positions", None) == "rotary"
    return is_rotary and opened.inference_defaults.get("seq_len") == opened.model.context_length
