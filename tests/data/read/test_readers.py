"""The readers on files as people save them: the exact records, or a refusal that names the cause."""

import bz2
import gzip
import json
import lzma
import re

import pyarrow
import pytest
from pyarrow import parquet

from treadle.analysis.records import kinds_to_read
from treadle.data.read import formats
from treadle.data.read.records import ReadOptions, Tally, detect_kind, is_fasta, read_records
from treadle.data.read.sources import find_sources
from treadle.errors import InputError

from support import TESTS

INPUTS = TESTS / "inputs"
CASES = json.loads((INPUTS / "cases.json").read_text())
TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
SOUND_TEXT_CASES = [case for case in CASES if "records" in case and case["file"].endswith(TEXT_SUFFIXES)]
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def options_of(case):
    columns = tuple(f"{field}={name}" for field, name in case.get("columns", {}).items())
    return ReadOptions(kinds_to_read(case["kind"]), columns)


def read(path, *kinds, **options):
    return [record.fields for record in read_records([str(path)], ReadOptions(kinds, **options))]


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / "mes données [1]" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_every_case_holds(case, capsys):
    path, tally = str(INPUTS / case["file"]), Tally()
    files = find_sources([path])[0].files
    if refusal := case.get("refusal"):
        with pytest.raises(InputError) as caught:
            list(read_records(files, options_of(case)))
        message = str(caught.value)
        assert path in message
        assert "line" not in refusal or f"line {refusal['line']}:" in message
        for words in refusal["must_name"]:
            assert re.search("|".join([words] if isinstance(words, str) else words), message.replace(path, ""), re.I)
        return
    assert [record.fields for record in read_records(files, options_of(case), tally)] == case["records"]
    tally.report()
    skipped, told = case.get("skipped_lines", []), capsys.readouterr().err
    assert (tally.read, tally.skipped.total()) == (len(case["records"]), len(skipped))
    assert ("Skipped" in told) == bool(skipped)
    if skipped:
        assert f"Skipped {len(skipped)} record" in told and f"line {skipped[0]})" in told
    assert detect_kind(files[0], ReadOptions(columns=options_of(case).columns)) == case["kind"]


SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16 be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16"), mtime=0),
    "zstd in two frames": lambda text: zstd(text[:20].encode()) + zstd(text[20:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_other_ways_of_saving_give_the_same_records(saving, save):
    for case in SOUND_TEXT_CASES:
        text = (INPUTS / case["file"]).read_text("utf-16" if "utf16" in case["file"] else "utf-8-sig")
        path = save(case["file"].upper(), SAVINGS[saving](text))
        assert [record.fields for record in read_records([str(path)], options_of(case))] == case["records"], path


PAIR, LABELLED = [{"prompt": "Q", "answer": "A"}], [{"text": "a, b", "label": "x"}]
SYSTEM = {"role": "system", "content": "S"}
FIELD = {"prompt": "Q", "target": "A", "keep": True}
SQUAD_QUESTIONS = [{"question": "Q", "answers": [{"text": "A"}, {"text": "B"}]}, {"question": "R", "answers": []}]
SQUAD = {"version": "1.1", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": SQUAD_QUESTIONS}]}]}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "TEXT\tLabel\na, b\tx\n", LABELLED),
        ("a.csv", "sep=;\nReviews, by text, label\n\ntext;label;;\na, b;x;;\n;;;\n", LABELLED),
        ("a.csv", "Text\ntext|label\na, b|x\n", LABELLED),
        ("a.csv", 'text,label\n\ufefftext,label\n"a, b",x\n', LABELLED),
        ("a.csv", "text\nyes, please\nno; thanks\n", [{"text": "yes, please"}, {"text": "no; thanks"}]),
        ("a.csv", 'text\n"yes, please"\nno\n', [{"text": "yes, please"}, {"text": "no"}]),
        ("a.csv", 'text,label\n"a\r\nb",x\n', [{"text": "a\r\nb", "label": "x"}]),
        ("a.tsv", 'text\tlabel\n"Hi" she said\tx\n', [{"text": '"Hi" she said', "label": "x"}]),
        ("a.csv", "sentence1,sentence2,label\na,b,x\n", [{"text": "a", "text_pair": "b", "label": "x"}]),
        ("a.csv", 'messages\n"' + json.dumps([USER, REPLY]).replace('"', '""') + '"\n', [{"messages": [USER, REPLY]}]),
        ("a.txt", jsonl({"Question ": "Q", "ANSWER": "A"}), PAIR),
        ("a.json", json.dumps(PAIR[0], indent=2) * 2, PAIR * 2),
        ("a.json", json.dumps({"data": PAIR}), PAIR),
        ("a.jsonl", jsonl(*PAIR) + "\ufeff" + jsonl(*PAIR), PAIR * 2),
        ("a.jsonl", jsonl({"instruction": "Q", "context": "C", "response": "A"}), [PAIR[0] | {"prompt": "Q\n\nC"}]),
        ("a.jsonl", jsonl(PAIR[0] | {"system": "S"}), [{"messages": [SYSTEM, USER, REPLY]}]),
        (
            "a.jsonl",
            jsonl({"prompt": [USER, REPLY, USER], "completion": [REPLY]}),
            [{"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}],
        ),
        ("a.jsonl", jsonl({"Messages": [{"Role": "User", "Content": "Q"}, REPLY]}), [{"messages": [USER, REPLY]}]),
        ("a.jsonl", '{"text": "a", "label": NaN}\n{"text": "b", "label": 1.0}', [{"text": "b", "label": "1"}]),
        ("a.csv", "text,label\na,cafe\u0301\n", [{"text": "a", "label": "caf\u00e9"}]),
        ("a.jsonl", jsonl({"input_ids": [0, 150_000]}), [{"input_ids": [0, 150_000]}]),
        ("a.jsonl", jsonl({"context": "C", "prompt": "Q", "target": "A"}), [{"context": "C", "fields": [FIELD]}]),
        (
            "a.jsonl",
            jsonl({"context": "C", "question": "Q", "answers": {"text": ["A"]}}),
            [{"context": "C", "fields": [FIELD]}],
        ),
        ("a.json", json.dumps(SQUAD), [{"context": "C", "fields": [FIELD]}]),
        ("a.fasta", ";note\n>one\nmk v\nLA*\n\n>none\n>two\nGG\n", [{"text": "MKVLA"}, {"text": "GG"}]),
        ("a.txt", "[1] A note.\n{braces}\rand a CR\n", [{"text": "[1] A note.\n{braces}\rand a CR\n"}]),
        ("a.md", ">A quotation\nWELL\n", [{"text": ">A quotation\nWELL\n"}]),
    ],
)
def test_shapes_in_which_data_arrives(name, content, expected, save):
    assert read(save(name, content)) == expected


def calling(arguments):
    return {"messages": [USER, REPLY | {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "empty"),
        ("a.csv", "text,label\n", "no records"),
        ("a.json", "[ ]", "empty"),
        ("a.parquet", "", "empty"),
        ("a.parquet", (INPUTS / "text_lfs_pointer.txt").read_bytes(), "LFS"),
        ("a.txt", b"\x7fELF\x02\x01\x00\x00", "binary"),
        ("a.txt", "words".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: .*UTF-8.*--encoding"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0", "zip file.*save it as CSV"),
        ("a.txt.gz", gzip.compress(b"some words " * 50, mtime=0)[:-9], "cut off"),
        ("a.txt.zst", zstd(b"some words " * 50)[:-3], "cut off"),
        ("a.txt.xz", lzma.compress(b"some words " * 50, preset=0)[:-9], "cut off"),
        ("a.parquet", (INPUTS / "text_shard.parquet").read_bytes()[:-20], "not a whole Parquet"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*cut off"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b', "line 3: .*cut off"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*comma"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*after the array"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: .*object"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "twice"),
        ("a.jsonl", '{"text": "a\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"text": ["a"]}', "list, not text"),
        ("a.jsonl", jsonl({"text": "a", "label": "x"}, {"text": "b"}), "line 2: .*label"),
        ("a.jsonl", jsonl({"input_ids": [1, -2]}), "whole numbers"),
        ("a.jsonl", jsonl({"input_ids": [1, 2.5]}), "whole numbers"),
        ("a.jsonl", jsonl({"messages": [USER, {"role": "assistant", "text": "A"}]}), "no content, only 'role', 'text'"),
        ("a.jsonl", jsonl({"messages": [USER, REPLY | {"weight": 0.5}]}), "weight 0.5"),
        ("a.jsonl", jsonl({"messages": [USER, REPLY], "images": ["door.png"]}), "image"),
        ("a.jsonl", jsonl(calling("{")), "arguments"),
        ("a.jsonl", jsonl({"context": "C", "fields": [FIELD | {"keep": "maybe"}]}), "keep"),
        ("a.csv", 'text,label\na,x\n"b,x\nc,y\n', "line 3: a quote"),
        ("a.csv", "text,label\na,x\nb", "line 3: the row has 1 field"),
        ("a.csv", "text,text,text,label\na,b,c,x\n", "two fields are named 'text'"),
        ("a.csv", "Survey\nsrc;tgt\na;b\n", "'src', 'tgt'.*--columns"),
        ("a.csv", "type,body\ntext,a\ntext,b\n", "'type', 'body'.*--columns"),
        ("a.fasta", "MKV\n>one\nMKV\n", "line 1: .*>NAME"),
        ("a.fasta", ">one\nMKV\n>two\nMK4\n", "line 3: .*'4'"),
    ],
)
def test_refusals_name_the_file_and_the_cause(name, content, message, save):
    path = save(name, content)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}.*{message}"):
        read(path)


def test_tool_arguments_are_one_object_however_they_were_saved(save):
    first, second = read(save("a.jsonl", jsonl(calling('{"x": 1}'), calling({"x": 1}))))
    assert first == second
    assert first["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_parquet_does_not_give_one_tool_the_arguments_of_another(tmp_path):
    rows = [calling({"x": 1}) | {"tools": [{"name": "f"}]}, calling({"y": 2}) | {"tools": [{"about": "g"}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text(jsonl(*rows))
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.jsonl")


def test_malformed_records_are_counted_on_request(save, capsys):
    path = save("a.jsonl", b'{"text": "a"}\n{"text": \n{"text": "caf\xe9"}\n{"text": ""}\n{"text": "b"}\n')
    assert read(path, skip_bad_records=True) == [{"text": "a"}, {"text": "b"}]
    assert re.search(r"2 records .*line 2: not valid JSON.*1 record with an empty text", capsys.readouterr().err)


def test_options_say_what_detection_cannot(save):
    assert read(INPUTS / "labelled_cp1252.csv", encoding="cp1252")[1]["text"] == "The crème brûlée was cold"
    table = save("a.csv", "text,Body,label\na,b,\nc,d,x\n")
    assert read(table, "text") == [{"text": "a"}, {"text": "c"}]
    assert read(table, "labelled", labels_optional=True) == [{"text": "a"}, {"text": "c", "label": "x"}]
    assert read(table, columns=("text=body", "label=text"))[0] == {"text": "b", "label": "a"}
    assert read(save("a.txt", "text\tlabel\na, b\tx\n"), "labelled") == LABELLED
    for name, content in [("b.txt", "a, b\r\n\r\ntext\r\n"), ("b.csv", "Text\na, b\nc\n")]:
        assert read(save(name, content), "labelled", labels_optional=True)[0] == {"text": "a, b"}
    nested = save("b.jsonl", jsonl({"translation": {"de": "Q", "en": "A"}}))
    assert read(nested, columns=("prompt=translation.de", "answer=translation.en")) == PAIR
    for columns, message in [("text=bdy", "'Body'"), ("txt=body", "'text'"), ("body", "FIELD=NAME")]:
        with pytest.raises(InputError, match=message):
            read(table, columns=(columns,))
    with pytest.raises(InputError, match="not a known text encoding"):
        read(table, encoding="klingon")
    with pytest.raises(InputError, match=r"plain text.*messages"):
        read(INPUTS / "text_plain_crlf.txt", "chat", "pairs")


def test_records_know_where_they_came_from(save, capsys):
    rows = jsonl({"id": 7, "split": "val", "context": "C", "fields": [FIELD]})
    paths = [save("a.jsonl", "\n" + rows), save("empty.txt", ""), save("b.json", json.dumps(SQUAD))]
    first, second = read_records(list(map(str, paths)), ReadOptions())
    assert (first.id, first.split, first.place, second.group) == ("7", "val", f"{paths[0]}, line 2", "T")
    assert re.search("1 record with an empty file.*1 record with no target", capsys.readouterr().err)
    protein = save("proteins.txt", ">sp|P1 kinase\n" + "MKVLA" * 12 + "\n")
    assert is_fasta(str(protein)) and not is_fasta(str(paths[0]))
    assert next(read_records([str(protein)], ReadOptions())).id == "sp|P1 kinase"


@pytest.mark.parametrize("text", ["one two\r\n  three\r\n" * 40, "x\r\n" * 99, "雨" * 99, " " * 30 + "late"])
def test_pieces_of_a_long_text_join_to_the_whole(text, save, monkeypatch):
    monkeypatch.setattr(formats, "PIECE", 17)
    path = save("a.txt", text)
    pieces = list(read_records([str(path)], ReadOptions(pieces=True)))
    assert [piece.continues for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    assert len(pieces) > 1
    assert "".join(piece.fields["text"] for piece in pieces) == read(path)[0]["text"] == text.replace("\r\n", "\n")


def test_an_id_or_a_title_of_nan_is_missing(tmp_path):
    path = tmp_path / "frame.jsonl"
    path.write_text('{"text": "a", "id": NaN, "title": NaN}\n{"text": "b", "id": 0, "title": "B"}\n')
    assert [(record.id, record.group) for record in read_records([path], ReadOptions())] == [(None, None), ("0", "B")]


def test_a_stray_nul_is_named_with_its_line(tmp_path):
    path = tmp_path / "export.csv"
    path.write_text("text,label\nfine,a\npadded\0,b\n")
    with pytest.raises(InputError, match="Line 3 has a NUL"):
        list(read_records([path], ReadOptions()))
