"""The known-good first steps of post-training, and the kinds of model that each of its recipes must take."""

import json

import pytest
from safetensors.torch import load_file

from support import TESTS, relative_error
from support.chat import write_decoder, write_foreign

OTHER_MODELS = ["wrapped", "looped", "experts", "quantized"]
SETS = sorted(file.parent for file in (TESTS / "golden" / "post").glob("*/expected.json"))
each_set = pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)


def case_of(folder, name):
    return json.loads((folder / "expected.json").read_text())["cases"][name]


def assert_first_step(folder, name, trainer):
    """Its loss and its gradients. Returns the step's result."""
    case = case_of(folder, name)
    result = trainer.backward(0)
    assert result.loss == pytest.approx(case["loss"], rel=2e-5, abs=2e-5), name
    assert result.grad_norm == pytest.approx(case["grad_norm"], rel=2e-4), name
    gradients = trainer.optimizer.gradients()
    stored = load_file(folder / "grads.safetensors")
    wanted = {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{name}/")}
    assert wanted
    for key, want in wanted.items():
        got = gradients[key]
        assert relative_error(got.full_tensor() if hasattr(got, "full_tensor") else got, want) < 2e-4, (name, key)
    return result


def other_model(kind, folder):
    """The settings that start a run from one of OTHER_MODELS."""
    if kind == "wrapped":
        return {"init": write_foreign(folder / "bloom", "bloom", hidden_size=32, num_hidden_layers=2, n_head=4)}
    if kind == "looped":
        return {"init": TESTS / "golden" / "looped" / "tiny" / "model"}
    if kind == "experts":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        return {"init": write_foreign(folder / "moe", "mixtral", num_hidden_layers=1, num_local_experts=4, **sizes)}
    return {"init": write_decoder(folder / "base"), "adapter.rank": 2, "quantize": "nf4"}
