"""What --help and --help-all print. tyro lays out the flags."""

import contextlib
import dataclasses
import inspect
import io
import shlex
import shutil
import sys
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import tyro

from treadle.cli.flags import Flag, by_topic, class_docstring, flags_of, recipe_flags, topic_text
from treadle.recipes.registry import RECIPES, presets, recipe_of
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import flag, flatten, item_type
from treadle.terminal import escaped, show

MOST_LINES = 70
MOST_FLAGS = 24
LONGEST_DEFAULT = 150
"""In characters. A config file may list hundreds of paths."""
LONGEST_SUMMARY = 400
TRAIN = "Train a model. The same command again resumes the run."
FOR_FILES = (
    "RECIPE may also be a config file (.toml or .json), such as a run's config.toml, "
    "or a Python file (.py) that changes a recipe's model, loss or optimizer."
)
COMMON_FLAGS = ("out", "eval_data", "ranks", "micro_rows")
"""They follow each recipe's own."""
INPUTS = ("init", "teacher", "data", "reward")
"""The flags of an example that a config file needs too, unless it has them."""
EXAMPLE_ENDINGS = {"sweep": ["--vary seed=0,1,2"]}
VALUE_NAMES = {
    **dict.fromkeys(("data", "eval_data", "task"), "PATH"),
    **dict.fromkeys(("init", "teacher", "reference", "base", "model"), "MODEL"),
    **dict.fromkeys(("from_", "runs", "baseline"), "RUN"),
    **dict.fromkeys(("out", "checkpoints"), "PATH"),
    **dict.fromkeys(("tools", "context", "template"), "FILE"),
    **dict.fromkeys(("vary", "pair"), "KEY=A,B"),
    **dict.fromkeys(("tokenizer", "reward", "devices", "best", "metric", "adapter.targets"), "NAME"),
    "push_to": "REPO",
    "columns": "FIELD=COLUMN",
}
VALUE_NAMES_BY_TYPE = {int: "N", float: "X"}


def asks_for_help(words: Sequence[str]) -> bool:
    return not {"-h", "--help", "--help-all"}.isdisjoint(words)


def print_command_help(command: str, arguments: type) -> None:
    """For a command that takes no recipe."""
    show(wrapped(class_docstring(arguments)), end="\n\n")
    # The command's own flags come before those that it shares with others.
    keys = [key for cls in arguments.__mro__ for key in inspect.get_annotations(cls)]
    flags = sorted(flags_of(arguments), key=lambda found: keys.index(found.key.partition(".")[0]))
    _print_flags(f"treadle {command}", _fields(flags))


def recipes_text(command: str, options: type) -> str:
    """For a command that takes a recipe, and was given none."""
    parts = [f"usage: treadle {command} RECIPE [flags]", wrapped(_purpose(options))]
    own_flags = [_flag_text(found) for found in flags_of(options)]
    if own_flags:
        parts.append("\n".join(["It takes the flags of `treadle train`, and these:", *own_flags]))
    lines = ["Recipes:"]
    for recipe in RECIPES.values():
        lines.append(wrapped(recipe.guide.title, first=f"  {recipe.name:12}"))
        others = [name for name in recipe.presets if name != recipe.name]
        if others:
            lines.append(wrapped(f"Presets: {', '.join(others)}.", first=" " * 14))
    parts += ["\n".join(lines), wrapped(f"A preset is a recipe with other defaults. {FOR_FILES}")]
    examples = [_example(command, name, presets()[name]) for name in ("quick", "chat")]
    parts.append("\n".join(["Examples:", *examples]))
    parts.append(f"For a recipe's flags and defaults: treadle {command} RECIPE --help")
    return "\n\n".join(parts)


def _flag_text(found: Flag) -> str:
    usage = f"{found.name} {_value_name(found) or ''}"
    return wrapped(f"{found.summary} {_default_text(found)}".rstrip(), first=f"  {usage:20}")


def print_recipe_help(command: str, recipe: str, settings: Settings, options: type) -> None:
    """The flags that most runs use. If they do not all fit, the last ones are left to --help-all."""
    by_key = {found.key: found for found in _settings_flags(command, settings)}
    guide = recipe_of(settings).guide
    stock_keys = flatten(presets()[settings.recipe])
    keys = [key for key in by_key if key not in stock_keys]  # those that a recipe file adds
    keys += [*guide.flags, *COMMON_FLAGS]
    flags = flags_of(options) + [by_key[key] for key in dict.fromkeys(keys) if key in by_key]
    flags = [dataclasses.replace(found, text=found.summary) for found in flags[:MOST_FLAGS]]

    def print_page() -> None:
        show(_introduction(command, recipe, settings, options), end="\n\n")
        _print_flags(_program(command, recipe), _fields(flags))
        show("--help-all lists every flag, with its full description.")

    while len(flags) > 1:
        with contextlib.redirect_stdout(io.StringIO()) as trial:
            print_page()
        if trial.getvalue().count("\n") <= MOST_LINES:
            break
        flags.pop()
    print_page()


def print_all_flags(command: str, recipe: str, settings: Settings, options: type) -> None:
    fields = _fields(flags_of(options))
    for topic, flags in by_topic(_settings_flags(command, settings)).items():
        group = dataclasses.make_dataclass(topic, _fields(flags), kw_only=True)
        described = tyro.conf.arg(name=topic, help=topic_text(settings, topic))
        fields.append((f"group{len(fields)}", Annotated[group, described]))
    show(_introduction(command, recipe, settings, options), end="\n\n")
    _print_flags(_program(command, recipe), fields)
    show(wrapped("A list of numbers takes commas or spaces. The value None unsets a setting."))


def _settings_flags(command: str, settings: Settings) -> list[Flag]:
    """The recipe's flags, with the inputs that this command cannot do without marked as required."""
    required = set(_missing_inputs(settings))
    if command in ("plan", "bench"):
        required.discard("data")
    flags = []
    for found in recipe_flags(settings):
        is_required = found.key in required and not found.default
        flags.append(dataclasses.replace(found, is_required=is_required))
    return flags


def _program(command: str, recipe: str) -> str:
    return shlex.join(["treadle", command, recipe])


def _purpose(options: type) -> str:
    return class_docstring(options) or TRAIN


def _introduction(command: str, recipe: str, settings: Settings, options: type) -> str:
    guide = recipe_of(settings).guide
    if command == "train":
        sentences = [guide.title, guide.details]
    else:
        sentences = [_purpose(options), f"It takes the flags of `treadle train {settings.recipe}`."]
    if recipe_file_of(settings) is not None:
        docstring = sys.modules[type(settings).__module__].__doc__ or f"A recipe file that changes {settings.recipe}."
        first_paragraph = textwrap.shorten(docstring.strip().partition("\n\n")[0], LONGEST_SUMMARY)
        sentences = [first_paragraph] if command == "train" else [*sentences, first_paragraph]
    elif recipe != settings.recipe:
        sentences.append(f"This config file starts from {settings.recipe}, and its values are the defaults below.")
    elif command == "train" and recipe in guide.presets:
        sentences.append(f"The preset {recipe} is {guide.presets[recipe]}.")
    return f"{wrapped(' '.join(sentences))}\n\nExample:\n{_example(command, recipe, settings)}"


def _example(command: str, recipe: str, settings: Settings) -> str:
    """Indented, and broken into lines as a shell takes them."""
    example: Mapping[str, str] = recipe_of(settings).guide.example
    parts = []
    if recipe != settings.recipe:
        example = {key: example[key] for key in _missing_inputs(settings)}
        if settings.trust_remote_code:
            parts.append("--trust-remote-code")
    parts += [f"{flag(key)} {value}" for key, value in example.items()]
    lines = [f"  {_program(command, recipe)}"]
    for part in parts + EXAMPLE_ENDINGS.get(command, []):
        if len(f"{lines[-1]} {part} \\") <= _width():
            lines[-1] += f" {part}"
        else:
            lines.append(f"    {part}")
    return " \\\n".join(lines)


def _missing_inputs(settings: Settings) -> list[str]:
    values = flatten(settings) | {"data": settings.has_data}
    return [key for key in recipe_of(settings).guide.example if key in INPUTS and not values[key]]


def _width() -> int:
    return min(100, max(40, shutil.get_terminal_size().columns))


def wrapped(text: str, first: str = "") -> str:
    """`first` begins the first line, and the others are indented as far."""
    indent = " " * len(first)
    return textwrap.fill(text, _width(), initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def _print_flags(program: str, fields: list[Any]) -> None:
    shown = dataclasses.make_dataclass("Shown", fields, kw_only=True)
    with contextlib.suppress(SystemExit):
        tyro.cli(shown, args=["--help"], prog=program)


def _fields(flags: Sequence[Flag]) -> list[Any]:
    """Fields of a dataclass that is never parsed. It only tells tyro what to print."""
    fields = []
    for number, found in enumerate(flags):
        kind: Any = str
        default: Any = ""
        if found.kind is bool:
            kind = tyro.conf.FlagCreatePairsOff[bool] if found.default == "off" else bool
            default = False
        elif found.is_positional:
            kind = tyro.conf.Positional[str]
        described = tyro.conf.arg(
            name=found.name.removeprefix("--"),
            prefix_name=False,
            metavar=_value_name(found),
            help=escaped(found.text),
            help_behavior_hint=escaped(_default_text(found)),
        )
        field = dataclasses.field() if found.is_required else dataclasses.field(default=default)
        fields.append((f"flag{number}", Annotated[kind, described], field))
    return fields


def _value_name(found: Flag) -> str | None:
    if found.kind is bool:
        return None
    if typing.get_origin(found.kind) is dict:
        return "NAME=VALUE ..."
    if found.choices:
        name = "{" + ",".join(map(str, found.choices)) + "}"
    else:
        name = VALUE_NAMES.get(found.key) or VALUE_NAMES_BY_TYPE.get(item_type(found.kind), "TEXT")
    if found.takes_list and found.key != "vary":  # that flag is repeated instead
        return f"{name} ..."
    return name


def _default_text(found: Flag) -> str:
    if not found.default or (found.kind is bool and found.default == "off"):
        return ""
    if len(found.default) > LONGEST_DEFAULT:
        return f"(default: {found.default[:LONGEST_DEFAULT]}...)"
    return f"(default: {found.default})"
