"""Refusing a setting that would be accepted and do nothing, which is as bad as a misspelt one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from treadle.data.chat.templates import variables_read
from treadle.errors import SettingsError, suggestion
from treadle.inference.tasks import Problems
from treadle.job import Job
from treadle.models.parameters import Role, specs
from treadle.optim.optimizer import HIDDEN, Optimizer
from treadle.run.record import RECORD, read_record
from treadle.settings.optim import RATES
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

_MUON_KEYS = ("momentum", "momentum_start", "momentum_warmup", "nesterov", "ns_steps", "ns_coefficients", "ns_eps")
_SAVING_KEYS = ("checkpoints", "push_to", "save_every", "save_minutes", "async_save", "tensorboard", "profile.ranks")
_KEEPING_KEYS = ("keep_last", "keep_every", "keep_steps")
_STORED_IN_ANY_CASE = {"optim.name", "push_every", *(f"optim.{key}" for key in RATES), *_SAVING_KEYS, *_KEEPING_KEYS}
"""A run's config.toml has these whether or not its repeat has a use for them."""


def refuse_unused(job: Job, preset: Settings) -> None:
    settings = job.settings
    values = flatten(settings)
    # A run's config.toml gives every setting, so a default that is spelled out does not count as a choice.
    class_defaults = flatten(type(settings)())
    preset_defaults = flatten(preset)
    chosen = settings.given - (settings.from_run & _STORED_IN_ANY_CASE) - _as_in_the_run(settings, values)
    for key, reason in _without_effect(job, chosen).items():
        is_default = values[key] in (class_defaults[key], preset_defaults[key])
        if key in chosen and values[key] and not is_default:
            raise SettingsError(f"{flag(key)} would have no effect: {reason}. Leave it out.")
    if "template_kwargs" in chosen:
        _refuse_unread_variables(job, values["template_kwargs"])


def _refuse_unread_variables(job: Job, variables: Iterable[str]) -> None:
    """A template takes any name in silence, so a misspelt one would train the other mode."""
    if job.tokenizer is None or not job.tokenizer.config.get("chat_template"):
        return
    read = variables_read(job.tokenizer)
    for name in variables:
        if name not in read:
            fix = suggestion(name, read) or "Leave it out."
            raise SettingsError(f"--template-kwargs {name} would have no effect: the template never reads it. {fix}")


def _as_in_the_run(settings: Settings, values: dict[str, Any]) -> set[str]:
    """A run under way goes on under the command that started it."""
    record = settings.run_folder / RECORD
    if not record.is_file():
        return set()
    return {key for key, value in read_record(record)["definition"].items() if values.get(key) == value}


def _without_effect(job: Job, chosen: frozenset[str]) -> dict[str, str]:
    """The reason, by key."""
    settings = job.settings
    reasons = _unused_by_optimizer(job, chosen)

    def note(reason: str, *keys: str) -> None:
        reasons.update(dict.fromkeys(keys, reason))

    if settings.ema is None:
        note("there is no --ema", "eval_weights")
    if not settings.push_to:
        note("there is no --push-to", "push_every")
    if not settings.wandb.project:
        note("there is no --wandb.project", "wandb.entity", "wandb.group", "wandb.tags")
    if not settings.watch.every:
        note("there is no --watch.every", "watch.targets", "watch.histograms")
    if not settings.profile.ranks:
        note("there is no --profile.ranks", "profile.start", "profile.count")
    if not settings.save:
        note("--no-save keeps nothing", *_SAVING_KEYS, *_KEEPING_KEYS)
    if settings.eval_data:
        note("there is --eval-data", "holdout")
    if settings.data and not job.evaluations:
        note("nothing is held out to evaluate on", "eval_rows")
        if not (job.tasks and settings.best):
            note("nothing is held out to evaluate on", "patience", "keep_best", "best")
    if settings.keep_best is False and settings.patience is None:
        note("there is --no-keep-best", "best")
    if not any(isinstance(task, Problems) for task in job.tasks):
        note("no --task holds problems", "samples")
        if not settings.TRAINS_ON_REWARDS:
            note("no --task holds problems", "reward", "reward_weights")
        if not settings.draws_completions:
            note("no --task holds problems", "max_tokens")
    return reasons


def _unused_by_optimizer(job: Job, chosen: frozenset[str]) -> dict[str, str]:
    optim = job.settings.optim
    trained = {name for name, parameter in job.model.named_parameters() if parameter.requires_grad}
    roles = {spec.role for name, spec in specs(job.model).items() if name in trained}
    reasons = {}
    if not optim.momentum_warmup:
        reasons["optim.momentum_start"] = "there is no --optim.momentum-warmup"
    if optim.name in ("adamw", "adamh"):
        for key in (*_MUON_KEYS, "ns_dtype"):
            reasons[f"optim.{key}"] = f"{optim.name} has no Muon part"
    if optim.name in ("muonh", "adamh"):
        reasons["optim.weight_decay"] = f"{optim.name} keeps norms fixed and has no weight decay"
    if not roles.intersection(HIDDEN):
        reasons["optim.name"] = f"{optim.name} is for the model's own matrices, and this run trains none of them"

    used = {key for key in RATES if _is_rate_used(job, key, roles)}
    for key in set(RATES) - used:
        reasons[f"optim.{key}"] = f"no trained parameter takes this learning rate (trained: {_listed(roles)})"
    if any(f"optim.{key}" not in chosen for key in used):  # a rate that was not given scales with lr
        reasons.pop("optim.lr", None)
    return reasons


def _is_rate_used(job: Job, key: str, roles: set[Role]) -> bool:
    """Whether another value would change the learning rate of any role."""
    optim, schedule = job.settings.optim, job.settings.schedule
    changes: dict[str, Any] = {key: 1 + 2 * (getattr(optim, key) or max(map(job.optimizer.peak_rate, Role)))}
    before = Optimizer(optim, schedule, job.steps)
    after = Optimizer(replace(optim, **changes), schedule, job.steps)
    return any(before.peak_rate(role) != after.peak_rate(role) for role in roles)


def _listed(roles: set[Role]) -> str:
    return ", ".join(sorted(role.value for role in roles))
