"""The writer from the command line and from Python: data, stopping, resuming, exporting and refusals."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import treadle
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.writer.model import Writer
from treadle.recipes.writer.data import ChatFormat, PlainFormat
from treadle.recipes.writer.grouping import Outline, group
from treadle.step import Trainer
from treadle.storage.fingerprints import digest

from support import (
    assert_identical,
    job,
    logged,
    refused,
    relative_error,
    run,
    summary,
    weights,
    write_jsonl,
)
from support.forking import Processes, join
from support.writer import defined_logits, records, saved, tiny, write_records

FAST = ("--seq-len", 64, "--batch-rows", 2, "--writer-rank", 4, "--optim.lr", 1e-3, "--device", "cpu")
both = pytest.mark.parametrize("family", ["llama", "qwen3_5"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    for family in ("llama", "qwen3_5"):
        saved(tiny(family), folder / family)
        saved(tiny(family, seed=1), folder / f"{family}-base")
    write_records(folder / "data.jsonl")
    write_jsonl(folder / "val.jsonl", [record for record in records() if record["split"] == "val"])
    return folder


def command(home, out, *more, family="llama", data=None):
    return (
        "train",
        "writer",
        "--init",
        home / family,
        "--data",
        data or home / "data.jsonl",
        "--out",
        out,
        *FAST,
        *more,
    )


def with_base(home, out, family, *more):
    options = ("--base", home / f"{family}-base", "--kl-base", 0.1, "--steps", 40, "--eval-every", 2, "--patience", 2)
    options += ("--optim.adapter-lr", 1e-3, "--optim.lr", 1e-2)
    return command(home, out, *options, *more, family=family)


@pytest.fixture(scope="module")
def trained(home):
    def train(family):
        if not (home / f"{family}-run").exists():
            run(*with_base(home, home / f"{family}-run", family))
        return home / f"{family}-run"

    return train


def own_weights(model):
    return {name: tensor for name, tensor in weights(model).items() if name.startswith("writer.")}


def test_records_are_grouped_by_cost():
    def record(context, *rows):
        return Outline(context, max(rows), context_hash=context, fields=list(rows))

    def grouped(outlines, budget):
        return list(group(outlines, budget))

    a, b, c = record(10, 4, 6), record(12, 5), record(40, 8)
    assert grouped([c, b, a], 50) == grouped([a, b, c], 42) == [[a, b], [c]]
    assert grouped([c, b, a], 41) == [[a], [b], [c]]
    assert grouped([record(10, 4), b, record(10, 6), c], 50) == [[a, b], [c]]


def test_drops_are_counted_and_a_costly_record_warns_once(home, tmp_path, capsys):
    data = records()
    data[0]["fields"] = [{"prompt": "p", "target": "t", "keep": False}, {"prompt": "p", "target": "t" * 64}]
    data[1]["fields"] = data[2]["fields"] = [{"prompt": "pp", "target": "tt"}] * 20
    data[3]["split"], data[-1]["fields"][0]["keep"] = "test", False
    data[4] = {"context": "c" * 61, "prompt": "p", "target": "t"}  # exactly as long as may be
    made = job("writer", init=str(home / "llama"), data=[str(write_jsonl(tmp_path / "d.jsonl", data))], seq_len=64)
    train, val = made.facts["train"], made.facts["val"]
    assert (train["not_kept"], train["too_long"], val["not_kept"], made.facts["ignored_records"]) == (1, 1, 1, 1)
    assert train["items"] == 41 + sum(len(record["fields"]) for record in data[5:9])
    assert capsys.readouterr().err.count("run by themselves") == 1
    groups = made.facts["rows"]
    assert made.steps == 2 * -(-groups // 4)
    assert sum(made.stream.size(step) for step in range(made.steps // 2)) == groups


def test_squad_is_held_out_by_article_whatever_the_seed_or_order(home, tmp_path):
    def article(n):
        qas = [{"id": f"{n}", "question": "Who?", "answers": [{"text": "Zoë", "answer_start": 0}]}] * 2
        return {"title": f"T{n}", "paragraphs": [{"context": f"Zoë {n} {k}", "qas": qas} for k in range(3)]}

    file = tmp_path / "squad.json"
    file.write_text(json.dumps({"version": "1.1", "data": [article(n) for n in range(20)]}))
    backwards = tmp_path / "backwards.json"
    backwards.write_text(json.dumps({"version": "1.1", "data": [article(n) for n in reversed(range(20))]}))

    def held_out(data):
        built = job("writer", init=str(home / "llama"), data=[str(data)], holdout=0.1)
        (rows,) = built.evaluations[0].sets.values()
        return sorted(built.tokenizer.decode(passage.context) for passages in rows.data.groups for passage in passages)

    contexts = held_out(file)
    assert len(contexts) == 6 and contexts == held_out(backwards)
    assert len({context.split()[1] for context in contexts}) == 2
    jobs = [job("writer", init=str(home / "llama"), data=[str(file)], seed=seed, limit=5) for seed in (0, 1)]
    assert jobs[0].fingerprints == jobs[1].fingerprints
    assert (jobs[0].facts["train"]["items"], jobs[0].facts["val"]["items"]) == (10, 12)


def test_records_are_tokenized_once_and_known_by_the_fingerprint_of_their_ids(home, tmp_path, monkeypatch):
    files = [str(write_jsonl(tmp_path / f"{name}.jsonl", records())) for name in "ab"]
    first = job("writer", init=str(home / "llama"), data=files, seq_len=64)
    monkeypatch.setattr(Tokenizer, "encode_many", None)
    again = job("writer", init=str(home / "llama"), data=files, seq_len=48)
    for built in (first, again):
        parts = [list(rows.data.groups) for rows in built.evaluations[0].sets.values()]
        assert len(parts) == 2 and built.fingerprints["eval_data"] == digest(parts)


@pytest.mark.slow
def test_layouts_tokenize_the_parts_apart(hub):
    import transformers

    folder = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, theirs = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    context, prompt = "The loom is of oa", "k. Of what?"
    message = [{"role": "user", "content": f"{context}\n\n{prompt}"}]
    head, _, tail = theirs.apply_chat_template(message, tokenize=False, add_generation_prompt=True).partition(context)
    for layout, texts in ((PlainFormat(ours), [context, prompt]), (ChatFormat(ours), [head + context, tail])):
        got = [layout.context(context), layout.prompt(prompt), layout.target("Oak")]
        assert list(map(list, got)) == theirs([*texts, "Oak<|im_end|>"], add_special_tokens=False).input_ids
        assert layout.prompt("<|im_end|>").count(layout.end_id) == layout.prompt("a").count(layout.end_id)


def test_patience_stops_the_run_and_the_first_best_is_exported(home, tmp_path, monkeypatch):
    losses = [3.0, 2.5, 2.6, 2.5, 2.7, 2.55]
    monkeypatch.setattr(Trainer, "evaluate", lambda _, step: {"eval": {"loss": losses[step]}})
    run(*command(home, tmp_path, "--steps", 20, "--eval-every", 1, "--keep-last", 9))
    assert [summary(tmp_path)[key] for key in ("steps", "best_step", "stopped_early")] == [5, 1, True]
    exported = load_file(tmp_path / "model/writer.safetensors")
    assert_identical(exported, own_weights(tmp_path / "checkpoints/step-1"))
    assert relative_error(exported, own_weights(tmp_path / "checkpoints/step-3")) > 0
    inference_defaults = json.loads((tmp_path / "model/treadle.json").read_text())
    assert [inference_defaults[key] for key in ("step", "first_loss", "best_loss")] == [1, 3.0, 2.5]


def test_a_run_that_only_does_harm_returns_its_start(home, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "evaluate", lambda _, step: {"eval": {"loss": 1.0 + step}})
    run(*command(home, tmp_path, "--steps", 3, "--writer-rank", 0))
    exported = {name.removeprefix("writer."): tensor for name, tensor in own_weights(tmp_path).items()}
    assert summary(tmp_path)["best_step"] == 0
    assert_identical(exported, {name: tensor for name, tensor in weights(home / "llama").items() if ".mlp." in name})


@both
def test_a_resumed_run_is_the_unbroken_one(home, trained, tmp_path, family):
    whole = summary(trained(family))
    assert whole["stopped_early"] and whole["best_step"] > 0
    for stop in (1, whole["steps"] - 1):  # the second is after an evaluation that brought no new best
        run(*with_base(home, tmp_path, family, "--stop-after", stop))
    run(*with_base(home, tmp_path, family))
    assert [summary(tmp_path)[key] for key in ("steps", "eval")] == [whole["steps"], whole["eval"]]
    assert logged(tmp_path, "eval/loss") == logged(trained(family), "eval/loss")
    for part in ("model", f"checkpoints/step-{whole['steps']}"):
        assert_identical(own_weights(tmp_path / part), own_weights(trained(family) / part))
    assert logged(tmp_path, "kl")[1] == pytest.approx(10 * logged(tmp_path, "kl_loss")[1])


@both
def test_the_export_scores_and_writes_as_defined(home, trained, tmp_path, family, monkeypatch):
    scored = json.loads(run("eval", trained(family), "--data", home / "val.jsonl", "--json").out)
    assert scored["loss"] == pytest.approx(min(logged(trained(family), "eval/loss").values()), abs=1e-5)
    lines = [json.loads(line) for line in run("score", trained(family), "--data", home / "val.jsonl").out.splitlines()]
    each = torch.tensor([value for line in lines for field in line["logprobs"] for value in field])
    assert (len(lines), len(each), -each.mean()) == (3, scored["tokens"], pytest.approx(scored["loss"], abs=1e-5))

    context, reference, own = "abc fed. " * 9, tiny(family), own_weights(trained(family))
    with torch.no_grad():
        defined = {}
        for prompt in ("a", "fed ca"):
            ids = list((context + prompt).encode())
            while len(ids) < len(context + prompt) + 8 and ids[-1] != 256:
                ids.append(int(defined_logits(reference, own, ids, len(context), 2)[-1, :257].argmax()))
            defined[prompt] = Tokenizer.of_bytes().decode(ids[len(context + prompt) :])
        query = reference(torch.tensor([list(f"{context}ab".encode())])).logits[0]
    assert len("".join(defined.values())) > 3
    (tmp_path / "context.txt").write_text(context)
    flags = ("--context", tmp_path / "context.txt", "--prompt", "a", "--temperature", 0, "--max-tokens", 8)
    assert run("sample", trained(family), *flags).out == defined["a"] + "\n"

    reads, read = [], Writer.read_context
    monkeypatch.setattr(Writer, "read_context", lambda *arguments: reads.append(1) or read(*arguments))
    loaded, alone, greedy = (
        treadle.load(trained(family)),
        treadle.load(home / family),
        {"temperature": 0, "max_tokens": 8},
    )
    reading = loaded.read(context)
    for cache in (True, False):
        assert {prompt: reading.write(prompt, cache=cache, **greedy) for prompt in defined} == defined
    assert reading.ask("ab", **greedy) == alone.generate(f"{context}ab", **greedy)
    assert_close(reading.logits(), query[-3], atol=1e-4, rtol=0)
    assert_close(loaded.model.head().logits(reading.query("ab")), query[-2:], atol=1e-4, rtol=0)
    assert loaded.reader.logprobs(reading.ids) == alone.logprobs(reading.ids)
    assert reads == [1]


@pytest.mark.parametrize("layout", ["plain", "chat"])
def test_exact_match_is_that_of_greedy_writing(home, tmp_path, layout):
    data = [{"context": f"c{n}", "fields": [{"prompt": "a", "target": "yes"}]} for n in range(8)]
    file, out = write_jsonl(tmp_path / "data.jsonl", data), tmp_path / "run"
    options = ("--steps", 40, "--optim.lr", 1e-3, "--item-layout", layout, "--batch-rows", 1)
    assert "Written: yes\nTarget:  yes" in run(*command(home, out, *options, data=file)).out
    assert (summary(out)["first_eval"]["exact_match"], summary(out)["eval"]["exact_match"]) == (0, 1)
    data = [{"context": "c1", "prompt": "a", "target": target} for target in ("yes", "ye", "yes!", "yas")]
    loaded = treadle.load(out)
    assert loaded.generate("a", context="c1", temperature=0) == "yes"
    assert loaded.evaluate(write_jsonl(file, data))["exact_match"] == 0.25


def test_a_bundle_holds_the_reader_and_another_reader_is_refused(home, tmp_path):
    reader, out, bundle = shutil.copytree(home / "llama", tmp_path / "llama"), tmp_path / "run", tmp_path / "bundle"
    save_file(
        load_file(home / "llama/model.safetensors") | {"score.weight": torch.ones(3, 32)}, reader / "model.safetensors"
    )
    train = command(tmp_path, out, "--steps", 2, data=home / "data.jsonl")
    run(*train)
    run("export", out, "--out", bundle, "--bundle")
    assert {f.name: f.read_bytes() for f in (bundle / "reader").iterdir()} == {
        f.name: f.read_bytes() for f in reader.iterdir()
    }
    assert all(".mlp." in name or ".lora_" in name for name in load_file(bundle / "writer.safetensors"))

    shutil.copy(home / "llama-base/model.safetensors", reader)
    evaluate = ("--data", home / "val.jsonl", "--json")
    for model in (out, out / "checkpoints/step-2"):
        assert "is not the reader" in refused("eval", model, *evaluate)
    assert "reader (by content)" in refused(*train)
    shutil.rmtree(reader)
    assert "needs the reader" in refused("eval", out, *evaluate)
    moved = bundle.rename(tmp_path / "moved")
    assert json.loads(run("eval", moved, *evaluate).out)["loss"] == pytest.approx(
        summary(out)["eval"]["loss"], abs=1e-5
    )


def test_a_new_run_can_start_from_a_writer(home, trained, tmp_path):
    start = ("train", "writer", "--init", trained("llama"), "--data", home / "data.jsonl", "--out", tmp_path)
    assert "--writer-rank" in refused(*start, "--writer-rank", 8)
    run(*start, "--steps", 1, "--kl-base", 0.1)
    assert summary(tmp_path)["first_eval"]["loss"] == pytest.approx(summary(trained("llama"))["eval"]["loss"], abs=1e-5)
    assert json.loads((tmp_path / "model/writer.json").read_text())["base"]["name"] == str(home / "llama-base")


def test_the_text_model_of_a_multimodal_qwen_can_read(home, tmp_path):
    import transformers

    text, vision = tiny("qwen3_5"), {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    saved(whole, tmp_path / "qwen3_5")
    jobs = [job("writer", init=str(at / "qwen3_5"), data=[str(home / "data.jsonl")]) for at in (tmp_path, home)]
    assert Trainer(jobs[0]).evaluate(0) == Trainer(jobs[1]).evaluate(0)


def test_sources_can_be_mixed(home, tmp_path):
    more = write_jsonl(tmp_path / "more.jsonl", [{"context": "x", "prompt": "y", "target": "z"}])
    mixture = {"weights": {"data": 1, "more": 3}, "block_rows": 4}
    made = job("writer", init=str(home / "llama"), data=[str(home / "data.jsonl"), str(more)], steps=1, mixture=mixture)
    assert sorted(len(made.stream.rows(0, n, n + 1)) for n in range(4)) == [1, 1, 1, 18]


def test_no_save_writes_nothing(home, tmp_path):
    assert "Held out" in run(*command(home, tmp_path / "run", "--steps", 1, "--no-save")).out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "change", "message"),
    [
        (2, {"fields": [{"prompt": "", "target": "t"}]}, "line 2: the prompt of field 1 is empty"),
        (3, {"context": ""}, "line 3: the context is empty"),
        (4, {"id": "r0"}, "line 4: the id 'r0' is repeated"),
        (12, {"context": records()[0]["context"]}, "line 12: this context is held out, and also trained on"),
        (5, {"fields": [{"prompt": "p"}]}, "line 5: a field has only 'prompt'"),
        (None, {"split": "train"}, "the validation set is empty"),
        (None, {"split": "val"}, "no record is of the split 'train'"),
        (None, {"fields": [{"prompt": "p", "target": "t" * 99}]}, "9 longer than --max-item-tokens"),
    ],
)
def test_bad_data_is_refused_with_its_place(home, tmp_path, line, change, message):
    data = [record | change if line in (n, None) else record for n, record in enumerate(records(), 1)]
    file = write_jsonl(tmp_path / "bad.jsonl", data)
    said = refused(*command(home, tmp_path / "run", data=file))
    assert message in said and str(file) in said
    assert not (tmp_path / "run").exists()


def test_a_repeated_id_can_be_skipped(home, tmp_path):
    data = records()
    data[3]["id"] = "r0"
    words = command(home, tmp_path / "run", "--skip-bad-records", data=write_jsonl(tmp_path / "twice.jsonl", data))
    assert "Skipped 1 record with a repeated id" in run("plan", *words[1:]).err


def test_micro_rows_is_said_to_have_no_effect(home, tmp_path):
    assert "--micro-rows has no effect" in run("plan", *command(home, tmp_path / "run", "--micro-rows", 2)[1:]).err


def test_unsuitable_models_and_settings_are_refused(home, trained, tmp_path):
    out, context = tmp_path / "run", tmp_path / "context.txt"
    saved(tiny("llama", intermediate_size=64), tmp_path / "wider")
    Tokenizer.of_bytes({"eos_token": "</s>"}).save(shutil.copytree(home / "llama", tmp_path / "respelt"))
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    saved(tiny("qwen3_next", num_hidden_layers=4, shared_expert_intermediate_size=8, **experts), tmp_path / "next")
    saved(tiny("gemma"), tmp_path / "gemma")
    for flags, message in [
        (("--base", tmp_path / "wider"), "gate_proj.weight is [64, 32], not [48, 32]"),
        (("--base", home / "qwen3_5"), "does not match the reader"),
        (("--base", tmp_path / "respelt"), "another vocabulary"),
        (("--init", tmp_path / "next"), "mixtures of experts"),
        (("--init", tmp_path / "gemma"), "cannot take a writer"),
        (("--max-item-tokens", 257), "context of 256"),
        (("--tokenizer", "bpe:300"), "ids that the model does not know"),
        (("--eval-data", write_jsonl(tmp_path / "e.jsonl", [records()[0] | {"split": None}])), "also trained on"),
        *(((f"--layout.{axis}", 2, "--ranks", 2), f"--layout.{axis}") for axis in ("shard", "expert", "pipeline")),
    ]:
        assert message in refused(*command(home, out, *flags))
    assert "--init" in refused("train", "writer", "--data", home / "data.jsonl", "--out", out)
    assert not out.exists()

    assert "--context" in refused("sample", trained("llama"), "--prompt", "a")
    for text, prompt, message in [
        ("abc", "", "prompt is empty"),
        ("", "a", "context is empty"),
        ("a" * 256, "a", "257"),
    ]:
        context.write_text(text)
        assert message in refused("sample", trained("llama"), "--context", context, "--prompt", prompt)


def first_gradient(home, family, **changes):
    home, shape = Path(home), {"batch_rows": 9, "max_item_tokens": 64, "kl_base": 0.5, "device": "cpu"}
    models = {"init": str(home / family), "base": str(home / f"{family}-base")}
    trainer = Trainer(job("writer", data=[str(home / "data.jsonl")], **models, **shape, **changes))
    trainer.backward(0)
    return trainer.optimizer.gradients()


def check_on_two_ranks(home, out):
    join()
    for family in ("llama", "qwen3_5"):
        for seq_len in (4096, 80):  # one group, so that a rank has none; and several
            got = first_gradient(home, family, seq_len=seq_len)
            assert relative_error(got, load_file(out / family)) < 1e-5
    run(*with_base(home, out / "run", "llama"))


@pytest.mark.slow
def test_two_ranks_agree_with_one(home, trained, tmp_path):
    for family in ("llama", "qwen3_5"):
        save_file(first_gradient(home, family), tmp_path / family)
    Processes(check_on_two_ranks, home, tmp_path, ranks=2).succeed()
    assert logged(tmp_path / "run", "eval/loss") == pytest.approx(logged(trained("llama"), "eval/loss"), abs=1e-4)
