"""treadle as a user gets it: without the checkout, and without extras."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import extras, refused

OPTIONAL = ["peft", *(need.module for need in extras.NEEDS)]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    extras.write_inputs(folder)
    return folder


@pytest.mark.parametrize("need", extras.NEEDS, ids=lambda need: need.module)
def test_a_missing_extra_is_named_by_the_command_that_needs_it(need, inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, need.module, None)
    monkeypatch.chdir(inputs)
    before = set(Path().iterdir())
    message = refused(*need.command.split())
    assert extras.is_named_in(message, need), message
    assert set(Path().iterdir()) == before


def test_every_package_of_every_extra_has_such_a_command():
    declared = set()
    for extra in extras.EXTRAS.keys() - {"all", "dev"}:
        for requirement in extras.EXTRAS[extra]:
            package = re.match(r"[\w-]+", requirement)[0]
            declared.add((extra, package.replace("-", "_")))
    assert declared == {(need.extra, need.module) for need in extras.NEEDS}


@pytest.mark.slow
def test_training_sampling_and_checking_import_no_extra(tmp_path):
    program = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import treadle.cli
for module in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if ".modeling_" in module.name:  # treadle only copies these into model folders, for transformers to run
        continue
    if module.name == "treadle.inference.harness":  # a subclass of lm_eval's model, which only its command imports
        continue
    if not module.name.endswith(("__main__", "pipeline", "sharded")):  # the last two take seconds
        importlib.import_module(module.name)
for line in ("train demo --steps 3", "sample runs/demo --max-tokens 3", "check demo"):
    treadle.cli.main(line.split())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bits per byte" in done.stdout
    assert re.search(r"skip +export .*pip install transformers", done.stdout)
