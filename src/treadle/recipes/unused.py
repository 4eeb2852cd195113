"""Refusing a setting that would be accepted and do nothing, which is as bad as a misspelt one."""

from treadle.errors import SettingsError
from treadle.job import Job
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

_MUON_KEYS = ("momentum", "momentum_start", "momentum_warmup", "nesterov", "ns_steps", "ns_coefficients", "ns_eps")


def refuse_unused(job: Job, preset: Settings) -> None:
    values = flatten(job.settings)
    # A run's config.toml gives every setting, so a default that is spelled out does not count as a choice.
    class_defaults = flatten(type(job.settings)())
    preset_defaults = flatten(preset)
    for key, reason in _without_effect(job).items():
        is_default = values[key] in (class_defaults[key], preset_defaults[key])
        if key in job.settings.given and values[key] and not is_default:
            raise SettingsError(f"{flag(key)} would have no effect: {reason}. Leave it out.")


def _without_effect(job: Job) -> dict[str, str]:
    """The reason, by key."""
    settings, optimizer = job.settings, job.settings.optim.name
    reasons: dict[str, str] = {}
    if optimizer in ("adamw", "adamh"):
        for key in _MUON_KEYS:
            reasons[f"optim.{key}"] = f"{optimizer} has no Muon part"
    if optimizer in ("muonh", "adamh"):
        reasons["optim.weight_decay"] = f"{optimizer} keeps norms fixed and has no weight decay"
    if settings.ema is None:
        reasons["eval_weights"] = "there is no --ema"
    if not settings.wandb.project:
        for key in ("wandb.entity", "wandb.group", "wandb.tags"):
            reasons[key] = "there is no --wandb.project"
    if settings.eval_data:
        reasons["holdout"] = "there is --eval-data"
    if settings.data and not job.evaluations:
        for key in ("patience", "keep_best", "eval_rows"):
            reasons[key] = "nothing is held out to evaluate on"
    return reasons
