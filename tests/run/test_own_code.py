"""A run is not resumed under code of the user's that has been edited."""

import runpy

import pytest

from treadle import SettingsError

from support import story, summary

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
