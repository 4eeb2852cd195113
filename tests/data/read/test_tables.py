"""Spreadsheets, Arrow files, and text tables that do not keep to the rules of CSV."""

import csv
import datetime
import json

import openpyxl
import pyarrow
import pytest
from pyarrow import feather, ipc

from treadle.analysis.records import kinds_to_read
from treadle.data.read.records import ReadOptions, read_records
from treadle.errors import InputError

from support import TESTS

CASES = json.loads((TESTS / "inputs" / "cases.json").read_text())


def read(*paths, kinds=(), **options):
    return [record.fields for record in read_records(list(map(str, paths)), ReadOptions(kinds, **options))]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def as_rows(records):
    """As a table holds them: a column for every field, and JSON in a cell for what is no text."""
    names = list({name: None for record in records for name in record})
    rows = [names]
    for record in records:
        values = [record.get(name, "") for name in names]
        rows.append([value if isinstance(value, str) else json.dumps(value) for value in values])
    return rows


@pytest.mark.parametrize("container", ["xlsx", "csv", "arrow", "feather"])
def test_every_case_reads_the_same_from_another_container(container, tmp_path):
    path = tmp_path / f"a.{container}"
    for case in CASES:
        if "records" not in case or "columns" in case or not case["file"].endswith(".jsonl"):
            continue
        lines = (TESTS / "inputs" / case["file"]).read_text("utf-8-sig").split("\n")
        stored = [json.loads(line) for line in lines if line.strip()]
        stored = [{name: value for name, value in record.items() if value is not None} for record in stored]
        names, *rows = as_rows(stored)
        if container == "xlsx":
            workbook(path, Data=[["An export"], [], [name.upper() for name in names], *rows])
        elif container == "csv":
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file, delimiter=";").writerows([names, *rows])
        else:
            table = pyarrow.Table.from_pylist([dict(zip(names, row, strict=True)) for row in rows])
            if container == "feather":
                feather.write_feather(table, path)
            else:
                with ipc.new_stream(str(path), table.schema) as writer:
                    writer.write_table(table)
        assert read(path, kinds=kinds_to_read(case["kind"])) == case["records"], case["file"]


def test_cells_are_text_and_rows_keep_their_numbers(tmp_path, capsys):
    rows = [[], [None, "Text", "Label"], [None, 1984, 7], [None, "b"], [None, datetime.date(2024, 1, 2), 0.1 + 0.2]]
    path = workbook(tmp_path / "a.xlsx", Notes=[["Made in March", "by Ada"]], Data=rows)
    assert read(path) == [{"text": "1984", "label": "7"}, {"text": "2024-01-02", "label": "0.3"}]
    told = capsys.readouterr().err
    assert "the sheet 'Notes'" in told and "a.xlsx, line 4" in told


def test_sheets_that_are_named_for_splits_are_splits(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Train=[["text"], ["a"]], Test=[["text"], ["b"]])
    assert read(path, split="train") == [{"text": "a"}]


@pytest.mark.parametrize("name", ["labelled_workbook.xlsx", "chat_saved_to_disk/data-00000-of-00001.arrow"])
def test_a_cut_off_file_is_refused(name, tmp_path):
    path = tmp_path / name.rpartition("/")[2]
    path.write_bytes((TESTS / "inputs" / name).read_bytes()[:-60])
    with pytest.raises(InputError, match="not a whole"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("a.csv", 'prompt, answer\nHi, "Hello, you"\nBye, See you\n', ["Hello, you", "See you"]),
        ("a.csv", 'prompt,answer\nHi, "Hello"\nCat:, Katze\nSay," ""it"""\n', ["Hello", " Katze", ' "it"']),
        ("a.tsv", 'prompt\tanswer\nQ\t"two\nlines"\nQ\t"a ""word"""\n', ["two\nlines", 'a "word"']),
        ("a.tsv", 'prompt\tanswer\nQ\t"opens\nQ\tnever closes\n', ['"opens', "never closes"]),
        ("a.tsv", "prompt\tanswer\n" + "Q\tA\n" * 20_000 + 'Q\t"a\nQ\tb"\n', ["A"] * 20_000 + ['"a', 'b"']),
    ],
    ids=range(5),
)
def test_quotes_and_spaces_as_people_type_them(name, content, answers, tmp_path):
    (tmp_path / name).write_text(content)
    assert [record["answer"] for record in read(tmp_path / name)] == answers


def test_a_run_of_the_first_version_stops_where_its_records_would_differ():
    names = ["stray_quotes.tsv", "question_sentence.tsv", "class_names.parquet", "minus_one.parquet"]
    for name in [*(f"labelled_{name}" for name in names), "ids_padded_with_labels.jsonl"]:
        with pytest.raises(InputError, match=r"line \d.*treadle 0\.1.*--init"):
            read(TESTS / "inputs" / name, reader_version=1)
    assert len(read(TESTS / "inputs" / "labelled_semicolons.csv", reader_version=1)) == 3


def test_other_files_in_a_folder(tmp_path, capsys):
    contents = {"a.ffn": b">g\natgc\n", "b.pep": b">p\nMKV\n", "c.pdf": b"%PDF-1.4\n", "d.txt": b"\0\1\2"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    *usable, broken = sorted(tmp_path.iterdir())
    assert read(*usable) == [{"text": "ATGC"}, {"text": "MKV"}]
    assert "c.pdf, a pdf file" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"d\.txt is a binary file"):
        read(*usable, broken)
