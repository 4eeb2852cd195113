"""Model folders with a modelling file, opened by transformers in a process that cannot import treadle."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle.batch import Batch

from support import run, tiny_runs

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys
sys.modules["treadle"] = None  # importing it now fails
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification
from transformers import AutoTokenizer, pipeline

texts, masked = json.loads(sys.argv[1])
results = {}
classes = {
    "moe": AutoModelForCausalLM,
    "offset_keys": AutoModelForCausalLM,
    "encoder": AutoModelForMaskedLM,
    "classifier": AutoModelForSequenceClassification,
}
for name, auto_class in classes.items():
    folder = f"{name}/model"
    model, loading = auto_class.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(loading.values()), loading
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    result = results[name] = {**inputs, "logprobs": model(**inputs).logits.detach().log_softmax(-1)}
    if name == "encoder":
        guesses = pipeline("fill-mask", model=model, tokenizer=tokenizer, top_k=50)(masked)
        ordinary = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
        result["filled"] = next(guess["token_str"] for guess in guesses if guess["token"] in ordinary)
    elif name == "classifier":
        result["labels"] = pipeline("text-classification", model=model, tokenizer=tokenizer)(texts)
    else:
        result["written"] = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, -12:]
        half = auto_class.from_pretrained(folder, trust_remote_code=True, dtype=torch.bfloat16)
        assert half(**inputs).logits.isfinite().all()
        assert half.model.layers[0].mlp.router.bias.dtype == torch.float32
        model.save_pretrained(f"{name}/saved")
torch.save(results, "results.pt")
"""
TEXTS = ["The weaver mends the red wool by the river. A miller counts seven sacks at dawn", "Her brother"]
MASKED = "The old dog[MASK] the red wool"
RUNS = {
    "moe": ["moe"],
    "offset_keys": ["moe", "--model.pko", "--model.long-rope", "--model.shared-expert-intermediate-size", 0],
    "encoder": ["encoder", "--window.start", 4, "--window.end", 4, "--window.step", 1, "--model.num-hidden-layers", 8],
    "classifier": ["classifier"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_runs.prepare(tmp_path_factory.mktemp("portable"))
    generator = torch.Generator().manual_seed(0)
    for name, (recipe, *flags) in RUNS.items():
        run("train", *tiny_runs.words(recipe, folder, steps=2), *flags, "--out", folder / name)
        # Gates and output matrices start at zero, which would hide the parts before them.
        file = folder / name / "model" / "model.safetensors"
        tensors = {key: x + 0.1 * torch.randn(x.shape, generator=generator) for key, x in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    command = [sys.executable, "-c", PROGRAM, json.dumps([TEXTS, MASKED])]
    environment = os.environ | {"HF_MODULES_CACHE": str(folder / "modules")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("name", RUNS)
def test_log_probabilities_agree_under_padding(folder, theirs, name):
    model = treadle.load(folder / name).model
    result = theirs[name]
    for ids, real, got in zip(result["input_ids"], result["attention_mask"].bool(), result["logprobs"], strict=True):
        with torch.no_grad():
            want = model.head().logits(model(Batch.of_documents([ids[real].tolist()])).hidden[0]).log_softmax(-1)
        if name == "classifier":
            torch.testing.assert_close(got, want[0], atol=1e-4, rtol=0)
        else:
            torch.testing.assert_close(got[real], want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["moe", "offset_keys"])
def test_generation_with_a_cache_agrees_and_a_copy_saved_by_transformers_opens(folder, theirs, name):
    model = treadle.load(folder / name / "saved").model
    result = theirs[name]
    for ids, real, written in zip(result["input_ids"], result["attention_mask"].bool(), result["written"], strict=True):
        whole = Batch.of_documents([ids[real].tolist() + written.tolist()])
        with torch.no_grad():
            likeliest = model.head().logits(model(whole).hidden[0]).argmax(-1)
        assert likeliest[-13:-1].tolist() == written.tolist()


def test_pipelines_fill_masks_and_give_labels(folder, theirs):
    assert treadle.load(folder / "encoder").generate(MASKED) == MASKED.replace("[MASK]", theirs["encoder"]["filled"])
    ours = treadle.load(folder / "classifier").classify(TEXTS)
    assert [one["label"] for one in ours] == [one["label"] for one in theirs["classifier"]["labels"]]
