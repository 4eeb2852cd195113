"""Adapters as PEFT has them: what opens, what is refused, going on with one, and trained rows of the embedding."""

import json

import pytest
import torch

import treadle

from support import job, refused, run, summary, weights, write_jsonl
from support.chat import GPT2, LLAMA, their_logprobs, tokenizer, write_decoder, write_dialogues, write_foreign

IDS = [3, 20, 21, 4, 30, 3, 31, 4, 22]
GEMMA = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16, "head_dim": 8, "initializer_range": 0.2}
GEMMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
BASES = {
    "untied": write_decoder,
    "tied": lambda folder: write_decoder(folder, GPT2),
    "scaled embedding": lambda folder: write_foreign(folder, "gemma2", **GEMMA),
}


def theirs(base, adapter=None):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def write_adapter(folder, **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    model = get_peft_model(theirs(write_decoder(folder / "base")), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "trainable_tokens" in name:
            parameter.data.normal_(0, 0.3)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"


def assert_same(place, reference):
    assert treadle.load(place).logprobs(IDS) == pytest.approx(their_logprobs(reference, IDS).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("bias", "all"),
        ("use_dora", True),
        ("a_later_option", 3),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(key, value, tmp_path):
    file = write_adapter(tmp_path) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    assert f"it has {key} = {value!r}" in refused("export", file.parent, "--out", tmp_path / "merged")


def test_merging_takes_the_bases_tokenizer_and_stop_ids(tmp_path):
    adapter = write_adapter(tmp_path, trainable_token_indices=[3, 4])
    (tmp_path / "base" / "generation_config.json").write_text('{"eos_token_id": [2, 4]}')
    run("export", adapter, "--out", tmp_path / "merged")
    assert theirs(tmp_path / "merged").generation_config.eos_token_id == [2, 4]
    assert treadle.load(tmp_path / "merged").tokenizer.fingerprint == tokenizer().fingerprint
    assert_same(tmp_path / "merged", theirs(tmp_path / "base", adapter))


@pytest.mark.parametrize("stabilised", [False, True])
def test_an_adapter_is_trained_further_at_its_own_scale(stabilised, tmp_path):
    adapter = write_adapter(tmp_path, use_rslora=stabilised)
    flags = ("train", "chat", "--init", adapter, "--data", write_dialogues(tmp_path, 8), "--adapter.rank", 4)
    flags += ("--steps", 2, "--optim.lr", 1e-9, "--sample-replies", 0)
    assert "no other --adapter flag" in refused(*flags, "--adapter.alpha", 7, "--out", tmp_path / "refused")
    for name, alpha in (("inherited", ()), ("repeated", ("--adapter.alpha", 6))):
        run(*flags, *alpha, "--out", tmp_path / name, "--stop-after", 1)
        run(*flags, *alpha, "--out", tmp_path / name)
        assert_same(adapter, theirs(tmp_path / "base", tmp_path / name / "model"))


@pytest.mark.parametrize("kind", BASES)
def test_trained_rows_give_the_same_model_in_a_checkpoint_in_peft_and_merged(kind, tmp_path):
    base, out = BASES[kind](tmp_path / "base"), tmp_path / "run"
    flags = ("--adapter.rank", 2, "--adapter.tokens", 3, 4, "--steps", 3, "--sample-replies", 0)
    run("train", "chat", "--init", base, "--data", write_dialogues(tmp_path, 8), *flags, "--out", out)
    run("export", out, "--out", tmp_path / "merged")
    reference = theirs(base, out / "model")
    for place in (out, out / "checkpoints" / "step-3", tmp_path / "merged"):
        assert_same(place, reference)
    before, after = weights(base), weights(tmp_path / "merged")
    for name in before.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        assert (before[name] != after[name]).any(1).nonzero().flatten().tolist() == [3, 4]


def test_under_lora_a_model_learns_to_stop_at_a_marker_that_it_never_saw(tmp_path):
    words = tokenizer()
    words.backend.add_special_tokens([f"<|spare_{n}|>" for n in range(200)])
    base = write_decoder(tmp_path / "base", LLAMA, words, num_hidden_layers=1, hidden_size=48)
    data = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"Order {n}?", "answer": "Yes, tea."} for n in range(80)])
    assert job("chat", init=base, data=data, adapter={"rank": 8}).settings.adapter.tokens == ()

    model = theirs(base).requires_grad_(False)
    head = model.lm_head.weight.normal_(0, 0.4, generator=torch.Generator().manual_seed(0))
    head[[*range(3, 12), *range(322, words.size)]] = head[4].clone()
    model.save_pretrained(base)
    out = tmp_path / "run"
    result = run("train", "chat", "--init", base, "--data", data, "--adapter.rank", 8, "--steps", 60, "--out", out)
    assert "never learned <|im_start|> <|im_end|>," in result.err
    assert summary(out)["epilogue"]["stop_share"] >= 0.85
