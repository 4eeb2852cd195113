"""Planning for the card that a user has, from a configuration alone."""

import json
import shutil

import pytest

from support import refused, run
from support.chat import write_decoder

MISTRAL_7B = {"model_type": "mistral", "vocab_size": 32768, "sliding_window": None, "max_position_embeddings": 32768}
QLORA = ("--adapter.rank", 16, "--quantize", "nf4")


@pytest.fixture
def mistral(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mistral").mkdir()
    (tmp_path / "mistral" / "config.json").write_text(json.dumps(MISTRAL_7B))
    return ("plan", "chat", "--init", "mistral", "--seq-len", 2048)


def planned(*words):
    return json.loads(run(*words, "--json").out)


def test_mistral_in_4_bits_plans_under_10_gb_on_a_12_gb_card(mistral):
    plan = planned(*mistral, *QLORA, "--devices", "1xRTX3060")
    assert plan["fits"] and plan["peak_memory_mb"] * 2**20 < 10e9
    groups = plan["optimizer_groups"]
    assert groups["adapter"]["parameters"] == 41_943_040  # as PEFT counts them
    assert plan["parameters"] - groups["adapter"]["parameters"] == 7_248_023_552
    packed = groups["frozen in 4 bits"]["parameters"] * 4.5 / 8
    assert packed < plan["memory_bytes"]["weights"] < packed + 2**30


@pytest.mark.parametrize(
    ("devices", "given", "wanted"),
    [
        ("1xRTX4090", "", "--adapter.rank 16"),
        ("1xRTX3060", "", "--adapter.rank 16 --quantize nf4"),
        ("1xRTX4090", "--adapter.rank 16 --batch-rows 32 --micro-rows 32", "--micro-rows 1"),
        ("1xRTX3060", "--adapter.rank 16 --quantize nf4 --seq-len 32768", "--seq-len 4096"),
        ("M2-Pro-16GB", "", "--precision bf16 --adapter.rank 16 --quantize nf4"),
    ],
)
def test_the_least_change_is_named_and_fits(mistral, devices, given, wanted):
    words = (*mistral, "--devices", devices, *given.split())
    plan = planned(*words)
    assert not plan["fits"] and " ".join(plan["least_change"]["flags"]) == wanted
    changed = planned(*words, *wanted.split())
    assert changed["fits"] and changed["peak_memory_mb"] == plan["least_change"]["peak_memory_mb"]


@pytest.mark.parametrize(
    ("typed", "name", "gibibytes"),
    [("GeForce RTX 4060 Ti 16GB", "RTX4060Ti-16GB", 15.6), ("t4", "T4", 14.6), ("M3-Max-64GB", "M3-MAX-64GB", 48)],
)
def test_names_are_read_as_people_write_them(typed, name, gibibytes):
    hardware = planned("plan", "dense-tiny", "--devices", typed)["hardware"]
    assert (hardware["name"], hardware["memory_mb"] / 1024) == (name, pytest.approx(gibibytes))


def test_what_a_device_cannot_do_is_refused():
    assert "M2-16GB" in refused("plan", "dense-tiny", "--devices", "M2")
    assert "no bf16" in refused("plan", "dense-tiny", "--devices", "T4", "--precision", "bf16")
    assert "--device mps" in run("plan", "dense-tiny", "--devices", "M2-16GB").out


def test_no_weights_are_downloaded(tmp_path, monkeypatch):
    import huggingface_hub

    published = write_decoder(tmp_path / "published")
    (published / "model.safetensors").rename(published / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00001.safetensors"}}
    (published / "model.safetensors.index.json").write_text(json.dumps(index))
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(name, allow_patterns, **_):
        for pattern in allow_patterns:
            for file in published.glob(pattern):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: snapshot / file)
    plan = planned("plan", "chat", "--init", "someone/only-planned", *QLORA, "--devices", "1xRTX3060")
    assert plan["fits"] and not list(snapshot.glob("*.safetensors"))


def test_train_still_needs_the_weights(mistral, tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    data = ("--data", "ids.jsonl", "--tokenizer", "bytes", "--holdout", 0)
    assert "needs a model folder with weights" in refused("train", *mistral[1:], *QLORA, *data)
