"""Whole runs of `distill`: on conversations, on plain text, and on the student's own completions."""

import json
import shutil

import pytest
import torch
import transformers

from treadle.step import Trainer

from support import assert_identical, job, logged, refused, run, story, summary, weights
from support.chat import write_decoder, write_dialogues
from support.forking import Processes, command
from support.post import OTHER_MODELS, other_model

MODES = {
    "chat": ("--data", "chats.jsonl", "--seq-len", 128),
    "text": ("--data", "story.txt", "--seq-len", 32),
    "on-policy": ("--data", "chats.jsonl", "--on-policy", "--max-tokens", 6),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    write_dialogues(folder)
    (folder / "story.txt").write_text(story(100), encoding="utf-8")
    write_decoder(folder / "student")
    write_decoder(folder / "teacher", seed=1, hidden_size=48, vocab_size=384, initializer_range=0.2)  # a padded head
    return folder


def train(folder, out, mode="chat", *more, teacher=None):
    flag, data, *rest = MODES[mode]
    models = ("--init", folder / "student", "--teacher", teacher or folder / "teacher")
    usual = ("--steps", 4, "--batch-rows", 3, "--optim.lr", 3e-3, "--out", out)
    return ["train", "distill", *models, flag, folder / data, *rest, *usual, *more]


@pytest.mark.parametrize("mode", MODES)
def test_the_student_nears_its_teacher_and_a_resumed_run_ends_identical(folder, tmp_path, mode):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    run(*train(folder, whole, mode))
    run(*train(folder, parts, mode, "--stop-after", 2))
    assert "teacher (by content)" in refused(*train(folder, parts, mode, teacher=folder / "student"))
    run(*train(folder, parts, mode))
    assert_identical(weights(parts), weights(whole))
    assert logged(parts, "agreement") == logged(whole, "agreement")
    figures = summary(whole)
    assert figures["eval"]["loss"] < figures["first_eval"]["loss"]
    assert json.loads(run("eval", whole, "--json").out)["loss"] == pytest.approx(figures["eval"]["loss"], rel=1e-5)


@pytest.mark.parametrize("kind", OTHER_MODELS)
@pytest.mark.parametrize("more", [{}, {"on_policy": True, "max_tokens": 4}], ids=["offline", "on-policy"])
def test_other_models_match_themselves_as_teachers(folder, tmp_path, kind, more):
    student = other_model(kind, tmp_path)
    trainer = Trainer(job("distill", **student, teacher=student["init"], data=folder / "chats.jsonl", **more))
    result = trainer.backward(0)
    assert result.sums.counts["divergence"] > 0
    assert result.loss == pytest.approx(0, abs=1e-5)
    assert result.figures["agreement"] == 1


def test_fault_43_on_policy_is_the_reverse_kl_on_the_drawn_tokens_with_a_padded_head_cut(folder):
    models = {"init": folder / "student", "teacher": folder / "teacher"}
    built = job("distill", **models, data=folder / "chats.jsonl", on_policy=True, max_tokens=5, batch_rows=1)
    trainer = Trainer(built)
    [batch] = trainer.prepare(0, trainer.read(0)).batches
    result = trainer.backward(0)

    def logprobs(model):
        logits = transformers.AutoModelForCausalLM.from_pretrained(model)(batch.tokens).logits.detach()
        return logits[batch.weights > 0][:, : built.tokenizer.size].log_softmax(-1)

    student, teacher = map(logprobs, models.values())
    targets = batch.targets[batch.weights > 0]
    assert len(targets) == 5
    reverse_kl = torch.nn.functional.kl_div(teacher, student, log_target=True, reduction="batchmean")
    assert result.loss == pytest.approx(float(reverse_kl), rel=1e-4)
    assert result.figures["nll"] == pytest.approx(float(torch.nn.functional.nll_loss(student, targets)), rel=1e-4)
    assert result.figures["nll"] == pytest.approx(result.figures["entropy"], rel=1e-4)


def test_fault_43_a_teacher_with_two_swapped_tokens_is_refused(folder, tmp_path):
    teacher = shutil.copytree(folder / "teacher", tmp_path / "teacher")
    stored = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(stored))
    assert "has the token 'b'" in refused(*train(folder, tmp_path / "run", teacher=teacher))


@pytest.mark.parametrize("mix", [0, 1])
def test_fault_44_jsd_is_refused_at_its_ends(folder, tmp_path, mix):
    assert "is 0 whatever the student does" in refused(*train(folder, tmp_path, "chat", "--loss", "jsd", "--mix", mix))


@pytest.mark.parametrize(
    ("mode", "more", "message"),
    [
        ("chat", ("--mix", 0.3), "--mix would have no effect"),
        ("chat", ("--loss", "jsd", "--mix", 1.5), "mix"),
        ("chat", ("--temperature", 0), "--temperature is 0"),
        ("chat", ("--max-tokens", 9), "--max-tokens would have no effect"),
        ("on-policy", ("--reward", "exact"), "--reward would have no effect"),
        ("text", ("--template", "default"), "--template would have no effect on plain text"),
        ("chat", ("--ranks", 2, "--layout.pipeline", 2), "cannot run in a pipeline"),
    ],
)
def test_refusals(folder, tmp_path, mode, more, message):
    assert message in refused(*train(folder, tmp_path, mode, *more))


def test_a_teacher_is_never_given_more_than_its_context(folder, tmp_path):
    teacher = write_decoder(tmp_path / "short", max_position_embeddings=24)
    assert "Give --max-example-len 24" in refused(*train(folder, tmp_path / "run", teacher=teacher))
    assert "Give 24 or less" in refused(*train(folder, tmp_path / "run", "text", teacher=teacher))


def test_a_student_that_is_only_a_configuration_takes_the_teachers_tokenizer(folder, tmp_path):
    (tmp_path / "new").mkdir()
    shutil.copy(folder / "student" / "config.json", tmp_path / "new")
    run(*train(folder, tmp_path / "run", "text", "--init", tmp_path / "new"))
    assert run("sample", tmp_path / "run", "--prompt", "The", "--max-tokens", 3).out


def each(commands):
    for words in commands:
        command(*words)


def test_on_policy_on_two_sharded_ranks_agrees_with_one(folder, tmp_path):
    more = ("--optim.eps", 1e-4, "--adapter.rank", 2, "--eval-rows", 1)
    ranks = Processes(each, [train(folder, tmp_path / "two", "on-policy", *more, "--layout.shard", 2)], ranks=2)
    run(*train(folder, tmp_path / "one", "on-policy", *more))
    ranks.succeed()
    assert logged(tmp_path / "two", "samples") == logged(tmp_path / "one", "samples")
    for key in ("loss", "grad_norm", "eval/loss"):
        assert logged(tmp_path / "two", key) == pytest.approx(logged(tmp_path / "one", key), rel=1e-4)
