"""Judging a change, on run folders written by hand with Marin's published figures."""

import json
import math
import random

import pytest

from treadle.analysis import laws

from support import attempt, refused, run
from support.logged_runs import BUDGETS, LOSSES, SPEEDS, write_run, write_scales


def compared(*words):
    return json.loads(run("compare", *words, "--json").out)


@pytest.mark.parametrize(
    ("baseline", "variant", "want"),
    [
        ((3.5422, 433_986), (3.52, 410_000), "1.0675"),
        ((3.2273, 294_726), (3.22, 270_000), "0.9609"),
        ((3.8104, 405_630), (3.8165, 401_892), "0.962"),
    ],
)
def test_effective_speedups_are_the_published_ones(tmp_path, baseline, variant, want):
    first = write_run(tmp_path / "a", baseline[0], speed=baseline[1])
    second = write_run(tmp_path / "b", variant[0], speed=variant[1], pko=True)
    (speedup,) = [group["speedup"] for group in compared(second, "--baseline", first)["groups"] if "speedup" in group]
    assert f"{speedup:.{len(want) - 2}f}" == want


def test_the_published_law_and_the_free_fit(tmp_path):
    assert [round(laws.Law(88.32)(budget), 3) for budget in (1e21, 1e23)] == [2.533, 2.205]
    write_scales(tmp_path, "adamw", LOSSES)
    (fit,) = compared(tmp_path, "--baseline", "optim.name=adamw")["laws"]
    assert (round(fit["law"]["coefficient"], 2), round(fit["law"]["exponent"], 5)) == (80.27, 0.09188)
    assert [round(point["score"], 4) for point in fit["predicted"]] == [2.5444, 2.2186]


@pytest.mark.parametrize(
    ("gains", "slowed", "gates"),
    [
        ((0.001, 0.001, 0.001, 0.001), 1, (True, True)),  # against the published law, not a like fit, it would fail
        ((0.08, 0.04, 0.02, 0.001), 1, (True, False)),  # ahead at each scale, but its lead is vanishing
        ((0.01, 0.01, -0.001, 0.05), 1, (True, False)),
        ((0.01, -0.01, 0.05, 0.05), 1, (False, False)),
        ((0.01, 0.01, 0.01, 0.01), 0.8, (False, False)),
        ((0.01, 0.01), 1, (True, None)),
        ((0.01,), 1, (None, None)),
    ],
)
def test_gates(tmp_path, gains, slowed, gates):
    write_scales(tmp_path, "adamw", LOSSES)
    write_scales(tmp_path, "muonh", map(float.__sub__, LOSSES, gains), [slowed * speed for speed in SPEEDS])
    _, fit = compared(tmp_path, "--baseline", "optim.name=adamw", "--loss-noise", 0)["laws"]
    assert (fit["name"], fit["gate_1"], fit["gate_2"]) == ("optim.name=muonh", *gates)


@pytest.mark.parametrize(
    ("gain", "pace", "wobble", "seeds", "verdict"),
    [
        (0.0, 1.2, 0.15, 1, "undecided"),  # a change of nothing, on a busy machine
        (0.0, 0.8, 0.15, 3, "undecided"),
        (0.0, 1.2, 0.01, 3, "passed"),
        (0.0, 0.8, 0.01, 3, "failed"),
        (0.01, 1.0, 0.0, 1, "undecided"),  # one seed cannot show so small a gain
        (0.01, 1.0, 0.0, 3, "passed"),
        (0.001, 1.0, 0.0, 3, "undecided"),
        (0.2, 1.0, 0.01, 1, "passed"),
    ],
)
def test_a_gate_is_not_decided_by_noise(tmp_path, gain, pace, wobble, seeds, verdict):
    for budget, loss in zip(BUDGETS[:2], LOSSES, strict=False):
        for seed in range(seeds):
            shared = {"budget": budget, "steps": budget, "seed": seed, "wobble": wobble}
            write_run(tmp_path / f"a{budget}-{seed}", loss + seed / 1000, new=0, **shared)
            write_run(tmp_path / f"b{budget}-{seed}", loss + seed / 1000 - gain, speed=1000 * pace, new=1, **shared)
    assert f"gate 1 {verdict};" in run("compare", tmp_path, "--baseline", "new=0").out


def test_the_gates_take_the_macro_loss_and_marins_asymptote_only_under_its_tokenizer(tmp_path):
    for name, loss, macro_loss in (("a", 1.5, 1.4), ("b", 1.4, 1.5)):
        result = {"macro_loss": macro_loss, "sources": {"large": {}, "small": {}}}
        write_run(tmp_path / name, loss, result=result, name=name, **{"model.vocab_size": 256})
    found = compared(tmp_path, "--baseline", "name=a")
    assert (found["metric"], found["asymptote"]) == ("macro_loss", 0)
    assert found["groups"][1]["loss_factor"] == pytest.approx((1.4 / 1.5) ** (1 / 0.0941))


def test_classifiers_are_ranked_by_accuracy_or_f1(tmp_path):
    for name, loss, accuracy, f1 in (("a", 0.3, 0.80, 0.79), ("b", 0.5, 0.90, 0.70)):
        for seed in range(3):
            result = {"accuracy": accuracy + seed / 100, "macro_f1": f1 + seed / 100, "bpb": None}
            write_run(tmp_path / f"{name}{seed}", loss, result=result, seed=seed, name=name, tokenizer=name * 32)

    def ranking(*flags):
        return [(group["settings"]["name"], group["verdict"]) for group in compared(tmp_path, *flags)["groups"]]

    assert ranking() == [("b", "best"), ("a", "worse")]
    assert ranking("--metric", "macro_f1") == [("a", "best"), ("b", "worse")]
    assert ranking("--baseline", "name=a") == [("b", "better"), ("a", "baseline")]
    assert "91.00% ± 1.00%" in run("compare", tmp_path).out


def test_seeds_that_pack_into_other_step_counts_are_one_row(tmp_path):
    for epochs in (10, 11):
        for seed, rows in enumerate((401, 402, 405)):
            steps = math.ceil(epochs * rows / 4)
            lengths = {"steps": steps, "schedule.warmup_steps": steps // 5}
            facts = {"rows": rows, "epochs": steps * 4 / rows}
            write_run(tmp_path / f"{epochs}-{seed}", 30 / epochs, seed=seed, facts=facts, given=["epochs"], **lengths)
    assert [group["runs"] for group in compared(tmp_path)["groups"]] == [
        ["11-0", "11-1", "11-2"],
        ["10-0", "10-1", "10-2"],
    ]


def test_two_changes_are_followed_apart_over_scales_of_ones_own(tmp_path):
    for name, gain in (("adamw", 0), ("muon", -0.1), ("muonh", 0.1)):
        write_scales(tmp_path, name, [loss - gain for loss in LOSSES[:2]])
    words = (tmp_path, "--baseline", "optim.name=adamw", "--scales", *BUDGETS[:2], "--horizons", 1e19)
    words += ("--loss-noise", 0)
    gates = {fit["name"]: fit.get("gate_2") for fit in compared(*words)["laws"]}
    assert gates == {"baseline": None, "optim.name=muon": False, "optim.name=muonh": True}
    assert "optim.name=muonh: gate 1 passed; gate 2 passed" in run("compare", *words).out


def test_speedup_minds_tokens_hardware_and_the_law(tmp_path):
    first = write_run(tmp_path / "a", 3.0)
    write_run(tmp_path / "b", 3.0, tokens=1_250_000, variant=1)
    write_run(tmp_path / "c", 2.0, speed=1, device="H100", budget=1e13)
    found = {
        g["runs"][0]: g for g in compared(tmp_path, "--baseline", first, "--asymptote", 1, "--exponent", 0.5)["groups"]
    }
    assert "10 times its baseline's budget" in run("compare", tmp_path, "--baseline", first).out
    assert found["b"]["speedup"] == pytest.approx(0.8)
    assert (found["c"]["loss_factor"], found["c"]["speedup"]) == (pytest.approx(4), None)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"status": "stopped"}, "has not finished"),
        ({"tokenizer": "c" * 32}, "tokenizers differ"),
        ({"text": "c" * 32}, "different text"),
        ({"seq_len": 128}, "--seq-len"),
        ({"loss": 1.6}, "asymptote"),
    ],
)
def test_unfinished_or_unlike_runs_are_refused_against_a_baseline(tmp_path, other, cause):
    first = write_run(tmp_path / "a", 3.0)
    write_run(tmp_path / "b", **{"loss": 2.9, "variant": 1, **other})
    assert cause in refused("compare", tmp_path, "--baseline", first)


@pytest.mark.parametrize(
    "other",
    [{"text": "c" * 32}, {"holdout": 0.051}, {"holdout_by": "content"}, {"config": {"eval_rows": 15}}, {"scored": 150}],
)
def test_runs_scored_on_different_text_are_not_ranked(tmp_path, other):
    write_run(tmp_path / "a", 3.0)
    write_run(tmp_path / "b", 2.0, variant=1, **other)
    found = compared(tmp_path)
    assert not found["ranked"]
    assert [(group["runs"], group["verdict"]) for group in found["groups"]] == [(["a"], None), (["b"], None)]
    assert "Not ranked" in run("compare", tmp_path).out


def test_different_tokenizers_are_ranked_by_bits_per_byte(tmp_path):
    write_run(tmp_path / "bytes", 1.5, scored=4000, tokenizer="c" * 32, config={"eval_rows": 800})
    write_run(tmp_path / "words", 5.0, scored=1000)
    found = compared(tmp_path)
    assert (found["metric"], [group["runs"] for group in found["groups"]]) == ("bpb", [["words"], ["bytes"]])
    assert not compared(tmp_path, "--metric", "loss")["ranked"]


def test_seeds_are_grouped_and_noise_is_called_noise(tmp_path):
    losses = {0.1: (3.00, 3.02, 3.04), 0.2: (3.01, 3.03, 3.05), 0.4: (3.20, 3.22, 3.24)}
    for rate, scores in losses.items():
        for seed, loss in enumerate(scores):
            write_run(tmp_path / f"{rate}-{seed}", loss, seed=seed, lr=rate)
    groups = compared(tmp_path)["groups"]
    assert [(g["settings"], g["seeds"], g["verdict"]) for g in groups] == [
        ({"lr": 0.1}, 3, "best"),
        ({"lr": 0.2}, 3, "within noise"),
        ({"lr": 0.4}, 3, "worse"),
    ]
    text = run("compare", tmp_path).out
    assert "3.0200 ± 0.0200" in text and "seq_len" not in text
    assert compared(tmp_path, "--metric", "macro_loss")["groups"][0]["settings"] == {"lr": 0.4}
    assert compared(tmp_path, "--metric", "eval/web/news/loss")["groups"][0]["score"] == pytest.approx(4.02)


def test_one_seed_run_twice_says_nothing_about_noise(tmp_path):
    for name, loss, rate in (("a", 3.0, 1), ("again", 3.0, 1), ("b", 3.001, 2)):
        write_run(tmp_path / name, loss, lr=rate)
    assert [group["verdict"] for group in compared(tmp_path)["groups"]] == ["best", "noise unknown"]


def test_the_test_of_noise_agrees_with_tables_and_with_chance():
    # Student's t at 5%, two-sided: 2.7764 with 4 degrees of freedom, 12.7062 with 1.
    shift = 2.7764 * math.sqrt(2 / 3)
    assert laws.p_value([-1, 0, 1], [shift - 1, shift, shift + 1]) == pytest.approx(0.05, abs=1e-5)
    assert laws.p_value([12.7062 * math.sqrt(3)], [-1, 1]) == pytest.approx(0.05, abs=1e-5)
    assert laws.margin_of_difference([-1, 0, 1], [4, 5, 6]) == pytest.approx(shift, abs=1e-3)
    draw = random.Random(0)
    p_values = [laws.p_value(*([draw.gauss() for _ in range(3)] for _ in "ab")) for _ in range(1000)]
    assert 20 < sum(p < 0.05 for p in p_values) < 60


def test_the_isoflop_parabola_names_the_best_size(tmp_path):
    for size in (1000, 2000, 8000, 30000, 90000):
        write_run(tmp_path / str(size), 3 + 0.1 * math.log(size / 3000) ** 2, size=size, width=size)
    (fit,) = compared(tmp_path)["isoflop"]
    assert (fit["best_size"], fit["best_run"]) == (pytest.approx(3000), "2000")
    assert "the best size is about 3,000" in run("compare", tmp_path).out
    assert "try a wider range" in run("compare", *(tmp_path / str(size) for size in (8000, 30000, 90000))).out


def test_bad_arguments_are_refused_and_a_sweeps_failures_are_named(tmp_path):
    good, bad = write_run(tmp_path / "good", 3.0), write_run(tmp_path / "bad", 3.0, status="failed", lr=9)
    other = write_run(tmp_path / "other", 3.0, lr=1)
    assert "has not finished" in refused("compare", good, bad)
    assert "bad is left out" in attempt("compare", tmp_path).err
    assert "does not exist" in refused("compare", tmp_path / "nothing")
    assert "before any flag" in refused("compare", "--baseline", good, other)
    assert "picks no run" in refused("compare", good, "--baseline", "optim.name=sgd")
    assert "more narrowly" in refused("compare", good, other, "--baseline", "optim.name=adamw")
    assert "macro_loss" in refused("compare", good, "--metric", "macroloss")
    (good / "record.json").write_text('{"format_version": 99}')
    assert "Upgrade" in refused("compare", good)
