"""Tool calls in replies, and a model that is tuned to make one."""

import io
import json

import pytest

import treadle
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.inference.chat import Conversation
from treadle.inference.tools import Call, split_calls

from support import TESTS, refused, run, write_jsonl
from support.chat import write_decoder

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "7", "days": 2}
CALL = json.dumps({"name": "rain", "arguments": ARGUMENTS})
XML = "<function=rain>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("reply", "text", "count"),
    [
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Wait.", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]rain[ARGS]{json.dumps(ARGUMENTS)}", "", 1),
        (f"<tool_call>\n{XML}\n</tool_call>", "", 1),
        (f"<think>{CALL}</think>No.", f"<think>{CALL}</think>No.", 0),
        ('A person: {"name": "Ann", "arguments": {}}', 'A person: {"name": "Ann", "arguments": {}}', 0),
        (f"<tool_call>{CALL[:-1]}", f"<tool_call>{CALL[:-1]}", 0),
    ],
)
def test_calls_are_told_from_text(reply, text, count):
    assert split_calls(reply, TOOLS) == (text, [Call("rain", ARGUMENTS)] * count)


def test_a_model_that_was_tuned_on_tools_calls_one_and_reads_its_result(tmp_path, monkeypatch):
    tools = [{"name": "f"}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ]
    base = write_decoder(tmp_path / "base", words=Tokenizer.of_bytes(), max_position_embeddings=256)
    data = write_jsonl(tmp_path / "calls.jsonl", [{"messages": messages, "tools": tools}])
    settings = {"steps": 120, "batch_rows": 1, "seq_len": 160, "holdout": 0, "sample_replies": 0, "optim.lr": 0.01}
    treadle.train("chat", init=base, data=data, out=tmp_path / "run", **settings)
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    flags = (tmp_path / "run", "--tools", tmp_path / "tools.json", "--temperature", 0)

    assert run("sample", *flags, "--prompt", "Go").out == '[tool call] f({"x": 1})\n'
    line = json.loads(run("sample", *flags, "--data", write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Go"}])).out)
    assert (line["completion"], line["tool_calls"]) == ("", [call])
    monkeypatch.setattr("sys.stdin", io.StringIO("Go\n2\n"))
    assert run("chat", *flags).out == '[tool call] f({"x": 1})\nTwo.\n'
    conversation = Conversation(treadle.load(tmp_path / "run"), tools=tools)
    list(conversation.reply("Go", temperature=0))
    assert conversation.calls == [Call("f", {"x": 1})]
    list(conversation.reply_to_results(["2"], temperature=0))
    assert [message["role"] for message in conversation.messages] == [message["role"] for message in messages]


def test_bad_schemas_and_a_template_without_tools_are_refused(tmp_path):
    for text, cause in (
        ("[{", "is not JSON"),
        ("[{}]", "each with a name"),
        (json.dumps(TOOLS), "does not show tools"),
    ):
        (tmp_path / "tools.json").write_text(text)
        for command in ("sample", "chat"):
            assert cause in refused(command, TESTS / "golden/post/tiny/policy", "--tools", tmp_path / "tools.json")
