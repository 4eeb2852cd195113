"""Checking plain values, from a file or a flag, against the types and ranges of a settings class."""

import dataclasses
import functools
import keyword
import math
import os
import re
import types
import typing
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import tyro

from treadle.errors import SettingsError, suggestion
from treadle.settings.limits import check_setting

S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf


Count = Annotated[int, Range(0)]
Size = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Proportion = Annotated[float, Range(0, 1)]
Decay = Annotated[float, Range(0, 0.9999999)]
"""Of a moving average, which at 1 would never move."""
Hidden = Annotated[S, tyro.conf.Suppress]
"""For a setting that has no flag."""


def flag(key: str) -> str:
    return "--" + key.removesuffix("_").replace("_", "-")


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.compare}


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted key."""
    flat: dict[str, Any] = {}
    for name in field_types(type(settings)):  # type: ignore[arg-type]
        value = getattr(settings, name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def checked(settings: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted `values` by dotted key, each converted to the type that `settings` declares for it."""
    flat: dict[str, Any] = {}
    for spelling, value in values.items():
        name, _, rest = str(spelling).strip().lower().replace("-", "_").partition(".")
        if keyword.iskeyword(name):  # a file may write from for from_
            name += "_"
        hints = field_types(type(settings))  # type: ignore[arg-type]
        if name not in hints:
            key = f"{prefix}{name}.{rest}".rstrip(".")
            raise SettingsError(f"unknown setting {key!r}. {suggestion(key, [*flatten(settings, prefix)])}")
        section = getattr(settings, name)
        if dataclasses.is_dataclass(section):
            inner = value
            if rest:
                inner = {rest: value}
            elif dataclasses.is_dataclass(value):
                inner = flatten(value)
            if not isinstance(inner, Mapping):
                raise SettingsError(
                    f"{prefix}{name} is a section. Set its keys, such as {next(iter(flatten(section)))}."
                )
            flat |= checked(section, inner, f"{prefix}{name}.")
        elif rest:
            raise SettingsError(f"unknown setting {prefix + spelling!r}. Did you mean {prefix + name!r}?")
        else:
            flat[prefix + name] = convert(value, hints[name], prefix + name)
    return flat


def changed(settings: S, values: Mapping[str, Any]) -> S:
    """A copy with the given keys, nested or dotted, checked and replaced."""
    return _replaced(settings, checked(settings, values))


def _replaced(settings: Any, flat: Mapping[str, Any]) -> Any:
    changes = {}
    by_section: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        name, _, rest = key.partition(".")
        if rest:
            by_section[name][rest] = value
        else:
            changes[name] = value
    for section, inner in by_section.items():
        changes[section] = _replaced(getattr(settings, section), inner)
    return dataclasses.replace(settings, **changes)


def convert(value: Any, hint: Any, key: str) -> Any:
    """The value as the type `hint`, within its range, or an error that names `key`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = convert(value, arguments[0], key)
        for bounds in arguments[1:]:
            if isinstance(bounds, Range) and not bounds.low <= value <= bounds.high:
                limit = f"from {bounds.low} to {bounds.high}" if bounds.high < math.inf else f"{bounds.low} or more"
                raise SettingsError(f"{key} is {value}. It must be {limit}.")
        return value
    if origin in (typing.Union, types.UnionType):
        # TOML has no null, so a file spells it "none", unless that is one of the setting's choices.
        spells_none = isinstance(value, str) and value.lower() == "none"
        is_none = value is None or (spells_none and "none" not in typing.get_args(arguments[0]))
        if is_none and type(None) in arguments:
            return None
        return convert(value, arguments[0], key)
    if origin is Literal:
        choice = value.lower() if isinstance(value, str) else value
        if choice not in arguments:
            raise SettingsError(f"{key} is {value!r}. Choose one of: {', '.join(map(str, arguments))}.")
        return choice
    if origin is tuple:
        items = list(value) if isinstance(value, list | tuple) else [value]
        if isinstance(value, str) and item_type(hint) in (int, float):
            items = split_numbers(value, key)
        kinds = [arguments[0]] * len(items) if arguments[-1] is ... else arguments
        if len(items) != len(kinds):
            raise SettingsError(f"{key} has {len(items)} values in {value!r}. Give {len(kinds)}.")
        return tuple(convert(item, kind, key) for item, kind in zip(items, kinds, strict=True))
    if origin is dict and isinstance(value, Mapping):
        return {str(name): convert(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    return value if hint is Any else _scalar(value, origin or hint, key)


def unwrapped(hint: Any) -> tuple[Any, list[Any]]:
    """The type inside `Annotated[..., markers]` and `... | None`, and the markers."""
    markers: list[Any] = []
    while typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType):
        markers += getattr(hint, "__metadata__", ())
        hint = typing.get_args(hint)[0]
    return hint, markers


def item_type(kind: Any) -> Any:
    """What a list, or a list of lists, holds."""
    while typing.get_origin(kind) is tuple:
        kind, _ = unwrapped(typing.get_args(kind)[0])
    return kind


def split_numbers(text: str, name: str) -> list[str]:
    """At commas and spaces."""
    if re.search(r"\d,0\d", text):
        raise SettingsError(f"{name} is {text}, and a comma separates numbers. Write each without commas in it.")
    return text.replace(",", " ").split()


def _scalar(value: Any, kind: type, key: str) -> Any:
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (int, float) and not isinstance(value, bool):
        try:
            number = value if isinstance(value, int) else float(value)
            if math.isfinite(number) and kind(number) == number:
                check_setting(key, number)
                return kind(number)
        except (TypeError, ValueError, OverflowError):
            pass
    elif kind is not int and isinstance(value, kind):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a table"}[kind]
    raise SettingsError(f"{key} is {value!r}. It must be {wanted}.")
