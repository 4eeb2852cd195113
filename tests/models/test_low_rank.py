"""Attaching LoRA to one layer, against its formula."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from treadle.models.low_rank import attach_lora
from treadle.models.placing import place

LAYERS = {"linear": lambda: torch.nn.Linear(6, 10), "transposed": lambda: Conv1D(10, 6)}


@pytest.mark.parametrize("kind", LAYERS)
def test_lora_adds_its_product_and_renames_nothing(kind):
    torch.manual_seed(0)
    layer = LAYERS[kind]()
    x = torch.randn(3, 6)
    before = layer(x)
    lora = attach_lora(layer, "extra", rank=2, alpha=3)
    place(layer, {}, torch.device("cpu"))
    assert list(layer.state_dict()) == ["weight", "bias", "extra.lora_A.weight", "extra.lora_B.weight"]
    assert torch.equal(layer(x), before)

    twin = copy.deepcopy(layer)
    lora.lora_B.weight.data.normal_()
    assert_close(layer(x), before + 1.5 * x @ lora.lora_A.weight.T @ lora.lora_B.weight.T)
    assert torch.equal(twin(x), before)


def test_a_layer_with_lora_compiles_as_one_graph():
    block = torch.nn.Sequential(torch.nn.Linear(6, 10))
    lora = attach_lora(block[0], "extra", rank=2, alpha=3)
    place(block, {}, torch.device("cpu"))
    lora.lora_B.weight.data.normal_()
    x = torch.randn(3, 6)
    assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), block(x))
