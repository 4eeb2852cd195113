"""Applying a user's choices to settings, and remembering that they were chosen."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import SettingsError
from treadle.settings.foreign import refuse_foreign
from treadle.settings.run import Settings
from treadle.settings.values import changed, checked, flag

S = TypeVar("S", bound=Settings)

LENGTHS = ("steps", "epochs", "tokens", "minutes")
ALTERNATIVES = (
    LENGTHS,
    ("schedule.warmup_steps", "schedule.warmup_fraction"),
    ("schedule.decay_steps", "schedule.decay_fraction"),
)
"""Ways to say one thing. Giving one replaces the others."""
NOT_REPEATED = {"checkpoints": None, "push_to": None, "trust_remote_code": False}
"""What a repeat of a run does not take from it: it would resume that run, overwrite its upload, or run code unasked."""


def override(settings: S, values: Mapping[str, Any]) -> S:
    """`values` may be nested or dotted."""
    refuse_foreign(settings, values)
    flat = checked(settings, values)
    given = settings.given | flat.keys()
    for keys in ALTERNATIVES:
        chosen = [key for key in keys if flat.get(key) is not None]
        if not chosen:
            continue
        if len(chosen) > 1:
            raise SettingsError(f"{' and '.join(map(flag, chosen))} say the same thing in two ways. Give one.")
        if keys == LENGTHS and flat[chosen[0]] == 0:
            raise SettingsError(f"{chosen[0]} is 0. A run needs a length above 0.")
        others = set(keys) - set(chosen)
        flat |= dict.fromkeys(others)
        given -= others
    if flat.get("from_", settings.from_) != settings.from_:
        flat.setdefault("fork", None)  # it was that of another parent
    from_run = settings.from_run - flat.keys()
    if flat.get("out") and Path(flat["out"]).resolve() != settings.run_folder.resolve():
        dropped = from_run & NOT_REPEATED.keys()
        flat |= {key: NOT_REPEATED[key] for key in dropped}
        given -= dropped
    return replace(changed(settings, flat), given=frozenset(given), from_run=frozenset(from_run))


def alternatives_of(key: str) -> tuple[str, ...]:
    """The keys that say the same as this one, itself included."""
    for keys in ALTERNATIVES:
        if key in keys:
            return keys
    return (key,)
