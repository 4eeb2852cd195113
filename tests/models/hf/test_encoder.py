"""transformers' encoders train in half precision, with their weights in fp32."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from treadle.batch import Batch
from treadle.models.hf.encoder import HFEncoder

from support import relative_error

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = [list(range(5, 20)), list(range(20, 34))]


@pytest.mark.parametrize("family", ["bert", "deberta", "deberta-v2"])
def test_logits_under_autocast_are_near_those_of_transformers_in_fp32(family, tmp_path):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, initializer_range=0.2, relative_attention=True)
    inner = AutoModelForSequenceClassification.from_config(config).eval()
    want = torch.cat([inner(input_ids=torch.tensor([ids])).logits for ids in TEXTS]).detach()
    model = HFEncoder(inner, tmp_path, trusted=False).eval()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(Batch.of_documents(TEXTS)).hidden[:, 0]
    logits.sum().backward()
    assert logits.dtype == torch.bfloat16 and relative_error(logits.detach(), want) < 0.05
    assert all(parameter.grad.isfinite().all() for parameter in model.blocks()[0].parameters())
