"""Whole runs on preferences: the reference, the data's layouts, KTO's mismatches and the refusals."""

import json
import math
import shutil

import numpy as np
import pytest

import treadle
from treadle.recipes.preference.kto import mismatches
from treadle.step import Trainer

from support import TESTS, assert_identical, chat, guide_data, job, logged, refused, run, summary, weights, write_jsonl
from support.post import OTHER_MODELS, other_model

PAIR = {"prompt": "Any wool?", "chosen": "Yes, wool at 3.", "rejected": "No."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = guide_data.write(tmp_path_factory.mktemp("preference"))
    chat.write_decoder(folder / "base")
    chat.write_decoder(folder / "other", seed=1)
    return folder


def command(folder, recipe="dpo", init="base", data="pairs.jsonl"):
    return ["train", recipe, "--init", folder / init, "--data", folder / data]


def rows_of(folder, records, tmp_path, recipe="dpo", **changes):
    data = write_jsonl(tmp_path / "records.jsonl", records)
    built = job(recipe, init=folder / "base", data=data, **{"holdout": 0, **changes})
    return built, built.stream.data.take(np.arange(len(built.stream.data)))


@pytest.mark.parametrize("recipe", ["dpo", "kto", "simpo", "orpo", "reward"])
def test_each_preset_learns_what_is_preferred_on_prompts_that_it_has_not_seen(folder, tmp_path, recipe):
    run(*command(folder, recipe), "--optim.lr", 3e-3, "--steps", 20, "--out", tmp_path)
    result = summary(tmp_path)["eval"]
    assert result["accuracy"] > 0.85
    assert result["loss"] < logged(tmp_path, "eval/loss")[0]
    assert treadle.evaluate(tmp_path)["loss"] == pytest.approx(result["loss"], abs=1e-5)


@pytest.mark.parametrize("flags", [["--adapter.rank", 2], ["--adapter.rank", 2, "--quantize", "nf4"], []])
def test_fault_37_from_a_trained_adapter_dpo_starts_at_log_2(folder, tmp_path, flags):
    tuning = ["--adapter.rank", 2, "--optim.lr", 0.02, "--steps", 4, "--sample-replies", 0]
    run(*command(folder, "chat", data="chats.jsonl"), *tuning, "--out", tmp_path / "chat")
    run(*command(folder, init=tmp_path / "chat"), *flags, "--steps", 1, "--out", tmp_path / "dpo")
    assert logged(tmp_path / "dpo")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(tmp_path / "dpo", "accuracy")[1] == 0.5
    on_base = ["--reference", folder / "base", "--steps", 1, "--out", tmp_path / "on-base"]
    run(*command(folder, init=tmp_path / "chat"), *flags, *on_base)
    assert abs(logged(tmp_path / "on-base")[1] - math.log(2)) > 0.01


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_other_models_start_at_log_2_and_learn(tmp_path, kind):
    data = write_jsonl(tmp_path / "pair.jsonl", [PAIR])
    trainer = Trainer(job("dpo", **other_model(kind, tmp_path), data=data, holdout=0, steps=2, **{"optim.lr": 1e-3}))
    assert trainer.step(0).loss == pytest.approx(math.log(2), abs=1e-5)
    assert trainer.step(1).figures["margin"] > 1e-3


@pytest.mark.parametrize("recipe", ["dpo", "kto"])
def test_fault_38_a_resume_keeps_the_reference_even_without_the_cache(folder, tmp_path, monkeypatch, recipe):
    words = [*command(folder, recipe), "--steps", 4, "--optim.lr", 3e-3, "--out"]
    run(*words, tmp_path / "unbroken")
    run(*words, tmp_path / "resumed", "--stop-after", 2)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "empty"))
    assert "Running the reference" in run(*words, tmp_path / "resumed").err
    for key in ("loss", "reward_chosen", "eval/margin"):
        assert logged(tmp_path / "resumed", key) == logged(tmp_path / "unbroken", key)
    assert abs(logged(tmp_path / "resumed", "reward_chosen")[3]) > 0.01
    assert_identical(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"))


@pytest.mark.parametrize("flags", [["--limit", 4], ["--limit", 4, "--max-example-len", 500]])
def test_a_run_resumes_with_the_lengths_that_it_chose(folder, tmp_path, flags):
    records = [PAIR | {"prompt": f"Order {n}.", "rejected": "No. " * (1 + 30 * (n > 9))} for n in range(30)]
    data = write_jsonl(tmp_path / "pairs.jsonl", records)
    words = [*command(folder, "simpo", data=data), *flags, "--batch-rows", 2, "--out", tmp_path / "run"]
    run(*words, "--stop-after", 1)
    assert "Dropped" not in run(*words).err


def test_the_cache_serves_other_seeds_but_no_other_weights_and_a_changed_reference_is_refused(folder, tmp_path):
    reference = shutil.copytree(folder / "other", tmp_path / "reference")
    words = [*command(folder), "--reference", reference, "--stop-after", 1, "--out"]
    assert "Running the reference" in run(*words, tmp_path / "first").err
    assert "Running the reference" not in run(*words, tmp_path / "second", "--seed", 5, "--batch-rows", 3).err
    shutil.rmtree(reference)
    chat.write_decoder(reference, seed=2)
    assert "reference" in refused(*words, tmp_path / "first")
    assert "Running the reference" in run(*words, tmp_path / "third").err


def test_the_cache_is_not_shared_by_runs_that_add_different_tokens(folder, tmp_path):
    for number, added in enumerate([[], ["--add-tokens", "<|a|>"], ["--add-tokens", "<|wool|>", "<|tea|>"]]):
        run(*command(folder), *added, "--stop-after", 1, "--out", tmp_path / str(number))
        assert logged(tmp_path / str(number), "reward_chosen")[1] == pytest.approx(0, abs=1e-5)


def test_only_kto_keeps_its_reference_in_memory(folder):
    for recipe in ("dpo", "kto"):
        memory = treadle.plan(recipe, init=folder / "base")["memory_bytes"]
        assert ("frozen models" in memory) == (recipe == "kto")


def test_fault_39_one_long_side_drops_the_pair_and_it_is_counted(folder, tmp_path, capsys):
    records = [PAIR, PAIR | {"rejected": "rope " * 80}, PAIR | {"chosen": "rope " * 80}]
    built, rows = rows_of(folder, records, tmp_path, max_example_len=64)
    assert len(rows) == 1
    assert built.facts["dropped"] == {"too_long": 2}
    assert "records.jsonl, line 2" in capsys.readouterr().err


def test_replies_that_the_template_makes_equal_are_dropped(folder, tmp_path, capsys):
    (tmp_path / "trim.jinja").write_text(chat.CHATML.replace("m.content", "m.content | replace('NO', 'No')"))
    _, rows = rows_of(folder, [PAIR, PAIR | {"chosen": "NO."}], tmp_path, template=str(tmp_path / "trim.jinja"))
    assert len(rows) == 1
    assert "two equal replies" in capsys.readouterr().err


def test_fault_40_all_layouts_give_the_same_ids_also_when_one_reply_begins_the_other(folder, tmp_path):
    prompt = chat.turns("Hello.", "Go on.", "Any tea?")
    chosen, rejected = ({"role": "assistant", "content": text} for text in ("Yes, tea", "Yes, teapots"))
    transcript = "\n\nHuman: Hello.\n\nAssistant: Go on.\n\nHuman: Any tea?\n\nAssistant: "
    shared = [{"from": "human" if m["role"] == "user" else "gpt", "value": m["content"]} for m in prompt]
    layouts = [
        {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]},
        {"prompt": prompt, "chosen": chosen, "rejected": "Yes, teapots"},
        {"prompt": "Any tea?", "chosen": [*prompt, chosen], "rejected": [*prompt, rejected]},
        {"chosen": transcript + "Yes, tea", "rejected": transcript + "Yes, teapots"},
        {
            "conversations": shared,
            "chosen": {"from": "gpt", "value": "Yes, tea"},
            "rejected": {"from": "gpt", "value": "Yes, teapots"},
        },
        {
            "instruction": "Any tea?",
            "history": [["Hello.", "Go on."]],
            "chosen": "Yes, tea",
            "rejected": "Yes, teapots",
        },
        {"input": {"messages": prompt}, "preferred_output": [chosen], "non_preferred_output": [rejected]},
    ]
    found = set()
    for record in layouts:
        built, row = rows_of(folder, [record], tmp_path)
        found.add(tuple(row.tokens[0].tolist()))
        trained = built.tokenizer.decode(row.targets[row.weights > 0].tolist(), specials=True)
        assert trained == "Yes, tea<|im_end|>Yes, teapots<|im_end|>"
    assert len(found) == 1


def test_data_show_marks_what_each_side_trains(folder, tmp_path):
    data = write_jsonl(tmp_path / "pair.jsonl", [PAIR | {"prompt": chat.turns("Hello.", "Go on.", "Any wool?")}])
    text = run("data", "show", data, "--init", folder / "base").out
    assert text.index("chosen") < text.index("[[Yes, wool at 3.<|im_end|>]]") < text.index("rejected")
    assert "[[No.<|im_end|>]]" in text and text.count("[[") == 2
    lines = run("data", "show", data, "--init", folder / "base", "--json").out.splitlines()
    assert [sum(json.loads(line)["trained"]) > 0 for line in lines] == [True, True]


def test_fault_41_no_mismatch_is_a_match_and_they_follow_the_order_of_the_data(folder, tmp_path):
    records = [{"prompt": f"Order {n}.", "completion": f"Reply {n}.", "label": n % 2} for n in range(5)]
    built, rows = rows_of(folder, records, tmp_path, "kto")
    joined = mismatches(rows[[3, 0, 4, 2, 1, 3]])
    for n, batch in zip(range(5), joined, strict=True):
        assert f"Order {n}." in built.tokenizer.decode(batch.tokens[0].tolist())
        assert built.tokenizer.decode(batch.targets[batch.weights > 0].tolist()) == f"Reply {(n - 1) % 5}."
    assert mismatches(rows[[2]]) == []  # an epoch's last step


def test_kto_takes_pairs_as_two_records_with_the_chosen_ones_first(folder, tmp_path):
    _, rows = rows_of(folder, [PAIR, PAIR | {"prompt": "Any tea?"}], tmp_path, "kto")
    assert rows.extras["good"][:, 0].tolist() == [True, True, False, False]


def test_all_the_pairs_of_a_prompt_are_held_out_together(folder, tmp_path):
    records = [PAIR | {"prompt": f"Order {n % 10}.", "chosen": f"Reply {n}."} for n in range(50)]
    built, trained = rows_of(folder, records, tmp_path, holdout=0.2)
    [held_out] = built.evaluations[0].sets.values()
    texts = [
        {built.tokenizer.decode(row.tolist()).partition(".")[0] for row in rows.tokens}
        for rows in (trained, held_out.take(np.arange(len(held_out))))
    ]
    assert (len(trained), len(held_out)) == (40, 10)
    assert not texts[0] & texts[1]


def test_no_prompt_is_held_out_under_one_length_limit_and_trained_on_under_another(folder, tmp_path):
    records = [PAIR | {"prompt": f"Order {n}.", "rejected": "No. " * (1 + 30 * (n % 3 > 0))} for n in range(60)]

    def prompts(limit):
        built, trained = rows_of(folder, records, tmp_path, "simpo", holdout=0.3, max_example_len=limit)
        return {built.tokenizer.decode(row.tolist()).partition(".")[0] for row in trained.tokens}

    assert prompts(64) == {prompt for prompt in prompts(500) if int(prompt.split()[-1]) % 3 == 0}


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("dpo", "--gamma 1", "--gamma would have no effect"),
        ("dpo", "--centre 0.1", "--centre would have no effect"),
        ("dpo", "--bad-weight 2", "--bad-weight would have no effect"),
        ("dpo", "--beta 0", "--beta is 0"),
        ("simpo", "--reference x", "--reference would have no effect"),
        ("reward", "--beta 1", "--beta would have no effect"),
        ("kto", "--nll-weight 1", "--nll-weight would have no effect"),
        ("kto", "--batch-rows 1", "--batch-rows 2 or more"),
        ("dpo", "--ranks 2 --layout.pipeline 2", "--layout.shard 2"),
        ("dpo", "--seq-len 16", "Raise --seq-len"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, tmp_path, recipe, flags, cause):
    assert cause in refused(*command(folder, recipe), *flags.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "record", "cause"),
    [
        ("dpo", {"chosen": chat.turns("A?", "Yes."), "rejected": chat.turns("B?", "No.")}, "share no prompt"),
        ("dpo", {"chosen": chat.turns("A?", "B.", "C?", "D."), "rejected": chat.turns("A?", "B.", "E?", "F.")}, "user"),
        ("dpo", {"prompt": "A?", "completion": "B.", "label": True}, "treadle train kto"),
        ("kto", {"prompt": "A?", "completion": "B.", "label": "maybe"}, "the label is 'maybe'"),
        ("kto", {"prompt": "A?", "completion": "B.", "label": True}, "only one record"),
    ],
)
def test_records_that_cannot_work_are_refused(folder, tmp_path, recipe, record, cause):
    data = write_jsonl(tmp_path / "bad.jsonl", [record])
    assert cause in refused(*command(folder, recipe, data=data), "--out", tmp_path / "run")


def test_a_reference_with_other_tokens_is_refused(folder, tmp_path):
    swapped = shutil.copytree(folder / "other", tmp_path / "swapped")
    described = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(described))
    assert "has the token 'b'" in refused(*command(folder), "--reference", swapped, "--out", tmp_path / "run")


def test_the_example_of_a_new_loss_trains_by_it(folder, tmp_path):
    example = TESTS.parent / "examples" / "preference_loss.py"
    run(*command(folder, example), "--steps", 3, "--optim.lr", 3e-3, "--out", tmp_path)
    assert logged(tmp_path)[1] == pytest.approx(1, abs=1e-5)
    assert logged(tmp_path)[3] < 0.9
