"""Flags, through tyro."""

import dataclasses
import itertools
import re
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, TypeVar

import tyro

from treadle.cli.flags import Flag, flags_of
from treadle.cli.help import asks_for_help, print_all_flags, print_command_help, print_recipe_help, recipes_text
from treadle.errors import SettingsError, suggestion
from treadle.recipes.load_settings import load_settings
from treadle.settings.compute import Compute
from treadle.settings.foreign import GUIDE, advice, equivalent_among, find_foreign
from treadle.settings.override import override
from treadle.settings.run import Settings
from treadle.settings.values import changed, convert, field_types, flag, flatten, item_type, split_numbers
from treadle.terminal import show

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel

T = TypeVar("T")
MOST_SUGGESTIONS = 4


@dataclass(frozen=True, kw_only=True)
class ModelArguments:
    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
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
    exit_if_help(command, arguments, words)
    flags = flags_of(arguments, documented=False)
    _refuse_foreign_flags(command, words, flags)
    parsed = tyro.cli(arguments, args=_checked_values(words, flags), prog=f"treadle {command}")
    return range_checked(parsed)


def exit_if_help(command: str, arguments: type, words: Sequence[str]) -> None:
    if asks_for_help(words):
        print_command_help(command, arguments)
        sys.exit(0)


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
        _exit_with_usage(command, words, options)
    recipe, *flags = words
    # A config file may name code, which has to run before its flags are known.
    trusted = "--trust-remote-code" in flags or "--trust_remote_code" in flags
    defaults = load_settings(recipe, {"trust_remote_code": True} if trusted else {})
    _refuse_shared_flags(command, defaults, options)
    if asks_for_help(flags):
        print_help = print_all_flags if "--help-all" in flags else print_recipe_help
        print_help(command, recipe, defaults, options)
        sys.exit(0)

    setting_flags = flags_of(type(defaults), defaults, documented=False)
    own_flags = flags_of(options, documented=False)
    _refuse_unknown_flags(flags, setting_flags + own_flags, defaults)
    typed_keys = _typed_settings(flags, setting_flags)
    unprefixed = tyro.conf.arg(name="")
    arguments = dataclasses.make_dataclass(
        "Arguments",
        [
            ("settings", Annotated[_class_of_only(defaults, typed_keys), unprefixed]),
            ("options", Annotated[options, unprefixed], dataclasses.field(default_factory=options)),
        ],
    )
    program = f"treadle {command} {recipe}"
    flags = _spell_out_switches(flags, defaults)
    flags = _checked_values(flags, setting_flags + own_flags)
    parsed: Any = tyro.cli(arguments, args=flags, prog=program, config=(tyro.conf.AvoidSubcommands,))
    values = flatten(parsed.settings)
    return defaults, {key: values[key] for key in typed_keys}, range_checked(parsed.options)


def _class_of_only(settings: Any, keys: Sequence[str]) -> type:
    """A dataclass with these dotted keys of the settings. tyro would take a third of a second for all of them."""
    cls: type = type(settings)
    fields = []
    for name, hint in field_types(cls).items():
        value = getattr(settings, name)
        keys_within = [key.partition(".")[2] for key in keys if key.startswith(f"{name}.")]
        if keys_within:
            fields.append((name, _class_of_only(value, keys_within), dataclasses.field()))
        elif name in keys:
            fields.append((name, hint, _field_with_default(value)))
    return dataclasses.make_dataclass("TypedSettings", fields, kw_only=True)


def _field_with_default(value: Any) -> Any:
    """Through a factory, as a dataclass takes no dictionary as a default."""
    return dataclasses.field(default_factory=lambda: value)


def _refuse_shared_flags(command: str, defaults: Settings, options: type) -> None:
    shared = flatten(defaults).keys() & flatten(options()).keys()
    if shared:
        key = min(shared)
        raise SettingsError(f"The recipe's setting {key} has the name of {command}'s own {flag(key)}. Rename it.")


def range_checked(arguments: T) -> T:
    """tyro checks the types, but not the ranges."""
    return changed(arguments, flatten(arguments))


def _exit_with_usage(command: str, words: Sequence[str], options: type) -> NoReturn:
    if asks_for_help(words):
        show(recipes_text(command, options))
        sys.exit(0)
    raise SettingsError(f"name a recipe first.\n{recipes_text(command, options)}")


def _flag_in(word: str) -> str:
    """--eval_rows=5 gives --eval-rows."""
    return word.partition("=")[0].replace("_", "-")


def _unknown_flags(words: Sequence[str], known: Sequence[Flag]) -> list[str]:
    """As they were typed, without a value."""
    names = {found.name for found in known if not found.is_positional}
    unknown = []
    for word in words:
        name = _flag_in(word)
        if word.startswith("--") and name not in names and _without_no(name) not in names:
            unknown.append(word.partition("=")[0])
    return list(dict.fromkeys(unknown))


def _refuse_unknown_flags(words: Sequence[str], known: Sequence[Flag], defaults: Settings) -> None:
    """All are named at once, as a command that comes from another trainer has many."""
    unknown = _unknown_flags(words, known)
    names = [*(found.name for found in known), "--help", "--help-all"]
    lines = []
    for typed in unknown:
        name = _flag_in(typed)
        lines.append(advice(typed, defaults) or f"unknown flag {name}. {_similar_flags(name, names)}")
    if any(map(find_foreign, unknown)):
        lines.append(GUIDE)
    if lines:
        raise SettingsError("\n".join(lines))


def _similar_flags(typed: str, names: Sequence[str]) -> str:
    """A sentence. Flags that have the typed word in them come first: --rank is more likely LoRA's than --ranks."""
    word = re.escape(typed.removeprefix("--"))
    containing = [name for name in names if re.search(rf"\b{word}s?\b", name)]
    if containing:
        return f"Did you mean {' or '.join(map(repr, containing[:MOST_SUGGESTIONS]))}?"
    return suggestion(typed, names, least_similarity=0.7) or "--help-all lists the flags."


def _refuse_foreign_flags(command: str, words: Sequence[str], known: Sequence[Flag]) -> None:
    """For a command that takes no recipe. The notes of the table are about training, and tyro refuses the rest."""
    keys = [found.key for found in known if not found.is_positional]
    takes_model = any(found.key == "model" for found in known)
    for typed in _unknown_flags(words, known):
        entry = find_foreign(typed)
        if entry is None:
            continue
        opening = f"{typed} is not a flag of treadle {command}."
        if takes_model and entry is find_foreign("model"):
            raise SettingsError(f"{opening} Name the model without a flag, as in `treadle {command} MODEL`.")
        equivalent = equivalent_among(entry, keys)
        if equivalent is not None and equivalent.keys:
            raise SettingsError(f"{opening} Use {flag(equivalent.keys[0])}.")


def _typed_settings(words: Sequence[str], known: Sequence[Flag]) -> list[str]:
    """The keys that flags set. tyro gives values, but cannot say whether one was typed or is a default."""
    key_by_flag = {found.name: found.key for found in known}
    keys = []
    for word in words:
        if not word.startswith("--"):
            continue
        name = _flag_in(word)
        if name in key_by_flag:
            keys.append(key_by_flag[name])
        elif _without_no(name) in key_by_flag:
            keys.append(key_by_flag[_without_no(name)])
    return keys


def _checked_values(words: Sequence[str], known: Sequence[Flag]) -> list[str]:
    """Read numbers and choices as a config file's are read, with the same messages, and spell them as tyro needs.

    So --loops 1,2 becomes --loops 1 2, and --steps 1e3 becomes --steps 1000. Other values, such as paths, are kept.
    """
    by_name = {found.name: found for found in known if found.takes_numbers or found.choices}
    checked = []
    current = None  # the flag whose value the next word is
    for word in words:
        if word.startswith("--"):
            current = by_name.get(_flag_in(word))
            if current is not None and "=" in word:
                checked.append(current.name)
                word = word.partition("=")[2]
            else:
                checked.append(word)
                continue
        if current is None:
            checked.append(word)
        elif not current.takes_list:
            checked.append(_checked_value(word, current))
            current = None
        elif current.takes_numbers:
            checked += [_checked_value(number, current) for number in split_numbers(word, current.name)]
        else:
            checked.append(_checked_value(word, current))
    return checked


def _checked_value(word: str, found: Flag) -> str:
    if word.lower() == "none" and word not in found.choices:
        return "None"
    if found.takes_numbers and word.isdecimal():  # a large seed would be rounded on its way through a float
        return word
    return str(convert(word, item_type(found.kind), found.name))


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
