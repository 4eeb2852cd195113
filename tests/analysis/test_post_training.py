"""`plan` and `bench` of the recipes whose steps do more than train."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from treadle.storage import hub

from support import refused, run, summary, tiny_runs

MODELS = tiny_runs.JUDGE.parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("preparing"))


def planned(*words):
    return json.loads(run("plan", *words, "--json").out)


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())


def test_a_plan_of_rl_counts_the_completions_that_the_run_then_trains_on(folder, tmp_path):
    words = [*tiny_runs.words("rl", folder, steps=2), "--max-tokens", 12, "--out", tmp_path]
    plan = planned(*words)
    run("train", *words)
    assert plan["generation"] == {"completions_per_step": 8, "max_tokens": 12}
    assert plan["tokens"] == pytest.approx(summary(tmp_path)["tokens"], rel=0.1)


def test_even_without_data_a_plan_counts_a_reward_model_a_cache_and_a_snapshot(folder):
    words = ["rl", "--init", folder / "base", "--reward", tiny_runs.JUDGE, "--max-tokens", 36, "--updates", 2]
    memory = planned(*words, "--batch-rows", 2, "--precision", "fp32")["memory_bytes"]
    assert memory["reward models"] == stored_bytes(tiny_runs.JUDGE)
    assert memory["snapshot"] == 3 * stored_bytes(folder / "base")
    keys_and_values = 16 * (64 + 36) * 2 * 2 * 16 * 4  # completions, tokens, layers, both, their width, bytes
    assert keys_and_values < memory["generation"] < 1.3 * keys_and_values


def test_a_plan_needs_only_the_configuration_of_a_teacher_from_the_hub(tmp_path, monkeypatch):
    bare = shutil.copytree(MODELS / "teacher", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(hub, "_download", lambda name, weights: bare)
    words = ["distill", "--init", MODELS / "policy", "--data", MODELS / "chats.jsonl", "--teacher"]
    assert planned(*words, "some/teacher")["memory_bytes"]["frozen models"] == stored_bytes(MODELS / "teacher")
    assert "no weights" in refused("plan", *words, bare)


def test_a_benchmark_of_dpo_does_not_wait_for_the_reference_to_read_all_the_data(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    result = run("bench", *tiny_runs.words("dpo", folder, steps=2), "--warmup", 1, "--json")
    assert "Running the reference" not in result.err
    assert [step["loss"] for step in json.loads(result.out)["steps"]] == pytest.approx([0.6931] * 2, abs=1e-3)
