"""Scores and lists of tags are not taken for classes, unless the user says that they are."""

import pytest

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.recipes.encoder.classifier.labels import check_are_classes
from treadle.recipes.encoder.labelled import read_examples
from treadle.recipes.encoder.special_tokens import add_cls_sep

from support import TESTS, job

SPECIALS = {f"{role}_token": f"[{role}]" for role in ("cls", "sep", "pad", "mask")}


@pytest.mark.parametrize(("name", "cause", "classes"), [("scores", "are scores", 26), ("several_tags", "one label", 6)])
def test_the_refusal_names_the_flag_that_overrules_it(name, cause, classes):
    data = TESTS / "inputs" / f"labelled_{name}.csv"
    with pytest.raises(InputError, match=f"{cause}.*--labels-are-classes"):
        job("classifier", data=data, tokenizer="bytes")
    assert job("classifier", data=data, tokenizer="bytes", labels_are_classes=True).facts["labels"] == classes


@pytest.mark.parametrize("names", [["0,5", "1", "4,25"], ["a", "b", "a | b"], ["a;b", "b;c"], ["['a', 'b']", "['a']"]])
def test_other_spellings_are_refused(names):
    with pytest.raises(InputError):
        check_are_classes("a.csv", names, 100)


@pytest.mark.parametrize(
    "names", [["0.0", "1.0", "2.0"], ["-1", "0", "1"], ["Lyon, France", "Paris, France", "France"]]
)
def test_classes_pass(names):
    assert check_are_classes("a.csv", names, 100) is None


def test_a_model_that_knows_classes_by_number_takes_a_file_that_names_them():
    source = Source("a", (str(TESTS / "inputs" / "labelled_class_names.parquet"),))
    (examples,) = read_examples(source, add_cls_sep(Tokenizer.of_bytes(SPECIALS)), None, 300, ReadOptions(), 64)
    assert examples.numbered(["0", "1"]).labels.tolist() == [1, 0, 1]
    assert examples.numbered(["weather", "sport"]).labels.tolist() == [0, 1, 0]
