"""model/ holds the weights that were judged, and summary.json their figures."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle.optim.optimizer import Optimizer
from treadle.run import checkpoints
from treadle.step import Trainer

from support import attempt, logged, refused, run, story, summary, tiny_runs, weights


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    (folder / "train.txt").write_text(story(12), encoding="utf-8")
    (folder / "test.txt").write_text(story(6, seed=1).upper(), encoding="utf-8")
    return folder


@pytest.fixture
def words(texts, tmp_path):
    """Six steps, which pass over the data about twice."""
    data = ["--data", texts / "train.txt", "--eval-data", texts / "test.txt"]
    return ["train", "dense-tiny", *data, "--steps", 6, "--batch-rows", 6, "--eval-every", 1, "--out", tmp_path / "run"]


@pytest.fixture
def scores(monkeypatch):
    """A function that sets the held-out figures of steps 0, 1, and so on."""

    def set_scores(**figures):
        def evaluate(_, step):
            return {"eval": {name: values[step] for name, values in figures.items()}}

        monkeypatch.setattr(Trainer, "evaluate", evaluate)

    return set_scores


def assert_ships(out, step):
    name = "model.embed_tokens.weight"  # some others change their form on the way into a model folder
    assert torch.equal(weights(out / "model")[name], weights(out / f"checkpoints/step-{step}")[name])
    assert summary(out)["model"]["step"] == step


def saved(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("last_loss", "flags", "step"),
    [
        (2.11, "", 2),
        (2.09, "", 6),
        (2.09, "--keep-best", 2),
        (2.11, "--no-keep-best", 6),
        (2.11, "--no-keep-best --patience 9", 6),
        (2.11, "--batch-rows 1 --keep-last 6", 6),
    ],
)
def test_a_run_that_repeats_its_data_ships_its_best_if_the_last_is_much_worse(last_loss, flags, step, words, scores):
    losses = [5.0, 3.0, 2.0, 2.5, 2.5, 2.5, last_loss]
    scores(loss=losses)
    printed = run(*words, *flags.split()).out
    assert_ships(words[-1], step)
    assert summary(words[-1])["eval"]["loss"] == losses[step]
    assert ("The model is step 2" in printed) == (step == 2)


def test_a_run_that_overfits_before_its_first_periodic_evaluation_ships_an_early_step(texts, tmp_path):
    data = ["--data", texts / "train.txt", "--eval-data", texts / "test.txt"]
    run("train", "dense-tiny", *data, "--epochs", 16, "--batch-rows", 8, "--optim.lr", 0.02, "--out", tmp_path)
    losses = logged(tmp_path, "eval/loss")
    assert summary(tmp_path)["eval"]["loss"] == min(losses.values()) < losses[summary(tmp_path)["steps"]] / 1.05


def test_by_default_a_lower_loss_does_not_replace_a_higher_accuracy(words, scores):
    scores(loss=[5.0, 3.0, 2.0, 2.5, 2.5, 2.5, 3.0], accuracy=[0.1, 0.2, 0.7, 0.7, 0.7, 0.8, 0.8])
    run(*words)
    assert_ships(words[-1], 6)


def test_a_run_that_stops_early_says_so_and_which_step_ships(words, scores):
    scores(loss=[1.0, 2.0])
    printed = run(*words, "--patience", 1).out
    assert "Stopped early: 1 steps" in printed and "step 0: the weights that the run started from" in printed


def flip_a_bit(checkpoint):
    (file,) = checkpoint.glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, shutil.rmtree])
def test_in_place_of_a_damaged_best_the_best_sound_step_ships_with_its_own_figures(damage, words, scores):
    scores(loss=[5.0, 3.0, 2.0, 2.5, 2.8, 2.9, 2.7])
    out, flags = words[-1], ["--keep-best", "--keep-steps", 3]
    run(*words, *flags, "--stop-after", 4)
    damage(out / "checkpoints/step-2")
    said = run(*words, *flags).err
    assert summary(out)["eval"]["loss"] == 2.5
    assert_ships(out, 3)
    assert "step-2 is damaged" in said


def test_the_moving_average_ships_if_it_was_judged(words, texts, tmp_path):
    out = words[-1]
    run(*words, "--ema", 0.5, "--eval-weights", "ema", "--keep-best", "--optim.lr", 0.03)
    judged = summary(out)["eval"]["loss"]
    assert judged == min(logged(out, "eval/ema/loss").values()) < logged(out, "eval/ema/loss")[6]
    for which in (None, "best", "ema"):
        assert treadle.load(out, weights=which).evaluate(texts / "test.txt")["loss"] == pytest.approx(judged, rel=1e-5)


def test_a_stopped_run_gives_the_figures_of_the_step_that_it_stopped_at(words, texts):
    out = words[-1]
    run(*words, "--eval-every", 2, "--stop-after", 3, "--no-keep-best")
    loss = treadle.load(out / "model").evaluate(texts / "test.txt")["loss"]
    assert summary(out)["eval"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert list(logged(out, "eval/loss")) == [2]


def test_the_mark_to_keep_a_checkpoint_goes_with_it(words, tmp_path):
    flags = ["--checkpoints", tmp_path / "elsewhere/checkpoints", "--keep-last", 1, "--no-keep-best"]
    run(*words, *flags, "--keep-steps", 2, "--stop-after", 3)
    shutil.rmtree(words[-1])
    run(*words, *flags)
    assert saved(tmp_path / "elsewhere") == [2, 6]


def test_checkpoints_that_lie_elsewhere_give_the_model_that_was_judged(words, texts, tmp_path):
    place = "memory://judged/run"
    run(*words, "--ema", 0.5, "--eval-weights", "ema", "--keep-best", "--optim.lr", 0.03, "--checkpoints", place)
    run("export", place, "--out", tmp_path / "exported")
    loss = treadle.load(tmp_path / "exported").evaluate(texts / "test.txt")["loss"]
    assert loss == pytest.approx(summary(words[-1])["eval"]["loss"], rel=1e-5)


def test_of_two_processes_with_one_place_for_checkpoints_the_earlier_gives_way(words, tmp_path, monkeypatch):
    flags = ["--checkpoints", "memory://contested/run", "--save-every", 2, "--no-keep-best"]

    def step(trainer, done, *more, real=Trainer.step):
        if done == 2:
            monkeypatch.undo()
            assert "--weights last" in refused("export", flags[1], "--out", tmp_path / "exported")
            assert "after step 2" in run(*words, *flags, "--out", tmp_path / "second").err
        return real(trainer, done, *more)

    monkeypatch.setattr(Trainer, "step", step)
    result = attempt(*words, *flags)
    assert result.status == 1 and "Another process has taken over" in result.err


def spoil_update(monkeypatch, step, value):
    def update(optimizer, done, real=Optimizer.update):
        real(optimizer, done)
        if done + 1 == step:
            for master in optimizer.masters.values():
                master.fill_(value)

    monkeypatch.setattr(Optimizer, "update", update)


def test_the_steps_before_one_that_is_not_finite_are_saved(words, monkeypatch):
    spoil_update(monkeypatch, 4, 1e30)
    result = attempt(*words, "--eval-every", 0, "--save-every", 3, "--keep-last", 1)
    assert result.status == 1 and "Step 5 is not finite" in result.err and "Step 4 is kept" in result.err
    assert saved(words[-1]) == [3, 4]


@pytest.mark.parametrize("step", [3, 6])
def test_weights_that_are_not_finite_are_never_saved(step, words, monkeypatch):
    out = words[-1]
    spoil_update(monkeypatch, step, float("nan"))
    result = attempt(*words, "--save-every", 1, "--keep-last", 1, "--no-keep-best")
    assert saved(out) == [step - 1] and not (out / "model").exists()
    assert result.status == 1 and f"Step {step - 1} is kept" in result.err
    assert summary(out)["status"] == "failed" and "NaN" not in (out / "summary.json").read_text()


def test_a_run_whose_held_out_loss_is_not_finite_fails(words, monkeypatch):
    spoil_update(monkeypatch, 6, 1e30)
    assert attempt(*words, "--no-keep-best").status == 1
    assert not (words[-1] / "model").exists()


def test_a_run_that_skips_every_step_is_not_done(words, monkeypatch):
    monkeypatch.setattr(Optimizer, "gradient_norm", lambda _: float("nan"))
    result = attempt(*words, "--skip-bad-steps", 9)
    assert result.status == 1 and "nothing was trained" in result.err


def test_no_command_takes_weights_that_are_not_finite(words, texts, tmp_path):
    run(*words, "--steps", 1)
    model = words[-1] / "model"
    tensors = load_file(model / "model.safetensors")
    next(iter(tensors.values())).view(-1)[0] = float("nan")
    save_file(tensors, model / "model.safetensors")
    data, out = ["--data", texts / "test.txt"], ["--out", tmp_path / "new"]
    for command in (
        ["sample", model, "--prompt", "The"],
        ["score", model, *data],
        ["eval", model, *data, "--json"],
        ["export", model, *out],
        ["train", "dense-tiny", "--init", model, *data, "--holdout", 0, "--steps", 3, "--skip-bad-steps", 5, *out],
    ):
        assert "NaN or infinite" in refused(*command)
        assert not (tmp_path / "new").exists()


def test_a_checkpoint_that_a_bucket_will_not_delete_is_reported(words, monkeypatch):
    monkeypatch.setattr(checkpoints, "delete", lambda _: None)
    said = run(*words, "--checkpoints", "memory://no-deleting/run", "--save-every", 2, "--no-keep-best").err
    assert "Could not delete memory://no-deleting/run/step-2" in said


@pytest.mark.parametrize("flags", ["--eval-rows 1", "--eval-weights ema"])
def test_a_run_that_keeps_its_best_cannot_change_what_it_is_judged_by(flags, words):
    run(*words, "--ema", 0.5, "--patience", 9, "--stop-after", 2)
    assert flags.split()[0] in refused(*words, *flags.split())


@pytest.mark.parametrize(
    ("name", "flags"), [("dense", "--sample-tokens 8"), ("lora", "--sample-replies 1"), ("writer", "--no-keep-best")]
)
def test_no_save_writes_no_weights_and_prints_what_a_saved_run_does(name, flags, tmp_path, monkeypatch):
    def refuse(*_):
        pytest.fail("weights were written")

    words = ["train", *tiny_runs.words(name, tiny_runs.prepare(tmp_path), steps=2), *flags.split()]
    kept = run(*words, "--out", tmp_path / "run").out
    assert summary(tmp_path / "run")["epilogue"]
    monkeypatch.setattr(checkpoints, "write_shards", refuse)
    monkeypatch.setattr("treadle.models.weights.save_file", refuse)
    assert run(*words, "--no-save").out.splitlines()[1:] == kept.splitlines()[1:]
