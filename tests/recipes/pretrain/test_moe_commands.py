"""The mixture of experts, and what every recipe gained with it, through the command line."""

import json
import math
from pydoc_data.topics import topics

import pytest
import torch

import treadle
from treadle.run.metrics import read_metrics

from support import assert_identical, job, logged, refused, run, story, summary, weights, write_ids

SHAPE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts": 4,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "sliding_window": 8,
}
TINY = (
    *(word for key, value in SHAPE.items() for word in (f"--model.{key}".replace("_", "-"), value)),
    *("--tokenizer", "bytes", "--seq-len", 32, "--batch-rows", 4, "--log-every", 1),
)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for number in range(8):
        (folder / f"{number}.txt").write_text(story(8, number))
    return folder


@pytest.fixture(scope="module")
def command(text):
    extras = ("--ema", 0.5, "--batch-schedule", 3, 8, "--model.router-z-loss-weight", 0.01, "--steps", 6)
    return ("train", "moe-laptop", "--data", text, *TINY, *extras)


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("moe") / "run"
    run(*command, "--out", out)
    return out


def test_what_a_run_logs(trained):
    lines = [line for line in read_metrics(trained) if "loss" in line]
    assert [line["tokens"] for line in lines] == [128, 256, 384, 640, 896, 1152]
    for line, tokens in zip(lines, [128] * 3 + [256] * 3, strict=True):
        assert line["loss"] == pytest.approx(line["cross_entropy"] + line["z_loss"] + line["router_z_loss"])
        assert line["router_z_loss"] == pytest.approx(0.01 * line["router/z"])
        assert sum(line["router/1/counts"]) == 2 * tokens
        assert {f"router/{name}" for name in ("entropy", "balance", "busiest", "idle", "bias_range")} < line.keys()
    assert logged(trained, "eval/ema/loss")[6] != logged(trained, "eval/loss")[6]


def test_resuming_and_repeating_are_bit_exact(command, trained, tmp_path):
    run(*command, "--out", tmp_path / "broken", "--stop-after", 2)
    run(*command, "--out", tmp_path / "broken")
    run("train", trained / "config.toml", "--out", tmp_path / "repeated")
    for other in (tmp_path / "broken", tmp_path / "repeated"):
        assert_identical(weights(other), weights(trained))
        assert logged(other, "eval/ema/loss") == logged(trained, "eval/ema/loss")


def test_watching_and_profiling_change_nothing(command, trained, tmp_path):
    watch = ("--watch.every", 3, "--watch.targets", "gradients", "parameters", "updates", "optimizer")
    profile = ("--profile.ranks", 0, "--profile.start", 5, "--keep-steps", 2, 3)
    run(*command, *watch, "--watch.histograms", *profile, "--out", tmp_path)
    assert_identical(weights(tmp_path), weights(trained))
    assert logged(tmp_path, "norm/gradients") == pytest.approx({n: logged(trained, "grad_norm")[n] for n in (3, 6)})
    name = "model.layers.1.mlp.experts.up_proj.weight"
    before, after = (weights(tmp_path / f"checkpoints/step-{step}")[name] for step in (2, 3))
    assert logged(tmp_path, f"norm/parameters/{name}")[3] == pytest.approx(float(before.norm()))
    assert logged(tmp_path, f"norm/updates/{name}")[3] == pytest.approx(float((after - before).norm()))
    assert sum(logged(tmp_path, f"histogram/parameters/{name}")[3]) == before.numel()
    events = [event.get("name") for event in json.loads((tmp_path / "profile/rank-0.json").read_text())["traceEvents"]]
    parts = {f"experts/{part}" for part in ("dispatch", "compute", "combine")}
    assert {"data", "attention", "shared expert", "loss", "hooks", *parts} < set(events)
    assert events.count("optimizer") == 1  # the window ends with the run


def test_fault_33_utilisation_needs_a_known_peak(command, trained, tmp_path):
    assert not logged(trained, "mfu")
    run(*command, "--peak-flops", 1e9, "--stop-after", 1, "--out", tmp_path)
    line = next(iter(read_metrics(tmp_path)))
    layer = 6 * 16 * (2 * 8 + 8) + 2 * 16 * 4 + 4 * 16 * 8 * (2 + 2)
    nominal, attended = (2 * 16 * 384 + 2 * layer + keys * 2 * (4 * 8 + 3) for keys in (64, 7.125 + 16.5))
    assert line["flops"] == 3 * nominal * 128
    assert line["mfu"] == pytest.approx(3 * nominal * line["tokens_per_s"] / 1e9)
    assert line["mfu_attended"] == pytest.approx(3 * attended * line["tokens_per_s"] / 1e9)


def test_a_trained_model_in_use(trained, text, tmp_path):
    greedy = ("sample", trained, "--prompt", "The weaver", "--max-tokens", 20, "--temperature", 0)
    assert run(*greedy).out == run(*greedy, "--no-cache").out

    ids = write_ids(tmp_path / "ids.jsonl", [20, 9, 31])
    scores = [
        score
        for line in run("score", trained, "--data", ids).out.splitlines()
        for score in json.loads(line)["logprobs"]
    ]
    assert json.loads(run("eval", trained, "--data", ids, "--json").out)["loss"] == pytest.approx(-sum(scores) / 57)

    run("export", trained, "--weights", "ema", "--out", tmp_path / "ema")
    run("export", trained, "--dtype", "bfloat16", "--out", tmp_path / "small")
    live, averaged, bias = weights(trained), weights(tmp_path / "ema"), "model.layers.0.mlp.router.bias"
    assert live[bias].any() and not torch.equal(averaged["lm_head.weight"], live["lm_head.weight"])
    assert torch.equal(averaged[bias], live[bias]) and torch.equal(weights(tmp_path / "small")[bias], live[bias])
    config = json.loads((tmp_path / "ema/config.json").read_text())
    assert (config["model_type"], config["pko"], config["long_rope"]) == ("grug_moe", True, False)

    later = ("train", "moe", "--init", trained, "--data", text, "--seq-len", 32, "--batch-rows", 2, "--steps", 1)
    run(*later, "--model.freeze-bias", "--out", tmp_path / "later")
    assert torch.equal(weights(tmp_path / "later")[bias], live[bias])
    assert "Leave it out" in refused(*later, "--model.num-experts", 8, "--out", tmp_path / "refused")


def test_a_config_only_folder_trains_on_ids_with_adamw(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "grug_moe", "vocab_size": 64, **SHAPE, "num_experts": 8})
    )
    ids = write_ids(tmp_path / "ids.jsonl", [50] * 8, vocab_size=64)
    flags = ("--seq-len", 32, "--batch-rows", 2, "--steps", 2, "--optim.name", "adamw", "--optim.lr", 1e-3)
    run("train", "moe", "--init", tmp_path, "--data", ids, *flags, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["eval"]["loss"] == pytest.approx(math.log(64), abs=0.2)
    run("train", tmp_path / "run/config.toml", "--out", tmp_path / "again")
    assert_identical(weights(tmp_path / "again"), weights(tmp_path / "run"))


def test_rows_hold_isolated_documents_whose_ends_predict_the_next(tmp_path):
    ids = write_ids(tmp_path / "ids.jsonl", [3, 5])
    rows = job("moe-laptop", data=ids, seq_len=8, batch_rows=1, steps=1, holdout=0).stream.rows(0, 0, 1)
    assert (rows.documents.tolist(), rows.weights.tolist()) == ([[0] * 3 + [1] * 5], [[1] * 7 + [0]])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--model.num-key-value-heads", 3), ["model.num_key_value_heads", "[1, 2, 4]"]),
        (("--model.head-dim", 6), ["model.head_dim", "4 or 8"]),
        (("--model.num-experts-per-tok", 16), ["model.num_experts_per_tok", "from 1 to 15"]),
        (("--model.num-experts-per-tok", 0), ["model.num_experts_per_tok", "1 or more"]),
        (("--model.sliding-window", 0), ["model.sliding_window", "1 or more"]),
        (("--model.qb-group-rows", 3), ["model.qb_group_rows", "[1, 2, 4, 8, 16]"]),
        (("--model.qb-group-rows", 4, "--batch-schedule", 1, 18), ["model.qb_group_rows", "[1, 2, 3, 6, 9, 18]"]),
        (("--model.qb-group-rows", 4, "--micro-rows", 2), ["qb_group_rows", "multiple of 4"]),
        (("--model.initializer-range", 0), ["starts at zero"]),
        (("--optim.weight-decay", 0.1), ["--optim.weight-decay", "no effect"]),
        (("--heuristic.min-rows", 8), ["--budget"]),
        (("--budget", 1e15, "--model.hidden-size", 200), ["model.hidden_size", "128 or 256"]),
        (("--budget", 0), ["--budget", "one token"]),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_refusals(text, tmp_path, flags, words):
    message = refused("train", "moe-laptop", "--data", text, "--tokenizer", "bytes", *flags, "--out", tmp_path / "run")
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()


def test_a_small_balancing_group_is_warned_of(capsys):
    job("moe", seq_len=512)
    assert "balance is noisy" not in capsys.readouterr().err
    job("moe", seq_len=256)
    assert "share of a balancing group is 4 tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_short_laptop_run_learns_and_balances(tmp_path):
    """A twin, in seconds, of the run in docs/experts.md."""
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "moe_intermediate_size": 16, "initializer_range": 0.3}
    data = tmp_path / "manual.txt"
    manual = "".join(dict.fromkeys(topics.values()))  # real English that comes with Python
    data.write_text(" ".join(manual.split())[:180_000], encoding="utf-8")
    out = tmp_path / "run"
    treadle.train("moe-laptop", data=data, model=shape, tokenizer="bpe:512", batch_rows=8, steps=60, out=out)
    assert summary(out)["eval"]["bpb"] < 3.5
    assert logged(out, "router/idle")[60] == 0 and logged(out, "router/busiest")[60] < 1.5
