"""The native decoder against transformers, in both directions, and the import of .pt checkpoints."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import treadle
from treadle.batch import Batch
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.decoder import formats as decoder_formats
from treadle.models.decoder.model import Decoder
from treadle.models.folder import ModelFiles, write_model
from treadle.models.placing import place
from treadle.models.weights import lazy_state_dict
from treadle.objectives.tokens import TokenObjective

from support import job, refused, relative_error, run, story, weights, write_ids, write_jsonl

LENGTH = 48
SHAPE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SHAPE |= {"max_position_embeddings": LENGTH, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"intermediate_size": 40, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "gpt2": {},
    "gpt2-untied": {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"},
    "llama": GROUPED,
    "llama-tied": GROUPED | {"tie_word_embeddings": True, "num_key_value_heads": 1, "head_dim": 16},
    "llama-biases": GROUPED | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "llama-3": GROUPED | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": GROUPED | {"sliding_window": 5},
    "mistral-full": GROUPED | {"sliding_window": None, "rms_norm_eps": 0.01},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen2-windows": GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 16},
    "qwen3-windows": GROUPED
    | {"head_dim": 8, "attention_bias": True, "use_sliding_window": True, "sliding_window": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
}
TEXT = "Zoë's café  mends 1234 looms.\n\n  日本語 🙂 e\u0301\tend "


def perturb(model):
    """Fresh gains are 1 and biases 0, which would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def reference(name, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.partition("-")[0], **SHAPE | FAMILIES[name])
    model = perturb(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def ids(length=LENGTH):
    return torch.randint(256, (2, length), generator=torch.Generator().manual_seed(1))


def log_probabilities(model, tokens):
    if isinstance(model, Decoder):
        return model.head().logits(model(Batch.of_documents(tokens.tolist())).hidden).log_softmax(-1)
    return model(tokens).logits.log_softmax(-1)


def assert_agree(ours, theirs, length=LENGTH):
    assert (log_probabilities(ours, ids(length)) - log_probabilities(theirs, ids(length))).abs().max() < 1e-4


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("name", FAMILIES)
def test_log_probabilities_gradients_and_greedy_samples_agree(name, tmp_path):
    theirs, loaded = reference(name, tmp_path), treadle.load(tmp_path)
    ours, batch = loaded.model, Batch.of_documents(ids().tolist())
    assert isinstance(ours, Decoder)
    assert_agree(ours, theirs)

    theirs(ids(), labels=ids()).loss.backward()
    (TokenObjective().terms(ours, batch, ours(batch))["cross_entropy"] / batch.weights.sum()).backward()
    gradients = lazy_state_dict({key: parameter.grad for key, parameter in theirs.named_parameters()})
    wanted = decoder_formats.from_transformers(theirs.config.model_type, ours.config, gradients)
    for key, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, wanted[key](), rtol=1e-4, atol=1e-5, msg=key)

    greedy = theirs.generate(ids(9)[:1], max_new_tokens=20, do_sample=False)[0, 9:].tolist()
    for cache in (True, False):
        assert list(loaded.generate_ids(ids(9)[0].tolist(), max_tokens=20, temperature=0, cache=cache)) == greedy


@pytest.fixture(scope="module")
def learned():
    return Tokenizer.learn([story(), TEXT * 9], 320)


@pytest.mark.parametrize("name", FAMILIES)
def test_fault_29_an_export_has_the_same_logits_ids_and_stop_token(name, learned, tmp_path):
    theirs = reference(name, tmp_path / "in")
    learned.save(tmp_path / "tokenizer")
    said = run("export", tmp_path / "in", "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "out").err
    if name == "qwen2-windows":  # as a Qwen2 it would be tokenized otherwise, and a Llama has no windows
        assert "only treadle can load" in said
        return
    again, tokenizer = opened(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert_agree(again, theirs)
    assert tokenizer(TEXT).input_ids == learned.encode(TEXT)
    assert tokenizer.decode(learned.encode(TEXT)) == TEXT
    assert tokenizer.eos_token_id == again.generation_config.eos_token_id == learned.eos_id


def test_fault_29_a_tokenizer_that_names_gpt2s_class_keeps_its_own_splitting(tmp_path):
    backend, splitters = Tokenizer.learn([TEXT * 9], 320).backend, tokenizers.pre_tokenizers
    backend.pre_tokenizer = splitters.Sequence([splitters.Digits(individual_digits=True), backend.pre_tokenizer])
    ours = Tokenizer(backend, {"tokenizer_class": "GPT2Tokenizer"}, "digits")
    ours.save(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == ours.encode(TEXT)


def test_fault_29_the_dense_model_folds_into_gpt2(tmp_path):
    model = job("dense-tiny").model
    place(model, {}, torch.device("cpu"))
    write_model(
        tmp_path / "model", ModelFiles(perturb(model), lazy_state_dict(model.state_dict()), Tokenizer.of_bytes({}))
    )
    theirs = opened(tmp_path / "model")
    assert type(theirs).__name__ == "GPT2LMHeadModel"
    assert (theirs.config.activation_function, theirs.config.resid_pdrop, theirs.dtype) == ("relu", 0, torch.float32)
    ours = model.head().logits(model(Batch.of_documents(ids(32).tolist())).hidden)
    assert (theirs(ids(32)).logits - ours).abs().max() < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(TEXT).input_ids == list(TEXT.encode())


@pytest.mark.slow
def test_fault_29_a_trained_run_opens_in_a_process_without_treadle(tmp_path):
    (tmp_path / "story.txt").write_text(story())
    treadle.train("quick", data=tmp_path / "story.txt", out=tmp_path / "run", steps=10)
    loaded = treadle.load(tmp_path / "run", weights="last")
    tokens = loaded.tokenizer.encode(story(seed=1))[: loaded.model.context_length]
    program = (
        "import sys, torch; from transformers import AutoModelForCausalLM as M, AutoTokenizer as T; "
        "ids = T.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors='pt').input_ids; "
        "logits = M.from_pretrained(sys.argv[1])(ids).logits[0]; "
        "print(logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist())"
    )
    words = [sys.executable, "-c", program, tmp_path / "run/model", loaded.tokenizer.decode(tokens)]
    assert json.loads(subprocess.check_output(words)) == pytest.approx(loaded.logprobs(tokens), abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"qk_norm": True},
        {"sliding_window": 4},
        {"num_key_value_heads": 2},
        {"positions": "rotary", "norm": "rms", "gated_mlp": True},
    ],
)
def test_fault_29_what_transformers_cannot_express_is_not_passed_off_as_one_of_its_models(changes, tmp_path, capsys):
    model = Decoder(replace(job("dense-tiny").model.config, **changes))
    place(model, {}, torch.device("cpu"))
    write_model(tmp_path / "model", ModelFiles(perturb(model), lazy_state_dict(model.state_dict())))
    assert "only treadle can load" in capsys.readouterr().err
    with pytest.raises(ValueError, match="treadle_decoder"):
        opened(tmp_path / "model")
    assert_agree(treadle.load(tmp_path / "model").model, model, 32)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("llama", {"hidden_act": "mish"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
    ],
)
def test_a_config_field_that_the_decoder_lacks_is_not_ignored(name, changes, tmp_path, capsys):
    plain = reference(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(decoder_formats.Unsupported):
        decoder_formats.read_config(json.loads((tmp_path / "config.json").read_text()))
    got = torch.tensor(treadle.load(tmp_path).logprobs(ids()[0].tolist()))
    assert "runs through transformers" in capsys.readouterr().err
    with_it, without = (log_probabilities(m, ids())[0].gather(1, ids()[0, 1:, None]) for m in (opened(tmp_path), plain))
    assert (got - with_it[:, 0]).abs().max() < 1e-4 < (got - without[:, 0]).abs().max()


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": "many"},
        {"layer_types": ["full_attention"]},
        {"rope_scaling": "llama3"},
        {"max_window_layers": []},
        {"num_key_value_heads": 3},
    ],
)
def test_a_malformed_config_is_refused_by_key(changes, tmp_path):
    reference("qwen2-windows", tmp_path)
    edit_config(tmp_path, **changes)
    assert next(iter(changes)) in refused("sample", tmp_path, "--prompt", "1")


def test_a_tied_pair_may_be_stored_under_either_name_but_must_agree(tmp_path):
    theirs, file = reference("llama-tied", tmp_path), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {"lm_head.weight": embedding}, file)
    assert_agree(treadle.load(tmp_path).model, theirs)
    save_file(tensors | {"lm_head.weight": embedding, "model.embed_tokens.weight": 2 * embedding}, file)
    assert "tie_word_embeddings" in refused("sample", tmp_path, "--prompt", "1")


def test_fault_31_a_missing_extra_or_misshapen_weight_is_named(tmp_path):
    reference("llama", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    faulty = {
        "model.norm.weight": {name: t for name, t in tensors.items() if name != "model.norm.weight"},
        "model.norm.bias": tensors | {"model.norm.bias": torch.zeros(32)},
        "lm_head.weight": tensors | {"lm_head.weight": torch.zeros(3, 32)},
    }
    for name, stored in faulty.items():
        save_file(stored, tmp_path / "model.safetensors")
        assert name in refused("sample", tmp_path, "--prompt", "1")


def test_a_long_text_is_scored_in_windows_and_sampling_sees_the_last_tokens(tmp_path):
    theirs, loaded, tokens = reference("gpt2", tmp_path), treadle.load(tmp_path), ids(130)[0]
    scores = loaded.logprobs(tokens.tolist())
    assert len(scores) == 129
    for target, start in ((48, 0), (49, 24), (72, 24), (73, 48), (129, 96)):
        wanted = log_probabilities(theirs, tokens[None, start:target])[0, -1, tokens[target]]
        assert scores[target - 1] == pytest.approx(wanted.item(), abs=1e-4)
    drawn = list(loaded.generate_ids(tokens[:45].tolist(), max_tokens=9, temperature=0))
    seen = torch.tensor([(tokens[:45].tolist() + drawn[:-1])[-LENGTH:]])
    assert drawn[-1] == log_probabilities(theirs, seen)[0, -1].argmax()


@pytest.mark.slow
def test_gpt2_scores_real_text_as_transformers_does(hub, tmp_path):
    from pydoc_data.topics import topics

    folder, text = hub("openai-community/gpt2"), topics["assert"][:600]
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text}])
    scores = json.loads(run("score", "openai-community/gpt2", "--data", data).out)["logprobs"]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        wanted = log_probabilities(transformers.AutoModelForCausalLM.from_pretrained(folder), tokens)
    assert scores == pytest.approx(wanted[0].gather(1, tokens[0, 1:, None])[:, 0].tolist(), abs=1e-3)


def per_head_checkpoint():
    shapes = {"token_embed": (256, 32), "position_embed": (32, 32)}
    with_bias = {"layer_norm": (32,), "lm_head": (256, 32)}
    for block in ("attn_blocks.0", "attn_blocks.1"):
        shapes |= {f"{block}.attn.heads.{h}.{part}": (8, 32) for h in range(4) for part in ("query", "key", "value")}
        parts = {"ln1": (32,), "ln2": (32,), "attn.proj": (32, 32), "mlp.hidden": (128, 32), "mlp.proj": (32, 128)}
        with_bias |= {f"{block}.{part}": shape for part, shape in parts.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": 0.3 * torch.randn(shape) for name, shape in (shapes | with_bias).items()}
    tensors |= {f"{name}.bias": 0.3 * torch.randn(shape[0]) for name, shape in with_bias.items()}
    return tensors | {"pos_idxs": torch.arange(32), "attn_blocks.0.attn.heads.0.tril": torch.ones(32, 32).tril()}


def per_head_logits(w, tokens):
    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, (32,), w[f"{name}.weight"], w[f"{name}.bias"])

    h = w["token_embed.weight"][tokens] + w["position_embed.weight"]
    for block in ("attn_blocks.0", "attn_blocks.1"):
        x, heads = norm(f"{block}.ln1", h), []
        for head in range(4):
            q, k, v = (linear(f"{block}.attn.heads.{head}.{part}", x) for part in ("query", "key", "value"))
            heads.append((q @ k.mT / math.sqrt(8) + torch.full((32, 32), -math.inf).triu(1)).softmax(-1) @ v)
        h = h + linear(f"{block}.attn.proj", torch.cat(heads, -1))
        h = h + linear(f"{block}.mlp.proj", linear(f"{block}.mlp.hidden", norm(f"{block}.ln2", h)).relu())
    return linear("lm_head", norm("layer_norm", h))


def save_pt(path, tensors, **more):
    shape = {"vocab_size": 256, "context_length": 32, "n_embed": 32, "n_head": 4, "n_blocks": 2}
    torch.save(
        {"model_state_dict": tensors, "cfg": shape, "step": 3, "pytorch_version": torch.__version__} | more, path
    )
    return path


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_fault_31_a_per_head_checkpoint_imports_with_any_prefix(prefix, tmp_path):
    tensors = per_head_checkpoint()
    file = save_pt(tmp_path / "old.pt", {prefix + name: tensor for name, tensor in tensors.items()})
    wanted = per_head_logits(tensors, ids(32)).log_softmax(-1)
    assert relative_error(log_probabilities(treadle.load(file).model, ids(32)).detach(), wanted) < 1e-5


def test_a_wrong_pt_file_is_refused_in_its_own_names(tmp_path):
    tensors, file = per_head_checkpoint(), tmp_path / "old.pt"
    for name in ("attn_blocks.1.ln2.bias", "attn_blocks.0.attn.heads.3.key.weight"):
        save_pt(file, {key: tensor for key, tensor in tensors.items() if key != name})
        assert f"{file} lacks the weight {name}" in refused("sample", file, "--prompt", "1")
    save_pt(file, tensors | {"attn_blocks.2.ln1.bias": torch.zeros(32)})
    assert "attn_blocks.2.ln1.bias" in refused("sample", file, "--prompt", "1")
    for content in (file.read_bytes()[:5000], b"", b"text"):
        file.write_bytes(content)
        assert f"{file}: not a whole checkpoint" in refused("sample", file, "--prompt", "1")


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(tmp_path):
    file = save_pt(tmp_path / "old.pt", per_head_checkpoint(), more=Toucher(tmp_path / "touched"))
    assert "plain tensors" in refused("sample", file, "--prompt", "1")
    reference("llama", tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    file.rename(tmp_path / "model/pytorch_model.bin")
    assert "pytorch_model.bin" in refused("sample", tmp_path / "model", "--prompt", "1")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("stored_step", [2, 3])  # the index of the last step in mid-run, and the count at the end
def test_a_branch_of_a_pt_file_takes_the_step_that_torchs_adamw_would(tmp_path, stored_step):
    data = write_ids(tmp_path / "ids.jsonl", [2000])
    shape = {"data": data, "steps": 4, "batch_rows": 2, "optim.clip": None, "schedule.floor": 1}
    stream = job("dense-tiny", **shape).stream
    tensors = per_head_checkpoint()
    parameters = [tensor.requires_grad_() for name, tensor in tensors.items() if name.endswith(("weight", "bias"))]
    groups = [
        {"params": [tensor for tensor in parameters if tensor.ndim > 1], "weight_decay": 0.3},
        {"params": [tensor for tensor in parameters if tensor.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, betas=(0.8, 0.9))
    for step in range(4):
        if step == 3:
            save_pt(tmp_path / "3.pt", tensors, step=stored_step, optimizer_state_dict=optimizer.state_dict())
        batch = stream.rows(step, 0, 2)
        optimizer.zero_grad()
        F.cross_entropy(per_head_logits(tensors, batch.tokens).flatten(0, 1), batch.targets.flatten()).backward()
        optimizer.step()
    save_pt(tmp_path / "4.pt", tensors)

    treadle.train("dense-tiny", from_=tmp_path / "3.pt", out=tmp_path / "run", **shape)
    before, got, want = (weights(tmp_path / name) for name in ("3.pt", "run/checkpoints/step-4", "4.pt"))
    moved, wanted = ({name: after[name] - before[name] for name in before} for after in (got, want))
    assert relative_error(moved, wanted) < 1e-3
    assert "Take only its weights" in refused("train", "dense-tiny", "--from", tmp_path / "4.pt", "--data", data)
