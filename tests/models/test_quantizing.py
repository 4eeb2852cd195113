"""A base in 4 bits, against transformers, bitsandbytes and PEFT."""

import json
import re

import pytest
import torch

import treadle
from treadle.models.placing import place
from treadle.models.quantizing import quantize
from treadle.run.finding import find_model
from treadle.run.probing import PROBE

from support import TESTS, assert_identical, job, logged, refused, run, summary, weights, write_ids
from support.chat import GPT2, their_logprobs, tokenizer, write_decoder, write_dialogues, write_foreign

IDS = list(range(5, 45))
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
SMALL |= {"initializer_range": 0.1}
BASES = {
    "llama": lambda folder: write_decoder(folder, **SMALL),
    "gpt2": lambda folder: write_decoder(folder, GPT2, n_embd=64),
    "wrapped": lambda folder: write_foreign(folder, "gpt_neox", **SMALL),
    "wrapped-gpt2": lambda folder: write_foreign(
        folder, "gpt2", n_embd=64, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True, initializer_range=0.1
    ),
}


def flags(base, folder, out="run"):
    how = ("--steps", 3, "--optim.lr", 0.01, "--sample-replies", 0, "--adapter.rank", 4)
    return ("train", "chat", "--init", base, "--data", write_dialogues(folder, 12), "--out", folder / out, *how)


def ours(model, **options):
    return torch.tensor(treadle.load(model, **options).logprobs(IDS))


def theirs(folder, **options):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **options})
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for module in model.modules():  # some CPUs would otherwise take a kernel that rounds to bf16
        module.support_avx512bf16_for_cpu = False
    return model


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=BASES)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    base = BASES[request.param](folder / "base")
    run(*flags(base, folder), "--quantize", "nf4")
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return BASES["llama"](tmp_path_factory.mktemp("llama") / "base")


def test_the_base_and_the_adapter_agree_with_bitsandbytes_and_peft(trained):
    from peft import PeftModel

    base = theirs(trained / "base")
    in_4_bits = their_logprobs(base, IDS)
    assert_close(ours(trained / "base", quantize="nf4"), in_4_bits)
    assert (ours(trained / "base") - in_4_bits).abs().max() > 0.01

    adapted = their_logprobs(PeftModel.from_pretrained(base, trained / "run" / "model"), IDS)
    assert (adapted - in_4_bits).abs().max() > 0.01
    assert_close(ours(trained / "run"), adapted)
    assert_close(ours(trained / "run" / "checkpoints" / "step-3"), adapted)


def test_the_first_loss_and_the_gradients_agree_with_peft(trained):
    from peft import PeftModel

    first = job(trained / "run" / "config.toml").stream.rows(0, 0, 1)

    def their_loss(model):
        total = 0
        for document in first.documents[first.real].unique():
            slots = first.documents == document
            logits = model(input_ids=first.tokens[slots][None]).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, first.targets[slots].clamp(min=0), reduction="none")
            total = total + (losses * first.weights[slots]).sum()
        return total / first.weights.sum()

    base = theirs(trained / "base")
    assert logged(trained / "run")[1] == pytest.approx(their_loss(base).item(), abs=1e-5)

    adapted = PeftModel.from_pretrained(base, trained / "run" / "model", is_trainable=True).eval()
    their_loss(adapted).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in adapted.parameters() if p.requires_grad])
    run(*flags(trained / "run", trained, "further"), "--stop-after", 1)  # which stays in 4 bits
    assert logged(trained / "further", "grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)


def test_an_export_merges_into_the_unquantized_base_and_says_how_far_that_moves_it(trained):
    from peft import AutoPeftModelForCausalLM, PeftModel

    said = run("export", trained / "run", "--out", trained / "merged").err
    unquantized = AutoPeftModelForCausalLM.from_pretrained(trained / "run" / "model")
    assert_close(ours(trained / "merged"), their_logprobs(unquantized, IDS))
    assert_close(ours(trained / "run", quantize="off"), their_logprobs(unquantized, IDS))

    ids = torch.tensor([tokenizer().encode(PROBE)[:32]])
    before = PeftModel.from_pretrained(theirs(trained / "base"), trained / "run" / "model")(ids).logits.log_softmax(-1)
    moved = (before.exp() * (unquantized(ids).logits.log_softmax(-1) - before).abs()).sum(-1).mean()
    assert float(re.search(r"by (\S+) on average", said)[1]) == pytest.approx(moved.item(), rel=0.06)


def test_eval_repeats_the_runs_figure(trained):
    loss = json.loads(run("eval", trained / "run", "--json").out)["loss"]
    assert loss == pytest.approx(summary(trained / "run")["eval"]["loss"], abs=1e-6)


def test_a_base_that_was_published_in_4_bits_opens(trained):
    published = trained / "published"
    skipped = ["lm_head", "embed_out", "model.layers.1.mlp"]
    model = theirs(trained / "base", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped)
    model.save_pretrained(published)
    tokenizer().save(published)
    assert_close(ours(published), their_logprobs(model, IDS))

    assert "in 4 bits" not in run("export", published, "--out", trained / "dense").err
    assert "quantization_config" not in json.loads((trained / "dense" / "config.json").read_text())
    run(*flags(published, trained, "on-published"))
    loaded = treadle.load(trained / "on-published")
    assert loaded.model.quantized_layers == find_model(published).model.quantized_layers != ()


def test_a_base_that_was_published_in_fp4_is_dequantized(llama, tmp_path):
    model = theirs(llama, bnb_4bit_quant_type="fp4")
    model.save_pretrained(tmp_path)
    assert_close(ours(tmp_path), their_logprobs(model, IDS))


def test_a_stopped_run_goes_on_in_4_bits(llama, tmp_path):
    run(*flags(llama, tmp_path, "whole"), "--quantize", "nf4")
    run(*flags(llama, tmp_path), "--quantize", "nf4", "--stop-after", 1)
    assert "quantize" in refused(*flags(llama, tmp_path), "--quantize", "off")
    run(*flags(llama, tmp_path))
    assert_identical(weights(tmp_path / "run"), weights(tmp_path / "whole"))


def test_matrices_take_four_and_a_half_bits_and_count_as_before(llama):
    files = find_model(llama)
    counts = (files.model.parameter_count(), files.model.activation_size())
    quantize(files.model, "nf4")
    place(files.model, files.weights, torch.device("cpu"))
    assert files.model.model.layers[0].mlp.up_proj.weight.nbytes == 64 * 128 * 4.5 / 8
    assert (files.model.parameter_count(), files.model.activation_size()) == counts


def test_a_size_that_is_no_multiple_of_the_block(tmp_path):
    base = write_decoder(tmp_path / "base", hidden_size=24, intermediate_size=50, head_dim=6)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    rounded = treadle.load(base)
    for name, matrix in rounded.model.named_parameters():
        if name.endswith("_proj.weight"):
            padded = torch.nn.functional.pad(matrix.detach().flatten(), (0, -matrix.numel() % 64))
            values = dequantize_4bit(*quantize_4bit(padded, quant_type="nf4")).flatten()
            matrix.data = values[: matrix.numel()].view_as(matrix)
    assert_close(ours(base, quantize="nf4"), torch.tensor(rounded.logprobs(IDS)))


def test_a_looped_model_trains_in_4_bits(tmp_path):
    looped = min((TESTS / "golden" / "looped").glob("*/model"))
    data = write_ids(tmp_path / "ids.jsonl", [12] * 30, vocab_size=50)
    run(*flags(looped, tmp_path), "--quantize", "nf4", "--data", data)
    assert summary(tmp_path / "run")["eval"]["loss"] != summary(tmp_path / "run")["first_eval"]["loss"]
    assert treadle.load(tmp_path / "run").model.quantized_layers


def test_check_passes(llama, tmp_path):
    run("check", *flags(llama, tmp_path)[1:], "--quantize", "nf4")


def test_4_bits_need_an_adapter(llama, tmp_path):
    assert "--adapter.rank" in refused(*flags(llama, tmp_path)[:-2], "--quantize", "nf4")
