"""The Python surface, through the examples of its guide."""

import re
from contextlib import chdir
from dataclasses import replace

import pytest
import torch

import treadle
from treadle.models.weights import read_weights

from support import TESTS, assert_identical, logged, story


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """The names that the examples define, and their folder."""
    folder, names = tmp_path_factory.mktemp("guide"), {}
    (folder / "story.txt").write_text(story(), encoding="utf-8")
    with chdir(folder):
        for example in re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs/python.md").read_text(), re.DOTALL):
            exec(example, names)
        yield names, folder


def test_the_examples_learn(guide):
    for name in ("story", "two-tokens", "quiet", "counting"):
        losses = list(logged(guide[1] / "runs" / name).values())
        assert losses[-1] < losses[0]
    assert logged(guide[1] / "runs/quiet", "size")[10] > 0
    assert {read().dtype for read in read_weights(guide[1] / "story-model").values()} == {torch.bfloat16}


def test_an_own_model_resumes_bit_for_bit_and_is_saved(guide):
    names, folder = guide
    for stop in (7, None):
        job = names["build"]()
        treadle.train(replace(job, settings=replace(job.settings, out="runs/parts", stop_after=stop)))
    saved = {name: read() for name, read in read_weights(folder / "runs/parts/model").items()}
    assert_identical(saved, names["trained"].state_dict())


def test_check_finds_the_fault_in_an_own_model(guide):
    names = guide[0]

    class Peeking(names["TwoTokens"]):
        def forward(self, batch, cache=None):
            return super().forward(replace(batch, tokens=batch.tokens.roll(-1, 1)))

    lines = treadle.check(lambda: replace(job := names["build"](), model=Peeking(job.model.vocab_size)))
    statuses = {line["name"]: line["status"] for line in lines}
    assert [name for name in statuses if statuses[name] == "fail"] == ["causality"]
    assert (statuses["resume"], statuses["cache"], statuses["export"]) == ("pass", "skip", "skip")


def test_what_a_job_cannot_do_is_refused(guide):
    job = guide[0]["build"]()
    with pytest.raises(treadle.SettingsError, match="new model"):
        treadle.check(lambda: job)
    with pytest.raises(treadle.SettingsError, match=r"job\.settings"):
        treadle.train(job, steps=3)
    for call in (treadle.train, lambda job: treadle.check(lambda: job)):
        with pytest.raises(treadle.SettingsError, match="torchrun"):
            call(replace(job, settings=replace(job.settings, ranks=2)))
