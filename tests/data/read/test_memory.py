"""Records and tables that a program holds go through the same reader as files."""

import datasets
import numpy as np
import pandas
import pyarrow
import pytest

import treadle
from treadle.data.read.memory import as_patterns
from treadle.data.read.records import ReadOptions, read_records
from treadle.errors import InputError

from support import assert_identical, job, weights, write_jsonl

ROWS = [{"text": f"Flat {n} reports {label}", "label": label} for n, label in enumerate(["heat", "noise"] * 12)]
HOLDERS = {
    "list": list,
    "pandas": pandas.DataFrame,
    "arrow": pyarrow.Table.from_pylist,
    "dataset": datasets.Dataset.from_list,
    "class labels": lambda rows: datasets.Dataset.from_list(rows).class_encode_column("label"),
    "selection": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
    "transform": lambda rows: datasets.Dataset.from_list([{"row": row} for row in rows]).with_transform(
        lambda batch: {name: [row[name] for row in batch["row"]] for name in ("text", "label")}
    ),
}


def read(data):
    return [record.fields for record in read_records(as_patterns(data, "data"), ReadOptions())]


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_each_holder_gives_the_records_and_is_known_by_its_content(holder):
    assert read(holder(ROWS)) == ROWS
    assert (
        as_patterns(holder(ROWS), "data") == as_patterns(holder(ROWS), "data") != as_patterns(holder(ROWS[1:]), "data")
    )


def test_values_of_pandas_and_numpy(capsys):
    frame = pandas.DataFrame({"text": ["a", 1984, "c"], "label": pandas.array([1, 0, None], "Int64"), "x": object()})
    assert read(frame) == [{"text": "a", "label": "1"}, {"text": "1984", "label": "0"}]
    assert "line 3" in (told := capsys.readouterr().err) and "'x'" in told
    assert read([{"input_ids": np.arange(3)}]) == [{"input_ids": [0, 1, 2]}]
    with pytest.raises(InputError, match="not text"):
        read([{"text": object()}])
    with pytest.raises(InputError, match="streaming"):
        read(datasets.Dataset.from_list(ROWS).to_iterable_dataset())


def test_a_dataset_dict_keeps_its_splits():
    splits = {"train": ROWS[:10], "validation": ROWS[10:14], "test": ROWS[14:]}
    data = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    assert job("classifier", data=data, tokenizer="bytes").facts["examples"] == 10


def test_a_run_resumes_and_equals_one_on_a_file(tmp_path):
    common = {"tokenizer": "bytes", "model.depth": 1, "steps": 2, "seq_len": 16, "batch_rows": 2}
    held = {"data": pandas.DataFrame(ROWS[4:]), "eval_data": ROWS[:4], "out": tmp_path / "held"}
    treadle.train("quick", **common, **held, stop_after=1)
    with pytest.raises(InputError, match="defined otherwise"):
        treadle.train("quick", **common, **held | {"data": ROWS[5:]})
    summary = treadle.train("quick", **common, **held)
    files = {
        "data": write_jsonl(tmp_path / "a.jsonl", ROWS[4:]),
        "eval_data": write_jsonl(tmp_path / "b.jsonl", ROWS[:4]),
    }
    treadle.train("quick", **common, **files, out=tmp_path / "saved")
    assert_identical(weights(tmp_path / "held"), weights(tmp_path / "saved"))
    assert treadle.load(tmp_path / "held").evaluate(ROWS[:4])["loss"] == pytest.approx(summary["eval"]["loss"])
