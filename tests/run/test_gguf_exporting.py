"""GGUF files, read back by transformers. scripts/check_gguf.py compares with llama.cpp and Ollama themselves."""

import gguf
import pytest
import tokenizers
import torch

import treadle
from treadle.data.chat.templates import Template
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.gguf.modelfile import Separators, find_separators

from support import refused, run, story
from support.chat import GPT2, LLAMA, STYLES, their_logprobs, tokenizer, write_decoder, write_dialogues, write_foreign

IDS = list(range(15, 55))
FAMILIES = {
    "llama": LLAMA,
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 128},  # transformers does not read this size from the file,
    "gpt2": GPT2 | {"n_positions": 1024},  # nor this one
}


def fields(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def read_back(file):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


def like_qwen():
    from transformers import Qwen2Tokenizer

    words, qwen = tokenizer(), Qwen2Tokenizer().backend_tokenizer
    words.backend.normalizer = qwen.normalizer
    words.backend.pre_tokenizer = qwen.pre_tokenizer
    return words


def ours(model):
    return torch.tensor(treadle.load(model).logprobs(IDS))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("gguf") / "llama")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_outputs(family, tmp_path):
    model = write_decoder(tmp_path / "model", FAMILIES[family], like_qwen())
    run("export", model, "--out", tmp_path / "m.gguf", "--dtype", "float32")
    assert fields(tmp_path / "m.gguf")["general.architecture"] == family
    assert fields(tmp_path / "m.gguf")["tokenizer.ggml.pre"] == "qwen2"
    torch.testing.assert_close(their_logprobs(read_back(tmp_path / "m.gguf"), IDS), ours(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "stored", "limit"), [((), "F16", 0.01), (("--dtype", "q8_0"), "Q8_0", 0.1)])
def test_an_adapter_is_merged_and_rounded(llama, tmp_path, dtype, stored, limit):
    how = ("--steps", 3, "--optim.lr", 0.01, "--sample-replies", 0, "--adapter.rank", 4)
    run("train", "chat", "--init", llama, "--data", write_dialogues(tmp_path, 12), "--out", tmp_path / "run", *how)
    file = tmp_path / "m.gguf"
    run("export", tmp_path / "run", "--out", file, *dtype)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {"F32", stored}
    got = their_logprobs(read_back(file), IDS)
    assert (got - ours(tmp_path / "run")).abs().max() < limit < (got - ours(llama)).abs().max()

    found = fields(file)
    stops = [found["tokenizer.ggml.tokens"][found[f"tokenizer.ggml.{role}_token_id"]] for role in ("eos", "eot")]
    assert stops == ["</s>", "<|im_end|>"]
    assert found["tokenizer.chat_template"] == STYLES["chatml"][0]
    assert not found["tokenizer.ggml.add_bos_token"]  # the tokenizer adds one, but this template does not
    modelfile = (tmp_path / "Modelfile").read_text()
    assert "FROM ./m.gguf\n" in modelfile and 'PARAMETER stop "<|im_end|>"' in modelfile


def test_a_learned_tokenizer_gives_the_same_ids(tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "story.txt").write_text(story())
    run("train", "quick", "--data", tmp_path / "story.txt", "--steps", 2, "--out", tmp_path / "run")
    run("export", tmp_path / "run", "--out", tmp_path / "m.gguf")
    found = fields(tmp_path / "m.gguf")
    assert found["tokenizer.ggml.pre"] == "gpt-2"
    vocabulary = {token: index for index, token in enumerate(found["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in found["tokenizer.ggml.merges"]]
    rebuilt = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    rebuilt.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = story(5, seed=1)
    assert rebuilt.encode(text).ids == AutoTokenizer.from_pretrained(tmp_path / "run" / "model")(text).input_ids


def test_ollamas_template_is_made_of_what_the_chat_template_writes():
    assert find_separators(Template(tokenizer())) == Separators(
        start="<|im_start|>user\n",
        before_reply="<|im_end|>\n<|im_start|>assistant\n",
        after_reply="<|im_end|>\n<|im_start|>user\n",
        end="<|im_end|>\n<|im_start|>assistant\n",
        around_system=("<|im_start|>system\n", "<|im_end|>\n<|im_start|>user\n"),
    )
    assert find_separators(Template(tokenizer(STYLES["gemma"][0]))).around_system is None
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    assert find_separators(Template(tokenizer(numbered))) is None


def test_only_its_own_files_are_replaced(llama, tmp_path):
    for _ in range(2):
        run("export", llama, "--out", tmp_path / "a.gguf")
    run("export", llama, "--out", tmp_path / "b.gguf")
    assert {file.name for file in tmp_path.iterdir()} == {"a.gguf", "Modelfile", "b.gguf", "b.Modelfile"}

    edited = (tmp_path / "Modelfile").read_text() + "SYSTEM Be brief.\n"
    (tmp_path / "Modelfile").write_text(edited)
    run("export", llama, "--out", tmp_path / "a.gguf")
    assert (tmp_path / "Modelfile").read_text() == edited and (tmp_path / "a.Modelfile").exists()
    assert "not an earlier export" in refused("export", write_decoder(tmp_path / "other"), "--out", tmp_path / "a.gguf")


def test_what_llama_cpp_would_run_wrongly_is_refused(llama, tmp_path):
    out = ("--out", tmp_path / "out" / "m.gguf")
    foreign = write_foreign(tmp_path / "neox", "gpt_neox", hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    assert "convert_hf_to_gguf.py" in refused("export", foreign, *out)
    assert "model.activation is relu" in refused("export", write_decoder(tmp_path / "relu", hidden_act="relu"), *out)
    own = {"model_type": "treadle_decoder", "hidden_size": 32, "num_hidden_layers": 1, "context_length": 64}
    windowed = write_decoder(tmp_path / "windowed", own, activation="gelu_new", sliding_window=8)
    assert "model.sliding_window is 8" in refused("export", windowed, *out)
    lower_case = write_decoder(tmp_path / "lower", words=Tokenizer.learn([story()], 300, lowercase=True))
    assert "lower case" in refused("export", lower_case, *out)
    assert "--no-merge" in refused("export", llama, *out, "--no-merge")
    assert ".gguf" in refused("export", llama, "--out", tmp_path / "out" / "folder", "--dtype", "q8_0")
    assert not list((tmp_path / "out").iterdir())


def test_the_context_ends_where_a_sliding_window_would_begin(tmp_path):
    model = write_decoder(tmp_path / "model", model_type="mistral", sliding_window=64)
    assert "sliding window" in run("export", model, "--out", tmp_path / "m.gguf").err
    assert fields(tmp_path / "m.gguf")["llama.context_length"] == 64
