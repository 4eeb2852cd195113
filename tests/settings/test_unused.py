"""A setting that a run would record and not follow is refused, and so is a value that could only break it."""

from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import treadle
from treadle.checks.checked_job import FewRows
from treadle.data.stream import BatchSizes, CyclingStream, Epochs
from treadle.data.windows import RandomRows
from treadle.ops import device as devices
from treadle.parallel.refusals import make_grid
from treadle.recipes.encoder.masking import Limited
from treadle.recipes.shared.loop_counts import LoopCounts
from treadle.settings.values import changed
from treadle.step import Trainer

from support import attempt, job, logged, refused, run, tiny_runs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dense", "--optim.expert-lr 0.1"),
        ("dense", "--optim.adapter-lr 0.1"),
        ("dense", "--optim.head-lr 0.1 --model.tie-word-embeddings --model.no-head-bias"),
        ("lora", "--optim.name muon"),
        ("lora", "--optim.lr 0.1 --optim.adapter-lr 0.2"),
        ("quick", "--optim.momentum-start 0.5 --optim.momentum-warmup 0"),
        ("dense", "--watch.histograms"),
        ("dense", "--profile.count 3"),
        ("dense", "--push-to zoe/loom --no-save"),
        ("dense", "--checkpoints elsewhere --no-save"),
        ("dense", "--keep-every 2 --no-save"),
    ],
)
def test_fault_35_a_flag_that_no_part_of_the_run_reads_is_refused(name, flags, data):
    message = refused("plan", *tiny_runs.words(name, data), *flags.split())
    assert f"{flags.split()[0]} would have no effect" in message


def test_a_rate_that_a_recipe_worked_out_does_not_block_a_repeat(data):
    tied = ["--model.tie-word-embeddings", "--model.no-head-bias"]
    run("train", *tiny_runs.words("dense", data, steps=1), *tied, "--out", "run")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('head_lr = "none"', "head_lr = 0.1"))
    assert "head_lr = 0.1" in config.read_text()
    run("train", config, "--out", "repeat")


def test_a_variable_that_the_template_never_reads_is_refused(data):
    template = "{% for m in messages %}{{ m.content }}{% if enable_thinking %}.{% endif %}<|im_end|>{% endfor %}"
    Path("own.jinja").write_text(template)
    words = ["plan", *tiny_runs.words("chat", data), "--template", "own.jinja", "--template-kwargs"]
    assert "Did you mean 'enable_thinking'?" in refused(*words, "enable_thinkin=false")
    run(*words, "enable_thinking=false")


def test_under_lora_the_logged_rate_is_the_adapters(data):
    schedule = ["--schedule.warmup-steps", 0, "--schedule.floor", 1]
    run("train", *tiny_runs.words("lora", data, steps=1), *schedule, "--optim.adapter-lr", 0.25, "--out", "run")
    assert logged("run", "lr") == {1: 0.25}


@pytest.mark.parametrize(
    "flags",
    [
        "--optim.eps 0",
        "--optim.beta1 1",
        "--optim.beta2 1",
        "--optim.weight-decay 1e99",
        "--optim.lr 1e99",
        "--ema 1",
        "--epochs 1e99",
        "--tokens 1e99",
        "--tokenizer bpe:99999999999999999999999",
    ],
)
def test_a_value_that_could_only_break_the_run_is_refused(flags, data):
    key = flags.split()[0].removeprefix("--")
    assert key in refused("train", "quick", "--data", data / "story.txt", *flags.split()).replace("_", "-")


@pytest.mark.parametrize(
    "change",
    [{"steps": 1000}, {"batch_rows": 3}, {"seq_len": 8}, {"seed": 5}, {"eval_rows": 1}, {"optim.lr": 0.5}],
    ids=str,
)
def test_a_job_whose_settings_were_changed_after_it_was_built_is_refused(change, data):
    built = treadle.build("dense-tiny", data=data / "story.txt", steps=2, out="run")
    with pytest.raises(treadle.SettingsError, match=f"Give {next(iter(change))} to treadle.build"):
        treadle.train(replace(built, settings=changed(built.settings, change)))


def test_a_pipeline_refuses_a_forward_that_it_would_not_run():
    built = job("dense-tiny", ranks=2, layout={"pipeline": 2})
    make_grid(built.settings, built.model)

    class Scaled(type(built.model)):
        def forward(self, batch, cache=None):
            output = super().forward(batch, cache)
            return output._replace(hidden=2 * output.hidden)

    with pytest.raises(treadle.SettingsError, match="forward of its own"):
        make_grid(built.settings, Scaled(built.model.config))


def test_a_stream_that_wraps_another_keeps_its_rows_whole():
    rows = RandomRows(10, 4)
    rows.indivisible = True
    stream = CyclingStream(rows, BatchSizes(2), Epochs(8, seed=0))
    for wrapper in (LoopCounts(stream, [1], [], 0), Limited(stream, None), FewRows(stream, 1, 4)):
        assert wrapper.indivisible


def test_memory_is_counted_up_to_the_limit_of_the_process(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (2**30, 2**31))
    assert devices.total_memory(torch.device("cpu")) == 2**30


def test_running_out_of_memory_gives_a_message(data, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = attempt("train", *tiny_runs.words("dense", data))
    assert result.status == 1 and "--micro-rows" in result.err
