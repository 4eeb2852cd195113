"""Answering a setting of another trainer with treadle's own. They are not aliases, as their meanings often differ."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from treadle.errors import SettingsError
from treadle.settings.foreign_names import COMMANDS, GUESSED_COMMANDS, SETTINGS, Equivalent, Foreign
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten

GUIDE = "docs/coming-from.md maps the settings of other trainers to treadle's."

_BY_NAME = {name: entry for entry in SETTINGS for name in entry.all_names}


def find_foreign(spelling: str) -> Foreign | None:
    """For a flag or a key. It may be in a section, as optim.learning_rate and lora.r are."""
    key = spelling.strip().lstrip("-").lower().replace("-", "_")
    for name in (key.replace(".", "_"), key.rpartition(".")[2], key.removeprefix("no_")):
        if name in _BY_NAME:
            return _BY_NAME[name]
    return None


def equivalent_among(entry: Foreign, keys: Collection[str]) -> Equivalent | None:
    """The first that applies to a recipe or a command with these keys."""
    for equivalent in entry.equivalents:
        if all(key in keys for key in (*equivalent.keys, *equivalent.needs)):
            return equivalent
    return None


def advice(spelling: str, settings: Settings) -> str | None:
    """What to use in this recipe, spelled as a flag if `spelling` is one. None if no other trainer has that name."""
    entry = find_foreign(spelling)
    known = flatten(settings)
    section, dot, last = spelling.lstrip("-").replace("-", "_").rpartition(".")
    is_misspelt_section = dot and any(key.endswith(f".{last}") for key in known)  # optm.lr
    if entry is None or is_misspelt_section:
        return None
    is_flag = spelling.startswith("-")
    opening = f"{spelling} is not a {'flag' if is_flag else 'setting'} of treadle."
    equivalent = equivalent_among(entry, known)
    if equivalent is None:
        elsewhere = _spelled(entry.equivalents[0], is_flag)
        return f"{opening} The {settings.recipe} recipe has no equivalent, though others have {elsewhere}."
    if not equivalent.keys:
        is_in_own_section = any(key.startswith(f"{section}.") for key in known)  # optim.rl is a slip for optim.lr
        return None if is_in_own_section else f"{opening} {equivalent.note}"
    return f"{opening} Use {_spelled(equivalent, is_flag)}. {equivalent.note}".rstrip()


def _spelled(equivalent: Equivalent, as_flags: bool) -> str:
    names = map(flag, equivalent.keys) if as_flags else equivalent.keys
    return " and ".join(names)


def refuse_foreign(settings: Settings, values: Mapping[str, Any]) -> None:
    """For the keys of a config file and the keywords of a call. All that are another trainer's are named at once."""
    known = flatten(settings)
    lines = []
    for key in _dotted_keys(values, known):
        line = None if key in known else advice(key, settings)
        if line is not None:
            lines.append(line)
    if lines:
        raise SettingsError("\n".join([*lines, GUIDE]))


def _dotted_keys(values: Mapping[str, Any], known: Collection[str], prefix: str = "") -> Iterator[str]:
    for spelling, value in values.items():
        key = prefix + str(spelling).strip().lower().replace("-", "_")
        is_section = any(other.startswith(f"{key}.") for other in known)
        is_setting = key in known or (not is_section and find_foreign(key) is not None)
        if isinstance(value, Mapping) and not is_setting:
            yield from _dotted_keys(value, known, f"{key}.")
        elif not (is_section and dataclasses.is_dataclass(value)):
            yield key


def command_for(word: str) -> str | None:
    """treadle's command, if the word is another trainer's, such as sft or merge-lora."""
    if word in GUESSED_COMMANDS:
        return f"treadle {GUESSED_COMMANDS[word]}"
    for command, theirs in COMMANDS.items():
        last_words = [re.split(r"[ .]", other)[-1] for other in theirs]
        if word in last_words and word != "train":
            return f"treadle {command}"
    return None
