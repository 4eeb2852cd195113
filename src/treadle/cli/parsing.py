"""Flags, through tyro."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import tyro

from treadle.errors import SettingsError, suggestion
from treadle.recipes.loading import load_settings
from treadle.recipes.registry import presets
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import changed, flag, flatten

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelArguments:
    model: tyro.conf.Positional[str]
    """A run folder, one of its checkpoints, a model folder or a Hub name."""
    weights: Literal["last", "best", "ema"] | None = None
    """Which weights of a run. Default: its model/ once it has finished, else the last."""
    tokenizer: str | None = None
    """For a model that has none: bytes, a Hub name or a folder."""
    trust_remote_code: bool = False
    """Let the model run Python code of its own."""


@dataclass(frozen=True, kw_only=True)
class LoadArguments(ModelArguments):
    device: Literal["cpu", "cuda", "mps"] | None = None
    """Default: the fastest present."""

    def load(self) -> "LoadedModel":
        from treadle import api

        return api.load(**values_of(self, LoadArguments))


@dataclass(frozen=True, kw_only=True)
class ReadArguments:
    data: tuple[str, ...]
    """Files, folders, globs or URLs."""
    columns: tuple[str, ...] = ()
    """Which field is which, where names do not tell: prompt=src answer=tgt."""
    encoding: str | None = None
    """Of text files that are not UTF-8 and have no byte order mark."""
    skip_bad_records: bool = False
    """Count malformed records and go on, instead of refusing the file."""


def values_of(arguments: object, part: type) -> dict[str, Any]:
    """The values of the fields that come from one base class."""
    return {field.name: getattr(arguments, field.name) for field in dataclasses.fields(part)}


def parse(arguments: type[T], command: str, words: Sequence[str]) -> T:
    parsed = tyro.cli(arguments, args=words, prog=f"treadle {command}")
    return changed(parsed, flatten(parsed))  # checks the ranges


@dataclass(frozen=True)
class _Nothing:
    pass


def parse_recipe(command: str, words: Sequence[str], options: type[T] = _Nothing) -> tuple[Settings, T]:  # type: ignore[assignment]
    """`RECIPE [flags]`: the settings, and the command's own options, all of which have defaults."""
    if not words or words[0].startswith("-"):
        usage = (
            f"usage: treadle {command} RECIPE [flags]\n\nRECIPE is a .toml or .json file, or one of: "
            f"{', '.join(presets())}.\nFor its flags: treadle {command} RECIPE --help"
        )
        if not {"-h", "--help"} & set(words):
            raise SettingsError(f"name a recipe first.\n{usage}")
        print(usage)
        sys.exit(0)
    defaults = load_settings(words[0])
    keys = {flag(key): key for key in flatten(defaults) if key != "recipe"}
    named = [_setting_named(word, keys, options) for word in words[1:] if word.startswith("--")]
    both = dataclasses.make_dataclass(
        "Arguments",
        [
            ("settings", Annotated[type(defaults), tyro.conf.arg(name="")], dataclasses.field(default=defaults)),
            ("options", Annotated[options, tyro.conf.arg(name="")], dataclasses.field(default_factory=options)),
        ],
        namespace={"__doc__": sys.modules[type(defaults).__module__].__doc__},
    )
    parsed: Any = tyro.cli(
        both, args=words[1:], prog=f"treadle {command} {words[0]}", config=(tyro.conf.AvoidSubcommands,)
    )
    values = flatten(parsed.settings)
    settings = override(defaults, {key: values[key] for key in named if key is not None})
    return settings, changed(parsed.options, flatten(parsed.options))


def _setting_named(word: str, keys: dict[str, str], options: type) -> str | None:
    """Which setting a flag sets. tyro gives values, but cannot say whether one was typed or is a default."""
    name = word.partition("=")[0].replace("_", "-")
    section, dot, last = name.removeprefix("--").rpartition(".")
    spellings = (name, f"--{section}{dot}{last.removeprefix('no-')}")
    own = [flag(key) for key in flatten(options())] + ["--help"]
    if not {*keys, *own} & set(spellings):
        raise SettingsError(f"unknown flag {name}. {suggestion(name, [*keys, *own])}")
    return next((keys[spelling] for spelling in spellings if spelling in keys), None)
