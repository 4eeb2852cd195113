"""--task and --best on train, and what compare and report make of them."""

import json
import shutil

import pytest

import treadle
from treadle.run.metrics import read_metrics

from support import TESTS, assert_identical, logged, refused, run, summary, weights, write_jsonl
from support.forking import Processes, command

GOLDEN = TESTS / "golden" / "post" / "tiny"
ACCURACY = "task/choices/accuracy"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Training teaches the wrong choices, so the held-out loss improves while the accuracy falls."""
    folder = tmp_path_factory.mktemp("tasks")
    shutil.copy(GOLDEN / "choices.jsonl", folder)
    records = [json.loads(line) for line in (GOLDEN / "choices.jsonl").read_text().splitlines()]
    texts = [f"Question: {one['question']}\nAnswer: {one['choices'][one['answer'] - 1]}" for one in records]
    write_jsonl(folder / "wrong.jsonl", [{"text": text} for text in texts * 8])
    write_jsonl(folder / "held.jsonl", [{"text": text.replace("?", "")} for text in texts])
    write_jsonl(folder / "sums.jsonl", [{"prompt": word} for word in ("warp", "weft", "silk loom")])
    (folder / "mine.py").write_text("def letters(completions): return [len(set(text)) for text in completions]")
    return folder


def plain(home, name):
    data = ("--data", home / "wrong.jsonl", "--eval-data", home / "held.jsonl", "--init", GOLDEN / "policy")
    size = ("--steps", 8, "--eval-every", 4, "--seq-len", 64, "--batch-rows", 4, "--optim.lr", 0.02)
    return "train", "dense-tiny", *data, *size, "--out", home / name


def tasks(home):
    files = ("--task", home / "choices.jsonl", home / "sums.jsonl")
    return *files, "--reward", f"{home}/mine.py:letters", "--max-tokens", 6


def task_lines(folder):
    lines = [{key: value for key, value in line.items() if key.startswith("task/")} for line in read_metrics(folder)]
    return [line for line in lines if line]


@pytest.fixture(scope="module")
def watched(home):
    run(*plain(home, "watched"), *tasks(home))
    return home / "watched"


def test_tasks_give_the_figures_of_eval_from_the_base_model_on_and_change_nothing(home, watched):
    accuracy, reward = logged(watched, ACCURACY), logged(watched, "task/sums/reward")
    assert list(accuracy) == [0, 4, 8] and accuracy[0] > accuracy[8]
    for step, model in ((0, GOLDEN / "policy"), (8, watched)):
        loaded = treadle.load(model)
        assert loaded.evaluate(home / "choices.jsonl")["accuracy"] == accuracy[step]
        figures = loaded.evaluate(home / "sums.jsonl", reward=f"{home}/mine.py:letters", max_tokens=6)
        assert figures["reward"] == reward[step]
    run(*plain(home, "plain"))
    assert_identical(weights(home / "plain"), weights(watched))
    assert summary(watched)["eval"] == summary(home / "plain")["eval"]
    assert json.loads(run("eval", watched, "--json").out)["loss"] == pytest.approx(summary(watched)["eval"]["loss"])


def test_best_ships_the_step_with_the_best_task_figure_also_after_a_stop_and_compare_ranks_by_it(home, watched):
    assert "Did you mean 'accuracy'" in refused(*plain(home, "best"), *tasks(home), "--best", "acuracy")
    run(*plain(home, "best"), *tasks(home), "--best", "accuracy", "--stop-after", 5)
    run(*plain(home, "best"), "--trust-remote-code")
    assert task_lines(home / "best") == task_lines(watched)
    assert summary(home / "best")["model"]["step"] == 0 and summary(watched)["model"]["step"] == 8
    assert_identical(weights(home / "best"), weights(GOLDEN / "policy"))

    compared = json.loads(run("compare", watched, home / "best", "--metric", ACCURACY, "--json").out)
    accuracy = logged(watched, ACCURACY)
    assert [group["score"] for group in compared["groups"]] == [accuracy[0], accuracy[8]]
    run("report", watched, "--out", home / "page.html")
    assert ACCURACY in (home / "page.html").read_text()


def test_best_takes_a_classifiers_f1(tmp_path):
    stored = TESTS / "stored/0.1"
    data = ("--data", stored / "labels.csv", "--holdout", 0.4)
    flags = ("train", "classifier", "--init", stored / "models/encoder", *data, "--steps", 6, "--eval-every", 1)
    run(*flags, "--best", "macro_f1", "--out", tmp_path / "run")
    f1 = logged(tmp_path / "run", "eval/macro_f1")
    assert summary(tmp_path / "run")["model"]["step"] == max(f1, key=f1.get)
    assert "for decoders" in refused(*flags, "--task", GOLDEN / "choices.jsonl", "--out", tmp_path / "other")


def test_settings_that_do_not_fit_together_are_refused(home):
    assert "holds problems" in refused(*plain(home, "no"), "--task", home / "sums.jsonl")
    assert "no effect" in refused(*plain(home, "no"), "--task", home / "choices.jsonl", "--reward", "exact")
    assert "no effect" in refused(*plain(home, "no"), "--best", "loss", "--no-keep-best")
    twice = ("--task", home / "choices.jsonl", f"again={home}/choices.jsonl")
    assert "task/again/accuracy" in refused(*plain(home, "no"), *twice, "--best", "accuracy")


@pytest.mark.slow
def test_sharded_ranks_share_a_task_and_get_the_figures_of_one_process(home, watched):
    Processes(command, *plain(home, "sharded"), *tasks(home), "--layout.shard", 2, ranks=2).succeed()
    assert task_lines(home / "sharded") == [pytest.approx(line) for line in task_lines(watched)]


def test_a_reward_file_that_only_the_run_names_is_not_run_unasked(home):
    out = home / "untrusted"
    run(*plain(home, "untrusted"), *tasks(home), "--stop-after", 1)
    assert "--trust-remote-code" in refused("train", out / "config.toml")
    assert "--trust-remote-code" in refused("train", "dense-tiny", "--out", out)
    assert "after step 1" in run("train", "dense-tiny", "--out", out, "--trust-remote-code").err
