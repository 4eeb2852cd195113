"""A researcher's own block and objective resume, shard and compare like any recipe."""

import json
import runpy
import sys

import pytest

import treadle

from support import TESTS, logged, run, story, summary
from support.forking import Processes

EXAMPLES = ("own_block", "own_objective")
TINY = {"steps": 4, "seq_len": 16, "batch_rows": 3, "tokenizer": "bytes", "log_every": 1, "eval_rows": 8}


def run_example(name, folder, out, **more):
    settings = TINY | {"data": f"{folder}/story.txt", "out": f"{folder}/{out}"} | more
    typed, sys.argv = sys.argv, [name, *(f"{key}={value}" for key, value in settings.items())]
    try:
        runpy.run_path(str(TESTS.parent / "examples" / f"{name}.py"), run_name="__main__")
    finally:
        sys.argv = typed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "story.txt").write_text(story(100))
    treadle.train("quick", data=folder / "story.txt", out=folder / "plain", **TINY)
    for name in EXAMPLES:
        run_example(name, folder, name)
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_resumes_its_own_run_and_no_other(folder, name):
    run_example(name, folder, f"{name}-resumed", stop_after=2)
    run_example(name, folder, f"{name}-resumed")
    assert logged(folder / f"{name}-resumed") == logged(folder / name) != logged(folder / "plain")
    with pytest.raises(treadle.SettingsError, match="defined otherwise"):
        run_example(name, folder, "plain")


def test_they_are_ranked_beside_the_plain_recipe(folder):
    found = json.loads(run("compare", *(folder / name for name in ("plain", *EXAMPLES)), "--json").out)
    assert found["ranked"] and len({group["score"] for group in found["groups"]}) == 3
    assert set(found["telling_settings"]) == {"mlp (by content)", "smooth (by content)"}
    assert logged(folder / "own_objective", "roughness")[1] > 0


def train_sharded(folder):
    for name in EXAMPLES:
        run_example(name, folder, f"{name}-sharded", **{"layout.shard": 2})


@pytest.mark.slow
def test_they_shard(folder):
    Processes(train_sharded, folder, ranks=2).succeed()
    for name in EXAMPLES:
        assert logged(folder / f"{name}-sharded") == pytest.approx(logged(folder / name), rel=1e-5)
        sharded, alone = (summary(folder / out)["eval"]["loss"] for out in (f"{name}-sharded", name))
        assert sharded == pytest.approx(alone, rel=1e-5)
