"""Whatever a standard writer saves comes back exactly; whatever else is refused, within stated limits."""

import csv
import gzip
import io
import json
import runpy
import tracemalloc

import pyarrow
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyarrow import parquet

from treadle.data.read import json_files
from treadle.data.read.records import ReadOptions, read_records
from treadle.errors import InputError

from support import TESTS

TEXTS = st.text("ab ,;\t|\"'\n\\{}[]:é雨🙂\u2028\x85", min_size=1, max_size=12).filter(str.strip)
PAIRS = st.lists(st.fixed_dictionaries({"prompt": TEXTS, "answer": TEXTS}), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def read(path):
    return list(read_records([str(path)], ReadOptions()))


@given(PAIRS, st.sampled_from(",;\t"), LINE_ENDS, ENCODINGS, st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
def test_tables_round_trip(folder, pairs, delimiter, line_end, encoding, quoting):
    if delimiter == "\t" and quoting == csv.QUOTE_MINIMAL:
        # A line of a cell that has a row's tabs cannot be told from a row after a stray quote.
        assume(not any("\t" in cell and "\n" in cell for pair in pairs for cell in pair.values()))
    text = io.StringIO()
    rows = [["A title"], [], ["Prompt", "Answer"], *([pair["prompt"], pair["answer"]] for pair in pairs)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(rows)
    (folder / "a.csv").write_text(text.getvalue(), encoding, newline=line_end)
    assert [record.fields for record in read(folder / "a.csv")] == pairs


@given(PAIRS, st.sampled_from([None, 2]), st.booleans(), st.booleans(), LINE_ENDS, ENCODINGS, st.integers(24, 60))
def test_json_round_trips_wherever_blocks_end(folder, pairs, indent, array, escape, line_end, encoding, block):
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=escape) for value in ([pairs] if array else pairs))
    (folder / "a.json").write_text(text, encoding, newline=line_end)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "HEAD", block)
        records = read(folder / "a.json")
    assert [record.fields for record in records] == pairs
    lines_each = 4 if indent else 0 if array else 1
    assert [record.line for record in records] == [
        1 + bool(array and indent) + n * lines_each for n in range(len(pairs))
    ]


@given(PAIRS, st.floats(0.1, 1, exclude_max=True))
def test_an_array_cut_anywhere_is_refused(folder, pairs, share):
    text = json.dumps(pairs)
    (folder / "a.json").write_text(text[: int(share * len(text))])
    with pytest.raises(InputError, match="cut off"):
        read(folder / "a.json")


def test_damaged_files_give_records_or_a_refusal(tmp_path):
    fuzz = runpy.run_path(str(TESTS.parent / "scripts" / "fuzz_readers.py"))["fuzz"]
    outcomes = fuzz(tmp_path, rounds=600, seed=0)
    assert outcomes.keys() == {"read", "refused"}
    assert min(outcomes.values()) > 60


@pytest.mark.parametrize("shape", ["{}\n", "[{}]"])
def test_nesting_is_limited_to_the_stated_depth(shape, tmp_path):
    def nested(depth):
        (tmp_path / "a.json").write_text(
            shape.format('{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
        )
        return read(tmp_path / "a.json")

    assert len(nested(json_files.MAX_NESTING)) == 1
    for depth in (json_files.MAX_NESTING + 1, 100_000):
        with pytest.raises(InputError, match="limit of 100 levels"):
            nested(depth)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl.gz", b'{"text": "', b"a"), ("a.txt.zst", b"", b"a b "), ("a.jsonl.zst", b'{"text": "a"}', b"\n")],
)
def test_a_small_file_that_expands_without_end_is_refused_in_little_memory(name, start, filler, tmp_path):
    compress = gzip.compress if name.endswith(".gz") else lambda data: pyarrow.compress(data, "zstd", asbytes=True)
    (tmp_path / name).write_bytes(compress(start) + compress(filler * (1 << 20)) * 4000)  # 4 GB or more
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit"):
            for _ in read_records([str(tmp_path / name)], ReadOptions(pieces=True)):
                pass
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "', "a"),
        ("a.json", '[{"text": "', "a"),
        ("a.csv", 'text,label\n"', "a" * 99 + "\n"),
        ("a.fasta", ">one\n", "M" * 99 + "\n"),
        ("a.txt", "", "a"),
    ],
)
def test_a_record_is_limited_in_every_format(name, start, filler, tmp_path, monkeypatch):
    for module in ("decoding", "formats", "json_files", "tables", "records"):
        monkeypatch.setattr(f"treadle.data.read.{module}.MAX_RECORD", 100_000)
    (tmp_path / name).write_text(start + filler * (300_000 // len(filler)))
    with pytest.raises(InputError, match="longer than the limit"):
        read(tmp_path / name)


def test_parquet_is_refused_by_what_it_claims_or_turns_out_to_hold(tmp_path):
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 100_000, ["a" * (1 << 20)])
    parquet.write_table(
        pyarrow.table({"text": repeated}), tmp_path / "b.parquet", compression="zstd", store_schema=False
    )
    with pytest.raises(InputError, match="expands past the limit"):
        read(tmp_path / "b.parquet")
    with parquet.ParquetWriter(
        tmp_path / "a.parquet", pyarrow.schema({"text": "string"}), compression="zstd"
    ) as writer:
        for _ in range(9):
            writer.write_table(pyarrow.table({"text": ["a" * (8 << 20)]}))
    with pytest.raises(InputError, match="expands past the limit"):
        read(tmp_path / "a.parquet")
