"""Each kind of decoder computes a group's prompt once, and gives what the whole documents would."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from treadle.batch import Batch
from treadle.data.repacking import repacked
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.hf.causal import HFCausalLM
from treadle.models.looped.config import LoopedSettings
from treadle.models.looped.model import Looped
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.model import Moe
from treadle.models.placing import place
from treadle.ops.kernels import Kernels
from treadle.ops.prefix import find_sharing
from treadle.ops.twins import slow_twins
from treadle.parallel.blocks import compile_blocks

from support import relative_error
from support.accelerator import as_accelerator

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SIZES |= {"sliding_window": 4, "initializer_range": 0.3}
DISTINCT = 9 + 3 * 3 + 7 + 2 * 4


def tiny(kind):
    if kind == "mixtral":
        config = AutoConfig.for_model(kind, **SIZES, num_hidden_layers=2, intermediate_size=8, num_local_experts=4)
        torch.manual_seed(0)
        model = HFCausalLM(AutoModelForCausalLM.from_config(config), Path())
        model.balances_experts = True
        return model
    if kind == "dense":
        model = Decoder(DecoderSettings(**SIZES, num_hidden_layers=2, positions="rotary"))
    elif kind == "looped":
        layers = {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0}
        model = Looped(LoopedSettings(**SIZES, **layers, intermediate_size=16))
    else:
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "gated_norm_rank": 4}
        routing = {"freeze_bias": True, "router_z_loss_weight": 0.1, "shared_expert_intermediate_size": 8}
        model = Moe(MoeModelSettings(**SIZES, **experts, **routing, num_hidden_layers=2, pko=True))
    place(model, {}, torch.device("cpu"))
    return model


def two_groups():
    """In three rows of 24 slots, so that one group lies in two of them."""
    documents = [[*range(1, 10), first, 11, 12] for first in (20, 21, 22)]
    documents += [[*range(30, 37), first, 11, 12, 13] for first in (20, 21)]
    return repacked([replace(Batch.of_documents(documents), begin_alike=True)], seq_len=24)


def results(model, batch):
    output = model(batch)
    hidden = output.hidden[batch.real]
    loss = (hidden * torch.linspace(-1, 1, hidden.numel()).view_as(hidden)).sum()
    found = {"hidden": hidden.detach(), **output.statistics}
    if output.penalty is not None:
        loss = loss + output.penalty
        found["penalty"] = output.penalty.detach()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return found | {"gradients": torch.cat([gradient.flatten() for gradient in gradients])}


@pytest.mark.parametrize("kind", ["dense", "looped", "moe", "mixtral"])
@pytest.mark.parametrize(("device", "tokens"), [(nullcontext, DISTINCT), (as_accelerator, 36)], ids=["cpu", "gpu"])
def test_a_prompt_runs_once_with_the_outputs_and_gradients_of_whole_documents(kind, device, tokens):
    model, batch = tiny(kind), two_groups()
    with slow_twins():
        want = results(model, batch)
    seen = []
    model.blocks()[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    with device():
        got = results(model, batch)
        assert seen == [(1, tokens)]
        assert results(model, batch.blank())["gradients"].count_nonzero() == 0
    assert got.keys() == want.keys()
    for name in want:
        assert relative_error(got[name], want[name]) < 1e-4, name


def test_an_accelerator_compiles_one_graph_for_batches_that_share_about_as_much():
    model, batch = tiny("dense"), two_groups()
    other = replace(batch, tokens=batch.tokens.clone())
    other.tokens[0, 8] = 39  # one prompt now parts from the others a token earlier
    assert len(find_sharing(other).distinct) == DISTINCT + 1
    with as_accelerator(backend="eager") as compiler, Kernels(compile=True).active():
        compile_blocks(model.blocks())
        model(batch)
        model(other)
        assert find_sharing(replace(batch, groups=None)) is None  # so `chat` keeps its one shape
    assert compiler.frame_count == 1
