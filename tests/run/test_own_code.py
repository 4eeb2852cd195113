"""A run is not resumed under code of the user's that has been edited."""

import importlib
import runpy
from dataclasses import replace

import pytest
import torch

from treadle import SettingsError
from treadle.run import own_code
from treadle.run.own_code import with_code_fingerprint

from support import job, story, summary

SCRIPT = """
from dataclasses import replace
import treadle

SCALE = 1.0
STOP = 1

def soften(loss):
    return loss * SCALE

class Soft(treadle.TokenObjective):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def terms(self, model, batch, output):
        # Each term is softened.
        return {name: self.weight * soften(term) for name, term in super().terms(model, batch, output).items()}

job = treadle.build("dense-tiny", data="story.txt", out="run", steps=2, stop_after=STOP)
treadle.train(replace(job, objective=Soft(0.5)))
"""


def run_script(folder, name, text):
    (folder / name).write_text(text)
    runpy.run_path(str(folder / name), run_name="__main__")


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text(story(50), encoding="utf-8")
    run_script(tmp_path, "first.py", SCRIPT)
    return tmp_path


def test_an_edit_is_refused(stopped):
    edits = [("weight * soften", "weight + soften"), ("loss * SCALE", "loss / SCALE"), ("1.0", "2.0"), ("0.5", "0.6")]
    for number, (old, new) in enumerate(edits):
        with pytest.raises(SettingsError, match=r"code \(by content\)"):
            run_script(stopped, f"edit{number}.py", SCRIPT.replace(old, new))


def test_comments_the_scripts_name_and_the_rest_of_it_may_change(stopped):
    run_script(stopped, "second.py", SCRIPT.replace("is softened", "is scaled").replace("STOP = 1", "\nSTOP = None"))
    assert summary("run")["status"] == "done"


def test_a_package_that_is_installed_outside_site_packages_is_not_ones_own(tmp_path, monkeypatch):
    """As after `pip install --target`. The user's own module lies in the same folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "story.txt").write_text(story(50), encoding="utf-8")
    (tmp_path / "elsewhere-1.0.dist-info").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "__init__.py").write_text("def scale(x):\n    return 2 * x\n")
    (tmp_path / "beside.py").write_text("def scale(x):\n    return 2 * x\n")
    built = job("dense-tiny", data="story.txt", steps=1)

    def fingerprint(objective):
        return with_code_fingerprint(replace(built, objective=objective)).fingerprints["code"]

    assert fingerprint(importlib.import_module("elsewhere").scale) == fingerprint(None)
    assert fingerprint(importlib.import_module("beside").scale) != fingerprint(None)


def test_torch_is_not_ones_own_even_as_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "story.txt").write_text(story(50), encoding="utf-8")
    built = job("dense-tiny", data=tmp_path / "story.txt", steps=1)
    want = with_code_fingerprint(built).fingerprints["code"]
    monkeypatch.setattr(torch.nn.modules.module, "__file__", str(tmp_path / "torch/nn/modules/module.py"))
    monkeypatch.setattr(own_code, "_is_own", own_code._is_own.__wrapped__)  # without its cache
    assert with_code_fingerprint(built).fingerprints["code"] == want
