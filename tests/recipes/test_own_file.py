"""A recipe file goes wherever a recipe does, and a changed model is never passed off as the original."""

import json
import shutil
import tomllib
from dataclasses import replace

import pytest

import treadle

from support import TESTS, assert_identical, logged, refused, run, spawn, story, summary, weights

IDEA = '''
"""My idea."""
from dataclasses import dataclass
import torch
import treadle

RECIPE = "quick"

@dataclass(frozen=True, kw_only=True)
class Settings(treadle.QuickSettings):
    inner: int = 24
    """The width of the MLP."""
    repeats: int = 1
    batch_rows: int | None = 3

class Plain(torch.nn.Module):
    def __init__(self, width, settings):
        super().__init__()
        self.up = torch.nn.Linear(width, settings.inner, bias=False)
        self.down = torch.nn.Linear(settings.inner, width, bias=False)
        self.repeats = settings.repeats

    def forward(self, x):
        for _ in range(self.repeats):
            x = self.down(self.up(x).tanh())
        return x

def build(settings):
    job = treadle.build(settings)
    for block in job.model.blocks():
        block.mlp = Plain(job.model.config.hidden_size, settings)
    return job
'''
TINY = ("--steps", 4, "--seq-len", 16, "--tokenizer", "bytes", "--log-every", 1)
TRUST = "--trust-remote-code"


def model_type(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "story.txt"
    path.write_text(story(100))
    return path


@pytest.fixture
def idea(tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    return tmp_path / "idea.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    """Its recipe file is gone, so only the run's copy is left."""
    folder = tmp_path_factory.mktemp("idea")
    (folder / "idea.py").write_text(IDEA)
    run("train", folder / "idea.py", "--data", data, *TINY, "--inner", 40, "--out", folder / "run")
    (folder / "idea.py").unlink()
    return folder / "run"


def test_its_settings_are_flags_and_its_config_repeats_it(trained, idea, tmp_path):
    config = tomllib.loads((trained / "config.toml").read_text())
    assert (config["recipe_file"], config["inner"], config["batch_rows"]) == ("idea.py", 40, 3)
    assert "The width of the MLP" in run("train", idea, "--help").out
    assert TRUST in refused("train", trained / "config.toml", "--out", tmp_path / "again")
    run("train", trained / "config.toml", "--out", tmp_path / "again", TRUST)
    assert_identical(weights_of(tmp_path / "again"), weights_of(trained))
    assert TRUST in refused("train", tmp_path / "again/config.toml", "--out", tmp_path / "third")


def weights_of(model):
    return treadle.load(model, trust_remote_code=True).model.state_dict()


def test_it_resumes_unless_the_file_has_changed(trained, idea, data, tmp_path):
    run("train", idea, "--data", data, *TINY, "--inner", 40, "--stop-after", 2, "--out", tmp_path / "run")
    idea.write_text(IDEA.replace("tanh", "relu").replace("    repeats: int = 1\n", "").replace("settings.repeats", "1"))
    assert "recipe_file (by content)" in refused("train", idea, "--data", data, "--out", tmp_path / "run")
    assert "defined otherwise" in refused("train", "quick", "--data", data, "--out", tmp_path / "run")
    run("train", tmp_path / "run/idea.py", "--log-every", 1, "--out", tmp_path / "run")
    assert logged(tmp_path / "run") == logged(trained)


def test_its_model_opens_anywhere_but_only_when_trusted(trained, data, tmp_path):
    assert model_type(trained / "model") == "treadle_custom"
    for command in (
        ("sample", "--prompt", "A"),
        ("eval",),
        ("score", "--data", data),
        ("export", "--out", tmp_path / "x"),
    ):
        assert TRUST in refused(command[0], trained, *command[1:])
    held_out = json.loads(run("eval", trained, "--json", TRUST).out)
    assert held_out["loss"] == pytest.approx(summary(trained)["eval"]["loss"], rel=1e-6)

    run("export", trained, "--out", tmp_path / "export", TRUST)
    moved = shutil.move(tmp_path / "export", tmp_path / "moved")
    assert not any(str(data.parent).encode() in path.read_bytes() for path in moved.rglob("*") if path.is_file())
    places = (trained, trained / "checkpoints/step-4", moved)
    assert len({run("score", place, "--data", data, TRUST).out for place in places}) == 1
    assert run("sample", moved, "--prompt", "A", "--max-tokens", 3, TRUST).out


def test_a_run_from_its_model_is_still_marked(trained, data, tmp_path):
    run("train", "quick", "--init", trained, "--data", data, "--steps", 1, "--out", tmp_path / "more", TRUST)
    assert model_type(tmp_path / "more/model") == "treadle_custom"
    assert weights_of(tmp_path / "more").keys() == weights_of(trained).keys()


def test_a_changed_encoder_is_not_fine_tuned_as_the_stock_one(idea, data, tmp_path):
    code = "import treadle\nRECIPE = '{}'\ndef build(settings):\n    job = treadle.build(settings)\n"
    code += "    job.model.blocks()[0].gain = 2\n    return job\n"
    idea.write_text(code.format("encoder-laptop"))
    run("train", idea, "--data", data, "--steps", 1, "--batch-rows", 1, "--eval-rows", 1, "--out", tmp_path / "encoder")
    flags = ("--init", tmp_path / "encoder", "--data", TESTS / "stored/0.1/labels.csv", "--steps", 1, TRUST)
    assert "makes the same change" in refused("train", "classifier", *flags, "--out", tmp_path / "stock")
    idea.write_text(code.format("classifier"))
    run("train", idea, *flags, "--out", tmp_path / "own")
    assert treadle.load(tmp_path / "own", trust_remote_code=True).model.blocks()[0].gain == 2


def test_a_block_that_looks_back_past_the_cache_is_sampled_without_it(idea, data, tmp_path):
    idea.write_text(IDEA.replace("self.up(x).tanh()", "self.up(x.cumsum(1)).tanh()"))
    run("train", idea, "--data", data, *TINY, "--out", tmp_path / "run")
    loaded = treadle.load(tmp_path / "run", trust_remote_code=True)
    ids = loaded.tokenizer.encode("The w")
    for _ in range(8):
        hidden = loaded.model(treadle.Batch.of_documents([ids])).hidden[0, -1]
        ids.append(int(loaded.model.head().logits(hidden).argmax()))
    result = run("sample", tmp_path / "run", "--prompt", "The w", "--max-tokens", 8, "--temperature", 0, TRUST)
    assert "without one" in result.err and loaded.tokenizer.decode(ids[5:]) in result.out


def test_a_changed_model_with_an_adapter_opens_again(idea, tmp_path):
    idea.write_text(
        "import treadle\nRECIPE = 'chat'\ndef build(settings):\n    job = treadle.build(settings)\n"
        "    job.model.model.norm.eps = 0.5\n    return job\n"
    )
    base = TESTS / "stored/0.1/base"
    chats = TESTS / "stored/0.1/chats.jsonl"
    run("train", idea, "--init", base, "--data", chats, "--adapter.rank", 2, "--steps", 2, "--out", tmp_path / "run")
    assert "--no-merge" in refused("export", tmp_path / "run", "--out", tmp_path / "export", TRUST)
    run("export", tmp_path / "run", "--out", tmp_path / "export", "--no-merge", TRUST)
    assert model_type(tmp_path / "export") == "treadle_custom"
    assert_identical(weights_of(tmp_path / "export"), weights_of(tmp_path / "run"))
    held_out = json.loads(run("eval", tmp_path / "run", "--json", TRUST).out)
    assert held_out["loss"] == pytest.approx(summary(tmp_path / "run")["eval"]["loss"], rel=1e-6)


def test_flops_are_counted_from_what_runs(idea):
    def flops(recipe, **changes):
        return treadle.plan(recipe, steps=1, seq_len=16, batch_rows=1, tokenizer="bytes", **changes)["flops"]

    assert flops(idea, inner=192) == flops("quick")  # two matrices of 64 x 192, for three of 64 x 128
    tokens, layers = 16, 2
    assert flops(idea, inner=192, repeats=2) - flops("quick") == 6 * tokens * layers * 2 * 64 * 192


def test_it_is_checked_benched_and_swept_against_its_baseline(idea, data, tmp_path):
    lines = {line["name"]: line["status"] for line in treadle.check(idea, data=data, seq_len=16, tokenizer="bytes")}
    assert "fail" not in lines.values() and (lines["reload"], lines["export"]) == ("pass", "skip")
    assert treadle.bench(idea, seq_len=16, tokenizer="bytes", steps=2, inner=8)["settings"]["inner"] == 8
    vary = {"recipe": ["quick", idea], "inner": [8, 16]}
    found = treadle.sweep(idea, vary=vary, data=data, steps=2, seq_len=16, tokenizer="bytes", out=tmp_path / "grid")
    rows = {
        (row["settings"]["recipe"], row["settings"]["inner"], row["settings"]["batch_rows"]) for row in found["groups"]
    }
    assert rows == {("quick", None, 16), ("idea.py", 8, 3), ("idea.py", 16, 3)}
    assert len(list((tmp_path / "grid").iterdir())) == 3


@pytest.mark.slow
def test_ranks_run_the_file(trained, idea, data, tmp_path):
    result = spawn("train", idea, "--data", data, *TINY, "--inner", 40, "--ranks", 2, "--out", tmp_path / "run")
    assert result.status == 0, result.err
    assert logged(tmp_path / "run") == pytest.approx(logged(trained), rel=1e-5)


def test_a_file_that_leaves_the_model_alone_saves_it_as_what_it_is(idea, data, tmp_path):
    idea.write_text("import treadle\nRECIPE = 'quick'\nbuild = treadle.build\n", encoding="utf-8-sig")
    for recipe, out in ((idea, "own"), ("quick", "stock")):
        run("train", recipe, "--data", data, *TINY, "--out", tmp_path / out)
    assert model_type(tmp_path / "own/model") == "llama"
    assert_identical(weights(tmp_path / "own"), weights(tmp_path / "stock"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('RECIPE = "quick"', "", "has no RECIPE"),
        ('"quick"', '"quik"', "Did you mean"),
        ('"quick"', '"chat"', "must derive from treadle.ChatSettings"),
        ("def build(", "def make(", "no function build"),
        ("    return job", "    job", "not a job"),
        ("import torch", "raise SystemExit(0)", "line 4: SystemExit"),
        ("import torch", "import layers", "line 4: ModuleNotFoundError"),
        ("class Plain(torch.nn.Module):", "class Plain(", "line 16: SyntaxError"),
        ("settings.inner, bias", "settings.iner, bias", "line 19: AttributeError"),
        ("inner: int = 24", "inner = 24", "without a type"),
        ("inner: int = 24", "inner: int", "no default"),
        ("inner: int = 24", "inner: complex = 2j", "cannot be stored"),
        ("inner: int = 24", "json: int = 24", "plan's own --json"),
        ("treadle.build(settings)", "treadle.build(settings, steps=9)", "--steps is 4, but"),
        ("treadle.build(settings)", "treadle.build('demo')", "job of other settings"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place(idea, old, new, cause):
    idea.write_text(IDEA.replace(old, new))
    assert cause in refused("plan", idea, *TINY)


class Subclass(treadle.Decoder):
    def leave(self, x):
        return 2 * super().leave(x)


def with_dropout(model):
    model.blocks()[0].dropout = 0.1
    return model


def hooked(model):
    model.blocks()[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


@pytest.mark.parametrize(
    ("change", "saved_as"),
    [
        (lambda model: model, "llama"),
        (lambda model: treadle.Decoder(replace(model.config, num_hidden_layers=1)), "llama"),
        (lambda model: Subclass(model.config), "treadle_custom"),
        (with_dropout, "treadle_custom"),
        (hooked, "treadle_custom"),
    ],
)
def test_a_python_job_says_so_and_its_changed_model_is_no_llama(data, tmp_path, change, saved_as):
    job = treadle.build("quick", data=data, steps=1, seq_len=16, tokenizer="bytes", out=tmp_path / "run")
    treadle.train(replace(job, model=change(job.model)))
    assert model_type(tmp_path / "run/model") == saved_as
    assert "python_job" in json.loads((tmp_path / "run/record.json").read_text())
    assert "Python program" in refused("train", tmp_path / "run/config.toml", "--out", tmp_path / "again", TRUST)
    if saved_as != "llama":
        assert "only that program" in refused("sample", tmp_path / "run/checkpoints/step-1", "--prompt", "A", TRUST)
