"""The looped model: its formats, projection, cache and counts. Its numbers are in test_looped_golden.py."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle.batch import Batch
from treadle.models.cache import Cache
from treadle.models.looped.config import LoopedSettings
from treadle.models.looped.model import Looped
from treadle.models.parameters import specs
from treadle.run.finding import find_model
from treadle.step import Trainer

from support import TESTS, assert_identical, job, logged, refused, run, weights, write_ids

CASE = TESTS / "golden" / "looped" / "tiny"
SHORT = ("--seq-len", 16, "--batch-rows", 2, "--steps", 3, "--optim.lr", 0.01)


@pytest.fixture
def ids(tmp_path):
    return write_ids(tmp_path / "ids.jsonl", [40] * 10, vocab_size=50)


def variant(folder, tensors=None, **keys):
    """A model folder with the golden configuration, changed, and the given tensors."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads((CASE / "model/config.json").read_text()) | keys))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def logits(model, batch, cache=None):
    with torch.no_grad():
        return model.head().logits(model(batch, cache).hidden)


def assert_unit(tensors, by_columns):
    for name, matrix in tensors.items():
        if matrix.ndim == 2:
            lengths = matrix.detach().norm(dim=0 if name.split(".")[-2] in by_columns else 1)
            assert (lengths - 1).abs().max() < 1e-5, name


def test_three_naming_schemes_load_to_the_same_weights(tmp_path):
    saved = weights(CASE / "model")
    assert saved.keys() == load_file(CASE / "grads.safetensors").keys()
    assert_identical(weights(CASE / "model_released_names"), saved)
    assert_identical(weights(variant(tmp_path / "in_memory", saved)), saved)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("lm_head.logit_scale"), "lacks weights lm_head.logit_scale"),
        (lambda t: t.update({"backbone.norm_f.weight": torch.ones(32)}), "norm_f"),
        (lambda t: t.update({"backbone.layers.0.attn_alpha": torch.ones(32)}), "twice"),
    ],
)
def test_loading_is_strict(tmp_path, ids, change, words):
    tensors = weights(CASE / "model")
    change(tensors)
    assert words in refused("eval", variant(tmp_path / "model", tensors), "--data", ids)


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_bias": True},
        {"mlp_bias": True},
        {"attention_dropout": 0.1},
        {"tie_word_embeddings": True},
        {"hidden_act": "gelu"},
        {"attention_output_gate_logit_scale_init": 0.0},
        {"rope_parameters": {"full_attention": {"rope_type": "yarn", "rope_theta": 1e7}}},
        {"n_recurrent_loops": 0},
        {"n_input_layers": 4},
        {"layer_types": ["full_attention", "mlp"]},
        {"num_key_value_heads": 3},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_configuration_of_another_model_is_refused(tmp_path, ids, keys):
    message = refused("eval", variant(tmp_path / "model", **keys), "--data", ids)
    assert "config.json" in message and next(iter(keys)) in message


def test_size_of_the_released_configuration(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dory"}')
    model = find_model(tmp_path).model
    assert (model.parameter_count(), len(model.state_dict())) == (3_975_229_440, 507)


def test_fault_33_flops_follow_the_loop_count():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "head_dim": 12, "sliding_window": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Looped(LoopedSettings(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1, **sizes))
    layer = 2 * 32 * (48 + 24 + 24 + 48 + 48) + 2 * 3 * 32 * 48  # q, k, v, gate and o; the MLP
    key, head = 4 * (4 * 12 + 3), 2 * 32 * 50
    assert model.flops(16).nominal == head + 6 * (layer + 16 * key)
    assert model.flops(16, loops=3).nominal == head + 8 * (layer + 16 * key)
    assert model.flops(16, loops=3).attended == head + 8 * layer + (7 * 6.25 + 8.5) * key  # the last layer is full


@pytest.mark.parametrize("loops", [1, 2, 4])
def test_fault_32_cached_logits_equal_uncached(loops):
    model = treadle.load(CASE / "model").model
    tokens = torch.randint(50, (64,), generator=torch.Generator().manual_seed(0)).tolist()
    want, cache = logits(model, replace(Batch.of_documents([tokens]), loops=loops)), Cache()
    for stop in range(5, 65):
        start = cache.length
        new = replace(Batch.of_documents([tokens[start:stop]], start=start), loops=loops)
        torch.testing.assert_close(logits(model, new, cache), want[:, start:stop], atol=1e-4, rtol=0)


def test_projection_keeps_the_axes_that_it_finds(tmp_path, ids):
    tensors = weights(CASE / "model")
    by_rows = {name: t / t.norm(dim=1, keepdim=True) if t.ndim == 2 else t for name, t in tensors.items()}
    start = variant(tmp_path / "by_rows", {name: t.bfloat16() for name, t in by_rows.items()})
    said = run("train", "dense", "--init", start, "--data", ids, *SHORT, "--out", tmp_path / "run").err
    assert "8 matrices (down_proj, o_proj)" in said
    assert_unit(weights(tmp_path / "run"), by_columns=())
    checkpoint = tmp_path / "run/checkpoints/step-3"
    assert set(json.loads((checkpoint / "model/config.json").read_text())["projection_axes"].values()) == {1}
    again = job("dense", init=checkpoint, seq_len=16).model
    assert {spec.unit_axis for spec in specs(again).values()} == {1, None}


def test_a_matrix_of_no_unit_axis_opens_but_trains_only_when_told_how(tmp_path, ids):
    tensors, name = weights(CASE / "model"), "model.layers.2.mlp.up_proj.weight"
    tensors[name] *= 3
    start = variant(tmp_path / "auto", tensors)
    run("eval", start, "--data", ids)
    message = refused("train", "dense", "--init", start, "--data", ids, *SHORT, "--out", tmp_path / "run")
    assert name in message and "rows measure 3 to 3" in message
    for projection, length in (("off", 3), ("ngpt", 1)):
        start = variant(tmp_path / projection, tensors, projection=projection)
        trainer = Trainer(job("dense", init=start, seq_len=16, batch_rows=2))
        assert torch.equal(trainer.layout.tensors()[name], tensors[name])  # loading projects nothing
        trainer.step(0)
        assert (trainer.layout.tensors()[name].norm(dim=1) - length).abs().max() < 1e-3


@pytest.mark.slow
def test_pretraining_from_a_configuration_resumes_and_opens_in_transformers(tmp_path, ids):
    from transformers import AutoModelForCausalLM

    start = variant(tmp_path / "config", n_recurrent_loops=3, a_key_of_theirs=7)
    fresh = Trainer(job("dense", init=start, seq_len=16, batch_rows=2)).layout.tensors()
    assert_unit(fresh, by_columns=("o_proj", "down_proj"))
    for name, vector in fresh.items():
        assert vector.ndim == 2 or (vector == (1 if "suv" in name else 0.0177)).all()

    command = ("train", "dense", "--init", start, "--data", ids, *SHORT, "--log-every", 1, "--out")
    run(*command, tmp_path / "whole")
    run(*command, tmp_path / "broken", "--stop-after", 1)
    run(*command, tmp_path / "broken")
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert_unit(weights(tmp_path / "whole"), by_columns=("o_proj", "down_proj"))

    exported = tmp_path / "whole/model"
    released = load_file(CASE / "model_released_names/model.safetensors")
    assert load_file(exported / "model.safetensors").keys() == released.keys()
    theirs, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()) and theirs.config.a_key_of_theirs == 7
    batch = Batch.of_documents([list(range(4, 44))])
    want = theirs(batch.tokens).logits.log_softmax(-1)
    assert (logits(treadle.load(exported).model, batch).log_softmax(-1) - want).abs().max() < 1e-4

    shutil.rmtree(start)  # a run stands alone
    run("export", tmp_path / "whole", "--weights", "last", "--dtype", "bfloat16", "--out", tmp_path / "small")
    assert json.loads((tmp_path / "small/config.json").read_text())["dtype"] == "bfloat16"
