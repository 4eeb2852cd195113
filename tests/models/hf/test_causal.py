"""Architectures that run through transformers, against transformers on one document at a time."""

import json

import pytest
import torch

import treadle
from treadle.errors import InputError
from treadle.ops.cpu import product
from treadle.step import Trainer

from support import job, refused, relative_error, run, summary, weights
from support.chat import their_logprobs, write_dialogues, write_foreign
from support.processors import pretend

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
ARCHITECTURES = {
    "gemma2": ATTENTION | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "granite": ATTENTION | {"logits_scaling": 4.0, "attention_dropout": 0.5},
    "mixtral": ATTENTION | {"num_local_experts": 4},  # its experts are fused in memory and apart on disk
    "mamba": SMALL | {"state_size": 4},
    "bloom": SMALL | {"n_head": 4},
}


def theirs(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fault_09_packed_training_equals_one_by_one_and_the_result_loads_and_generates(name, tmp_path):
    base, data = write_foreign(tmp_path / "base", name, **ARCHITECTURES[name]), write_dialogues(tmp_path, 8)
    settings = {"init": base, "data": data, "seq_len": 320, "holdout": 0, "steps": 1, "sample_replies": 0}
    trainer, reference = Trainer(job("chat", **settings)), theirs(base)
    batch, loss = trainer.job.stream.rows(0, 0, 1), trainer.backward(0).loss
    assert batch.documents.max() >= 1
    wanted = 0
    for own in (batch.documents == n for n in range(batch.documents.max() + 1)):
        losses = torch.nn.functional.cross_entropy(
            reference(batch.tokens[own][None], use_cache=False).logits[0], batch.targets[own], reduction="none"
        )
        wanted = wanted + losses @ batch.weights[own] / batch.weights.sum()
    wanted.backward()
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert relative_error(trainer.optimizer.gradients(), {n: p.grad for n, p in reference.named_parameters()}) < 1e-5

    treadle.train("chat", **settings, out=tmp_path / "run")
    assert relative_error(weights(tmp_path / "run"), weights(base)) > 1e-4
    exported, prompt = theirs(tmp_path / "run" / "model"), list(range(20, 32))
    for place in (tmp_path / "run", tmp_path / "run" / "checkpoints" / "step-1"):
        loaded = treadle.load(place)
        assert loaded.logprobs(prompt) == pytest.approx(their_logprobs(exported, prompt).tolist(), abs=1e-4)
    fed = []
    loaded.model.inner.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    greedy = list(loaded.generate_ids(prompt, max_tokens=12, temperature=0))
    assert greedy == exported.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
    assert fed[-len(greedy) - 1 :] == [len(prompt) - 1] + [1] * len(greedy)


def test_linear_layers_take_the_cpus_own_product_and_give_transformers_gradients(tmp_path, monkeypatch):
    pretend(monkeypatch, "amd")
    monkeypatch.setattr(product, "SMALL_WORK", 1)
    base = write_foreign(tmp_path / "base", "gemma2", **ARCHITECTURES["gemma2"] | {"attention_bias": True})
    ours, reference = treadle.load(base).model.inner.requires_grad_(), theirs(base)
    ids = torch.arange(20, 44)[None]
    multiplied = set()
    multiply = product._multiply

    def noting(library, a, b, *more):
        multiplied.update((a.data_ptr(), b.data_ptr()))
        return multiply(library, a, b, *more)

    monkeypatch.setattr(product, "_multiply", noting)
    gradients = []
    for model in (ours, reference):
        model(ids, labels=ids).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert relative_error(*gradients) < 1e-5
    assert {p.data_ptr() for p in ours.parameters() if p.ndim == 2} <= multiplied


def test_a_configuration_alone_starts_from_the_seed_as_transformers_would(tmp_path):
    base = write_foreign(tmp_path / "base", "gemma2", **ARCHITECTURES["gemma2"])
    drawn = weights(base)
    (base / "model.safetensors").unlink()
    trainers = (Trainer(job("chat", init=base, seed=seed, steps=1)) for seed in (0, 0, 1))
    first, again, other = (trainer.job.model.state_dict() for trainer in trainers)
    assert relative_error(again, first) == 0 and relative_error(other, first) > 1
    for name, tensor in drawn.items():
        assert first[name].std().item() == pytest.approx(tensor.std().item(), rel=0.2)


def test_a_missing_weight_and_a_head_that_cannot_be_followed_are_refused(tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file
    from transformers import BloomForCausalLM

    base, forward = write_foreign(tmp_path / "base", "bloom", **ARCHITECTURES["bloom"]), BloomForCausalLM.forward

    def squared(self, **inputs):
        output = forward(self, **inputs)
        output.logits = output.logits.square()
        return output

    monkeypatch.setattr(BloomForCausalLM, "forward", squared)
    with pytest.raises(InputError, match="more to its logits"):
        treadle.load(base).logprobs([5, 6])
    tensors = load_file(base / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if n != "transformer.ln_f.bias"}, base / "model.safetensors")
    assert "lacks weights transformer.ln_f.bias" in refused("sample", base)


OWN_CODE = """import pathlib
from transformers import BloomConfig, BloomForCausalLM
pathlib.Path({witness!r}).touch()
class OwnConfig(BloomConfig):
    model_type = "own"
class OwnModel(BloomForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, witness = write_foreign(tmp_path / "base", "bloom", **ARCHITECTURES["bloom"]), tmp_path / "ran"
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own"}
    flags = ("train", "chat", "--init", base, "--data", write_dialogues(tmp_path, 8), "--out", tmp_path / "run")
    (base / "config.json").write_text(json.dumps(config))
    assert "knows the model_type 'own'" in refused(*flags)
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (base / "config.json").write_text(json.dumps(config))
    (base / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    assert "--trust-remote-code" in refused(*flags) and not witness.exists()
    run(*flags, "--trust-remote-code", "--steps", 1, "--sample-replies", 1)
    assert witness.exists() and "stop_share" in summary(tmp_path / "run")["epilogue"]
    assert "--trust-remote-code" in refused("sample", tmp_path / "run")
