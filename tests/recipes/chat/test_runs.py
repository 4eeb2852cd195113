"""Whole runs of `chat`, and talking to their results."""

import io
import json
import subprocess
import sys

import pytest
import torch

import treadle
from treadle.batch import Batch
from treadle.inference.chat import Conversation
from treadle.ops.twins import slow_twins
from treadle.optim.schedule import rate_factor

from support import TESTS, assert_identical, job, logged, refused, run, story, summary, weights, write_jsonl
from support.chat import GEMMA, GPT2, LLAMA, QWEN3, dialogues, facts, tokenizer, turns, write_decoder, write_dialogues

LOOPED = min((TESTS / "golden" / "looped").glob("*/model"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("chat") / "base")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dialogues(tmp_path_factory.mktemp("chat"))


def train(init, data, out, *flags):
    return run("train", "chat", "--init", init, "--data", data, "--out", out, "--sample-replies", 0, *flags)


def talk(monkeypatch, model, lines, *flags):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), encoding="utf-8"))
    return run("chat", model, "--temperature", 0, *flags).out


def test_fault_12_a_base_model_overfitted_to_20_dialogues_answers_and_stops(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    talks = [{"messages": turns(f"Order {n}.", "Go on.", "Which?", f"It is {n % 2}.")} for n in range(20)]
    base, file = write_decoder(tmp_path / "base", words=tokenizer(None)), write_jsonl(tmp_path / "a.jsonl", talks)
    flags = ("--steps", 150, "--optim.lr", 1e-2, "--holdout", 0, "--seq-len", 512, "--sample-replies", 4)
    result = train(base, file, tmp_path / "run", *flags)
    assert "treadle's default" in result.err and "4 of 4 sampled replies" in result.out
    assert summary(tmp_path / "run")["epilogue"]["stop_share"] == 1
    run("export", tmp_path / "run", "--out", tmp_path / "out")
    for n in (2, 3):  # the second reply needs the first question
        lines = f"\ufeffOrder {n}.\r\n\r\nWhich?".encode()
        assert talk(monkeypatch, tmp_path / "out", lines) == f"Go on.\nIt is {n % 2}.\n"
    model, words = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = words.apply_chat_template(turns("Order 3."), add_generation_prompt=True, return_tensors="pt")
    assert words.decode(model.generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :]) == "Go on.</s>"


def test_an_untrained_model_is_not_said_to_stop(base, data, tmp_path):
    train(base, data, tmp_path, "--steps", 1, "--sample-replies", 2)
    assert summary(tmp_path)["epilogue"]["stop_share"] < 1


def test_fault_04_small_updates_survive_bf16(base, data, tmp_path):
    moved, before = {}, weights(base)
    for precision in ("fp32", "bf16"):
        flags = ("--steps", 100, "--optim.lr", 1e-5, "--seq-len", 40, "--holdout", 0, "--precision", precision)
        train(base, data, tmp_path / precision, *flags)
        after = weights(tmp_path / precision)
        moved[precision] = sum(float((after[n].float() - before[n]).abs().sum()) for n in after if "norm" in n)
    assert moved["fp32"] > 0.01 and moved["bf16"] == pytest.approx(moved["fp32"], rel=0.05)


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_fault_09_a_packed_conversation_is_seen_as_if_alone(config, data, tmp_path):
    base = write_decoder(tmp_path / "base", config)
    batch, model = job("chat", init=base, data=data, seq_len=256).stream.rows(0, 0, 1), treadle.load(base).model
    assert batch.documents.max() >= 2
    fast = model(batch).hidden
    with slow_twins():
        slow = model(batch).hidden
    for own in (batch.documents == n for n in range(batch.documents.max() + 1)):
        alone = model(Batch.of_documents([batch.tokens[own]])).hidden[0]
        torch.testing.assert_close(fast[own], alone, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(slow[own], alone, atol=1e-5, rtol=1e-5)


def test_fault_15_fault_16_long_examples_are_dropped_whole_and_each_is_accounted_for(base, tmp_path):
    talks = [{"messages": turns(f"Order {n}.", "Go on. " * (40 if n % 2 else 1))} for n in range(20)]
    file = write_jsonl(tmp_path / "a.jsonl", [*talks, {"messages": turns("Anyone?")}])
    flags = ("--seq-len", 64, "--epochs", 1, "--holdout", 0, "--batch-rows", 2)
    for out in ("first", "cached"):
        told = train(base, file, tmp_path / out, *flags).err.partition("step 1/")[0]
        assert "Kept 10 examples and dropped 10 longer than 64 tokens" in told and "line 2" in told
        assert "1 with no assistant reply" in told
    assert summary(tmp_path / "first")["tokens"] == facts(tmp_path / "first")["tokens"]
    assert facts(tmp_path / "first")["dropped"] == {"too_long": 10, "no_targets": 1}
    message = refused("train", "chat", "--init", base, "--data", file, "--seq-len", 8, "--out", tmp_path / "none")
    assert "longer than 8 tokens" in message and "--seq-len" in message


def test_the_run_starts_with_its_loss_and_its_overlap_and_eval_agrees(base, data, tmp_path):
    test = write_jsonl(tmp_path / "test.jsonl", [*dialogues(3), {"prompt": "Any silk?", "answer": "No. " * 70}])
    told = train(base, data, tmp_path / "run", "--steps", 2, "--eval-data", test).err
    assert "Left 3 records of chats out of training" in told and "Held out 4, of which 0 also occur" in told
    assert told.index("step 0") < told.index("step 1/")
    for model, key in ((base, "first_eval"), (tmp_path / "run", "eval")):
        scored, wanted = json.loads(run("eval", model, "--data", test, "--json").out), summary(tmp_path / "run")[key]
        assert (scored["loss"], scored["tokens"]) == (pytest.approx(wanted["loss"], rel=1e-5), wanted["tokens"])
    encode = tokenizer().encode
    replies = [m["content"] for d in dialogues(3) for m in d["messages"][1::2]] + ["No. " * 70]
    assert scored["tokens"] == sum(len(encode(reply)) + 1 for reply in replies)
    assert len(run("score", base, "--data", test).out.splitlines()) == 4


def test_the_seed_does_not_choose_what_is_held_out(base, data):
    jobs = [job("chat", init=base, data=data, seed=seed) for seed in (1, 2)]
    assert jobs[0].fingerprints == jobs[1].fingerprints and jobs[0].facts["held_out"] == 4


def test_a_looped_run_with_drawn_counts_resumes_mid_epoch_bit_for_bit(data, tmp_path):
    flags = ("--loops", 1, 2, 3, "--loop-probs", 1, 2, 1, "--batch-rows", 6, "--steps", 6, "--optim.lr", 1e-3)
    train(LOOPED, data, tmp_path / "whole", *flags)
    train(LOOPED, data, tmp_path / "broken", *flags, "--stop-after", 2)
    train(LOOPED, data, tmp_path / "broken", *flags)
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert len(set(logged(tmp_path / "whole", "loops").values())) > 1
    assert len({logged(tmp_path / "whole", f"eval/loops_{loops}/loss")[0] for loops in (1, 2, 4)}) == 3


def test_a_looped_model_has_its_own_defaults_and_exports_its_one_loop_count(data, tmp_path):
    optimizer = job("chat", init=LOOPED, data=data, steps=100).optimizer
    rates = [optimizer.settings.lr * rate_factor(optimizer.schedule, 100, step) for step in (0, 2, 3, 99)]
    assert rates == pytest.approx([3.3333e-6, 1e-5, 1e-5, 1.00236e-6], rel=1e-4)
    train(LOOPED, data, tmp_path, "--loops", 3, "--steps", 1)
    assert json.loads((tmp_path / "model" / "config.json").read_text())["n_recurrent_loops"] == 3


def test_config_toml_repeats_a_run_with_its_template_and_variables(base, data, tmp_path):
    (tmp_path / "mine.jinja").write_text(QWEN3 + "\n", encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    flags = ("--template", tmp_path / "mine.jinja", "--template-kwargs", "enable_thinking=false", "--epochs", 0.2)
    train(base, data, tmp_path / "a", *flags)
    run("train", tmp_path / "a" / "config.toml", "--out", tmp_path / "b")
    assert_identical(weights(tmp_path / "b"), weights(tmp_path / "a"))
    template = Conversation(treadle.load(tmp_path / "a")).template
    prompt = template.tokenizer.decode(template.ids(turns("Hi"), prompt=True), specials=True)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    (tmp_path / "mine.jinja").write_text("Read on. " + QWEN3)
    assert "data (by content)" in refused("train", tmp_path / "a" / "config.toml")


@pytest.mark.parametrize("recipe", ["quick", "moe-laptop"])
def test_phases_chain_in_full_and_with_lora(recipe, data, tmp_path):
    (tmp_path / "story.txt").write_text(story(200))
    run("train", recipe, "--data", tmp_path / "story.txt", "--steps", 2, "--batch-rows", 2, "--out", tmp_path / "base")
    before = weights(tmp_path / "base")
    biases = [name for name in before if "bias" in name]
    assert recipe == "quick" or any(before[name].any() for name in biases)
    for out, flags in (("full", ()), ("lora", ("--adapter.rank", 2))):
        train(tmp_path / "base", data, tmp_path / out, "--steps", 3, *flags)
        result, after = summary(tmp_path / out), weights(tmp_path / out)
        assert result["eval"]["loss"] < result["first_eval"]["loss"]
        assert facts(tmp_path / out)["dropped"]["too_long"] == 0
        assert all(torch.equal(after[name], before[name]) for name in biases)
    assert all(after[name].any() for name in after if "lora_B" in name)
    run("export", tmp_path / "lora", "--out", tmp_path / "merged")
    live, merged = (treadle.load(tmp_path / name).logprobs(range(100)) for name in ("lora", "merged"))
    assert merged == pytest.approx(live, abs=1e-4)


def test_a_long_conversation_forgets_whole_exchanges_and_keeps_its_system_prompt(tmp_path):
    conversation = Conversation(treadle.load(write_decoder(tmp_path / "base", GPT2, n_positions=80)), "Be kind.")
    for n in range(5):
        reply = "".join(conversation.reply(f"Order {n}.", max_tokens=4, temperature=0))
    assert conversation.messages[-2:] == turns("Order 4.", reply) and len(conversation.messages) < 11
    assert [message["role"] for message in conversation.messages[:2]] == ["system", "user"]
    deaf = write_decoder(tmp_path / "deaf", words=tokenizer(GEMMA))
    assert "drops a system prompt" in refused("chat", deaf, "--system", "Be kind.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--loops", 2), "looped models"),
        (("--eval-loops", 2), "looped models"),
        (("--model.projection", "off"), "looped models"),
        (("--loops", 0), "1 or more"),
        (("--loops", 1, 2, "--loop-probs", 1), "for each loop count"),
        (("--loops", 1, 2, "--loop-probs", 0, 0), "above 0"),
        (("--seq-len", 64, "--max-example-len", 65), "--seq-len 64"),
        (("--max-example-len", 513), "context"),
        (("--adapter.alpha", 8), "--adapter.rank"),
        (("--adapter.rank", 2, "--adapter.targets", "q_prj"), "'q_proj'"),
        (("--template", "missing.jinja"), "missing.jinja"),
        (("--template-kwargs", "thinking"), "NAME=VALUE"),
        (("--tokenizer", "bpe:300"), "does not know"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(flags, words, base, data, tmp_path):
    assert words in refused("train", "chat", "--init", base, "--data", data, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_job_needs_a_model_but_no_data(base, data):
    assert "--init" in refused("train", "chat", "--data", data)
    assert job("chat", init=base, steps=3).stream.rows(0, 0, 1).tokens.shape == (1, 512)


@pytest.mark.slow
def test_a_native_model_trains_without_importing_transformers(base, data, tmp_path):
    code = "import sys, treadle; treadle.train('chat', init=sys.argv[1], data=sys.argv[2], out=sys.argv[3], steps=1)"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'transformers' not in sys.modules", base, data, tmp_path], check=True
    )


@pytest.mark.slow
def test_smollm2_has_transformers_ids_and_refuses_the_tool_calls_that_its_template_drops(hub, tmp_path):
    from transformers import AutoTokenizer

    model = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    calls = TESTS / "inputs" / "chat_tool_calls.jsonl"
    talks = write_dialogues(tmp_path)
    assert "would drop the tool calls" in refused("train", "chat", "--init", model, "--data", calls, "--no-save")
    documents = job("chat", init=model, data=talks, holdout=0).stream.data.parts[0].documents
    records = [json.loads(line)["messages"] for line in talks.read_text().splitlines()]
    wanted = AutoTokenizer.from_pretrained(model).apply_chat_template(records, return_dict=False)
    assert documents.ids[:].tolist() == [token for ids in wanted for token in ids]
