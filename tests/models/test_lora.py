"""LoRA, against PEFT."""

import json

import pytest
import torch

import treadle
from treadle.run.checkpoint_tensors import read_shards

from support import TESTS, assert_identical, refused, run, weights
from support.chat import GPT2, LLAMA, their_logprobs, tokenizer, write_decoder, write_dialogues, write_foreign

IDS = list(range(5, 45))
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
BASES = {
    "llama": write_decoder,
    "gpt2": lambda folder: write_decoder(folder, GPT2),
    "looped": lambda folder: min((TESTS / "golden" / "looped").glob("*/model")),
    "wrapped": lambda folder: write_foreign(folder, "gpt_neox", **SMALL),
    "wrapped-gpt2": lambda folder: write_foreign(
        folder, "gpt2", n_embd=32, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True
    ),
}


def flags(base, folder, out="run", rank=4):
    how = ("--steps", 3, "--optim.lr", 0.01, "--sample-replies", 0) + ("--adapter.rank", rank) * bool(rank)
    return ("train", "chat", "--init", base, "--data", write_dialogues(folder, 12), "--out", folder / out, *how)


def ours(model, ids=IDS):
    return torch.tensor(treadle.load(model).logprobs(ids))


def assert_all_agree(base, folder, ids=IDS):
    """The checkpoint's tensors, the saved adapter and the merged export, in treadle, PEFT and transformers."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    run("export", folder / "run", "--out", folder / "merged")
    live = ours(folder / "run" / "checkpoints" / "step-3", ids)
    assert (live - ours(base, ids)).abs().max() > 0.01
    for got in (
        ours(folder / "run", ids),
        ours(folder / "merged", ids),
        their_logprobs(AutoPeftModelForCausalLM.from_pretrained(folder / "run" / "model"), ids),
        their_logprobs(AutoModelForCausalLM.from_pretrained(folder / "merged"), ids),
    ):
        torch.testing.assert_close(got, live, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", BASES)
def test_an_adapter_means_the_same_to_peft_and_once_merged(family, tmp_path):
    base = BASES[family](tmp_path / "base")
    run(*flags(base, tmp_path))
    assert_all_agree(base, tmp_path)
    saved = read_shards(tmp_path / "run" / "checkpoints" / "step-3")
    assert all("lora_" in name for name in saved)
    assert all(read().any() for name, read in saved.items() if name.startswith("model/"))


def test_fault_30_merging_keeps_tied_and_enlarged_embeddings(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(write_decoder(tmp_path / "small", LLAMA, tie_word_embeddings=True))
    words = tokenizer(
        "{% for m in messages %}<role>{{ m.content }}<over>{% endfor %}{{ '<role>' * add_generation_prompt }}"
    )
    words.backend.add_special_tokens(["<role>", "<over>"])
    words.save(tmp_path / "base")
    assert "resize_token_embeddings" in refused(*flags(tmp_path / "small", tmp_path), "--tokenizer", tmp_path / "base")
    model.resize_token_embeddings(words.size, mean_resizing=False)
    model.save_pretrained(tmp_path / "base")
    run(*flags(tmp_path / "base", tmp_path))
    assert_all_agree(tmp_path / "base", tmp_path, [*IDS, words.size - 1, words.size - 2, 7])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert words.size - 1 in merged.generation_config.eos_token_id


@pytest.mark.parametrize(("config", "targets"), [(LLAMA, ["q_proj", "down_proj"]), (GPT2, ["c_attn"])])
def test_an_adapter_that_peft_wrote_opens(config, targets, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, use_rslora=True, fan_in_fan_out=config is GPT2
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(write_decoder(tmp_path / "base", config)), lora)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(ours(tmp_path / "adapter"), their_logprobs(model, IDS), atol=1e-4, rtol=0)
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    assert "use_dora" in refused("sample", tmp_path / "adapter", "--prompt", "1")


def test_an_adapter_resumes_chains_and_knows_its_base(tmp_path):
    base = write_decoder(tmp_path / "base", GPT2)
    run(*flags(base, tmp_path))
    run(*flags(base, tmp_path, "broken"), "--stop-after", 1)
    assert "treadle export" in refused(*flags(tmp_path / "broken", tmp_path, "other", rank=2))
    run(*flags(base, tmp_path, "broken"))
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "run"))
    for out, rank in (("further", 4), ("full", None)):
        run(*flags(tmp_path / "run", tmp_path, out, rank), "--optim.lr", 1e-9)
        torch.testing.assert_close(ours(tmp_path / out), ours(tmp_path / "run"), atol=1e-4, rtol=0)
        assert (tmp_path / out / "model" / "adapter_config.json").exists() == bool(rank)
    checkpoint = tmp_path / "full" / "checkpoints" / "step-3"
    assert "model folder with weights" in refused(*flags(checkpoint, tmp_path, "other"))
    write_decoder(base, GPT2, seed=1)
    assert "other weights" in refused("sample", tmp_path / "run")
