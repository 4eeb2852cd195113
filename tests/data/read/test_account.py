"""No field vanishes: it changes the records, or a notice or a refusal names it."""

import copy
import io
import json
from contextlib import redirect_stderr

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from treadle.data.read.names import INNER_NAMES, MESSAGE_NAMES, NAMES, folded
from treadle.data.read.records import ReadOptions, read_records
from treadle.errors import InputError

from support import write_jsonl

Q, A, B = ({"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
PARTS = {"role": "user", "content": [{"type": "text", "text": "Q"}]}
SOUND = [
    (("text", "ids"), {"text": "T"}),
    (("text", "ids"), {"input_ids": [1, 2, 3]}),
    (("labelled",), {"text": "T", "label": "x"}),
    (("chat", "pairs"), {"prompt": "Q", "answer": "A"}),
    (("chat", "pairs"), {"prompt": [Q], "completion": [A]}),
    (("chat", "pairs"), {"messages": [PARTS, A | {"tool_calls": [CALL]}], "tools": [{"name": "f"}]}),
    (("chat", "pairs"), {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [Q, A]}),
    (("contexts",), {"context": "C", "fields": [{"prompt": "Q", "target": "A"}]}),
    (("contexts",), {"paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}),
    (("preference",), {"chosen": [Q, A], "rejected": [Q, B]}),
    (("preference",), {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]}),
    (("unpaired",), {"messages": [Q, A], "label": False}),
    (("problems",), {"prompt": [Q], "reward_model": {"ground_truth": "4"}}),
    (("choices",), {"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}),
]
KNOWN = sorted({name for table in (NAMES, MESSAGE_NAMES, INNER_NAMES) for names in table.values() for name in names})
FIELD_NAMES = st.sampled_from(KNOWN) | st.sampled_from(KNOWN).map(str.upper) | st.text("abé雨_.1", min_size=1)
# None of these is what a field means when it is absent, as a weight of 1 would be.
SCALARS = st.sampled_from(["new", "雨", 7, -2.5])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, min_size=1) | st.dictionaries(FIELD_NAMES, inner, min_size=1), max_leaves=3
)


def outcome(path, kinds):
    """The records, or None after a refusal; and what the user was told."""
    with redirect_stderr(io.StringIO()) as told:
        try:
            return [record.fields for record in read_records([str(path)], ReadOptions(kinds))], told.getvalue()
        except InputError as refusal:
            return None, str(refusal).replace(str(path), "")


def objects_within(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_within(inner)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("account") / "a.jsonl"


@pytest.mark.parametrize(("kinds", "row"), SOUND)
@settings(max_examples=60)
@given(st.data(), FIELD_NAMES, VALUES)
def test_an_added_field_changes_the_records_or_is_named(path, kinds, row, data, name, value):
    before, told_before = outcome(write_jsonl(path, [row]), kinds)
    assert before and not told_before
    changed = json.loads(json.dumps(row))
    target = data.draw(st.sampled_from(list(objects_within(changed))))
    if name in target:
        return
    target[name] = copy.deepcopy(value)
    after, told = outcome(write_jsonl(path, [changed]), kinds)
    if after is None:
        named = [name, *(field for field, names in (NAMES | MESSAGE_NAMES).items() if name.lower() in names)]
        assert any(folded(each) in folded(told) for each in named) or folded(name) in map(folded, KNOWN), told
    elif after == before:
        displaced = [key for key in target if f"{key}'" in told]  # by a preferred name that holds the same
        assert f"{name}'" in told or displaced, changed


def test_unused_fields_are_named_once_and_empty_ones_never(tmp_path):
    rows = [{"messages": [Q, A | {"rating": n}], "source": "web", "note": " ", "tags": [], "x": None} for n in range(3)]
    _, told = outcome(write_jsonl(tmp_path / "a.jsonl", rows), ())
    assert told.count("\n") == 1 and ": 'source', 'messages.rating'." in told


def test_columns_of_a_table_are_named_without_being_read(tmp_path):
    columns = {"text": ["a"], "vector": [[0.5]], "empty": pyarrow.array([None], "string"), "meta": [{"lang": "en"}]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert ": 'vector', 'meta'." in outcome(tmp_path / "a.parquet", ())[1]
    (tmp_path / "a.csv").write_text(",text,empty,Note\n0,a,,\n1,b,,x\n")
    assert ": 'column 1', 'Note'." in outcome(tmp_path / "a.csv", ())[1]


def test_an_empty_prompt_is_counted(tmp_path):
    records, told = outcome(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "", "answer": "A"}]), ())
    assert records == [{"prompt": "", "answer": "A"}]
    assert "1 record with an empty prompt" in told
