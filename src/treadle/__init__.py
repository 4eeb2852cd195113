"""Train language models, from a laptop to a cluster, with one PyTorch loop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers; a test holds it to the table below
    from treadle.api import build, check, evaluate, export, load, train
    from treadle.batch import Batch
    from treadle.data.stream import Rows, Stream
    from treadle.errors import InputError, RunFailed, SettingsError, TreadleError
    from treadle.inference.base import LoadedModel
    from treadle.job import Evaluation, Job
    from treadle.models.base import Model, Output
    from treadle.models.decoder.config import DecoderSettings
    from treadle.models.decoder.model import AttentionContext, Decoder
    from treadle.models.parameters import Linear, Role, normal
    from treadle.objectives.base import Objective
    from treadle.objectives.tokens import TokenObjective
    from treadle.ops.logprobs import token_logprobs
    from treadle.ops.loss import Head
    from treadle.optim.optimizer import Optimizer
    from treadle.optim.rules import Rule
    from treadle.optim.torch_rule import TorchRule
    from treadle.recipes.chat.settings import ChatSettings
    from treadle.recipes.distill.settings import DistillSettings
    from treadle.recipes.encoder.classifier.settings import ClassifierSettings
    from treadle.recipes.encoder.settings import EncoderSettings
    from treadle.recipes.preference.losses import Reply
    from treadle.recipes.preference.objective import PairObjective
    from treadle.recipes.preference.settings import PreferenceSettings
    from treadle.recipes.pretrain.moe_settings import MoeSettings
    from treadle.recipes.pretrain.settings import DenseSettings, QuickModelSettings, QuickSettings
    from treadle.recipes.rl.settings import RLSettings
    from treadle.recipes.writer.settings import WriterSettings
    from treadle.settings.layout import LayoutSettings
    from treadle.settings.optim import OptimSettings, ScheduleSettings
    from treadle.settings.run import Settings
    from treadle.studies import bench, compare, plan, report, sweep

__version__ = "0.2.0"

# Imported on first use, so that the command line starts without torch.
_PUBLIC = {
    "api": ("train", "load", "evaluate", "export", "check", "build"),
    "studies": ("plan", "bench", "sweep", "compare", "report"),
    "inference.base": ("LoadedModel",),
    "errors": ("TreadleError", "InputError", "SettingsError", "RunFailed"),
    "settings.run": ("Settings",),
    "settings.optim": ("OptimSettings", "ScheduleSettings"),
    "settings.layout": ("LayoutSettings",),
    "models.decoder.config": ("DecoderSettings",),
    "recipes.pretrain.settings": ("DenseSettings", "QuickSettings", "QuickModelSettings"),
    "recipes.pretrain.moe_settings": ("MoeSettings",),
    "recipes.chat.settings": ("ChatSettings",),
    "recipes.preference.settings": ("PreferenceSettings",),
    "recipes.preference.objective": ("PairObjective",),
    "recipes.preference.losses": ("Reply",),
    "recipes.distill.settings": ("DistillSettings",),
    "recipes.rl.settings": ("RLSettings",),
    "recipes.encoder.settings": ("EncoderSettings",),
    "recipes.encoder.classifier.settings": ("ClassifierSettings",),
    "recipes.writer.settings": ("WriterSettings",),
    "job": ("Job", "Evaluation"),
    "batch": ("Batch",),
    "data.stream": ("Stream", "Rows"),
    "models.base": ("Model", "Output"),
    "models.decoder.model": ("Decoder", "AttentionContext"),
    "models.parameters": ("Role", "Linear", "normal"),
    "ops.loss": ("Head",),
    "objectives.base": ("Objective",),
    "objectives.tokens": ("TokenObjective",),
    "optim.optimizer": ("Optimizer",),
    "optim.rules": ("Rule",),
    "optim.torch_rule": ("TorchRule",),
    "ops.logprobs": ("token_logprobs",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
