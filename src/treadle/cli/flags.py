"""What there is to say about each flag, read from the classes that declare them.

A field's docstring is its help. The first sentence must stand alone, as it is all that a recipe's --help shows.
If the default is worked out, the docstring ends with "Default: ..." and says how.
"""

import dataclasses
import functools
import re
import typing
from dataclasses import dataclass, replace
from typing import Any, Literal

import docstring_parser
import tyro

from treadle.recipes.registry import preset, recipe_of
from treadle.settings.override import alternatives_of
from treadle.settings.run import Settings
from treadle.settings.values import field_types, flag, flatten, item_type, unwrapped

DEPENDS_ON_OPTIMIZER = "depends on --optim.name; treadle plan shows it"


@dataclass(frozen=True, kw_only=True)
class Flag:
    key: str
    kind: Any
    """The field's type, without its annotations and without None."""
    text: str
    default: str
    """In words. It is empty if the flag is simply off or unset by default."""
    is_required: bool = False
    is_positional: bool = False

    @property
    def name(self) -> str:
        return flag(self.key)

    @property
    def summary(self) -> str:
        return re.split(r"(?<=\.) ", self.text, maxsplit=1)[0]

    @property
    def choices(self) -> tuple[Any, ...]:
        kind = item_type(self.kind)
        return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()

    @property
    def takes_list(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    @property
    def takes_numbers(self) -> bool:
        """One or several."""
        return item_type(self.kind) in (int, float)


def flags_of(cls: type, defaults: Any = None, prefix: str = "", documented: bool = True) -> list[Flag]:
    """`defaults` is an instance, if the class's own do not apply. Reading the docstrings takes most of the time."""
    flags = []
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name, hint in field_types(cls).items():
        kind, markers = unwrapped(hint)
        if tyro.conf.Suppress in markers:
            continue
        value = _default_of(fields[name]) if defaults is None else getattr(defaults, name)
        if dataclasses.is_dataclass(value):
            flags += flags_of(type(value), value, f"{prefix}{name}.", documented)
            continue
        docstring = field_docstring(cls, name) if documented else ""
        text, _, worked_out = docstring.partition(" Default: ")
        is_required = value is dataclasses.MISSING
        found = Flag(
            key=prefix + name,
            kind=kind,
            text=text,
            default="" if is_required else in_words(value) or worked_out.removesuffix("."),
            is_required=is_required,
            is_positional=tyro.conf.Positional in markers,
        )
        flags.append(found)
    return flags


def recipe_flags(settings: Settings) -> list[Flag]:
    """With the defaults that the recipe works out, wherever a config file or a recipe file has not chosen a value."""
    worked_out = dict(recipe_of(settings).guide.defaults(settings))
    if settings.optim.name != preset(settings.recipe).optim.name:
        worked_out["optim.lr"] = DEPENDS_ON_OPTIMIZER
    values = flatten(settings)
    chosen = {key for key in settings.given if values.get(key) is not None}
    flags = []
    for found in flags_of(type(settings), settings):
        if found.key == "out":
            found = replace(found, default=settings.out or settings.run_folder.as_posix())
        elif found.key in worked_out and chosen.isdisjoint(alternatives_of(found.key)):
            found = replace(found, default=worked_out[found.key])
        elif found.key.startswith("model.") and settings.init and found.key not in chosen:
            found = replace(found, default="that of --init")
        flags.append(found)
    return flags


def _default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def in_words(value: Any) -> str:
    """As it would be typed. An unset value gives no words."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}")  # 1e-8, not 1e-08
    if isinstance(value, tuple):
        return " ".join(map(in_words, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={in_words(item)}" for name, item in value.items())
    return str(value)


def field_docstring(cls: type, name: str) -> str:
    """That of the nearest class that has one, on one line."""
    for ancestor in filter(dataclasses.is_dataclass, cls.__mro__):
        if name in _field_docstrings(ancestor):
            return _field_docstrings(ancestor)[name]
    return ""


@functools.cache
def _field_docstrings(cls: type) -> dict[str, str]:
    fields = docstring_parser.parse_from_object(cls).params
    return {field.arg_name: " ".join(field.description.split()) for field in fields if field.description}


_TOPIC_FROM_KEY = {
    "data": "data",
    "task": "task",
    "init": "model",
    "seed": "training",
    "out": "output",
    "device": "hardware",
}
"""The settings that every recipe has are declared topic by topic. These are the first of each."""


def by_topic(flags: list[Flag]) -> dict[str, list[Flag]]:
    """A section, such as optim, is a topic too. What only this recipe has comes first, as the topic "recipe"."""
    topic_of = {}
    topic = ""
    for name in field_types(Settings):
        topic = _TOPIC_FROM_KEY.get(name, topic)
        topic_of[name] = topic
    topics: dict[str, list[Flag]] = {"recipe": []}
    for found in flags:
        section, dot, _ = found.key.partition(".")
        topic = section if dot else topic_of.get(found.key, "recipe")
        topics.setdefault(topic, []).append(found)
    return {topic: members for topic, members in topics.items() if members}


def topic_text(settings: Settings, topic: str) -> str:
    """The docstring of a section. Other topics need none."""
    section = getattr(settings, topic, None)
    if not dataclasses.is_dataclass(section):
        return ""
    return field_docstring(type(settings), topic) or class_docstring(type(section))


def class_docstring(cls: type) -> str:
    docstring = cls.__doc__ or ""
    if docstring.startswith(f"{cls.__name__}("):  # a dataclass that has none gets its signature
        return ""
    return " ".join(docstring.split())
