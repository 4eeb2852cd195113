"""Settings from files and flags, and what a wrong setting or file is told. Nothing on disk may change."""

import codecs
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from treadle.cli.parsing import parse_recipe
from treadle.recipes.load_settings import load_settings

from support import attempt, refused, run, story, write_ids

TOML = """# Zoë's run
recipe = "dense-tiny"
data = ["café noir.txt"]
steps = 7

[optim]
name = "muon"
lr = 1e-4
"""
JSON = json.dumps(
    {"recipe": "dense-tiny", "data": ["café noir.txt"], "steps": 7, "optim": {"name": "muon", "lr": 1e-4}},
    indent=1,
    ensure_ascii=False,
)
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big end": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", " \t\n\n")).encode(),
    "no last line end": lambda text: text.strip().encode(),
    "capitals": lambda text: text.upper().replace("CAFÉ NOIR.TXT", "café noir.txt").encode(),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("story.txt").write_text(story(100), encoding="utf-8")
    Path("other.txt").write_text(story(10, seed=1), encoding="utf-8")


def settings_of(*words):
    return parse_recipe("train", [str(word) for word in words])[0]


def untouched_refusal(*words):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before, message = contents(), refused(*words)
    assert contents() == before
    assert "Traceback" not in message
    return message


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("name", "text"), [("mon été.TOML", TOML), ("run.json", JSON)], ids=["toml", "json"])
def test_a_config_file_means_the_same_however_it_was_saved(name, text, saving):
    Path(name).write_bytes(SAVINGS[saving](text))
    assert load_settings(name) == load_settings(
        "dense-tiny", {"data": "café noir.txt", "steps": 7, "optim": {"name": "muon", "lr": 1e-4}}
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.toml", TOML.encode("cp1252"), "line 1: not UTF-8"),
        ("a.toml", b"My first run\n" + TOML.encode(), "line 1"),
        ("a.toml", TOML.replace("1e-4", "0,0001").encode(), "line 8"),
        ("a.toml", TOML.replace('"muon"', "“muon”").encode(), "line 7"),
        ("a.toml", b"", "no recipe"),
        ("a.toml", b"format_version = 99\n" + TOML.encode(), "format version 99"),
        ("a.toml", b"steps = " + b"[" * 100_000, "not valid TOML"),
        ("a.toml", b"steps = " + b"9" * 5000, "not valid TOML"),
        ("a.json", JSON.encode()[:-9], "line"),
        ("a.json", b"[]", "JSON object"),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.json", b'{"steps": ' + b"9" * 5000 + b"}", "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_config_file_is_refused_with_its_place(name, content, expected):
    Path(name).write_bytes(content)
    message = untouched_refusal("train", name)
    assert name in message and expected in message


def test_flags_win_over_the_file_and_the_file_over_the_recipe():
    Path("a.toml").write_text(TOML, encoding="utf-8")
    settings = settings_of("a.toml", "--optim.lr=0.5", "--epochs", 2)
    assert (settings.optim.lr, settings.optim.name, settings.optim.weight_decay) == (0.5, "muon", 0.1)
    assert (settings.steps, settings.epochs) == (None, 2)


@pytest.mark.parametrize("number", ["1e-4", "1.0e-4", "0.0001", "1E-4"])
def test_fault_34_a_number_is_a_number_however_it_is_spelt(number):
    Path("a.toml").write_text(f'recipe = "quick"\noptim.lr = {number}')
    Path("b.toml").write_text(f'recipe = "quick"\noptim.lr = "{number}"')
    Path("a.json").write_text(f'{{"recipe": "quick", "optim.lr": {number}}}')
    for words in (["a.toml"], ["b.toml"], ["a.json"], ["quick", "--optim.lr", number]):
        assert settings_of(*words).optim.lr == 0.0001


@pytest.mark.parametrize("value", ['"fast"', "true", "nan", "-1", "[0.1]"])
def test_fault_34_what_is_no_rate_is_refused_by_key(value):
    Path("a.toml").write_text(f'recipe = "quick"\noptim.lr = {value}')
    assert "a.toml: optim.lr" in untouched_refusal("train", "a.toml")
    assert "optim.lr" in untouched_refusal("train", "quick", "--data", "story.txt", "--optim.lr=" + value.strip('"'))


@pytest.mark.parametrize(
    ("wrong", "right"),
    [("stepz", "steps"), ("optim.lrr", "optim.lr"), ("optm.lr", "optim.lr"), ("model.dept", "model.depth")],
)
def test_fault_35_a_wrong_key_at_any_depth_is_refused_with_the_nearest(wrong, right):
    Path("a.toml").write_text(f'recipe = "quick"\ndata = "absent.txt"\n{wrong} = 1')
    assert f"{right}'?" in untouched_refusal("train", "a.toml")
    assert f"{right}'?" in untouched_refusal("train", "quick", "--data", "absent.txt", f"--{wrong}", 1)


@pytest.mark.parametrize(
    "flags",
    [
        "--optim.momentum 0.5",
        "--optim.weight-decay 0.2 --optim.name muonh",
        "--eval-weights ema",
        "--wandb.group a",
        "--keep-best --holdout 0",
        "--holdout 0.3 --eval-data other.txt",
        "--eval-rows 3 --holdout 0",
        "--eos-id 10 --isolate-documents",
        "--layout.schedule zero-bubble",
    ],
)
def test_fault_35_a_valid_key_that_would_do_nothing_is_refused(flags):
    words = ["train", "dense-tiny", "--data", "story.txt", "--steps", 1, *flags.split()]
    assert flags.split()[0] in untouched_refusal(*words)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.num-attention-heads 5", "[1, 2, 4, 8, 16, 32]"),
        ("--model.context-length 16", "--seq-len"),
        ("--model.vocab-size 100", "--model.vocab-size"),
        ("--model.tie-word-embeddings", "--model.no-head-bias"),
        ("--steps 0", "steps"),
        ("--steps 5 --epochs 2", "--epochs"),
        ("--steps 5 --schedule.warmup-steps 9", "--schedule.warmup-steps"),
        ("--tokenizer bpe:12", "bpe:N"),
        ("--tokenizer ./absent", "./absent"),
        ("--init runs/absent", "runs/absent"),
        ("--eval-data absent.txt", "absent.txt"),
        ("--seq-len 9000", "too little text"),
        ("--model.hidden-size 1000000", "GB"),
        ("--device tpu", "--device"),
        ("--out story.txt", "--out"),
        ("--out .", "not a run folder"),
        ("--out story.txt/run", "--out"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(flags, expected):
    assert expected in untouched_refusal("train", "dense-tiny", "--data", "story.txt", *flags.split())


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("absent.txt", None, "no such file"),
        ("empty.txt", b"", "empty"),
        ("blank.txt", b" \n\n", "empty"),
        ("picture.txt", b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 9, "a png file, not text"),
        ("cut.jsonl", b'{"text": "One."}\n{"text": "Tw', "line 2"),
        ("cut.txt.gz", gzip.compress(story().encode(), mtime=0)[:-40], "cut off"),
        ("cut.bin", bytes(range(1, 200)), "cut off"),
        ("short.txt", b"Too short.", "--seq-len"),
        ("ids.jsonl", b'{"input_ids": [1, 2]}\n{"input_ids": [3, 256]}\n', "line 2: the id 256"),
        ("ids.bin", np.array([7] * 99 + [300], "<u2").tobytes(), "token 99: the id 300"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("role", ["--data", "--eval-data"])
def test_a_file_that_cannot_be_used_is_refused_with_cause_and_place(role, name, content, expected):
    if content is not None:
        Path(name).write_bytes(b"x" if (name, role) == ("short.txt", "--eval-data") else content)
    expected = "two tokens" if (name, role) == ("short.txt", "--eval-data") else expected
    message = untouched_refusal("train", "dense-tiny", "--data", "story.txt", role, name)
    assert name in message and expected in message


def test_commands_on_a_model_refuse_what_it_cannot_take():
    run("train", "dense-tiny", "--data", write_ids(Path("ids.jsonl"), [99]), "--steps", 1, "--batch-rows", 1)
    model = "runs/dense-tiny"
    write_ids(Path("wide.jsonl"), [99], vocab_size=999)
    for words, expected in {
        ("sample", model, "--prompt", "Hello"): "--tokenizer",
        ("sample", model, "--prompt", "\udcff", "--tokenizer", "bytes"): "UTF-8",
        ("sample", model, "--prompt", "256"): "vocabulary",
        ("sample", model, "--prompt", "1", "--top-p", 2): "top_p",
        ("sample", model, "--prompt", "1", "--loops", 2): "--loops",
        ("sample", model, "--prompt", "1", "--weights", "ema"): "--ema",
        ("score", model, "--data", "wide.jsonl"): "wide.jsonl, line 1",
        ("eval", model, "--data", "wide.jsonl"): "wide.jsonl, line 1",
        ("eval", model, "--data", "story.txt"): "--tokenizer",
        ("eval", model, "--data", "ids.jsonl", "--seq-len", 64): "--seq-len",
        ("train", "dense-tiny", "--data", "ids.jsonl", "--init", model, "--model.hidden-size", 64): "--init",
    }.items():
        assert expected in untouched_refusal(*words)


def test_export_replaces_only_an_earlier_export():
    run("train", "dense-tiny", "--data", "story.txt", "--steps", 1, "--batch-rows", 1, "--out", "run")
    for _ in range(2):
        run("export", "run", "--out", "exported")
    Path("exported/config.json").write_text("{}")
    for out in ("exported", "story.txt", ".", "run", "run/model", "run/checkpoints/step-1/model"):
        assert "--out" in untouched_refusal("export", "run", "--out", out)


def test_a_run_that_repeats_its_data_many_times_is_warned():
    words = ["train", "dense-tiny", "--data", "story.txt", "--batch-rows", 4, "--stop-after", 1, "--no-save"]
    assert "repeats its data" in run(*words, "--steps", 1000).err
    assert "repeats its data" not in run(*words, "--steps", 100).err
    assert not Path("runs").exists()


def test_unknown_commands_and_recipes_get_a_suggestion():
    assert "'train'" in refused("trian")
    assert "'quick'" in refused("train", "quik")
    assert "--data" in refused("train", "quick")
    assert attempt("train", "quick", "--help").status == 0


@pytest.mark.slow
def test_help_and_a_wrong_flag_are_answered_without_torch():
    program = """
import contextlib, sys
from treadle import cli
from treadle.recipes.registry import presets
lines = [[name, "--help"] for name in cli.COMMANDS] + [["train", name, "--stepz"] for name in presets()]
for words in [["--help"], ["train", "dense", "--help"], *lines]:
    with contextlib.suppress(SystemExit):
        cli.main(words)
    assert "torch" not in sys.modules, words
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]
