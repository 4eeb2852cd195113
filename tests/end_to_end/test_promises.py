"""What users may rely on: the public names and flags, and the tests that the guarantees name."""

import importlib
import inspect
import re
import runpy
from unittest import mock

import treadle
from treadle import cli
from treadle.inference.chat import Conversation
from treadle.recipes.registry import RECIPES, presets
from treadle.settings.values import flag, flatten

from support import TESTS, job, run

ROOT = TESTS.parent
PUBLIC = ROOT / "docs" / "public.txt"


def members(cls):
    return {*dir(cls), *inspect.get_annotations(cls)}


def surface():
    common = set(map(flag, flatten(treadle.Settings()))) - {"--recipe"}
    found = {"treadle": set(treadle.__all__), "commands": set(cli.COMMANDS), "recipes": set(presets())}
    for name in treadle.__all__:
        value = getattr(treadle, name)
        if inspect.isfunction(value):
            found[f"treadle.{name}"] = set(inspect.signature(value).parameters)
        elif not name.endswith("Settings") and not issubclass(value, Exception):
            found[f"treadle.{name}"] = members(value)
    found["treadle.Decoder"] = set(dir(job("dense-tiny").model))
    found["treadle.LoadedModel"] = set(dir(treadle.load(TESTS / "stored/0.1/models/quick")))
    found["treadle.inference.chat.Conversation"] = members(Conversation)
    found["every recipe"] = common
    for name in RECIPES:
        settings = presets()[name]
        found[f"recipe {name}"] = set(map(flag, flatten(settings))) - common - {"--recipe"}
    for command in [*sorted(cli.COMMANDS.keys() - {"data", "train"}), "data show", "data prepare"]:
        text = run(*command.split(), "--help").out
        takes_recipe = "RECIPE" in text.partition("\n")[0]
        text = run(command, "quick", "--help-all").out if takes_recipe else text
        flags = set(re.findall(r"^\W (--\w[\w.-]+)", text, re.MULTILINE))
        found[f"treadle {command}"] = flags - (common | found["recipe quick"] if takes_recipe else set())
    return {key: names for key, names in found.items() if names}


def listed():
    entries = (line.split(":") for line in PUBLIC.read_text().replace("\n    ", " ").splitlines()[2:])
    return {key: set(names.split()) for key, names in entries}


def test_all_that_the_public_list_promises_exists():
    promised, found = listed(), surface()
    assert {"--prompt", "--seed"} <= promised["treadle sample"]
    for key, names in promised.items():
        assert names - found[key] == set(), key


def test_editors_see_the_names_that_the_package_gives():
    """The package imports them on first use, and lists them once more for type checkers."""
    for name in treadle.__all__:  # so that nothing else is imported while the flag is set
        getattr(treadle, name)
    names = runpy.run_path(treadle.__file__)
    with mock.patch("typing.TYPE_CHECKING", True):
        seen = runpy.run_path(treadle.__file__)
    assert seen.keys() - names.keys() == set(treadle.__all__)
    assert all(seen[name] is getattr(treadle, name) for name in treadle.__all__)


def names_in(file):
    module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    return [name for name in vars(module) if name.startswith("test_")]


def test_every_guarantee_names_tests_that_exist():
    page = (ROOT / "docs" / "guarantees.md").read_text()
    rows = re.findall(r"^\| (\d+) \|.*\| (`[\w/]*test_.*) \|$", page, re.MULTILINE)
    assert [int(number) for number, _ in rows] == list(range(1, 51))
    for number, files in rows:
        for file in re.findall(r"`([\w/]*test_\w+\.py)`", files):
            assert any(f"fault_{int(number):02}" in name for name in names_in(file)), (number, file)
    for file, start in re.findall(r"`([\w/]*test_\w+\.py)(?:::(\w+))?`", page):
        assert any(name.startswith(start) for name in names_in(file)), (file, start)
