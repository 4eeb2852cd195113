"""Tokenizers whose configuration says more than their tokenizer.json, against transformers."""

import json

import pytest
import tokenizers
from tokenizers import models, normalizers
from transformers import AutoTokenizer

from treadle.data.chat.templates import Template
from treadle.data.read.records import ReadOptions
from treadle.data.tokens.choose import TokenizerRules, resolve_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer

from support.chat import CHATML, MISTRAL, tokenizer, turns

TALK = turns("a <tag> b", "b a", "a")
TOOLS = [{"type": "function", "function": {"name": "price"}}]


def saved(folder, words, **config):
    words.save(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def with_token_only_in_the_configuration(folder):
    words = tokenizer()
    tag = {"content": "<tag>", "special": False, "normalized": False}
    return saved(folder, words, added_tokens_decoder={str(words.size): tag})


def old_llama(folder):
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), "▁a", "▁b"]
    backend = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(pieces[:3])
    words = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>", "chat_template": MISTRAL}, "llama")
    return saved(folder, words, tokenizer_class="LlamaTokenizer", legacy=False)


def with_named_token(folder):
    words = tokenizer(CHATML.replace("<|im_end|>", "{{ turn_token }}"))
    return saved(folder, words, extra_special_tokens={"turn_token": "<end_of_turn>"})


def with_tool_template(folder):
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | tojson }}" + CHATML)
    return saved(folder, tokenizer())


@pytest.mark.parametrize(
    "make", [with_token_only_in_the_configuration, old_llama, with_named_token, with_tool_template]
)
def test_ids_are_those_of_transformers_before_and_after_saving(make, tmp_path):
    original = make(tmp_path / "original")
    words = Tokenizer.load(original)
    words.save(tmp_path / "saved")
    for folder in (original, tmp_path / "saved"):
        wanted = AutoTokenizer.from_pretrained(folder).apply_chat_template(TALK, tools=TOOLS, return_dict=False)
        assert Template(words).ids(TALK, TOOLS) == wanted
        assert Template(Tokenizer.load(folder)).ids(TALK, TOOLS) == wanted


@pytest.mark.parametrize("make", [with_token_only_in_the_configuration, old_llama])
def test_runs_and_models_of_the_first_release_keep_the_ids_of_the_file(make, tmp_path):
    in_file = tokenizers.Tokenizer.from_file(str(make(tmp_path) / "tokenizer.json")).to_str()
    assert Tokenizer.load(tmp_path).backend.to_str() != in_file
    stopped = resolve_tokenizer(str(tmp_path), None, (), ReadOptions(reader_version=1), TokenizerRules())
    assert stopped.tokenizer.backend.to_str() == in_file
    (tmp_path / "treadle.json").write_text("{}")
    assert Tokenizer.load(tmp_path).backend.to_str() == in_file
