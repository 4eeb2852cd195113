"""Every chat template that the trl package holds, against transformers' rendering and each family's stop tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from treadle.data.chat.targets import examples_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError

from support.chat import record, turns

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"  # importing trl takes seconds
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL = r"<[|\uff5c][^<>\s{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?(?:INST|TOOL_\w+|SYSTEM_PROMPT)\]"
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</assistant>"]
# By how a name begins: where generation stops after text, and after a tool call. The first match counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma4_v[26]$": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava|mistral|tinyllama|olmo3_think|olmo3_instruct(?!.*training)": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
TAKE_PARTS = "idefics|llava|smolvlm(?!_v2)"

PROPERTIES = {"item": {"type": "string", "description": "Which."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "price", "description": "ToolX", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "price", "arguments": {"item": "ArgumentY"}}}
RESULT = {"role": "tool", "content": "ResultX", "name": "price", "tool_call_id": "call00001"}
TALK = turns("AskX", "ReplyY", "AgainX", "SecondY")
# A word that ends in X is only ever read. One that ends in Y is trained, once.
CASES = {
    "single": TALK[:2],
    "several": TALK,
    "system": [{"role": "system", "content": "SystemX"}, *TALK],
    "reasoning": [
        TALK[0],
        TALK[1] | {"reasoning_content": "ThoughtY"},
        TALK[2],
        TALK[3] | {"reasoning_content": "MoreY"},
    ],
    "inline": turns("AskX", "<think>\nThoughtY\n</think>\n\nReplyY"),
    "tools": [TALK[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT, TALK[1]],
}


def words_in(value):
    return re.findall(r"[A-Z][a-z]+[XY]", str(value).replace("\\n", " "))


@functools.cache
def vocabulary():
    """Bytes, and one merge: two line breaks, which can span the end of a prompt."""
    symbols = {symbol: n for n, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    backend = tokenizers.Tokenizer(models.BPE(symbols, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend.to_str()


class Published:
    def __init__(self, name):
        self.name = name
        self.source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        self.stops = next(stops for start, stops in STOPS.items() if re.match(start, name))
        self.plain = tokenizers.Tokenizer.from_str(vocabulary())
        self.plain.add_special_tokens(["<s>", "</s>", *re.findall(SPECIAL, self.source)])
        self.plain.add_tokens(ORDINARY)
        config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": self.source}
        self.template = Template(Tokenizer(tokenizers.Tokenizer.from_str(self.plain.to_str()), config, name))

    def rendered(self, messages, tools, prompt=False, **variables):
        """By transformers, or "" if that fails."""
        messages = [
            m | dict.fromkeys(["thinking", "reasoning"], m["reasoning_content"]) if "reasoning_content" in m else m
            for m in messages
        ]
        if re.match(TAKE_PARTS, self.name):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        variables |= {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": prompt}
        try:
            return render_jinja_template([messages], tools, chat_template=self.source, **variables)[0][0]
        except Exception:
            return ""

    def replies(self, messages, tools, **variables):
        """For each run of targets, the ids before it and its text."""
        template = self.template.with_variables(variables)
        found = []
        for ids, trained in tokenize(examples_of(record(messages, tools=tools), template), template):
            for start, stop in np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2):
                found.append((ids[:start].tolist(), self.plain.decode(ids[start:stop].tolist(), False)))
        return found


def check(published, case):
    messages = CASES[case]
    tools = TOOLS if case == "tools" else None
    variables = {}
    try:
        replies = published.replies(messages, tools)
    except InputError as error:
        advice = re.search(r"Turn reasoning on with --template-kwargs (\w+)=true", str(error))
        if not advice:
            assert case not in ("single", "several"), error
            assert not set(words_in([messages, tools])) <= set(words_in(published.rendered(messages, tools))), error
            return
        variables = {advice[1]: True}
        replies = published.replies(messages, tools, **variables)

    numbers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    for n, (before, text) in zip(numbers, replies, strict=True):
        prompt = published.rendered(messages[:n], tools, prompt=True, **variables)
        assert before == published.plain.encode(prompt).ids
        assert sorted(words_in(text)) == sorted(words_in(messages[n]))
        stop = published.stops[-1] if "tool_calls" in messages[n] else published.stops[0]
        assert text.endswith(stop) and sum(map(text.count, published.stops)) == 1, text
        assert published.plain.token_to_id(stop) in published.template.stop_ids
        through = published.rendered(messages[: n + 1], tools, **variables)
        if through.startswith(prompt) and set(words_in(text)) <= set(words_in(through)):
            assert (through + stop).startswith(prompt + text)
        if prompt.rstrip().endswith("<think>"):
            assert text.count("</think>") == 1 + text.count("<think>"), text


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_follows_its_prompt_in_use_and_is_trained_through_its_stop_token(name):
    published = Published(name)
    for case in CASES:
        check(published, case)


@pytest.mark.parametrize(
    ("name", "case", "wanted"),
    [
        ("deepseek_r1_distill", "inline", "ThoughtY\n</think>\n\nReplyY"),
        ("deepseek_r1_distill", "reasoning", "ThoughtY\n</think>\n\nReplyY"),
        ("deepseek_r1_distill", "single", "\n</think>\n\nReplyY"),
        ("deepseek_r1_distill_v2", "inline", "<think>\nThoughtY\n</think>\n\nReplyY"),
        ("olmo3_think", "reasoning", "ThoughtY</think>ReplyY"),
        ("glm4_7", "single", "</think>ReplyY"),
        ("nemotron_3_nano", "single", "\n</think>\nReplyY"),
        ("gemma4_v7", "single", "ReplyY"),
    ],
)
def test_a_reply_that_the_template_cannot_write_after_its_prompt_is_put_together(name, case, wanted):
    published = Published(name)
    assert published.replies(CASES[case], None)[0][1] == wanted + published.stops[0]


@pytest.mark.parametrize("name", ["phi3_5", "phi4_mini", "glm4moe", "llama3_1_v2"])
def test_what_follows_the_stop_token_does_not_split_a_conversation(name):
    assert len(examples_of(record(TALK), Published(name).template)) == 1


def long_conversations():
    """Each has enough replies for the shortcut."""
    yield [{"role": "system", "content": "SystemX"}, *TALK * 6], None
    yield TALK * 5 + CASES["reasoning"], None
    yield [TALK[0], *CASES["tools"][1:3] * 11, TALK[1]], TOOLS


@pytest.mark.parametrize("name", NAMES[::8])
def test_a_long_conversation_has_the_examples_of_the_definition(name, monkeypatch):
    def outcomes():
        for messages, tools in long_conversations():
            try:
                yield examples_of(record(messages, tools=tools), template)
            except InputError as error:
                yield str(error)

    template = Published(name).template
    quick = list(outcomes())
    monkeypatch.setattr("treadle.data.chat.locating.FEW_REPLIES", 100)
    assert quick == list(outcomes())
