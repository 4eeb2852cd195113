import json

import pytest

from support import assert_identical, attempt, refused, run, story, summary, weights

TINY = ("dense-tiny", "--batch-rows", 2, "--eval-rows", 4)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "story.txt").write_text(story(100))
    return tmp_path / "story.txt"


def test_a_sweep_is_ordinary_runs_and_it_resumes(tmp_path, data):
    out, flags = tmp_path / "grid", (*TINY, "--data", data, "--steps", 4)
    sweep = ("sweep", *flags, "--vary", "optim.lr=0.01,2e-2", "--vary", "seed=0,1", "--out", out)
    run(*sweep, "--stop-after", 2)
    names = {f"optim.lr={rate},seed={seed}" for rate in ("0.01", "2e-2") for seed in (0, 1)}
    assert {path.name for path in out.iterdir()} == names
    result = run(*sweep)
    assert result.err.count("Resuming after step 2") == 4
    header, *rows = result.out.splitlines()[:3]
    assert header.split()[:2] == ["optim.lr", "seeds"]
    assert sorted(row.split()[:2] for row in rows) == [["0.01", "2"], ["0.02", "2"]]
    run("train", *flags, "--optim.lr", 0.02, "--seed", 1, "--out", tmp_path / "alone")
    assert_identical(weights(out / "optim.lr=2e-2,seed=1"), weights(tmp_path / "alone"))
    assert run(*sweep).err.count("already finished") == 4


def test_a_failed_run_does_not_stop_the_others(tmp_path, data):
    vary = ("--vary", "model.hidden-size=33,32", "--vary", "optim.lr=1e30,0.01")
    result = attempt("sweep", *TINY, "--data", data, "--steps", 4, *vary, "--out", tmp_path / "grid")
    assert result.status == 1
    assert "3 of 4 runs failed" in result.err and "not finite" in result.err and "does not divide" in result.err
    assert summary(tmp_path / "grid/model.hidden_size=32,optim.lr=0.01")["status"] == "done"


def test_sizes_can_be_trained_to_one_budget(tmp_path, data):
    vary = ("--vary", "model.hidden_size=16,32,48", "--vary", "flops=2e8")
    result = run("sweep", *TINY, "--data", data, *vary, "--out", tmp_path / "grid")
    for folder in (tmp_path / "grid").iterdir():
        done = summary(folder)
        assert 2e8 <= done["budget"] < 2e8 * done["steps"] / (done["steps"] - 1)
    assert "The best tried is" in result.out


def test_paired_settings_and_presets_are_axes_and_a_dry_run_trains_nothing(tmp_path, data):
    pair = ("--pair", "recipe=dense-tiny,quick", "optim.lr=0.01,0.02", "--vary", "steps=2,3")
    sweep = ("sweep", *TINY, "--data", data, "--seq-len", 16, *pair, "--out", tmp_path / "grid")
    cost = json.loads(run(*sweep, "--dry-run", "--json").out)
    assert not (tmp_path / "grid").exists()
    run(*sweep)
    assert [planned["name"] for planned in cost["runs"]] == [
        f"steps={steps},{paired}"
        for steps in (2, 3)
        for paired in ("recipe=dense-tiny,optim.lr=0.01", "recipe=quick,optim.lr=0.02")
    ]
    for planned in cost["runs"]:
        done = summary(tmp_path / "grid" / planned["name"])
        assert (planned["parameters"], planned["flops"]) == (done["parameters"], pytest.approx(done["flops"]))
    assert "To train: 0 runs" in run(*sweep, "--dry-run").out
    assert "equally many" in refused("sweep", *TINY, "--pair", "seed=0,1", "steps=1,2,3")
    assert "recipe=quick: unknown" in refused("sweep", *TINY, "--model.hidden-size", 8, "--vary", "recipe=quick")


def test_values_of_any_type_give_one_folder_each(tmp_path, data):
    vary = ("--vary", f"data={data}", "--vary", "isolate_documents=true", "--vary", "optim.clip=none")
    run("sweep", *TINY, "--steps", 1, *vary, "--out", tmp_path / "grid")
    (folder,) = (tmp_path / "grid").iterdir()
    config = (folder / "config.toml").read_text()
    assert "isolate_documents = true" in config and 'clip = "none"' in config


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ((), "something to vary"),
        (("optim.rl=1,2",), "optim.lr"),
        (("optim.lr=0.1,fast",), "must be a number"),
        (("optim.lr=0.1,1e-1",), "twice"),
        (("seed=0", "seed=1"), "twice"),
        (("seed",), "does not list values"),
        (("out=a,b",), "does not list values"),
        (("flops=1e9", "steps=1,2"), "both set the length"),
    ],
)
def test_a_bad_grid_is_refused_before_the_first_run(tmp_path, data, vary, cause):
    flags = [word for axis in vary for word in ("--vary", axis)]
    assert cause in refused("sweep", *TINY, "--data", data, *flags, "--out", tmp_path / "grid")
    assert not (tmp_path / "grid").exists()
