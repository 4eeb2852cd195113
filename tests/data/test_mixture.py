"""Mixtures: the published counts and steps, a slow twin of the order, and the refusals."""

import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.batch import Batch
from treadle.data.mixture import BlockShuffle, Mixture, first_steps, rows_per_block
from treadle.data.stream import BatchSizes, Rows
from treadle.errors import SettingsError
from treadle.recipes.load_settings import load_settings
from treadle.settings.mixture import MixtureSettings

from support import TESTS, assert_identical, guide_data, job, logged, refused, run, weights, write_jsonl

EXAMPLE = TESTS.parent / "examples" / "web-mixture.toml"
LONG_RUN = 10_372_343_704_053


class Numbered(Rows):
    """Each row says which component it is of, and which row it is."""

    def __init__(self, component, count):
        self.component, self.count = component, count

    def __len__(self):
        return self.count

    def take(self, indices):
        assert 0 <= indices.min() <= indices.max() < self.count
        return Batch.of_documents([[self.component, index] for index in indices])


def mixture(lengths, steps=20, rows=4, schedule=(), seed=0, seq_len=2, **settings):
    parts = {name: Numbered(n, count) for n, (name, count) in enumerate(lengths.items())}
    mix = MixtureSettings(**{"weights": dict.fromkeys(lengths, 1.0), "block_rows": 8} | settings)
    return Mixture(parts, mix, BatchSizes(rows, schedule), steps, seq_len, seed)


def drawn(stream, steps=None):
    steps = range(stream.steps) if steps is None else steps
    return [tuple(row) for step in steps for row in stream.rows(step, 0, stream.size(step)).tokens.tolist()]


def test_the_web_mixture_has_its_published_counts():
    mix = load_settings(EXAMPLE).mixture
    assert rows_per_block(list(mix.weights.values()), mix.block_rows) == [170, 506, 153, 629, 286, 130, 117, 47, 10]


def test_leftover_rows_go_one_each_and_ties_to_the_first():
    assert rows_per_block([1, 1, 1], 8) == [3, 3, 2]
    assert rows_per_block([0.1, 0.3, 0.0, 0.6], 5) == [1, 1, 0, 3]


@pytest.mark.parametrize(
    ("start", "steps", "rows", "first"),
    [("0.8", 10_980, 32, 7680), ("80%", 16_875, 64, 13_056), ("1%", 10_980, 32, 1536), ("3072", 10_980, 32, 3072)],
)
def test_a_stage_begins_on_a_block_boundary(start, steps, rows, first):
    assert first_steps([start], BatchSizes(rows), steps, 49_152) == [0, first]


def test_simulated_epoching_keeps_the_first_rows_after_shuffling():
    length = {"steps": 10_980, "rows": 32, "seq_len": 4096}
    short, whole = mixture({"a": 10**6}, target_tokens=LONG_RUN, **length), mixture({"a": 10**6}, **length)
    assert short.facts()["components"]["a"]["rows_kept"] == 138
    assert drawn(short, range(10)) == (drawn(whole, range(5))[:138] * 3)[:320]


@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 5))
def test_the_shuffle_is_a_permutation_that_keeps_runs_in_one_window(count, run_rows, window_runs):
    order = BlockShuffle(count, 0, run_rows, window_runs)(np.arange(count))
    assert sorted(order) == list(range(count))
    assert len(set(order[: run_rows * window_runs] // run_rows)) <= window_runs


def test_blocks_hold_exact_counts_and_components_carry_on_and_wrap():
    lengths = {"a": 25, "b": 7, "c": 500}
    settings = {"weights": {"a": 3, "b": 1}, "stages": {"50%": {"b": 1, "c": 1}}, "schedule": [(2, 6)]}
    stream = mixture(lengths, steps=22, **settings)
    assert stream.first_steps == [0, 10]  # 2 * 4 + 8 * 6 rows are 7 blocks; step 11 would start inside one
    rows = drawn(stream)
    blocks = [[component for component, _ in rows[at : at + 8]] for at in range(0, len(rows), 8)]
    assert list(map(Counter, blocks)) == [{0: 6, 1: 2}] * 7 + [{1: 4, 2: 4}] * 9
    assert len(set(map(tuple, blocks))) > 8
    for component, (name, count) in enumerate(lengths.items()):
        taken = [row for owner, row in rows if owner == component]
        assert len(set(taken[:count])) == min(count, len(taken)) and taken[:count] != sorted(taken[:count])
        assert taken[count:] == taken[: max(0, len(taken) - count)]
        assert stream.facts()["components"][name]["tokens"] == 2 * len(taken)

    fresh = mixture(lengths, steps=22, **settings)
    for step in (21, 3, 10, 9):  # any step, in any order, in any slices
        slices = [fresh.rows(step, start, stop).tokens.tolist() for start, stop in [(0, 1), (1, 6)]]
        assert list(map(tuple, slices[0] + slices[1])) == drawn(stream, [step])
    assert drawn(mixture(lengths, steps=22, seed=1, **settings)) != rows

    assert [step for step in range(22) if stream.announcement(step)] == [0, 2, 10]
    assert "b 50.0%, c 50.0%" in stream.announcement(10)
    assert stream.describe(9) == {"mixture/stage": 0}
    shares = {"mixture/weight/a": 0.0, "mixture/weight/b": 0.5, "mixture/weight/c": 0.5}
    assert stream.describe(10) == {"mixture/stage": 1} | shares


def test_a_run_can_end_with_its_first_or_last_component():
    lengths = {"a": 11, "b": 30}
    endless = mixture(lengths, steps=99)
    first, last = (mixture(lengths, steps=99, exhausted=policy).steps for policy in ("stop-first", "stop-last"))
    assert len(set(drawn(endless, range(first)))) == 4 * first
    assert len(set(drawn(endless, range(first + 1)))) < 4 * (first + 1)
    assert len(set(drawn(endless, range(last - 1)))) < len(set(drawn(endless, range(last)))) == 41
    assert mixture(lengths, steps=3, exhausted="stop-last").steps == 3


def test_168_components_that_hold_ten_trillion_tokens():
    shares = np.geomspace(2.2e-5, 0.05, 168)
    lengths = {f"c{n}": int(share * 2.5e9) for n, share in enumerate(shares)}
    stages = [dict(zip(lengths, each.tolist(), strict=True)) for each in (shares, shares[::-1])]
    stream = mixture(
        lengths, 120_000, 1024, seq_len=8192, weights=stages[0], stages={"80%": stages[1]}, block_rows=49_152
    )
    assert stream.first_steps == [0, 96_000]
    components, _ = stream.locate(96_000 * 1024 + np.arange(49_152))
    assert np.abs(np.bincount(components) - shares[::-1] / shares.sum() * 49_152).max() < 1
    assert stream.used(120_000).sum() == 120_000 * 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"a": 99, "b": 1}}, "'b'.*no sequences.*--mixture.block-rows 100"),
        ({"stages": {"5": {"a": 1}}}, "boundary.*--mixture.block-rows 5, or start it at step 4 or 6"),
        ({"stages": {"80%": {"a": 1}}, "block_rows": 2048}, "never begin.*--mixture.block-rows 64"),
        ({"stages": {"20": {"a": 1}}}, "never begin.*before step 20"),
        ({"stages": {"100%": {"a": 1}}}, "never begin"),
        ({"stages": {"50%": {"a": 1}, "55%": {"b": 1}}}, "55%.*step 12"),
        ({"stages": {"late": {"a": 1}}}, "'late' is not a start"),
        ({"stages": {"10": {"a": 1}}, "exhausted": "stop-first"}, "never begin"),
        ({"target_tokens": 159}, "160 or more"),
        ({"target_tokens": 1601}, "'b' empty.*1600 or less"),
    ],
)
def test_refusals_name_values_that_would_work(settings, message):
    with pytest.raises(SettingsError, match=message):
        mixture({"a": 100, "b": 10}, **settings)


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, sentence in {"prose": "The tide rose. ", "code": "x = f(x);\n", "notes": "Buy tea. "}.items():
        (tmp_path / f"{name}.txt").write_text("".join(f"{n} {sentence}" for n in range(300)))
    return tmp_path


def command(out, words, recipe="quick"):
    sizes = "--model.depth 1 --tokenizer bytes --seq-len 16 --batch-rows 4 --steps 8 --log-every 100"
    return ["train", recipe, "--out", out, *sizes.split(), *words.split()]


def test_a_run_logs_its_change_of_stage_and_resumes_across_it_bit_for_bit(texts):
    short_form = (
        "--data prose.txt code.txt notes.txt --mixture.block-rows 8 --mixture.tags prose=words notes=words "
        "--mixture.weights prose=3 code=1 notes=0 --mixture.stages 50% code=1"
    )
    assert "stage 1 begins: code 100.0%" in run(*command("whole", short_form)).err
    assert logged("whole", "mixture/weight/code") == {1: 0.25, 5: 1.0}
    assert all(logged("whole", f"eval/{name}/loss") for name in ("prose", "code", "notes", "words"))
    assert logged("whole", "eval/notes/tokens") == {8: (texts / "notes.txt").stat().st_size}  # all, not a part

    (texts / "mix.toml").write_text("""
        recipe = "quick"
        [mixture]
        block_rows = 8
        sources = { notes = "elsewhere.txt", code = ["code.txt"], prose = "prose.txt" }
        weights = { prose = 3, code = 1, notes = 0 }
        stages."50%" = { code = 1 }
    """)
    run(*command("parts", "--stop-after 3 --data notes=notes.txt", "mix.toml"))
    os.chdir("parts")
    run("train", "config.toml", "--out", texts / "parts")
    assert_identical(weights(texts / "parts"), weights(texts / "whole"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--mixture.weights prose=1 cod=1", "Did you mean 'code'"),
        ("--mixture.weights prose=1", "'code' has no weight"),
        ("--mixture.weights prose=1 code=-1", "0 or more"),
        ("--mixture.weights prose=1 code=much", "must be a number"),
        ("--mixture.weights prose=1 code", "NAME=VALUE"),
        ("--mixture.weights prose=0 code=0", "no weight above 0"),
        ("--mixture.weights prose=1 --mixture.stages code=1", "start"),
        ("--mixture.weights prose=1 --mixture.stages 0.5 code=1 --mixture.exhausted stop-first", "in steps"),
        ("--mixture.block-rows 8", "--mixture.block-rows needs weights"),
        ("--mixture.tags pros=words", "Did you mean 'prose'"),
    ],
)
def test_a_wrong_mixture_exits_2_before_training(words, message, texts):
    assert message in refused(*command("run", f"--data prose.txt code.txt {words}"))
    assert not (texts / "run").exists()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = guide_data.write(tmp_path_factory.mktemp("guide"))
    run(*command(folder / "base", "--seq-len 256 --steps 1 --holdout 0"), "--data", folder / "story.txt")
    write_jsonl(folder / "days.jsonl", ({"context": f"Day {n}.", "prompt": "When?", "target": n} for n in range(60)))
    return folder


@pytest.mark.parametrize(
    ("recipe", "first", "second", "more"),
    [
        ("moe-laptop", "story.txt", "docs", {"tokenizer": "bytes"}),
        ("encoder-laptop", "story.txt", "docs", {"tokenizer": "bytes"}),
        ("classifier", "labels.csv", "labels.csv", {"tokenizer": "bytes"}),
        ("chat", "chats.jsonl", "chats.jsonl", {"init": "base"}),
        ("writer", "questions.json", "days.jsonl", {"init": "base"}),
    ],
)
def test_every_recipe_mixes(recipe, first, second, more, files, monkeypatch):
    monkeypatch.chdir(files)
    mix = {"sources": {"a": first, "b": second}, "weights": {"a": 3, "b": 1}, "stages": {"2": {"b": 1}}}
    built = job(recipe, mixture=mix | {"block_rows": 4}, steps=4, batch_rows=4, **more)
    stages = [(stage["first_step"], stage["rows_per_block"]) for stage in built.facts["mixture"]["stages"]]
    assert stages == [(0, {"a": 3, "b": 1}), (2, {"a": 0, "b": 4})]
    assert built.stream.rows(3, 0, 1).real_tokens() > 0
    assert built.evaluations[0].sets.keys() == {"a", "b"}
