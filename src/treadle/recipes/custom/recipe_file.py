"""Running a recipe file, which has RECIPE, `build(settings)` and perhaps a dataclass `Settings`."""

import dataclasses
import hashlib
import importlib.util
import inspect
import json
import linecache
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import InputError, SettingsError
from treadle.recipes.registry import preset
from treadle.settings.override import override
from treadle.settings.recipe_file import RecipeFile, blaming
from treadle.settings.run import Settings
from treadle.settings.values import checked, flatten

_PARTS = 'A recipe file has RECIPE = "quick", or another recipe, and a function build(settings) that returns a job.'


def load_recipe_file(path: Path) -> Settings:
    """The file's default settings. Their class carries the file, so it goes wherever they go."""
    path = path.absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the name of the recipe file.") from error
    with blaming(path):
        text = importlib.util.decode_source(source)
        module = _run(path, text)

    name = getattr(module, "RECIPE", None)
    if not isinstance(name, str):
        raise SettingsError(f"{path} has no RECIPE. {_PARTS}")
    if not callable(getattr(module, "build", None)):
        raise SettingsError(f"{path} has no function build. {_PARTS}")
    try:
        stock = preset(name)
    except SettingsError as error:
        raise SettingsError(f"{path}: RECIPE: {error}") from error

    with blaming(path):
        own_class = _settings_class(module, type(stock), path)
        members = {
            "RECIPE_FILE": RecipeFile(path, text, module.build),
            "run_folder": property(lambda settings: Path(settings.out or f"runs/{path.stem}")),
            "__module__": module.__name__,
        }
        return defaults_of(type(own_class.__name__, (own_class,), members)(recipe=name))


def defaults_of(settings: Settings) -> Settings:
    """The preset's values. A class of the user's own adds its fields, and may declare the preset's again."""
    own_class = type(settings)
    if not settings.recipe:
        return own_class()
    stock = preset(settings.recipe)
    if own_class is type(stock) or not issubclass(own_class, type(stock)):
        return stock
    inherited = {field.name: getattr(stock, field.name) for field in dataclasses.fields(stock)}
    declared_again = set()
    for cls in own_class.__mro__[: own_class.__mro__.index(type(stock))]:
        declared_again |= inspect.get_annotations(cls).keys() & inherited.keys()

    # Those count as chosen, so that the recipe does not work out values of its own in their place.
    chosen = {}
    for name in sorted(declared_again):
        value = getattr(own_class(), name)
        if not dataclasses.is_dataclass(value):
            chosen[name] = value
            continue
        # Of a section, such as OptimSettings(name="adamw"), every key counts, as it would in a settings object.
        before = flatten(inherited[name], f"{name}.")
        chosen |= {key: item for key, item in flatten(value, f"{name}.").items() if before.get(key, ...) != item}
    return override(own_class(**inherited), chosen)


def _run(path: Path, text: str) -> ModuleType:
    # Named by its content, so that a run's copy gives the same classes, and another version of the file gives others.
    module = ModuleType(f"recipe_{hashlib.sha256(text.encode()).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses and inspect look for it
    linecache.checkcache(str(path))
    exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _settings_class(module: ModuleType, stock_class: type[Settings], path: Path) -> type[Settings]:
    own_class: Any = getattr(module, "Settings", None)
    if own_class is None or own_class is Settings:
        return stock_class
    if not inspect.isclass(own_class) or not issubclass(own_class, stock_class):
        raise SettingsError(f"{path}: Settings must derive from treadle.{stock_class.__name__}, as RECIPE's do.")
    if "__dataclass_fields__" not in vars(own_class):  # without the decorator, its fields would not become flags
        own_class = dataclasses.dataclass(frozen=True, kw_only=True)(own_class)

    fields = {field.name: field for field in dataclasses.fields(own_class)}
    for name, value in vars(own_class).items():
        is_plain_value = isinstance(value, bool | int | float | str) and not name.startswith("_") and name.islower()
        if is_plain_value and name not in inspect.get_annotations(own_class):
            raise SettingsError(f"{path}: Settings.{name} would be ignored without a type. Write {name}: TYPE.")
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise SettingsError(f"{path}: Settings.{name} has no default. Give it one.")
    defaults = own_class()
    for key, value in flatten(defaults).items():
        try:
            json.dumps(checked(defaults, {key: value}))
        except (SettingsError, LookupError, TypeError) as error:
            raise SettingsError(
                f"{path}: Settings.{key} cannot be stored with a run. Give it a lower-case name, and a default of "
                "its type: bool, int, float, str, a Literal, a tuple of those, or one of them | None."
            ) from error
    return own_class
