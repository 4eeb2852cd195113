"""Layers that are multiplied together must still do all that calling each of them would."""

import pytest
import torch
from torch.testing import assert_close

from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Attention
from treadle.models.parameters import Linear
from treadle.models.placing import place


def with_hook(layer, monkeypatch):
    layer.register_forward_hook(lambda _layer, _inputs, output: 2 * output)


def with_own_forward(layer, monkeypatch):
    layer.forward = lambda x: 2 * x @ layer.weight.T


def with_patched_class(layer, monkeypatch):
    monkeypatch.setattr(Linear, "forward", lambda self, x: 2 * x @ self.weight.T)


@pytest.mark.parametrize("double", [with_hook, with_own_forward, with_patched_class])
def test_a_changed_layer_is_called(double, monkeypatch):
    attention = Attention(DecoderSettings(hidden_size=8, num_attention_heads=2), layer=0)
    place(attention, {}, torch.device("cpu"))
    x = torch.linspace(-1, 1, 24).view(1, 3, 8)
    assert attention.can_join()
    double(attention.k_proj, monkeypatch)
    assert not attention.can_join()
    assert_close(attention.project(x)[1], 2 * x @ attention.k_proj.weight.T)
