"""Each layout that other programs write gives one form of record, or a refusal that names the field."""

import json

import pytest

from treadle.data.chat.targets import messages_of
from treadle.data.read.records import ReadOptions, read_records, read_rows
from treadle.errors import InputError

from support import TESTS, write_jsonl


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


Q, A, B = user("Q"), reply("A"), reply("B")
SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL = {"type": "function", "function": {"name": "f"}}
CHAT = ("chat", "pairs")


@pytest.fixture
def read(tmp_path):
    def records(row, kinds, columns=()):
        path = write_jsonl(tmp_path / "a.jsonl", [row])
        return list(read_records([str(path)], ReadOptions(kinds, tuple(columns))))

    return records


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Question": "Q", "Context": ["C", "D"], "Answer": "A"}, {"prompt": "Q\n\nC\n\nD", "answer": "A"}),
        ({"input": "Q", "output": "A"}, {"prompt": "Q", "answer": "A"}),
        ({"problem": "Q", "solution": "A"}, {"prompt": "Q", "answer": "A"}),
        ({"messages": None, "prompt": "Q", "answer": "A", "chosen": None}, {"prompt": "Q", "answer": "A"}),
        ({"prompt": "Q", "answer": "A", "history": "[]", "images": []}, {"prompt": "Q", "answer": "A"}),
        ({"prompt": "Q", "answer": "A", "history": '[["Q", "B"]]'}, {"messages": [Q, B, Q, A]}),
        ({"messages": [Q, A], "History": [Q, B]}, {"messages": [Q, B, Q, A]}),
        ({"prompt": "Q", "completion": [A]}, {"messages": [Q, A]}),
        ({"prompt": json.dumps([Q]), "completion": json.dumps([A])}, {"messages": [Q, A]}),
        ({"input": [Q], "output": "A", "reasoning": "off"}, {"messages": [Q, A]}),
        ({"prompt": "Q", "Thinking": "R", "answer": "A"}, {"messages": [Q, reply("A", reasoning_content="R")]}),
        ({"conversation": [Q, reply("A", Thinking="R")]}, {"messages": [Q, reply("A", reasoning_content="R")]}),
        (
            {"prompt": [Q], "completion": [reply("A", reasoning="R")]},
            {"messages": [Q, reply("A", reasoning_content="R")]},
        ),
        (
            {"messages": [Q, reply([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}])]},
            {"messages": [Q, reply("A", reasoning_content="R")]},
        ),
        ({"messages": [Q, reply("B", Loss_Mask="0"), A]}, {"messages": [Q, reply("B", weight=0), A]}),
        ({"messages": [Q, reply("B", masked=True), A]}, {"messages": [Q, reply("B", weight=0), A]}),
        ({"messages": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, {"messages": [Q, A]}),
        (
            {"messages": [json.dumps(Q), json.dumps(A)], "tools": [json.dumps(TOOL)]},
            {"messages": [Q, A], "tools": [TOOL]},
        ),
        (
            {"messages": [Q, sharegpt("function_call", json.dumps([CALL["function"]] * 2))]},
            {"messages": [Q, reply("", tool_calls=[CALL, CALL])]},
        ),
        (
            {
                "system_instruction": {"parts": [{"text": "S"}]},
                "tools": [{"functionDeclarations": [{"name": "f"}]}],
                "contents": [
                    {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"y": 2}}}]},
                ],
            },
            {
                "messages": [SYSTEM, reply("", tool_calls=[CALL]), {"role": "tool", "content": '{"y": 2}'}],
                "tools": [TOOL],
            },
        ),
        (
            {
                "messages": [
                    reply([{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}]),
                    user([{"type": "tool_result", "tool_use_id": "c", "content": "2"}, {"type": "text", "text": "Q"}]),
                ]
            },
            {
                "messages": [
                    reply("", tool_calls=[CALL | {"id": "c"}]),
                    {"role": "tool", "content": "2", "tool_call_id": "c"},
                    Q,
                ]
            },
        ),
    ],
)
def test_dialogues(row, expected, read):
    assert read(row, CHAT)[0].fields == expected


def test_columns_reach_context_reasoning_and_the_keys_of_messages(read):
    row = {"q": "Q", "article": "C", "why": "R", "a": "A"}
    (record,) = read(row, CHAT, ["prompt=q", "context=article", "reasoning_content=why", "answer=a"])
    assert record.fields == {"messages": [user("Q\n\nC"), reply("A", reasoning_content="R")]}
    turns = [{"speaker": "user", "text": "Q"}, {"speaker": "assistant", "text": "A", "name": "Ada"}]
    (record,) = read({"dialog": turns}, CHAT, ["messages=dialog", "role=speaker", "content=text"])
    assert record.fields == {"messages": [Q, A]}
    assert messages_of(record) == [Q, A | {"name": "Ada"}]
    assert read({"messages": [Q, A], "context": "C"}, CHAT, ["ignore=context"])[0].fields == {"messages": [Q, A]}
    assert read({"prompt": "Q", "chosen": "A", "rejected": "B"}, CHAT, ["answer=chosen"])[0].fields["answer"] == "A"


PREFERENCE = {"prompt": [Q], "chosen": [A], "rejected": [B]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "margin": "0.5"}, PREFERENCE | {"margin": 0.5}),
        (PREFERENCE | {"system": "S", "tools": [TOOL]}, PREFERENCE | {"prompt": [SYSTEM, Q], "tools": [TOOL]}),
        ({"prompt": "Rendered", "chosen": [Q, A], "rejected": [Q, B]}, PREFERENCE),
        ({"chosen": [Q, A], "rejected": [Q, A, Q, B]}, PREFERENCE | {"rejected": [A, Q, B]}),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A ", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, PREFERENCE),
        (
            {
                "conversations": [sharegpt("human", "Q")],
                "chosen": sharegpt("gpt", "A"),
                "rejected": sharegpt("gpt", "B"),
            },
            PREFERENCE,
        ),
        (
            {"instruction": "I", "input": "Q", "history": [["Q", "A"]], "chosen": "A", "rejected": "B"},
            PREFERENCE | {"prompt": [Q, A, user("I\n\nQ")]},
        ),
        (
            {"input": {"messages": [Q], "tools": [TOOL]}, "preferred_output": [A], "non_preferred_output": [B]},
            PREFERENCE | {"tools": [TOOL]},
        ),
    ],
)
def test_preference_pairs(row, expected, read):
    (record,) = read(row, ())
    assert (record.kind, record.fields) == ("preference", expected)


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"prompt": "Q", "completion": "A", "label": "False"}, False),
        ({"prompt": [Q], "completion": [A], "label": 1}, True),
        ({"messages": [Q, A], "kto_tag": False}, False),
        ({"instruction": "Q", "output": "A", "kto_tag": "true"}, True),
    ],
)
def test_unpaired_replies(row, label, read):
    assert read(row, ("preference", "unpaired"))[0].fields == {"prompt": [Q], "completion": [A], "label": label}


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"problem": "Q", "answer": 4, "solution": "Two and two."}, "4"),
        ({"question": "Q", "solution": "4"}, "4"),
        ({"prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "4"}}, "4"),
        ({"messages": [Q, A]}, "A"),
        ({"messages": [Q]}, None),
        ({"prompt": "Q", "tests": ["assert f(1)"]}, None),
    ],
)
def test_problems(row, answer, read):
    (record,) = read(row, ("problems",))
    assert (record.fields, record.raw) == ({"prompt": [Q], "answer": answer}, row)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "choices": ["x", "y"], "answer": 1},
        {"question": "Q", "options": '["x", "y"]', "answer": "B"},
        {"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "y"},
        {"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": "Q", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}], "answerKey": "B"},
        {"goal": "Q", "sol1": "x", "sol2": "y", "label": 1},
        {"ctx": "Q", "endings": ["x", "y"], "label": "1"},
    ],
)
def test_multiple_choice(row, read):
    (record,) = read(row, ())
    asked = "context" if "ctx" in row else "question"
    assert (record.kind, record.fields) == ("choices", {asked: "Q", "choices": ["x", "y"], "answer": 1})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"labels": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}, {"input_ids": [5, 6, 7]}),
        ({"attention_mask": [0, 1, 1, 1]}, {"input_ids": [6, 7, 0]}),
        ({"Labels": "[-100, -100, 7, -100]"}, {"input_ids": [5, 6, 7, 0], "trained": [False, False, True, False]}),
        (
            {"completion_mask": [0, 0, 1, 1], "assistant_masks": [True, True, False, True]},
            {"input_ids": [5, 6, 7, 0], "trained": [False, False, False, True]},
        ),
    ],
)
def test_masks_beside_ids(row, expected, read):
    assert read({"input_ids": [5, 6, 7, 0], **row}, ())[0].fields == expected


@pytest.mark.parametrize(
    ("row", "kinds", "message"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, CHAT, "'chosen'.*treadle train preference"),
        ({"question": "Q", "Options": ["x", "y"], "answer": "A"}, CHAT, "'Options'.*treadle eval"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 0}, ("problems",), "'choices'"),
        ({"messages": [Q, A], "image": None, "audios": ["a.wav"]}, CHAT, "'audios'"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {"data": "x"}}]}]}, CHAT, "inlineData.*only text"),
        ({"messages": [Q, A], "context": "C"}, CHAT, "'context'.*ignore=context"),
        ({"messages": [Q, A], "loss_mask": [0, 1]}, CHAT, "'loss_mask'"),
        ({"messages": [Q, A], "weight": 0.5}, CHAT, "'weight'"),
        ({"messages": [Q | {"loss": True}, A]}, CHAT, "'messages.loss'"),
        ({"messages": [Q, A | {"train_detail": [{"train": False}]}]}, CHAT, "'messages.train_detail'"),
        ({"messages": [Q, reply("A", thinking="R", reasoning="S")]}, CHAT, "second reasoning"),
        ({"prompt": "Q", "answer": "A", "history": "We met."}, CHAT, "'history'"),
        ({"prompt": "Q", "answer": "A", "label": "False"}, CHAT, "label that is false"),
        ({"chosen": "A", "rejected": "B"}, (), "share no prompt"),
        ({"chosen": [Q, A, user("R"), A], "rejected": [Q, A, user("S"), A]}, (), "begins with a message of the user"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, (), "two equal replies"),
        ({"prompt": "Q", "chosen": "A", "rejected": " "}, (), "an empty reply"),
        ({"prompt": "Q", "completion": "A", "label": "good"}, ("unpaired",), "label is 'good'"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 2}, (), "names none of the 2 choices"),
        ({"text": "a", "label": ["x", "y"]}, (), "one label"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, (), "'labels'.*unshifted"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, (), "'labels'.*3 numbers"),
        ({"input_ids": [5, 6, 7], "labels": [5, -100, -100]}, (), "no token to train on"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, (), "'attention_mask'"),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 0.5, 1]}, (), "'loss_mask'"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, (), "'position_ids'.*packed"),
        ({"text": "ab", "input_ids": [5, 6], "labels": [-100, 6]}, ("text", "ids"), "'labels'.*ignore=text"),
    ],
)
def test_what_would_change_the_training_is_refused(row, kinds, message, read):
    with pytest.raises(InputError, match=message):
        read(row, kinds)


def test_every_row_keeps_its_place_and_its_own_columns(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n\n3,\n4,b,c\n5,d\n")
    rows = list(read_rows([str(tmp_path / "a.csv")], ReadOptions(("labelled",), labels_optional=True)))
    assert [row.raw["id"] for row in rows] == ["1", "", "3", "4", "5"]
    assert [row.record and row.record.fields["text"] for row in rows] == ["a", None, None, None, "d"]
    assert "empty text" in rows[2].reason and "3 fields" in rows[3].reason
    (tmp_path / "a.txt").write_text("a\n\nb\n")
    rows = read_rows([str(tmp_path / "a.txt")], ReadOptions(("labelled",), labels_optional=True))
    assert [row.raw["text"] for row in rows] == ["a", "", "b"]
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q", "n": 1}\n{"prompt\n{"n": 3}\n')
    rows = list(read_rows([str(tmp_path / "a.jsonl")], ReadOptions(("problems",))))
    assert [(row.raw.get("n"), row.reason is None) for row in rows] == [(1, True), (None, False), (3, False)]


def test_the_shortcut_for_usual_messages_gives_what_the_parser_does():
    names = ["chat_tool_calls.jsonl", "chat_sharegpt.json", "chat_sharegpt_tools.json", "chat_nested.parquet"]
    files = [str(TESTS / "inputs" / name) for name in names]
    fast, slow = (read_records(files, ReadOptions(CHAT, columns)) for columns in [(), ("ignore=nothing",)])
    assert [json.dumps(record.fields) for record in fast] == [json.dumps(record.fields) for record in slow]
