"""Histograms in the mirrors, activations' outliers, and the time that the first steps lose."""

import pytest
import torch

from treadle.run.progress import Progress
from treadle.step import Trainer

from support import assert_identical, job, logged, run, tiny_runs, weights, write_ids


def test_histograms_reach_tensorboard_and_watching_changes_no_weight(tmp_path):
    from tensorboard.backend.event_processing import event_accumulator as events

    words = ["train", *tiny_runs.words("moe", tiny_runs.prepare(tmp_path), steps=2)]
    watch = ["--watch.every", 1, "--watch.histograms", "--watch.targets", "parameters", "activations"]
    run(*words, "--out", tmp_path / "plain")
    run(*words, *watch, "--tensorboard", "--out", tmp_path / "watched")
    assert_identical(weights(tmp_path / "watched"), weights(tmp_path / "plain"))
    assert logged(tmp_path / "watched", "activations/max").keys() == {1, 2}

    board = events.EventAccumulator(str(tmp_path / "watched" / "tensorboard"), {"histograms": 0}).Reload()
    for name in ("router/1/counts", "histogram/parameters/lm_head.weight"):
        drawn = {event.step: list(event.histogram_value.bucket) for event in board.Histograms(name)}
        assert drawn == logged(tmp_path / "watched", name)


@pytest.mark.parametrize("micro_rows", [1, 4])
def test_activations_are_those_of_the_whole_step(tmp_path, micro_rows):
    data = [str(write_ids(tmp_path / "ids.jsonl", [50] * 20))]
    watch = {"every": 1, "targets": ["activations"]}
    trainer = Trainer(job("dense-tiny", data=data, steps=2, batch_rows=4, micro_rows=micro_rows, watch=watch))
    model = trainer.job.model
    batch = trainer.job.stream.rows(0, 0, 4)
    with torch.no_grad():
        first = model.blocks()[0](model.enter(batch), model.context(batch, None))
    watched = trainer.step(0).watched
    assert watched["activations/max/0"] == pytest.approx(float(first.abs().max()))
    assert watched["activations/rms/0"] == pytest.approx(float(first.square().mean().sqrt()), rel=1e-5)


def test_compile_seconds_count_the_slow_start_of_each_process():
    progress = Progress()
    for _ in range(2):
        for seconds in [8.0, 3.0] + [1.0] * 20:
            progress.step += 1
            progress.note_step(100, 0.0, seconds)
        progress = Progress(**{key: value for key, value in vars(progress).items() if not key.startswith("_")})
    assert (progress.train_seconds, progress.compile_seconds) == (62, 18)
