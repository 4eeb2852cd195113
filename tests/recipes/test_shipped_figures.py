"""For every recipe, `treadle eval RUN` gives the figures in summary.json."""

import json

import pytest
import torch

from treadle.step import Trainer

from support import every_recipe, run, summary, tiny_runs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


def assert_eval_gives_the_summary(out):
    found, reported = json.loads(run("eval", out, "--json").out), summary(out)["eval"]
    numbers = {key: value for key, value in reported.items() if isinstance(value, int | float)}
    assert "loss" in numbers
    assert {key: found[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)


@pytest.mark.parametrize("name", every_recipe.NAMES)
def test_eval_gives_the_summary(name, data, tmp_path):
    run("train", *every_recipe.words(name, data), "--out", tmp_path)
    assert_eval_gives_the_summary(tmp_path)


@pytest.mark.parametrize("name", every_recipe.NAMES)
def test_eval_gives_the_summary_with_an_ema_early_stopping_and_a_damaged_best(name, data, tmp_path, monkeypatch):
    damaged = []

    def step(trainer, done, *more, real=Trainer.step):
        """In step 3, the weights are ruined and the best checkpoint so far is cut short."""
        if done == 2:
            generator = torch.Generator().manual_seed(0)
            for master in trainer.optimizer.masters.values():
                master.add_(3 * torch.randn(master.shape, generator=generator))
            damaged.append(json.loads((tmp_path / "checkpoints/step-2/progress.json").read_text())["best_step"])
            next(tmp_path.glob(f"checkpoints/step-{damaged[0]}/*.safetensors")).write_bytes(b"")
        return real(trainer, done, *more)

    monkeypatch.setattr(Trainer, "step", step)
    flags = "--ema 0.5 --eval-weights ema --patience 3 --eval-every 1 --save-every 1 --keep-last 9"
    run("train", *every_recipe.words(name, data, steps=9), *flags.split(), "--out", tmp_path)
    assert_eval_gives_the_summary(tmp_path)
    assert summary(tmp_path)["stopped_early"]
    assert summary(tmp_path)["model"]["step"] != damaged[0]
