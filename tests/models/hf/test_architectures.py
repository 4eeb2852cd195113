"""Every architecture that docs/hub-models.md lists, at a tiny size, against transformers and PEFT."""

import pytest
import torch
import transformers
from peft import PeftModel

import treadle

from support import job, logged
from support.chat import their_logprobs, tokenizer, write_dialogues

BASE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
HEADS = {"head_dim": 8}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
TOP_2 = {"num_experts_per_tok": 2}
ROUTED = TOP_2 | {"n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORTER = {"rope_theta": 1e4, "original_max_position_embeddings": 32}

ARCHITECTURES = {
    "cohere": {},
    "cohere2": SLIDING,
    "deepseek_v3": ROUTED
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "falcon_h1": HEADS | MAMBA | {"mamba_d_ssm": 64},
    "gemma2": HEADS | SLIDING | {"final_logit_softcapping": 2.0},
    "gemma3": HEADS | SLIDING,
    "gemma3_text": HEADS | SLIDING,
    "gemma4_text": HEADS
    | SLIDING
    | {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 322},
    "glm4_moe": HEADS | ROUTED,
    "gpt_neox": {},
    "gpt_oss": HEADS | SLIDING | TOP_2 | {"num_local_experts": 4},
    "granite": {"logits_scaling": 4.0},
    "granitemoehybrid": MAMBA
    | TOP_2
    | {"num_local_experts": 4, "shared_intermediate_size": 16, "layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "llama": {"rope_parameters": LLAMA3 | SHORTER},
    "mistral": {"sliding_window": 8},
    "mistral3": HEADS,
    "mixtral": TOP_2 | {"num_local_experts": 4},
    "olmo2": {},
    "olmo3": SLIDING,
    "olmoe": TOP_2 | {"num_experts": 4},
    "phi3": {},
    "qwen3": HEADS | {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORTER},
    "qwen3_5_text": HEADS | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_moe": HEADS | TOP_2 | {"num_experts": 4, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}
WITH_TOWER = {"gemma3": {"mm_tokens_per_image": 4}, "mistral3": {}}
IDS = list(range(20, 36))


def write_base(name, folder):
    words = tokenizer()
    config = (
        BASE | ARCHITECTURES[name] | {"vocab_size": words.size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    )
    auto_class = transformers.AutoModelForCausalLM
    if name in WITH_TOWER:
        config = {"text_config": config, "vision_config": dict(TOWER), **WITH_TOWER[name]}
        auto_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(name, **config))
    model.save_pretrained(folder)
    words.save(folder)
    return model.eval()


def reopened(model, folder):
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return opened


def loss_of_each_document_alone(model, batch):
    total = 0.0
    for number in range(batch.documents.max() + 1):
        own = batch.documents == number
        with torch.no_grad():
            logits = model(input_ids=batch.tokens[own][None], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, batch.targets[own], reduction="none") @ batch.weights[own]
    return float(total / batch.weights.sum())


def assert_close(got, wanted):
    torch.testing.assert_close(torch.as_tensor(got), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scoring_generating_training_lora_and_export_agree_with_transformers(name, tmp_path):
    reference = write_base(name, tmp_path / "base")
    before = their_logprobs(reference, IDS)
    loaded = treadle.load(tmp_path / "base")
    assert_close(loaded.logprobs(IDS), before)
    greedy = reference.generate(torch.tensor([IDS]), max_new_tokens=4, do_sample=False)[0, len(IDS) :]
    assert list(loaded.generate_ids(IDS, max_tokens=4, temperature=0)) == greedy.tolist()

    settings = {"init": tmp_path / "base", "data": write_dialogues(tmp_path, 2), "seq_len": 256, "holdout": 0}
    settings |= {"steps": 1, "sample_replies": 0, "optim.lr": 0.01}
    batch = job("chat", **settings).stream.rows(0, 0, 1)
    assert batch.documents.max() == 1
    treadle.train("chat", **settings, out=tmp_path / "full")
    assert logged(tmp_path / "full")[1] == pytest.approx(loss_of_each_document_alone(reference, batch), abs=2e-4)
    trained = their_logprobs(reopened(reference, tmp_path / "full" / "model"), IDS)
    assert_close(treadle.load(tmp_path / "full" / "checkpoints" / "step-1").logprobs(IDS), trained)
    assert (trained - before).abs().max() > 0.002

    treadle.train("chat", **settings, **{"adapter.rank": 2}, out=tmp_path / "lora")
    treadle.export(tmp_path / "lora", tmp_path / "merged")
    merged = their_logprobs(reopened(reference, tmp_path / "merged"), IDS)
    assert_close(treadle.load(tmp_path / "lora").logprobs(IDS), merged)
    assert_close(their_logprobs(PeftModel.from_pretrained(reference, tmp_path / "lora" / "model"), IDS), merged)
    assert (merged - before).abs().max() > 0.002
