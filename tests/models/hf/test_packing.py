"""On an accelerator, transformers' attention-only decoders take the packed row in one pass."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from treadle.batch import Batch
from treadle.models.hf import packing
from treadle.models.hf.causal import HFCausalLM
from treadle.models.precision import StepCasts
from treadle.ops.kernels import Kernels
from treadle.parallel.blocks import compile_blocks

from support import relative_error
from support.accelerator import as_accelerator
from support.ops import packed

LENGTHS = [9, 2, 12]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}


def tiny(family):
    """A family without sliding windows must ignore these keys, as transformers does."""
    changes = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 2}
    if family in packing.EXPERT_FAMILIES:
        changes |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(0)
    return HFCausalLM(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **changes)), Path()).eval()


def packed_row():
    row = Batch.of_documents([list(range(3, 30))])
    positions = torch.cat([torch.arange(length) for length in [*LENGTHS, 4]])[None]
    documents = packed([LENGTHS])
    return replace(row, positions=positions, documents=torch.nn.functional.pad(documents, (0, 4), value=-1))


@pytest.mark.parametrize("family", packing.DENSE_FAMILIES + packing.EXPERT_FAMILIES)
def test_one_packed_pass_gives_the_logits_of_transformers_on_each_document(family):
    model, batch = tiny(family), packed_row()
    documents = batch.tokens[batch.real].split(LENGTHS)
    want = torch.cat([model.inner(input_ids=ids[None]).logits[0] for ids in documents]).detach()
    passes = []
    model.blocks()[0].register_forward_hook(lambda *_: passes.append(1))
    with as_accelerator(), torch.no_grad():
        hidden = model(batch).hidden[batch.real]
        assert len(passes) == 1
        assert relative_error(model.head().logits(hidden), want) < 1e-5
        # Its own passes, as for generating, still work afterwards.
        assert relative_error(model.inner(input_ids=documents[0][None]).logits[0], want[: LENGTHS[0]]) < 1e-5


def test_experts_balance_as_unpacked_and_compute_in_bf16(monkeypatch):
    model, batch = tiny("mixtral"), packed_row()
    model.balances_experts = True
    want = model(batch).penalty
    dtypes = set()
    grouped_mm = torch._grouped_mm
    monkeypatch.setattr(torch, "_grouped_mm", lambda a, b, **kw: dtypes.add(b.dtype) or grouped_mm(a, b, **kw))
    with as_accelerator():
        assert model(batch).penalty.item() == pytest.approx(want.item(), rel=1e-5)
        dtypes.clear()
        with StepCasts(model, torch.bfloat16).in_place(), torch.autocast("cpu", torch.bfloat16):
            model(batch)
    assert dtypes == {torch.bfloat16}


def test_all_layers_share_one_graph():
    model = tiny("phi3")
    with as_accelerator(backend="eager") as compiler, Kernels(compile=True).active():
        compile_blocks(model.blocks())
        model(packed_row())
    assert compiler.frame_count == 1
