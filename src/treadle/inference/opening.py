"""The model that `chat` starts from: opened as fine-tuning needs it, with an adapter if one is asked for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import SettingsError, notice
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.lora import Adapted, Adapter, adapt
from treadle.recipes.chat.settings import ChatSettings
from treadle.run.finding import find_model
from treadle.settings.values import flag, flatten


def open_start(settings: ChatSettings, context_length: int | None = None) -> ModelFiles:
    """`context_length` is a longer one, for a model that `can_stretch`."""
    name, trusted = str(settings.init), settings.trust_remote_code
    start = find_model(name, LoadOptions(trust_remote_code=trusted))
    _refuse_misfits(settings, start)
    wanted: dict[str, Any] = {"embed_dropout": 0, "attention_dropout": 0, "residual_dropout": 0, "freeze_bias": True}
    wanted |= {"projection": settings.model.projection} if "model.projection" in settings.given else {}
    wanted |= {"n_recurrent_loops": settings.loops[0]} if len(set(settings.loops)) == 1 else {}
    wanted |= {"context_length": context_length} if context_length else {}
    config = getattr(start.model, "config", None)
    if changes := {key: value for key, value in wanted.items() if getattr(config, key, value) != value}:
        start = find_model(name, LoadOptions(changes, trusted))
    if isinstance(start.model, Adapted):
        return _from_adapter(settings, start, start.model.adapter)
    if settings.adapter.rank is not None:
        place = str(start.path.resolve()) if start.path and Path(name).expanduser().exists() else name
        adapt(start, Adapter(settings.adapter.rank, settings.adapter.alpha, place, changes), settings.adapter.targets)
    return start


def can_stretch(start: ModelFiles) -> bool:
    """True for a rotary model that treadle pretrained, whose context is only the length of its rows then."""
    rotary = getattr(getattr(start.model, "config", None), "positions", None) == "rotary"
    return rotary and start.inference_defaults.get("seq_len") == start.model.context_length


def _from_adapter(settings: ChatSettings, start: ModelFiles, adapter: Adapter) -> ModelFiles:
    if settings.adapter.rank is None:
        model, weights = start.model.merged(start.weights)
        return replace(start, model=model, weights=weights)
    if (settings.adapter.rank, settings.adapter.alpha) != (adapter.rank, adapter.alpha) or settings.adapter.targets:
        raise SettingsError(
            f"{settings.init} has an adapter already. Train it on with --adapter.rank {adapter.rank} --adapter.alpha "
            f"{adapter.alpha:g} and no targets, or merge it first with `treadle export`."
        )
    notice(f"Training the adapter of {settings.init} further.")
    return start


def _refuse_misfits(settings: ChatSettings, start: ModelFiles) -> None:
    if not start.model.causal or start.model.task != "decoder":
        raise SettingsError(f"--init {settings.init} is of the kind {start.model.task!r}. chat needs a causal decoder.")
    values, defaults = flatten(settings), flatten(ChatSettings())
    for key in () if start.model.looped else ("loops", "loop_probs", "eval_loops", "model.projection"):
        if values[key] != defaults[key]:
            raise SettingsError(f"{flag(key)} is for looped models, and {settings.init} is not one. Leave it out.")
