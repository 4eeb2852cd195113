"""sample --data, eval on tasks, score --out and tools, on a tiny model whose right answers are known."""

import csv
import json
import math
import statistics
import tracemalloc

import openpyxl
import pytest

import treadle
from treadle.errors import InputError
from treadle.inference.chat import Conversation
from treadle.inference.result_files import write_results

from support import TESTS, attempt, refused, run, write_jsonl

GOLDEN = TESTS / "golden" / "post" / "tiny"
POLICY = GOLDEN / "policy"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
GREEDY = ("--temperature", 0, "--max-tokens", EXPECTED["greedy"]["max_tokens"])
TOO_LONG = "warp " * 2000
CLASSIFIER = TESTS / "stored/0.1/models/classifier"


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


CHATS = lines_of((GOLDEN / "chats.jsonl").read_text())


@pytest.fixture(scope="module")
def policy():
    return treadle.load(POLICY)


@pytest.fixture(scope="module")
def replies(policy):
    return [policy.tokenizer.backend.decode(ids) for ids in EXPECTED["greedy"]["ids"]]


def test_sample_gives_each_record_its_line_and_a_bad_one_loses_no_other(tmp_path, replies):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": ""}, *CHATS[:4], {"prompt": TOO_LONG, "n": 5}, *CHATS[4:]])
    data.write_text(data.read_text() + "{oops\n")
    result = run("sample", POLICY, "--data", data, *GREEDY, "--batch-size", 3)
    lines = lines_of(result.out)
    assert [line["completion"] for line in lines] == [None, *replies[:4], None, *replies[4:], None]
    assert [line["finished"] for line in lines] == [False, True, False, False, False, False, True, False, False]
    assert "empty prompt" in lines[0]["error"] and "too long" in lines[5]["error"] and lines[5]["n"] == 5
    assert lines[1]["prompt"] == CHATS[0]["prompt"] and lines[1]["original_completion"] == CHATS[0]["completion"]
    assert "3 of 9 records could not be completed" in result.err and "a.jsonl, line 1" in result.err


def test_data_without_any_record_is_refused_with_nothing_printed(tmp_path):
    for command in ("sample", "score"):
        result = attempt(command, POLICY, "--data", write_jsonl(tmp_path / "a.jsonl", [{"colour": "red"}] * 3))
        assert (result.status, result.out) == (2, "") and "--columns" in result.err


def test_python_completes_texts_and_conversations_as_it_does_one(policy, replies):
    results = policy.complete([CHATS[1]["prompt"], "warp", 7], temperature=0, max_tokens=14)
    alone = policy.generate("warp", temperature=0, max_tokens=14)
    assert [result["completion"] for result in results] == [replies[1], alone, None]
    samples = policy.complete(["warp", "weft"], samples=3, max_tokens=9)
    assert [result["sample"] for result in samples] == [0, 1, 2] * 2
    assert samples[0]["completion"] == policy.generate("warp", max_tokens=9) != samples[1]["completion"]
    [stopped] = policy.complete([CHATS[1]["prompt"]], temperature=0, stop=replies[1][3:5])
    assert stopped == {"completion": replies[1].partition(replies[1][3:5])[0], "finished": True}
    assert "would be the same" in refused("sample", POLICY, "--prompt", "a", "--samples", 2, "--temperature", 0)


def test_long_text_goes_on_from_its_end_and_says_so_and_a_long_message_is_refused(policy, tmp_path):
    assert "sees the last" in run("sample", POLICY, "--prompt", TOO_LONG, "--max-tokens", 1).err
    result = run("sample", POLICY, "--data", write_jsonl(tmp_path / "a.jsonl", [{"text": TOO_LONG}]), "--max-tokens", 1)
    assert "longer than the context" in result.err and lines_of(result.out)[0]["completion"] is not None
    conversation = Conversation(policy)
    list(conversation.reply("warp", max_tokens=2))
    with pytest.raises(InputError, match="too long for the model's context"):
        list(conversation.reply(TOO_LONG))
    assert len(conversation.messages) == 2


def test_multiple_choice_gives_the_golden_figures_and_keeps_each_answer(tmp_path):
    records = lines_of((GOLDEN / "choices.jsonl").read_text())
    data = write_jsonl(tmp_path / "a.jsonl", [*records, records[0] | {"question": TOO_LONG}])
    result = run("eval", POLICY, "--data", data, "--json", "--out", tmp_path / "items.jsonl")
    figures, expected = json.loads(result.out), EXPECTED["choices"]
    assert [figures["accuracy"], figures["accuracy_norm"]] == [expected["accuracy"], expected["accuracy_norm"]]
    assert figures["accuracy_stderr"] == pytest.approx(math.sqrt(2 / 3 * 1 / 3 / 5))
    assert (figures["items"], figures["left_out"]) == (6, 1) and "a.jsonl, line 7" in result.err
    *items, left_out = lines_of((tmp_path / "items.jsonl").read_text())
    for item, logprobs in zip(items, expected["logprobs"], strict=True):
        assert item["logprobs"] == pytest.approx(logprobs, abs=1e-4)
        assert item["accuracy"] == (item["predicted"] == item["answer"])
    assert "too long" in left_out["error"]
    assert "accuracy 66.7% +/- 21.1%" in run("eval", POLICY, "--data", data).out


def test_problems_are_answered_greedily_and_a_failing_reward_loses_no_other_record(tmp_path, replies):
    problems = [{"prompt": chat["prompt"], "answer": reply, "n": 1} for chat, reply in zip(CHATS, replies, strict=True)]
    problems[2]["n"] = 0
    data = write_jsonl(tmp_path / "a.jsonl", problems)
    figures = json.loads(run("eval", POLICY, "--data", data, "--reward", "exact", "--max-tokens", 14, "--json").out)
    assert figures["reward"] == figures["finished"] == 2 / 6  # the other answers are cut off

    (tmp_path / "mine.py").write_text("def inverse(completions, n): return [1 / value for value in n]")
    flags = ("--reward", f"{tmp_path}/mine.py:inverse", "--max-tokens", 14, "--out", tmp_path / "items.jsonl")
    result = attempt("eval", POLICY, "--data", data, *flags)
    assert result.status == 2 and "line 3: the reward" in result.err and "ZeroDivisionError" in result.err
    assert "reward 1.0000 +/- 0.0000, over 5 records" in result.out
    items = lines_of((tmp_path / "items.jsonl").read_text())
    assert [item["completion"] for item in items] == replies
    assert [item["reward"] for item in items] == [1, 1, None, 1, 1, 1]


def test_pass_at_k_is_the_chance_that_k_of_the_samples_hold_a_right_one(policy, tmp_path):
    (tmp_path / "mine.py").write_text("def first(completions, n): return [i < n[0] for i in range(len(n))]")
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "warp", "n": n} for n in (0, 1, 2)])
    figures = policy.evaluate(data, reward=f"{tmp_path}/mine.py:first", samples=4, max_tokens=2)
    assert [figures[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 4, (0 + 3 / 6 + 5 / 6) / 3, 2 / 3])
    assert figures["pass@4_stderr"] == pytest.approx(statistics.stdev([0, 1, 1]) / math.sqrt(3))


def test_flags_that_would_do_nothing_are_refused(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": "warp weft"}])
    questions = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "warp"}])
    assert "--samples is for problems" in refused("eval", POLICY, "--data", text, "--samples", 2)
    assert "--out is for" in refused("eval", POLICY, "--data", text, "--out", tmp_path / "c.csv")
    assert "no answer" in refused("eval", POLICY, "--data", questions, "--reward", "exact")
    assert "multiple choice" in refused("eval", POLICY, "--data", GOLDEN / "choices.jsonl", "--reward", "exact")
    assert "decoder's tasks" in refused("eval", CLASSIFIER, "--data", text, "--reward", "exact")


def test_a_classifier_gives_precision_and_recall_for_each_class():
    from sklearn.metrics import precision_recall_fscore_support

    loaded, data = treadle.load(CLASSIFIER), TESTS / "stored/0.1/labels.csv"
    pairs = [(own["label"], result["label"]) for own, result in loaded.score_rows(data)]
    labels = loaded.model.labels
    expected = precision_recall_fscore_support(*zip(*pairs, strict=True), labels=labels, zero_division=0)
    classes = loaded.evaluate(data)["classes"]
    for name, values in zip(("precision", "recall", "f1", "count"), expected, strict=True):
        assert [figures[name] or 0 for figures in classes] == pytest.approx(values.tolist())
    assert "precision  recall" in run("eval", CLASSIFIER, "--data", data).out


TABLE = [
    ["id", "text", "label", "=note"],
    ["007", "Zoë mends\nthe wool", "a", "=1+1"],
    ["-2", "", "b", "@x"],
    ["", "", "", ""],
    ["4", "- seven sacks", "", "+1.5"],
]


def test_score_keeps_every_row_and_column_and_a_formula_stays_text(tmp_path):
    data = tmp_path / "in.csv"
    with data.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(TABLE)
    wanted = treadle.load(CLASSIFIER).classify([TABLE[1][1], TABLE[4][1]])
    labels = [wanted[0]["label"], None, None, wanted[1]["label"]]
    assert [line["label"] for line in lines_of(run("score", CLASSIFIER, "--data", data).out)] == labels
    for name in ("out.csv", "out.xlsx", "out.jsonl") * 2:  # an earlier output is replaced
        assert "2 of 4 records could not" in run("score", CLASSIFIER, "--data", data, "--out", tmp_path / name).err

    header, *rows = csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines(keepends=True))
    assert header == ["id", "text", "label", "'=note", "predicted_label", "probability", "error"]
    assert [row[:4] for row in rows] == [
        ["007", "Zoë mends\nthe wool", "a", "'=1+1"],
        ["-2", "", "b", "'@x"],
        ["", "", "", ""],
        ["4", "'- seven sacks", "", "+1.5"],
    ]
    assert [row[4] or None for row in rows] == labels and [bool(row[6]) for row in rows] == [False, True, True, False]
    cells = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows())
    assert [[cell.value or "" for cell in row[:4]] for row in cells] == TABLE
    assert all(cell.data_type != "f" for row in cells for cell in row)
    assert cells[1][5].value == pytest.approx(wanted[0]["probability"], abs=1e-5)
    assert [line["predicted_label"] for line in lines_of((tmp_path / "out.jsonl").read_text())] == labels

    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    assert "is not an earlier" in refused("score", CLASSIFIER, "--data", data, "--out", tmp_path / "mine.csv")
    assert "the data itself" in refused("score", CLASSIFIER, "--data", data, "--out", data)
    assert ".xlsx or .jsonl" in refused("score", CLASSIFIER, "--data", data, "--out", tmp_path / "out.txt")


def test_score_gives_a_line_for_a_blank_line_and_a_decoder_its_totals(tmp_path, policy):
    (tmp_path / "lines.txt").write_text("one\n\nthree\n")
    lines = lines_of(run("score", CLASSIFIER, "--data", tmp_path / "lines.txt").out)
    assert [line["label"] is None for line in lines] == [False, True, False]
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "warp weft"}, {"text": ""}, {"text": "a", "late": 1}])
    run("score", POLICY, "--data", data, "--out", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["text", "late", "logprob", "tokens", "error"] and rows[1]["error"]
    assert float(rows[0]["logprob"]) == pytest.approx(sum(policy.logprobs(policy.prompter.text_ids("warp weft"))))


def test_writing_results_takes_memory_that_does_not_grow_with_the_rows(tmp_path):
    rows = (({"text": f"{n} " * 500}, {"probability": 0.5}) for n in range(2000))
    tracemalloc.start()
    write_results(tmp_path / "out.csv", rows, inputs=[])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "out.csv").stat().st_size / 4
