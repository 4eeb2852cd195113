"""Fine-tuning treadle's own encoder on labels."""

import json

import pytest
import torch
import torch.nn.functional as F

import treadle
from treadle.objectives.tags import summarize_sets
from treadle.recipes.encoder.classifier.objective import ClassObjective

from support import TESTS, assert_identical, job, refused, run, summary, weights, write_jsonl
from support.encoder import FLAGS, SHAPE, documents, packed, tickets, tiny, write_csv

CASES = [case for case in json.loads((TESTS / "inputs/cases.json").read_text()) if case["kind"] == "labelled"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("classifier") / "tickets.csv", tickets())


@pytest.fixture(scope="module")
def encoder(data):
    run("train", "encoder-laptop", "--data", data, "--out", out := data.with_name("encoder"), *FLAGS, "--steps", 3)
    return out


@pytest.fixture(scope="module")
def trained(data, encoder):
    run("train", "classifier", "--data", data, "--init", encoder, "--out", out := data.with_name("run"), "--steps", 40)
    return out


@torch.no_grad()
def test_the_loss_is_pytorchs():
    model, labels, class_weights = tiny(labels="abc"), [2, 0, 0, 1, 2], [0.5, 2.0, 1.0]
    ids = documents([5, 9, 4, 12, 6])
    objective, batch = ClassObjective("abc", class_weights, 0.2), packed(ids, 20, labels)
    loss = objective.terms(model, batch, model(batch))["cross_entropy"] / objective.counts(batch)["cross_entropy"]
    logits = torch.stack([model(packed([d], len(d))).hidden[0, 0] for d in ids]) @ model.classifier.weight.T
    want = F.cross_entropy(logits, torch.tensor(labels), torch.tensor(class_weights), label_smoothing=0.2)
    torch.testing.assert_close(loss, want)
    result = objective.summarize(objective.measure(model, batch, model(batch)))
    assert result["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(labels)).item())
    assert result["accuracy"] == (logits.argmax(1) == torch.tensor(labels)).sum().item() / 5


def test_the_figures_of_a_confusion_matrix():
    confusion = torch.tensor([[5, 1, 0, 0], [3, 2, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    result = ClassObjective("abcd").summarize({"loss": torch.tensor(6), "weight": 12, "confusion": confusion})
    assert (result["accuracy"], result["macro_f1"]) == pytest.approx((7 / 12, (10 / 14 + 4 / 9 + 0) / 3))
    assert [tuple(pair.values()) for pair in result["most_confused"]] == [("b", "a", 3), ("a", "b", 1), ("c", "b", 1)]


def test_it_learns_and_labels_a_file_without_labels(trained, tmp_path):
    unseen = list(tickets(10, seed=1))
    result = json.loads(run("eval", trained, "--data", write_csv(tmp_path / "a.csv", unseen), "--json").out)
    assert result["accuracy"] >= 0.9 and result["tokens"] == 30
    bare = write_csv(tmp_path / "b.csv", [(text,) for text, _ in unseen], ["text"])
    scored = [json.loads(line) for line in run("score", trained, "--data", bare).out.splitlines()]
    assert sum(s["label"] == label for s, (_, label) in zip(scored, unseen, strict=True)) / 30 == result["accuracy"]
    assert all(s.keys() == {"label", "probability"} and 1 / 3 < s["probability"] < 1 for s in scored)
    alone = scored[7] | {"probability": pytest.approx(scored[7]["probability"], rel=1e-5)}
    assert treadle.load(trained).classify([unseen[7][0]]) == [alone]


def test_the_config_repeats_the_run(trained, tmp_path):
    run("train", trained / "config.toml", "--out", tmp_path)
    assert_identical(weights(tmp_path), weights(trained))


def test_it_starts_from_the_encoder_with_a_fresh_head_unless_the_labels_are_the_same(data, encoder, trained, tmp_path):
    started = job("classifier", data=data, init=encoder)
    assert_identical({name: read() for name, read in started.weights.items()}, weights(encoder))
    assert all(not torch.equal(weights(trained)[name], value) for name, value in weights(encoder).items())
    assert "classifier.weight" in job("classifier", data=data, init=trained).weights
    other = write_csv(tmp_path / "a.csv", [("a", "x"), ("b", "y"), ("c", "z")])
    assert "classifier.weight" not in job("classifier", data=other, init=trained).weights


def test_a_sorted_file_is_shuffled_and_split_by_class(data):
    made = job("classifier", data=data, model=SHAPE)
    first, rows = made.stream.rows(0, 0, 1), made.evaluations[0].sets["tickets"]
    held_out = rows.take(torch.arange(len(rows)).numpy())
    assert first.targets[first.weights > 0].unique().tolist() == [0, 1, 2]
    assert held_out.targets[held_out.weights > 0].bincount().tolist() == [4, 4, 4]


def test_pairs_and_named_validation_sets(tmp_path):
    def pairs(name, seed):  # only the second text tells the label
        records = [{"premise": "hello", "hypothesis": text, "label": label} for text, label in tickets(20, seed)]
        return write_jsonl(tmp_path / name, records)

    sets = [f"matched={pairs('m.jsonl', 1)}", f"mismatched={pairs('x.jsonl', 2)}"]
    words = ["--data", pairs("t.jsonl", 0), "--eval-data", *sets, "--out", tmp_path / "run", "--steps", 40, *FLAGS]
    run("train", "classifier", *words)
    results = summary(tmp_path / "run")["eval"]["sources"]
    assert list(results) == ["matched", "mismatched"] and results["matched"]["loss"] != results["mismatched"]["loss"]
    assert all(result["tokens"] == 60 and result["accuracy"] > 0.8 for result in results.values())


def test_class_weights(tmp_path):
    data = write_csv(tmp_path / "a.csv", [("a", "x=1")] * 3 + [("b", "y")])
    for given, want in ((["balanced"], [2 / 3, 2]), (["x=1=0.5"], [0.5, 1])):
        made = job("classifier", data=data, class_weights=given, holdout=0)
        assert made.objective.class_weights.tolist() == pytest.approx(want)
    assert "Did you mean 'y'" in refused("train", "classifier", "--data", data, "--class-weights", "yy=2")
    assert "must be 0 or more" in refused("train", "classifier", "--data", data, "--class-weights", "y=-2")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_spreadsheets_as_people_save_them(case, tmp_path):
    words = ["train", "classifier", "--data", TESTS / "inputs" / case["file"], "--out", tmp_path, *FLAGS, "--steps", 1]
    if "refusal" in case:
        assert f"{case['file']}, line {case['refusal']['line']}" in refused(*words)
        return
    run(*words)
    assert set(treadle.load(tmp_path).model.labels) == {record["label"] for record in case["records"]}


def test_one_class_is_refused(tmp_path):
    data = write_csv(tmp_path / "a.csv", [("a", "spam"), ("b", "spam")])
    assert "a.csv: every example has the label 'spam'" in refused("train", "classifier", "--data", data)


def test_doubtful_labels(tmp_path):
    data = write_csv(tmp_path / "a.csv", [("a", number) for number in range(200)])
    assert "200 different labels" in refused("train", "classifier", "--data", data)


def test_a_label_that_training_lacks_is_refused(data, trained, tmp_path):
    other = write_csv(tmp_path / "dev.csv", [("a", "login"), ("b", "Billing")])
    for words in (["train", "classifier", "--data", data, "--eval-data", other], ["eval", trained, "--data", other]):
        assert "dev.csv, line 3: the label 'Billing'" in (message := refused(*words)) and "mean 'billing'" in message


def test_a_long_text_is_cut_and_the_user_told(tmp_path, capsys):
    records = [{"text": "a", "label": 0}, {"text": "b" * 50, "text_pair": "cd", "label": 1}]
    bare = {"tokenizer": "bytes", "token_dropout": 0, "holdout": 0, "shuffle": False}
    made = job("classifier", data=write_jsonl(tmp_path / "a.jsonl", records), seq_len=8, batch_rows=2, **bare)
    assert made.tokenizer.decode(made.stream.rows(0, 1, 2).tokens[0].tolist(), True) == "[CLS]bbb[SEP]cd[SEP]"
    assert "a.jsonl, line 2" in capsys.readouterr().err


def test_defaults_follow_the_size_of_the_data(tmp_path):
    small, large = (job("classifier", data=write_csv(tmp_path / f"{n}.csv", tickets(n))) for n in (40, 2000))
    assert small.facts["epochs"] > 2 * large.facts["epochs"] and small.steps < large.steps
    assert small.settings.holdout > large.settings.holdout


def test_very_many_classes_take_memory_in_proportion():
    labels = [str(number) for number in range(100_000)]  # a full table of confusions would take 80 GB
    model, objective = tiny(labels=labels), ClassObjective(labels)
    batch = packed(documents([5, 9, 4]), 20, [7, 99_999, 7])
    with torch.no_grad():
        sums = objective.measure(model, batch, model(batch))
    result = summarize_sets(objective, {"a": sums, "b": sums})
    assert [result["classes"][label]["count"] for label in (7, 8, 99_999)] == [4, 0, 2]
    assert sum(pair["count"] for pair in result["most_confused"]) == 6 * (1 - result["accuracy"])
