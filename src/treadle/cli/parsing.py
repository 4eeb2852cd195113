"""Flags, through tyro."""

import dataclasses
import itertools
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeVar

import tyro

from treadle.errors import SettingsError, suggestion
from treadle.recipes.loading import load_settings
from treadle.recipes.registry import presets
from treadle.settings.compute import Compute
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import changed, flag, flatten
from treadle.terminal import show

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelArguments:
    model: tyro.conf.Positional[str]
    """A run folder, one of its checkpoints, a model folder or a Hub name."""
    weights: Literal["last", "best", "ema"] | None = None
    """Which weights of a run to use. Default: its final model once it has finished, else the last checkpoint."""
    tokenizer: str | None = None
    """The tokenizer for a model that has none: a Hub name, a folder or bytes."""
    trust_remote_code: bool = False
    """Allow Python code to run that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class LoadArguments(Compute, ModelArguments):
    def load(self) -> "LoadedModel":
        from treadle import api

        return api.load(**values_of(self, LoadArguments))


@dataclass(frozen=True, kw_only=True)
class ReadArguments:
    data: tuple[str, ...]
    """The data: files, folders, globs, URLs or Hub datasets."""
    data_split: str | None = None
    """The split to read, if the dataset has splits. Give `all` for every split."""
    data_config: str | None = None
    """The configuration (subset) to read, if the dataset has several."""
    columns: tuple[str, ...] = ()
    """Say which column is which when their names do not tell, as in prompt=src answer=tgt."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8 and have no byte order mark, such as cp1252."""
    skip_bad_records: bool = False
    """Skip and count malformed records. Without this, a file that has one is refused."""


@dataclass(frozen=True, kw_only=True)
class TokenizeArguments(ReadArguments):
    special_tokens: Literal["text", "ids"] | None = None
    """How to tokenize data that spells out a special token: as ordinary text, or as that token's id. Default: as in
    training, else text."""


def values_of(arguments: object, part: type) -> dict[str, Any]:
    """The values of the fields that come from one base class."""
    return {field.name: getattr(arguments, field.name) for field in dataclasses.fields(part)}


def parse(arguments: type[T], command: str, words: Sequence[str]) -> T:
    parsed = tyro.cli(arguments, args=words, prog=f"treadle {command}")
    return _range_checked(parsed)


@dataclass(frozen=True)
class _NoOptions:
    pass


def parse_recipe(command: str, words: Sequence[str], options: type[T] = _NoOptions) -> tuple[Settings, T]:  # type: ignore[assignment]
    """`RECIPE [flags]`: the settings, and the command's own options, all of which have defaults."""
    defaults, changes, chosen_options = parse_changes(command, words, options)
    return override(defaults, changes), chosen_options


def parse_changes(command: str, words: Sequence[str], options: type[T]) -> tuple[Settings, dict[str, Any], T]:
    """The same, with the settings in two parts: those of RECIPE, and what the flags change."""
    if not words or words[0].startswith("-"):
        _exit_with_usage(command, words)
    recipe, *flags = words
    # A config file may name code, which has to run before its flags are known.
    trusted = "--trust-remote-code" in flags or "--trust_remote_code" in flags
    defaults = load_settings(recipe, {"trust_remote_code": True} if trusted else {})
    _refuse_shared_flags(command, defaults, options)
    typed_keys = _typed_settings(flags, defaults, options)
    unprefixed = tyro.conf.arg(name="")
    arguments = dataclasses.make_dataclass(
        "Arguments",
        [
            ("settings", Annotated[type(defaults), unprefixed], dataclasses.field(default=defaults)),
            ("options", Annotated[options, unprefixed], dataclasses.field(default_factory=options)),
        ],
        # --help describes a recipe by the docstring of the module that holds its settings.
        namespace={"__doc__": sys.modules[type(defaults).__module__].__doc__},
    )
    program = f"treadle {command} {recipe}"
    flags = _spell_out_switches(flags, defaults)
    parsed: Any = tyro.cli(arguments, args=flags, prog=program, config=(tyro.conf.AvoidSubcommands,))
    values = flatten(parsed.settings)
    return defaults, {key: values[key] for key in typed_keys}, _range_checked(parsed.options)


def _refuse_shared_flags(command: str, defaults: Settings, options: type) -> None:
    shared = flatten(defaults).keys() & flatten(options()).keys()
    if shared:
        key = min(shared)
        raise SettingsError(f"The recipe's setting {key} has the name of {command}'s own {flag(key)}. Rename it.")


def _range_checked(arguments: T) -> T:
    """tyro checks the types, but not the ranges."""
    return changed(arguments, flatten(arguments))


def _exit_with_usage(command: str, words: Sequence[str]) -> NoReturn:
    usage = (
        f"usage: treadle {command} RECIPE [flags]\n\nRECIPE is a .toml, .json or .py file, or one of: "
        f"{', '.join(presets())}.\nFor its flags: treadle {command} RECIPE --help"
    )
    if "-h" in words or "--help" in words:
        show(usage)
        sys.exit(0)
    raise SettingsError(f"name a recipe first.\n{usage}")


def _typed_settings(words: Sequence[str], defaults: Settings, options: type) -> list[str]:
    """The keys that flags set. tyro gives values, but cannot say whether one was typed or is a default."""
    key_by_flag = {flag(key): key for key in flatten(defaults) if key != "recipe"}
    own_flags = [flag(key) for key in flatten(options())] + ["--help"]
    keys = []
    for word in words:
        if not word.startswith("--"):
            continue
        name = word.partition("=")[0].replace("_", "-")
        positive = _without_no(name)
        if name in key_by_flag:
            keys.append(key_by_flag[name])
        elif positive in key_by_flag:
            keys.append(key_by_flag[positive])
        elif name not in own_flags and positive not in own_flags:
            raise SettingsError(f"unknown flag {name}. {suggestion(name, [*key_by_flag, *own_flags])}")
    return keys


def _spell_out_switches(words: Sequence[str], defaults: Settings) -> list[str]:
    """A switch whose default is worked out takes --NAME and --no-NAME like any other. tyro wants a value for it."""
    switches = _switches(defaults)
    spelled = []
    for word, following in itertools.zip_longest(words, words[1:], fillvalue="--"):
        name = word.replace("_", "-")
        if not name.startswith("--") or not following.startswith("-"):
            spelled.append(word)
        elif name in switches:
            spelled += [name, "True"]
        elif _without_no(name) in switches:
            spelled += [_without_no(name), "False"]
        else:
            spelled.append(word)
    return spelled


def _switches(settings: Any, prefix: str = "") -> set[str]:
    switches = set()
    for name, hint in typing.get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        if hint == bool | None:
            switches.add(flag(prefix + name))
        elif dataclasses.is_dataclass(value):
            switches |= _switches(value, f"{prefix}{name}.")
    return switches


def _without_no(name: str) -> str:
    """--no-save gives --save, and --optim.no-offload gives --optim.offload."""
    section, dot, last = name.removeprefix("--").rpartition(".")
    return f"--{section}{dot}{last.removeprefix('no-')}"
