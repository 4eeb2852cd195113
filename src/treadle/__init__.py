"""Train language models, from a laptop to a cluster, with one PyTorch loop."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line starts without torch.
_PUBLIC = {
    "api": ("train", "load", "export", "check", "build"),
    "inference.base": ("LoadedModel",),
    "errors": ("TreadleError", "InputError", "SettingsError", "RunFailed"),
    "settings.run": ("Settings",),
    "settings.optim": ("OptimSettings", "ScheduleSettings"),
    "settings.layout": ("LayoutSettings",),
    "models.decoder.config": ("DecoderSettings",),
    "recipes.pretrain.settings": ("DenseSettings", "QuickSettings", "QuickModelSettings"),
    "recipes.pretrain.moe_settings": ("MoeSettings",),
    "recipes.chat.settings": ("ChatSettings",),
    "recipes.encoder.settings": ("EncoderSettings",),
    "recipes.encoder.classifier.settings": ("ClassifierSettings",),
    "recipes.writer.settings": ("WriterSettings",),
    "job": ("Job", "Evaluation"),
    "batch": ("Batch",),
    "data.stream": ("Stream", "Rows"),
    "models.base": ("Model", "Output"),
    "models.decoder.model": ("Decoder",),
    "models.parameters": ("Role", "Linear", "normal"),
    "ops.loss": ("Head",),
    "objectives.base": ("Objective",),
    "objectives.tokens": ("TokenObjective",),
    "optim.optimizer": ("Optimizer",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
