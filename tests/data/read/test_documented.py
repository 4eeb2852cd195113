"""Each example in the manual's table of layouts reads as the kind that it is listed under, with no field left over."""

import json
import re

from treadle.analysis.records import kinds_to_read
from treadle.data.read.kinds import NEEDS
from treadle.data.read.records import ReadOptions, read_records

from support import TESTS

MESSAGES = {"Q": {"role": "user", "content": "Hi"}, "A": {"role": "assistant", "content": "Hello"}}


def test_the_examples_of_layouts_are_read(tmp_path, capsys):
    manual = (TESTS.parent / "docs" / "data.md").read_text("utf-8")
    examples = re.findall(r"^\| `(\w+)` \| [^|]+ \| `(\{.*\})` \|$", manual, re.MULTILINE)
    assert {kind for kind, _ in examples} == set(NEEDS)
    for kind, example in examples:
        row = re.sub(r"(?<=[\[ ])[QA](?=[,\]])", lambda match: json.dumps(MESSAGES[match[0]]), example)
        (tmp_path / "a.jsonl").write_text(row)
        (record,) = read_records([str(tmp_path / "a.jsonl")], ReadOptions(kinds_to_read(kind)))
        assert record.kind == kind, example
        assert "Unused" not in capsys.readouterr().err, example
