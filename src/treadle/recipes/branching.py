"""--from: the settings of a branch are its parent's, under the flags of the command."""

import io
import json
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.data.tokens.choose import is_learned
from treadle.errors import InputError, SettingsError, notice
from treadle.job import Job
from treadle.models.decoder.pt_import import read_pt_training
from treadle.models.identity import model_digest
from treadle.parallel.failure import is_worker
from treadle.recipes.pretrain.settings import DenseSettings
from treadle.recipes.shared.ordering import LEGS
from treadle.recipes.shared.rates import USUAL_RATES
from treadle.redaction import BLANK, values_without_secrets
from treadle.run.checkpoints import MANIFEST
from treadle.run.config_file import CONFIG, read_code_keys, read_config
from treadle.run.finding import described_model
from treadle.run.parent import Parent, find_parent, same_place
from treadle.run.record import RECORD, learned_tokenizer, read_record
from treadle.settings.fork import TOKENIZER, Fork
from treadle.settings.optim import RATES
from treadle.settings.override import LENGTHS, NOT_REPEATED, alternatives_of, override
from treadle.settings.recipe_file import RECIPE_FILE, recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import checked, flag, flatten
from treadle.storage.fingerprints import digest
from treadle.storage.remote import get_json

S = TypeVar("S", bound=Settings)
Values = dict[str, Any]

_NOT_INHERITED = {"recipe", "out", "save", *NOT_REPEATED}
_HARDWARE = {"device", "ranks", "max_restarts", "layout"}
_SUITED_TO_HARDWARE = {"micro_rows", "recompute", "recompute_blocks", "compile"}
"""A branch that is given any setting of the first set inherits none of either."""


def with_parent_settings(settings: S, preset: Callable[[str], Settings], build: Callable[[Settings], Job]) -> S:
    """Fill in the settings of a branch from its parent's. Any other settings stay as they are.

    `preset` and `build` come from the registry, which imports this module.
    """
    name = settings.from_
    if name is None or settings.fork is not None:
        return settings
    if settings.minutes is not None:
        raise SettingsError("--minutes cannot time a branch. Give its total length with --steps, --epochs or --tokens.")
    if _holds_this_branch(settings):
        settings = _with_preset_of(settings, settings.run_folder)
        stored = _stored_values(settings, settings.run_folder)
        return _inheriting(settings, stored, _flags(settings, stored))
    if Path(name).is_file():
        return _from_pt_file(settings, Path(name).resolve())

    parent = find_parent(name)
    if same_place(settings.run_folder, parent.run):
        raise SettingsError(
            f"--from {settings.from_} starts a new run, and leaves that one as it is. Give a new --out."
        )
    settings = _with_preset_of(settings, parent.run)
    stored = _stored_values(settings, parent.run)
    flags = _flags(settings, stored)
    _refuse_fixed(settings, stored, flags)
    adapted = _adapted(settings, parent, stored, flags, flatten(preset(settings.recipe)))
    # Beside --init, a setting of the model counts only if it was chosen.
    chosen = flags | (adapted.keys() & {"model.context_length"})
    fork = _fork(settings, parent, stored, chosen, build)
    values = stored | adapted | {"from_": fork.checkpoint, "fork": fork.as_setting()}
    if fork.tokenizer:
        values["tokenizer"] = fork.tokenizer
        flags.discard("tokenizer")
    return _inheriting(settings, values, flags)


def with_own_tokenizer(settings: S) -> S:
    """Once a branch has its copy of the tokenizer, it uses that, wherever the folder now lies."""
    fork = Fork.of(settings)
    own = settings.run_folder / TOKENIZER
    if fork is None or not fork.tokenizer or not own.is_dir():
        return settings
    name = settings.tokenizer or fork.tokenizer
    if name == fork.tokenizer or is_learned(name) or Path(name).name == TOKENIZER:
        return override(settings, {"tokenizer": str(own.resolve())})
    return settings


def _holds_this_branch(settings: Settings) -> bool:
    """Whether --out already holds this branch. It is then resumed, even if its parent has trained on or is gone."""
    config = settings.run_folder / CONFIG
    if not settings.save or not config.is_file():
        return False
    stored = read_config(config)
    fork = Fork.of(replace(settings, fork=stored.get("fork")))
    if fork is None:
        return False
    places = [fork.checkpoint, fork.checkpoint.rpartition("/")[0], fork.run]
    return any(same_place(str(settings.from_), place) for place in places if place)


def _stored_values(settings: Settings, run: Path) -> Values:
    """The settings of `run` that a branch can inherit, by dotted key."""
    record = read_record(run / RECORD)
    values = checked(settings, read_config(run / CONFIG))
    values = {key: value for key, value in values.items() if key not in _NOT_INHERITED}
    if not {"data", "mixture.sources"} & set(record.get("given", ())):  # the recipe brings its own
        values.pop("data", None)
    if not values.get("tokenizer") and learned_tokenizer(record):
        values["tokenizer"] = learned_tokenizer(record)
    return values


def _flags(settings: Settings, stored: Values) -> set[str]:
    """What the command chose. A run's own config.toml gives every setting, and so chooses only where it differs."""
    values = flatten(settings)
    repeated = {key for key in settings.from_run if key in stored and stored[key] == values[key]}
    return set(settings.given) - repeated - {"recipe", "from_", "fork"}


def _inheriting(settings: S, values: Values, flags: set[str]) -> S:
    """The settings with these `values`, except where the command's `flags` overrule them."""
    sections = {key.partition(".")[0] for key in flags}
    replaced = set(flags)
    if "mixture.sources" in flags:
        replaced.add("data")
    if sections & _HARDWARE or is_worker():
        replaced |= {key for key in values if key.partition(".")[0] in _HARDWARE | _SUITED_TO_HARDWARE}
    inherited = {key: value for key, value in values.items() if not replaced & set(alternatives_of(key))}
    for key, value in inherited.items():
        if key != "fork" and BLANK in json.dumps(value):
            raise SettingsError(f"The run's {flag(key)} held a secret, which was not stored. Give {flag(key)} again.")
    branch = override(settings, inherited)
    return replace(branch, from_run=frozenset(inherited))


def _with_preset_of(settings: S, run: Path) -> S:
    """A branch keeps the preset of `run`, even if the command names another of the same recipe."""
    name = read_record(run / RECORD)["definition"]["recipe"]
    file = read_code_keys(run / CONFIG).get(RECIPE_FILE)
    if file is not None and recipe_file_of(settings) is None:
        raise SettingsError(f"{run} was trained by a recipe file. Give {run / file} as the recipe.")
    if name.partition("-")[0] != settings.recipe.partition("-")[0]:
        raise SettingsError(
            f"{run} is a run of {name}, and a branch keeps its recipe. Give that, or take only its weights "
            "into another recipe with --init."
        )
    if name != settings.recipe:
        notice(f"{run} is a run of {name}, so the branch has its settings and not those of {settings.recipe}.")
    return replace(settings, recipe=name)


def _refuse_fixed(settings: Settings, stored: Values, flags: set[str]) -> None:
    """Refuse a change to what the parent's weights or optimizer state depend on."""
    values = flatten(settings)
    reasons = {"optim.name": "it goes on with that optimizer's state"}
    if is_learned(settings.tokenizer or "") and is_learned(stored.get("tokenizer") or ""):
        reasons["tokenizer"] = "its weights depend on the parent's tokenizer"
    if "init" in flags and stored.get("init") is None:
        raise SettingsError("--from and --init each give the starting weights. Leave one out.")
    adjustable = getattr(getattr(settings, "model", None), "ADJUSTABLE", None)
    for key in flags:
        section, _, name = key.partition(".")
        if section == "model" and adjustable is not None and name not in adjustable:
            reasons[key] = "it goes on with that model's weights"
    for key, reason in reasons.items():
        if key in flags and stored.get(key) not in (None, values[key]):
            raise SettingsError(
                f"{flag(key)} is {values[key]}, but the parent has {stored[key]}, and a branch cannot change it: "
                f"{reason}. Leave it out, or start from the weights alone with --init."
            )


def _fork(
    settings: Settings, parent: Parent, stored: Values, flags: set[str], build: Callable[[Settings], Job]
) -> Fork:
    record = parent.record
    hashes = get_json(parent.checkpoint / MANIFEST)["files"]
    chosen_before = {key for key in record.get("given", ()) if not flags & set(alternatives_of(key))}
    earlier = Fork.of(replace(settings, fork=stored.get("fork")))
    has_learned = learned_tokenizer(record) is not None or (earlier is not None and earlier.tokenizer is not None)
    names_another = "tokenizer" in flags and not is_learned(settings.tokenizer or "")
    tokenizer = None
    if has_learned and not names_another:  # learning it again from other data would give other ids
        tokenizer = str(described_model(parent.checkpoint))
    return Fork(
        checkpoint=str(parent.checkpoint),
        content=digest({name: sha256 for name, sha256 in hashes.items() if name.endswith(".safetensors")}),
        step=parent.step,
        run=str(parent.run),
        definition=record["definition"],
        legs=record.get("data", {}).get(LEGS) or _legs_of_older_run(settings, parent, stored, build),
        given=sorted(chosen_before | flags),
        vocab_size=_model_config(parent).get("vocab_size"),
        labels=_stored_labels(parent),
        tokenizer=tokenizer,
        is_judged_alike=not flags & {"eval_rows", "eval_weights", "task"},
    )


def _legs_of_older_run(
    settings: Settings, parent: Parent, stored: Values, build: Callable[[Settings], Job]
) -> list[dict[str, Any]]:
    """A run of 0.1 kept no account of its order, so its job is built again."""
    defaults = type(settings)(recipe=settings.recipe, trust_remote_code=settings.trust_remote_code)
    try:
        with redirect_stderr(io.StringIO()):
            job = build(override(defaults, stored | {"out": parent.run}))
    except InputError as error:
        raise InputError(
            f"The place of {parent.run} in its data cannot be worked out: {error}\n"
            f"If a file has moved, correct its path in {parent.run / CONFIG}."
        ) from error
    return values_without_secrets(job.facts.get(LEGS, []))


def _adapted(settings: Settings, parent: Parent, stored: Values, flags: set[str], preset: Values) -> Values:
    """The parent's settings that were worked out from one which the command now changes."""
    values = flatten(settings)
    chosen_before = set(parent.record.get("given", ()))
    adapted: Values = {}
    if "optim.lr" in flags and values["optim.lr"] is not None and stored["optim.lr"]:
        scale = values["optim.lr"] / stored["optim.lr"]
        for rate in RATES:
            key = f"optim.{rate}"
            if stored.get(key) is not None and key not in chosen_before:
                adapted[key] = stored[key] * scale
    has_new_length = bool(flags & set(LENGTHS)) and values["steps"] != stored["steps"]
    has_new_warmup = "schedule.warmup_steps" in flags or "schedule.warmup_fraction" in flags
    if has_new_length or has_new_warmup:
        adapted |= _decay_for_new_length(stored, chosen_before, preset)
    if has_new_length:
        adapted["mixture.stages"] = _stages_for_new_length(parent, stored["mixture.stages"])
    if "batch_rows" in flags:
        adapted["batch_schedule"] = ()
    if "mixture.weights" in flags:  # or a stage that has begun would overrule them
        adapted["mixture.stages"] = {}
    if "seq_len" in flags and "model.context_length" in values:
        context = stored.get("model.context_length") or _stored_context(parent)
        if context is not None and context < (values["seq_len"] or 0):
            adapted["model.context_length"] = values["seq_len"]
    return adapted


def _decay_for_new_length(stored: Values, chosen_before: set[str], preset: Values) -> Values:
    """The warm-up keeps its steps. So does a decay that was given in steps, and any other keeps its share."""
    if "schedule.decay_steps" in chosen_before:
        return {}
    share = preset["schedule.decay_fraction"]
    if "schedule.decay_fraction" in chosen_before:
        share = stored["schedule.decay_steps"] / stored["steps"]
    elif share is None and preset["schedule.decay_steps"] is not None:
        return {}
    return {"schedule.decay_steps": None, "schedule.decay_fraction": share}


def _stages_for_new_length(parent: Parent, stages: dict[str, Any]) -> dict[str, Any]:
    """A stage at 80% that has begun must not move into the future."""
    begun_at = parent.record.get("data", {}).get("mixture", {}).get("stages", [])[1:]
    fixed = {}
    for (start, weights), stage in zip(stages.items(), begun_at, strict=True):
        has_begun = stage["first_step"] < parent.step
        fixed[str(stage["first_step"]) if has_begun else start] = weights
    return fixed


def _model_config(parent: Parent) -> dict[str, Any]:
    """An adapter has none."""
    file = described_model(parent.checkpoint) / "config.json"
    return get_json(file) if file.exists() else {}


def _stored_labels(parent: Parent) -> list[str]:
    config = _model_config(parent)
    by_number = config.get("id2label") or {}  # as transformers writes them
    return config.get("labels") or [by_number[number] for number in sorted(by_number, key=int)]


def _stored_context(parent: Parent) -> int | None:
    config = _model_config(parent)
    return config.get("context_length") or config.get("max_position_embeddings")


def _from_pt_file(settings: S, file: Path) -> S:
    if not isinstance(settings, DenseSettings):
        raise SettingsError(f"--from {file} is a .pt file of the dense recipe's model. Use: treadle train dense.")
    if settings.optim.name != "adamw" or settings.init is not None:
        raise SettingsError(f"--from {file} brings weights and AdamW's state. Leave out --init and --optim.name.")
    training = read_pt_training(file)
    flags = _flags(settings, {})
    fork = Fork(checkpoint=str(file), content=model_digest(file), step=training.steps, given=sorted(flags))
    values: Values = {f"optim.{key}": value for key, value in training.optim.items()}
    values["optim.lr"] = USUAL_RATES["adamw"]["lr"]  # not the lower one of fine-tuning, which --init would choose
    values |= {"init": str(file), "from_": str(file), "fork": fork.as_setting()}
    values["steps"] = settings.steps  # so that the default is not shortened to suit the data
    notice(
        f"{file} gives the weights, the step, and AdamW's state, betas and weight decay. "
        "The learning rate, its schedule, the batch and the order of the data are this command's."
    )
    return _inheriting(settings, values, flags)
