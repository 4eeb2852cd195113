import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

import treadle
from treadle.analysis.hardware import this_machine
from treadle.analysis.layouts import place
from treadle.step import Trainer

from support import job, logged, refused, run, story, summary, tiny_runs, write_ids
from support.forking import Processes

SNOWBALL = "moe-snowball --devices 64xH100 --layout.pipeline 8 --layout.expert 8 --layout.schedule dualpipe-v"
TINY = ("dense-tiny", "--steps", 6, "--batch-rows", 4)


def planned(*words):
    return json.loads(run("plan", *words, "--json").out)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "story.txt").write_text(story(100))
    return tmp_path / "story.txt"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_snowball_as_marin_ran_it(tmp_path):
    layers = (1, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 2, 2, 2, 1)
    plan = planned(*SNOWBALL.split(), "--layout.layers", *layers, "--layout.transport", "ring", "--mfu", 0.1945)
    assert (plan["parameters"], plan["active_parameters"]) == (67_078_876_160, 2_670_095_360)
    assert sum(group["parameters"] for group in plan["optimizer_groups"].values()) == plan["parameters"]
    assert plan["flops"] / plan["tokens"] == pytest.approx(3 * 6_803_619_840)
    assert plan["flops_attended"] / plan["tokens"] == pytest.approx(3 * 5_255_878_752.5)
    assert plan["budget"] == pytest.approx(1e21, rel=1e-4)
    assert plan["hours"] == pytest.approx(plan["tokens"] / 603_327 / 3600, rel=1e-3)
    assert (plan["microbatches"], plan["micro_rows"], plan["layers_per_stage"]) == (32, 1, list(layers))
    # Four layers of 32 tasks' tokens, to seven other ranks and back, in each pass, in bf16.
    passes = 2 if plan["recompute"] == "none" else 3
    assert plan["bytes_sent_by_axis"]["expert"] == 4 * 32 * 8192 * 7 * 2 * passes * 2560 * 2
    tensors = plan["tensors"]
    assert tensors["lm_head.weight"] == {"shape": [128256, 2560], "stages": [15], "split_over": []}
    assert tensors["model.layers.1.mlp.experts.up_proj.weight"]["split_over"] == ["expert"]
    origins = {key: plan["settings"][key]["from"] for key in ("layout.expert", "optim.lr", "seed")}
    assert origins == {"layout.expert": "user", "optim.lr": "heuristic", "seed": "default"}
    assert any("fitted on widths" in warning for warning in plan["warnings"])
    assert not any(tmp_path.iterdir())


def test_a_plan_says_what_train_then_does(tmp_path, data):
    flags = (*TINY, "--data", data, "--batch-schedule", 3, 6, "--ema", 0.9, "--log-every", 1, "--out", "run")
    plan = planned(*flags)
    assert not (tmp_path / "run").exists()
    run("train", *flags)
    keys = ("parameters", "active_parameters", "steps", "tokens", "flops", "budget")
    assert {key: plan[key] for key in keys} == pytest.approx({key: summary("run")[key] for key in keys})
    assert dict(plan["rate_curve"]) == logged("run", "lr")
    files = (tmp_path / "run/checkpoints/step-6").rglob("*.safetensors")
    assert plan["checkpoint_bytes"] == sum(tensor.nbytes for file in files for tensor in load_file(file).values())
    assert "train would refuse" in run("plan", *flags, "--seed", 5).out


@pytest.mark.parametrize(("recipe", "optimizer"), [("quick", "muon"), ("moe-laptop", "muonh"), ("dense-tiny", "adamw")])
def test_the_bytes_of_weights_and_state_are_exact(recipe, optimizer):
    built = job(recipe, steps=2, batch_rows=1, ema=0.9, optim={"name": optimizer})
    memory = place(built, this_machine(built.settings), built.settings).memory
    trainer = Trainer(built)
    trainer.backward(0)
    groups = {"weights": list(built.model.parameters()), "gradients": built.optimizer.gradients().values()}
    groups |= {"optimizer": built.optimizer.state().values(), "ema": trainer.ema.weights.values()}
    assert {use: memory[use] for use in groups} == {use: sum(t.nbytes for t in ts) for use, ts in groups.items()}


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [("quick", {"model.depth": 4}), ("moe-laptop", {}), ("dense-tiny", {"seq_len": 256, "model.hidden_size": 64})],
)
def test_activations_are_about_what_autograd_keeps(recipe, changes):
    built = job(recipe, steps=2, batch_rows=2, **changes)
    memory = place(built, this_machine(built.settings), built.settings).memory
    Trainer(built)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = built.model(built.stream.rows(0, 0, 2))  # noqa: F841  it keeps the tensors, so no address is reused
    weights = {p.untyped_storage().data_ptr() for p in built.model.parameters()}
    assert memory["activations"] == pytest.approx(sum(n for at, n in kept.items() if at not in weights), rel=0.25)


def against_a_dry_run():
    from support.dry_run import planned_over_tracked

    for recompute in ("none", "all"):
        assert 0.8 < planned_over_tracked(2048, 4, recompute) < 1.2


@pytest.mark.slow
def test_the_formula_agrees_with_a_dry_run_of_64_ranks():
    Processes(against_a_dry_run).succeed()


def test_a_looped_model_is_planned_as_it_trains(tmp_path):
    flags = (*tiny_runs.words("looped", tiny_runs.prepare(tmp_path)), "--out", "run")
    plan = planned(*flags)
    run("train", *flags)
    assert plan["fits"] and plan["memory_bytes"]["activations"] > 0
    assert (plan["parameters"], plan["steps"]) == (summary("run")["parameters"], summary("run")["steps"])


def test_the_fingerprint_leaves_out_layout_paths_and_logging():
    plain = planned(*TINY)["fingerprint"]
    assert planned(*TINY, "--ranks", 2, "--layout.shard", 2, "--out", "x", "--log-every", 3)["fingerprint"] == plain
    assert planned(*TINY, "--seed", 1)["fingerprint"] != plain


def test_layouts_that_fit_are_ranked_and_the_best_command_is_whole():
    model = ("dense", "--model.hidden-size", 8192, "--model.num-hidden-layers", 4)
    plan = planned(*model, "--devices", "2xa100-40GB", "--mfu=0.4")
    times = [layout["relative_time"] for layout in plan["layouts"]]
    assert plan["fits"] and times == sorted(times) and times[0] == 1
    # Four billion parameters take 16 bytes each, so no rank can hold them all.
    assert all(layout["flags"] and layout["peak_memory_mb"] < 39 * 1024 for layout in plan["layouts"])
    program, command, *words = shlex.split(plan["command"])
    assert (program, command, "--mfu=0.4" in words) == ("treadle", "train", False)
    assert planned(*words, "--devices", "2xA100-40GB")["memory_bytes"] == plan["memory_bytes"]
    text = run("plan", *model, "--devices", "1xL4", "--device-memory", 22).out
    assert "DOES NOT FIT" in text and "No layout fits" in text
    assert run("plan", "dense-tiny", "--devices", "16xH100").out.count("torchrun --nnodes 2 --nproc-per-node 8") == 1


def test_a_mixture_is_shown_by_stage_and_source(tmp_path, data):
    mixture = ("--mixture.weights", "a=3", "b=1", "--mixture.stages", "50%", "a=1", "b=1", "--mixture.block-rows", 4)
    text = run("plan", *TINY, "--data", f"a={data}", f"b={data}", *mixture, "--verbose").out
    assert "stages begin after step 0, 3" in text
    assert "3, then 2 sequences a block; 480 tokens" in text
    assert "model.embed_tokens.weight" in text and "optim.beta1" in text


def test_a_presets_tokenizer_is_not_downloaded(data, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    plan = planned("dense-small", "--data", data)
    assert plan["parameters"] == 77_031_552 and plan["data"] is None
    assert "The data was not read" in plan["warnings"][-1]
    assert not list(tmp_path.glob("hub/**/*.json"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("moe-laptop --devices 3xH100 --layout.expert 3", "does not divide"),
        ("dense-tiny --model.init zero-out --optim.name muonh --optim.weight-decay 0", "starts at zero"),
        ("quick --devices 0xH100", "64xH100"),
        ("quick --devices 8xTPU", "--device-memory"),
        ("quick --devices 8xH100 --minutes 1", "this machine"),
        ("quick --devices 8xH100 --ranks 4", "Leave out"),
        ("quick --device-memory 8", "no effect"),
    ],
)
def test_refusals(words, cause):
    assert cause in refused("plan", *words.split())


def test_the_time_and_the_cost_of_a_branch_leave_out_what_its_parent_has_trained(tmp_path):
    data = write_ids(tmp_path / "ids.jsonl", [400] * 4)
    settings = {"data": data, "steps": 4, "batch_rows": 2, "peak_flops": 1e9}
    treadle.train("dense-tiny", **settings, stop_after=3, out=tmp_path / "parent")
    whole = treadle.plan("dense-tiny", **settings)
    branch = {"from_": tmp_path / "parent", "peak_flops": 1e9, "out": tmp_path / "branch"}
    assert treadle.plan("dense-tiny", **branch)["hours"] == pytest.approx(whole["hours"] / 4)
    cost = treadle.sweep("dense-tiny", **branch, vary={"optim.lr": [0.1, 0.2]}, dry_run=True)
    assert (cost["tokens"], cost["flops"]) == (2 * 2 * 32, pytest.approx(2 * whole["flops"] / 4))
