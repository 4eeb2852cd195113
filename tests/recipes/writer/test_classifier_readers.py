"""A decoder becomes a classifier, and then gains a writer."""

import csv
import json
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import treadle

from support import assert_identical, chat, guide_data, refused, run, weights, write_jsonl
from support.writer import saved, tiny

CASES = {
    "tied": ("tied",),
    "untied": ("untied",),
    "lora": ("untied", "--adapter.rank", 2),
    "head with a bias": ("dense",),
    "qwen3_5": ("qwen3_5",),
}
WRITER = ("--seq-len", 256, "--batch-rows", 1, "--writer-rank", 2, "--steps", 2, "--optim.lr", 1e-2)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    guide_data.write(folder)
    chat.write_decoder(folder / "tied", tie_word_embeddings=True)
    chat.write_decoder(folder / "untied", tie_word_embeddings=False)
    dense = (
        "dense-tiny",
        "--data",
        folder / "story.txt",
        "--tokenizer",
        "bpe:300",
        "--seq-len",
        128,
        "--batch-rows",
        1,
    )
    run("train", *dense, "--steps", 1, "--eval-rows", 1, "--out", folder / "dense-run")
    (folder / "dense").symlink_to(folder / "dense-run" / "checkpoints" / "step-1")  # model/ has the bias folded in
    qwen = tiny("qwen3_5")
    qwen.config.tie_word_embeddings = True
    qwen.lm_head.weight = qwen.model.embed_tokens.weight
    saved(qwen, folder / "qwen3_5")
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:12]
    write_jsonl(folder / "few.jsonl", rows)
    fields = ({"context": row["text"], "prompt": " Topic:", "target": row["label"]} for row in rows)
    write_jsonl(folder / "fields.jsonl", fields)
    return folder


def classifier(home, out, base, *flags):
    data = ("--data", home / "labels.csv", "--steps", 3, "--seq-len", 128, "--batch-rows", 1)
    run("train", "classifier", "--init", home / base, *data, *flags, "--out", out)
    return out


def scores(model, data):
    return [json.loads(line) for line in run("score", model, "--data", data).out.splitlines()]


def assert_same_labels(got, want):
    assert [one["label"] for one in got] == [one["label"] for one in want]
    assert [one["probability"] for one in got] == pytest.approx([one["probability"] for one in want], abs=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_transformers_and_the_writer_give_the_classifiers_labels(case, home, tmp_path):
    reader = classifier(home, tmp_path / "reader", *CASES[case])
    want = scores(reader, home / "few.jsonl")
    assert len({one["probability"] for one in want}) > 1

    run("export", reader, "--out", tmp_path / "export")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    texts = [json.loads(line)["text"] for line in (home / "few.jsonl").read_text().splitlines()]
    inputs = AutoTokenizer.from_pretrained(tmp_path / "export")(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        best = model(inputs.input_ids, attention_mask=inputs.attention_mask).logits.softmax(-1).max(-1)
    names = [model.config.id2label[number] for number in best.indices.tolist()]
    theirs = [{"label": name, "probability": p} for name, p in zip(names, best.values.tolist(), strict=True)]
    assert_same_labels(theirs, want)

    data = ["--data", home / "fields.jsonl"]
    if case != "head with a bias":
        data += ["--base", home / CASES[case][0]]
    run("train", "writer", "--init", reader, *data, *WRITER, "--out", tmp_path / "writer")
    assert_same_labels(scores(tmp_path / "writer", home / "few.jsonl"), want)
    with_fields = scores(tmp_path / "writer", home / "fields.jsonl")
    assert_same_labels(with_fields, want)
    assert all(one["logprobs"] for one in with_fields)


def test_a_checkpoint_is_a_reader_that_outlives_its_run_and_one_pass_serves_both_jobs(home, tmp_path):
    reader = classifier(home, tmp_path / "reader", "untied", "--keep-steps", 2)
    checkpoint = reader / "checkpoints" / "step-2"
    text = "Order 7: the wool came late"
    want = treadle.load(checkpoint).classify([text])
    run("export", checkpoint, "--out", tmp_path / "kept")
    assert_identical(weights(tmp_path / "kept"), weights(checkpoint))
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "kept").score.weight.any()

    run("train", "writer", "--init", checkpoint, "--data", home / "fields.jsonl", *WRITER, "--out", tmp_path / "writer")
    shutil.rmtree(reader)
    assert (tmp_path / "writer" / "model" / "reader" / "model.safetensors").exists()
    loaded = treadle.load(tmp_path / "writer")
    passes = []
    loaded.model.reader.register_forward_hook(lambda *_: passes.append(1))
    reading = loaded.read(text)
    reading.write(" Topic:", max_tokens=3)
    assert_same_labels([reading.label()], want)
    assert len(passes) == 1


def test_a_stopped_classifier_resumes_and_misfits_are_refused(home, tmp_path):
    classifier(home, tmp_path / "whole", "untied")
    classifier(home, tmp_path / "parts", "untied", "--stop-after", 1)
    classifier(home, tmp_path / "parts", "untied")
    assert_identical(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert "is for encoders" in refused("plan", "classifier", "--init", home / "tied", "--token-dropout", 0.1)
    assert "is for a decoder" in refused("plan", "classifier", "--adapter.rank", 2)
    assert "Add --adapter.rank" in refused("plan", "classifier", "--init", home / "tied", "--adapter.alpha", 8)
