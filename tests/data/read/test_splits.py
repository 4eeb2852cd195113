"""A dataset says what is for training. That is trained on, validation is evaluated, and test is left out."""

import json
from pathlib import Path

import datasets
import pytest

from treadle.data.read.records import ReadOptions, read_records
from treadle.errors import InputError
from treadle.recipes.shared.splitting import find_data
from treadle.settings.run import Settings

from support import TESTS, job, refused, run, write_jsonl

INPUTS = TESTS / "inputs"
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train_sft
    path: [en/a-*]
  - split: dev
    path: en/b.jsonl
- config_name: de
  data_dir: de
---
"""


def texts(**settings):
    """What is trained on and what is evaluated."""
    data = find_data(Settings(**{key: (str(v),) if isinstance(v, Path) else v for key, v in settings.items()}))
    records = data.map(lambda source: list(read_records(source.files, ReadOptions().for_source(source))))
    return [
        [record.fields["text"] for part in side.values() for record in part]
        for side in (records.train, records.held_out)
    ]


def save(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(name if name.endswith((".txt", ".py")) else json.dumps({"text": name}))
    return folder


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        (["train.jsonl"], ["dev.jsonl"], ["test.jsonl", "sample_submission.jsonl"]),
        (["Train/a.txt", "Train/b.txt"], ["Val/a.txt"], ["TEST/a.txt"]),
        (["c4-train.00000-of-01024.json"], ["c4-validation.00000-of-00008.json"], []),
        (["d/train_sft-00000-of-00001.json"], [], ["d/test_sft-00000-of-00001.json", "d/extra-00000-of-00001.json"]),
        (["reviews.jsonl"], [], ["reviews_test.jsonl"]),
        (["a.jsonl", "b.jsonl"], [], ["test/a.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
        (["asyncio-dev.txt", "emma.txt", "the_acid_test.txt", "the_train_robbery.txt"], [], []),
        (["a.txt", "test/test_a.py", "train.py"], [], []),
        (["test-0.jsonl", "test-1.jsonl"], [], []),
    ],
)
def test_names_of_files_and_folders(train, validation, left_out, tmp_path, capsys):
    folder = save(tmp_path / "set", *train, *validation, *left_out)
    assert texts(data=folder) == [train, validation]
    told = capsys.readouterr().err
    assert ("leaving out" in told) == bool(left_out)
    assert all(Path(name).name in told for name in left_out)
    assert texts(data=folder / "**" / "*")[0] == train


def test_flags_choose_other_splits(tmp_path):
    folder = save(tmp_path / "set", "train.jsonl", "val.jsonl", "test.jsonl")
    assert texts(data=folder, data_split="test", eval_split="train") == [["test.jsonl"], ["train.jsonl"]]
    assert texts(data=folder, data_split="all") == [["test.jsonl", "train.jsonl", "val.jsonl"], []]
    assert texts(data=folder, eval_data=folder, eval_split="test") == [["train.jsonl"], ["test.jsonl"]]
    assert texts(data=folder, holdout=0) == [["train.jsonl"], []]
    assert texts(data=folder, reader_version=1) == [["test.jsonl", "train.jsonl", "val.jsonl"], []]
    for settings, message in [
        ({"data_split": "tset"}, "no such split.*'test'"),
        ({"eval_split": "tset"}, "no such split.*'test'"),
        ({"eval_split": "train"}, "is trained on"),
        ({"data_config": "en"}, "no.* configurations"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(data=folder, **settings)


def test_a_card_names_configurations_and_their_splits(tmp_path):
    folder = save(tmp_path / "set", "en/a-1.jsonl", "en/b.jsonl", "en/c.jsonl", "de/train.jsonl", "de/test.jsonl")
    (folder / "README.md").write_text(CARD, newline="\r\n")
    assert texts(data=folder, data_config="en") == [["en/a-1.jsonl"], ["en/b.jsonl"]]
    assert texts(data=folder, data_config="de") == [["de/train.jsonl"], []]
    with pytest.raises(InputError, match=r"'en', 'de'.*--data-config"):
        texts(data=folder)


def test_a_saved_dataset_keeps_its_splits_and_not_its_cache(tmp_path):
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "spare")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": "mapped"})
    assert list((tmp_path / "set" / "train").glob("cache-*"))
    assert texts(data=tmp_path / "set") == [["train"], ["validation"]]


def test_records_name_their_split(tmp_path, capsys):
    splits = [" Train", "TEST", None, "Valid", "test"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": str(n), "Split": split} for n, split in enumerate(splits)])
    assert texts(data=path) == [["0", "2"], ["3"]]
    assert "left out 1 record marked 'TEST'" in capsys.readouterr().err
    assert texts(data=path, data_split="test") == [["1", "4"], ["3"]]
    (tmp_path / "b.json").write_text(json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}))
    assert texts(data=tmp_path / "b.json") == [["a"], []]
    with pytest.raises(InputError, match=r"marked 'test'.*--data-split"):
        texts(data=write_jsonl(tmp_path / "c.jsonl", [{"text": "a", "split": "test"}]))


def test_a_classifier_trains_on_the_training_split_alone(capsys):
    built = job("classifier", data=INPUTS / "hub_dataset", tokenizer="bytes")
    assert (built.facts["examples"], list(built.model.labels)) == (64, ["bad", "good"])
    assert "evaluating on validation" in capsys.readouterr().err
    assert job("classifier", data=INPUTS / "labelled_split_column.csv", holdout=0).facts["examples"] == 32
    assert "left out 16 records marked 'test'" in capsys.readouterr().err


def test_limit_counts_the_records_that_train(tmp_path):
    assert job("classifier", data=INPUTS / "labelled_split_column.csv", limit=10).facts["examples"] == 10
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n:099}"} for n in range(200)])
    built = job("quick", data=path, limit=7, tokenizer="bytes", seq_len=10, batch_rows=1, epochs=1)
    assert built.steps == (7 * 100 - 1) // 10


def test_show_and_prepare_take_the_training_split(tmp_path):
    shown = run("data", "show", INPUTS / "hub_dataset")
    assert "64 labelled records" in shown.err and "leaving out" in shown.err
    assert len(run("data", "show", INPUTS / "hub_dataset", "--json", "--data-split", "test").out.splitlines()) == 16
    folder = save(tmp_path / "set", "train.jsonl", "test.jsonl")
    assert "Wrote 12 tokens" in run("data", "prepare", folder, "--out", tmp_path / "out", "--tokenizer", "bytes").out
    assert "--data-split" in refused("data", "prepare", folder, "--out", tmp_path / "out", "--data-split", "dev")
