"""Each example is a recipe file, which resumes, shards and compares like any recipe."""

import json

import pytest

import treadle

from support import TESTS, logged, refused, run, story, summary, write_jsonl
from support.forking import Processes

EXAMPLES = {path.stem: path for path in sorted((TESTS.parent / "examples").glob("own_*.py"))}
TINY = {"steps": 4, "seq_len": 16, "batch_rows": 3, "tokenizer": "bytes", "log_every": 1, "eval_rows": 8}


def train(recipe, folder, out, **more):
    treadle.train(EXAMPLES.get(recipe, recipe), data=f"{folder}/story.txt", out=f"{folder}/{out}", **TINY, **more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "story.txt").write_text(story(100))
    for name in ("quick", *EXAMPLES):
        train(name, folder, name)
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_resumes_its_own_run_and_no_other(folder, name):
    train(name, folder, f"{name}-resumed", stop_after=2)
    train(name, folder, f"{name}-resumed")
    assert logged(folder / f"{name}-resumed") == logged(folder / name) != logged(folder / "quick")
    assert "defined otherwise" in refused(
        "train", EXAMPLES[name], "--data", folder / "story.txt", "--out", folder / "quick"
    )


def test_they_are_ranked_beside_the_plain_recipe(folder):
    found = json.loads(run("compare", *(folder / name for name in ("quick", *EXAMPLES)), "--json").out)
    assert found["ranked"] and found["telling_settings"] == ["recipe"]
    assert len({group["score"] for group in found["groups"]}) == 1 + len(EXAMPLES)
    assert logged(folder / "own_objective", "roughness")[1] > 0


def test_focal_loss_without_focus_is_cross_entropy(folder):
    train("own_token_loss", folder, "unfocused", gamma=0)
    assert logged(folder / "unfocused") == pytest.approx(logged(folder / "quick"), rel=1e-4)


def test_the_attention_variant_honours_documents_and_the_cache(folder):
    records = write_jsonl(folder / "short.jsonl", ({"text": story(1, seed)} for seed in range(60)))
    lines = treadle.check(EXAMPLES["own_attention"], data=records, isolate_documents=True, **TINY | {"seq_len": 64})
    status = {line["name"]: line["status"] for line in lines}
    assert "fail" not in status.values() and status["packing"] == status["causality"] == status["cache"] == "pass"


def train_sharded(folder):
    for name in EXAMPLES:
        train(name, folder, f"{name}-sharded", layout={"shard": 2})


@pytest.mark.slow
def test_they_shard(folder):
    Processes(train_sharded, folder, ranks=2).succeed()
    for name in EXAMPLES:
        assert logged(folder / f"{name}-sharded") == pytest.approx(logged(folder / name), rel=1e-5)
        sharded, alone = (summary(folder / out)["eval"]["loss"] for out in (f"{name}-sharded", name))
        assert sharded == pytest.approx(alone, rel=1e-5)
