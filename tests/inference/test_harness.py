"""The adapter against the harness's own transformers back end, and the command on a model that transformers lacks."""

import json
from functools import partialmethod
from types import SimpleNamespace

import pytest

import treadle

from support import TESTS, run

GOLDEN = TESTS / "golden" / "post" / "tiny"


def asked(*arguments):
    return [SimpleNamespace(args=one) for one in arguments]


def test_each_kind_of_request_gets_the_answer_of_the_transformers_back_end():
    from lm_eval.models.huggingface import HFLM

    from treadle.inference.harness import HarnessModel

    ours = HarnessModel(treadle.load(GOLDEN / "policy"), max_length=32)
    theirs = HFLM(str(GOLDEN / "policy"), device="cpu", dtype="float32", max_length=32)
    pairs = asked(("warp and", " weft"), ("warp and", " loom"), ("", "silk"), ("dye " * 20, "red"))
    for got, wanted in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert got == (pytest.approx(wanted[0], abs=1e-4), wanted[1])
    texts = asked(("spin the yarn " * 6,), ("a",))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-3)
    prompts = asked(*[(text, {"until": ["z"], "max_gen_toks": 8}) for text in ("warp", "knot dye " * 5, "comb")])
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    history = [{"role": "user", "content": "warp"}]
    assert ours.tok_encode(ours.apply_chat_template(history)) == theirs.tok_encode(theirs.apply_chat_template(history))


def test_the_command_gives_a_mixture_of_experts_the_accuracy_of_eval(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    from lm_eval.tasks import TaskManager

    # Indexing the harness's thousands of tasks takes long.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    model, data = TESTS / "stored/0.1/models/moe", GOLDEN / "choices.jsonl"
    task = {
        "task": "weaving",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    (tmp_path / "weaving.yaml").write_text(json.dumps(task))
    run("harness", model, "--tasks", tmp_path / "weaving.yaml", "--output_path", tmp_path / "out")
    [written] = (tmp_path / "out").rglob("results*.json")
    theirs = json.loads(written.read_text())["results"]["weaving"]
    ours = treadle.load(model).evaluate(data)
    assert (theirs["acc,none"], theirs["acc_norm,none"]) == (ours["accuracy"], ours["accuracy_norm"])
    assert theirs["acc_stderr,none"] == pytest.approx(ours["accuracy_stderr"])
