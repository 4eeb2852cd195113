"""Nothing that is evaluated is trained on."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.cli.parsing import parse_recipe
from treadle.data import repeats
from treadle.data.tokens.store import Tokens
from treadle.data.windows import Span
from treadle.recipes import building

from support import every_recipe, job, refused, run, story, summary, tiny_runs, write_jsonl

TEXT_KEYS = ("text", "content", "prompt", "context", "question")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


def marked(value, mark):
    """With the mark at the end of each of its texts."""
    if isinstance(value, list):
        return [marked(item, mark) for item in value]
    if not isinstance(value, dict):
        return value
    is_text = {key: key in TEXT_KEYS and isinstance(item, str) for key, item in value.items()}
    return {key: f"{item} {mark}" if is_text[key] else marked(item, mark) for key, item in value.items()}


def marks_in(batch, made):
    tokens = batch.tokens
    if not made.model.causal:
        tokens = batch.targets.where((batch.weights > 0) & (made.model.task == "encoder"), tokens)  # unmasked
    found = set(re.findall(r"q\d+z", " ".join(made.tokenizer.decode(row, specials=True) for row in tokens.tolist())))
    return found | (marks_in(batch.prefix, made) if batch.prefix is not None else set())


def trained_and_evaluated(made):
    trained = set()
    for step in range(made.steps):
        for row in range(made.stream.size(step)):
            trained |= marks_in(made.stream.rows(step, row, row + 1), made)
    evaluated = set()
    for rows in made.evaluations[0].sets.values():
        evaluated |= marks_in(rows.take(np.arange(len(rows))), made)
    return trained, evaluated


@pytest.mark.parametrize("name", every_recipe.NAMES)
def test_no_held_out_record_is_trained_on_however_often_it_occurs(name, data, tmp_path):
    words = every_recipe.words(name, data)
    file = Path(words[words.index("--data") + 1])
    lines = run("data", "show", data / "lines.jsonl" if file.suffix == ".txt" else file, "--json").out.splitlines()
    records = [marked(json.loads(line), f"q{number}z") for number, line in enumerate(lines[:60])]
    first = write_jsonl(tmp_path / "first.jsonl", records * 3)
    second = write_jsonl(tmp_path / "second.jsonl", records[::-1])
    for flag in ("--data", "--steps", "--eval-rows"):
        del words[words.index(flag) : words.index(flag) + 2]
    flags = ["--data", str(first), str(second), "--holdout", "0.11", "--epochs", "2"]

    trained, evaluated = trained_and_evaluated(building.build(parse_recipe("train", words + flags)[0]))
    assert len(evaluated) >= 3 and len(trained) >= 40
    assert not trained & evaluated


def test_a_conversation_is_held_out_with_all_its_prefixes(data, tmp_path):
    records = []
    for number in range(30):
        turns = [{"role": role, "content": f"{n} q{number}z"} for n, role in enumerate(["user", "assistant"] * 3)]
        records += [{"messages": turns[:length]} for length in (2, 4, 6)]
    file = write_jsonl(tmp_path / "prefixes.jsonl", records)
    trained, evaluated = trained_and_evaluated(job("chat", init=str(data / "base"), data=str(file), epochs=1))
    assert len(evaluated) == 3 and len(trained) == 27 and not trained & evaluated

    middle = write_jsonl(tmp_path / "middle.jsonl", records[1:2])
    made = job("chat", init=str(data / "base"), data=str(file), eval_data=str(middle))
    assert made.facts["examples"] == 87


@pytest.mark.parametrize("copies", [2, 40])
def test_copies_of_a_text_lose_the_end_that_is_held_out(copies, tmp_path):
    for number in range(copies):
        (tmp_path / f"{number}.txt").write_text(" ".join(f"q{n}z" for n in range(200)))
    trained, evaluated = trained_and_evaluated(job("dense-tiny", data=str(tmp_path), epochs=1))
    assert evaluated and len(trained) > 150 and not trained & evaluated


def test_an_evaluation_file_inside_the_training_folder_is_left_out(tmp_path):
    (tmp_path / "a.txt").write_text(story(100), encoding="utf-8")
    (tmp_path / "test.txt").write_text("xylophone " * 500)
    flags = {"eval_data": str(tmp_path / "test.txt"), "tokenizer": "bpe:300", "steps": 1}
    inside, apart = (job("dense-tiny", data=str(path), **flags) for path in (tmp_path, tmp_path / "a.txt"))
    assert inside.fingerprints == apart.fingerprints  # those of the learned tokenizer too
    words = ("train", "dense-tiny", "--no-save", "--data", tmp_path / "a.txt", "--eval-data", tmp_path / "a.txt")
    assert "all of it is also in the evaluation data" in refused(*words)


def test_sets_of_weight_0_are_the_held_out_figure(data, tmp_path):
    sources = ("--data", data / "story.txt", data / "docs" / "page-0.txt", data / "docs" / "page-1.txt")
    weights = ("--mixture.weights", "story=1", "page-0=0", "page-1=0")
    told = run("train", "dense-tiny", *sources, *weights, "--steps", 1, "--eval-rows", 2, "--out", tmp_path / "run").out
    figures = summary(tmp_path / "run")["eval"]
    by_set = figures["sources"]
    assert list(by_set) == ["page-0", "page-1", "story"]
    assert figures["tokens"] == by_set["page-0"]["tokens"] + by_set["page-1"]["tokens"]
    assert figures["macro_loss"] == pytest.approx((by_set["page-0"]["loss"] + by_set["page-1"]["loss"]) / 2)
    assert f"macro loss {figures['macro_loss']:.4f}" in told
    both = json.loads(run("eval", tmp_path / "run", *sources[:3], "--json").out)
    assert both["trained_on"] == ["story"]


@given(st.lists(st.lists(st.integers(1, 2), max_size=3), min_size=1, max_size=12), st.booleans(), st.data())
def test_text_without_its_repeats_equals_the_plain_definition(documents, flat, draws):
    documents = [[*ids, 0] for ids in documents]
    held_out = draws.draw(st.lists(st.sampled_from(documents), min_size=1, max_size=2))

    def span(parts):
        ends = None if flat else np.cumsum([len(ids) for ids in parts])
        ids = np.concatenate(parts)
        return Span.whole(Tokens(ids=ids, ends=ends, eos_id=0, place="", content="", key="", largest=(2, "")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "SCAN_TOKENS", 5)
        left = repeats.HeldOutText([span(held_out)]).removed_from(span(documents))
    wanted = [ids for ids in documents if ids not in held_out]
    assert left.tokens.ids[0 : left.stop].tolist() == [token for ids in wanted for token in ids]
    assert left.tokens.ends_within(0, left.stop).tolist() == np.cumsum([len(ids) for ids in wanted]).tolist()
