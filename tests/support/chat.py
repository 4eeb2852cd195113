"""Tiny tokenizers, models and dialogues for the chat tests, and templates in the manner of well-known ones."""

import functools
import json
import random

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from treadle.data.read.records import Record
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.decoder.formats import read_config
from treadle.models.decoder.model import Decoder
from treadle.models.folder import ModelFiles, write_model
from treadle.models.placing import place
from treadle.models.weights import lazy_state_dict, model_tensors

from support import write_jsonl

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = r"""{{- bos_token }}
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{%- if messages[0].role != 'system' %}{{ header('system') + 'Year: ' + strftime_now('%Y') + '<|eot_id|>' }}{% endif %}
{%- for m in messages %}
    {{- header('ipython' if m.role == 'tool' else m.role) }}
    {%- for call in m.tool_calls or [] %}
        {{- {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}
    {%- endfor %}
    {{- m.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""
MISTRAL = r"""{{- bos_token }}
{%- for m in messages %}
    {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must take turns') }}{% endif %}
    {{- '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content | trim + eos_token }}
{%- endfor %}"""
GEMMA = r"""{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'system' %}{% continue %}{% endif %}
    {{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
    {%- generation %}{{ m.content | trim + '<end_of_turn>\n' }}{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""
QWEN3 = r"""{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.role == 'assistant' and loop.index0 > last.question %}
        {{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""
STYLES = {
    "chatml": (CHATML, "<|im_end|>"),
    "llama3": (LLAMA3, "<|eot_id|>"),
    "mistral": (MISTRAL, "</s>"),
    "gemma": (GEMMA, "<end_of_turn>"),
    "qwen3": (QWEN3, "<|im_end|>"),
}
SPECIALS = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIALS += ["<|eot_id|>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"]
LLAMA = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def record(messages, **more):
    return Record("chat", {"messages": messages, **more}, "chats.jsonl")


def dialogues(count, seed=0):
    draw = random.Random(seed)
    goods = ("wool", "flour", "lamps", "rope", "tea")
    exchanges = [(f"Any {item}?", f"Yes, {item} at {price}.") for item in goods for price in range(10)]
    return [
        {"messages": turns(f"Order {n}.", "Go on.", *sum(draw.sample(exchanges, draw.randrange(3)), ()))}
        for n in range(count)
    ]


def write_dialogues(folder, count=40, seed=0):
    return write_jsonl(folder / "chats.jsonl", dialogues(count, seed))


@functools.cache
def _vocabulary(spaces_as_marks):
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=spaces_as_marks))
    if spaces_as_marks:  # as SentencePiece does: only the very first piece of a text gains a leading space
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f"{m['role']} {m['content']}" for d in dialogues(40) for m in d["messages"]], trainer)
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def tokenizer(template=CHATML, spaces_as_marks=False, **roles):
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", **roles}
    backend = tokenizers.Tokenizer.from_str(_vocabulary(spaces_as_marks))
    return Tokenizer(backend, config | ({"chat_template": template} if template else {}), "tiny")


def write_decoder(folder, config=LLAMA, words=None, seed=0, **changes):
    """A model folder with random weights, made without transformers."""
    words = words or tokenizer()
    model = Decoder(read_config(config | {"vocab_size": words.size} | changes))
    place(model, {}, torch.device("cpu"), seed)
    write_model(folder, ModelFiles(model, lazy_state_dict(model_tensors(model)), words))
    return folder


def write_foreign(folder, model_type, words=None, **config):
    """The same for an architecture that only transformers has."""
    import transformers

    words = words or tokenizer()
    ids = {"vocab_size": words.size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **ids | config))
    model.save_pretrained(folder)
    words.save(folder)
    return folder


def their_logprobs(model, ids):
    """Of each token after the first, by a model of transformers or PEFT."""
    ids = torch.tensor(ids)
    with torch.no_grad():
        return model.eval()(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def facts(run_folder):
    return json.loads((run_folder / "record.json").read_text())["data"]
