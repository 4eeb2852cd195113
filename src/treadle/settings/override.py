"""Applying a user's choices to settings, and remembering that they were chosen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from treadle.errors import SettingsError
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


def override(settings: S, values: Mapping[str, Any]) -> S:
    """`values` may be nested or dotted."""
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
    return replace(changed(settings, flat), given=frozenset(given))


def alternatives_of(key: str) -> tuple[str, ...]:
    """The keys that say the same as this one, itself included."""
    for keys in ALTERNATIVES:
        if key in keys:
            return keys
    return (key,)
