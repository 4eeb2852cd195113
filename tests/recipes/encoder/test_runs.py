"""Pretraining from the command line, and using the result."""

import json
import math

import numpy as np
import pytest
import torch

import treadle
from treadle.data.tokens.token_files import write_bin
from treadle.step import Trainer

from support import assert_identical, job, logged, refused, run, story, summary, weights, write_ids, write_jsonl
from support.encoder import CLS, FLAGS, IDS, SEP, SHAPE, documents

SMALL = [*FLAGS, "--seq-len", 32, "--batch-rows", 4]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "story.txt"
    path.write_text(story(), encoding="utf-8")
    return path


def train(text, out, *flags):
    return run("train", "encoder-laptop", "--data", text, "--out", out, *SMALL, "--steps", 6, "--log-every", 1, *flags)


@pytest.fixture(scope="module")
def short(text):
    train(text, out := text.with_name("short"))
    return out


def test_it_learns_to_copy(tmp_path):
    data = tmp_path / "copies.bin"
    write_bin(
        data, np.concatenate([[CLS, *[token] * 14, SEP] for token in np.random.default_rng(0).integers(4, 36, 1400)])
    )
    rates, schedule = dict.fromkeys(("lr", "embed_lr", "adam_lr"), 0.01), {"warmup_steps": 10, "decay_steps": 50}
    sizes = {"model": SHAPE | IDS, "seq_len": 128, "batch_rows": 1, "steps": 150}
    sizes["holdout_by"] = "position"  # there are only 32 different documents
    result = treadle.train("encoder", data=data, optim=rates, schedule=schedule, save=False, **sizes)
    assert result["first_eval"]["loss"] > 3 and result["eval"]["loss"] < 0.2


def test_fault_28_evaluation_is_repeatable_and_leaves_training_alone(text, short, tmp_path):
    first, second = (run("eval", short, "--data", text, "--json").out for _ in range(2))
    assert first == second and json.loads(first)["tokens"] > 100
    train(text, tmp_path / "often", "--eval-every", 1)
    assert len(logged(tmp_path / "often", "eval/loss")) == 7
    assert logged(tmp_path / "often") == logged(short) and summary(tmp_path / "often")["eval"] == summary(short)["eval"]


def test_a_run_resumes_and_its_config_repeats_it(text, short, tmp_path):
    train(text, tmp_path / "broken", "--stop-after", 3)
    train(text, tmp_path / "broken")
    run("train", short / "config.toml", "--out", tmp_path / "again")
    assert_identical(weights(tmp_path / "broken"), weights(short))
    assert_identical(weights(tmp_path / "again"), weights(short))


def test_what_is_logged_and_saved(text, tmp_path):
    train(text, tmp_path, "--window.start", 4, "--window.end", 16, "--window.step", 2)
    assert list(logged(tmp_path, "window").values()) == [4, 6, 8, 10, 12, 14]
    assert logged(tmp_path, "eval/window") == {0: 4, 6: 16}
    assert [logged(tmp_path, key)[1] for key in ("mask", "noise", "momentum")] == pytest.approx([0.45, 0.03, 0.85])
    result, config = summary(tmp_path)["eval"], json.loads((tmp_path / "model/config.json").read_text())
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert json.loads(run("eval", tmp_path, "--json").out) == result
    assert config.items() >= ({"model_type": "kbert", "window": 16, "logit_cap": 15} | SHAPE).items()
    assert sum(tensor.numel() for tensor in weights(tmp_path).values()) == summary(tmp_path)["parameters"]


def test_the_figures_at_mask(text, short):
    made, model = job(short / "config.toml"), treadle.load(short).model
    rows = made.evaluations[0].sets["story"]
    batch = rows.take(np.arange(len(rows)))
    hidden = batch.tokens == model.config.mask_token_id
    loss = torch.nn.functional.cross_entropy(model.head().logits(model(batch).hidden)[hidden], batch.targets[hidden])
    assert summary(short)["eval"]["masked_loss"] == pytest.approx(loss.item(), rel=1e-5)
    counts = np.bincount(made.tokenizer.encode(text.read_text(encoding="utf-8")))
    want = -np.log(counts[batch.targets[hidden]] / counts.sum()).mean()
    assert summary(short)["epilogue"]["frequency_loss"] == pytest.approx(want, rel=0.03)


def test_a_step_without_targets_changes_nothing(tmp_path):
    write_bin(tmp_path / "a.bin", np.concatenate([*documents([16]), *[[CLS, SEP]] * 8]))
    in_order = {"seq_len": 16, "batch_rows": 1, "holdout": 0, "shuffle": False}
    trainer = Trainer(job("encoder", data=tmp_path / "a.bin", model=SHAPE | IDS, **in_order))
    trainer.step(0)
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    assert trainer.optimizer.updates == 1 and trainer.step(1).finite
    assert_identical(trainer.state(), before)


def test_running_out_of_epochs_trains_on_what_is_left(tmp_path):
    data = write_ids(tmp_path / "ids.jsonl", [32] * 5, vocab_size=200)
    test = write_ids(tmp_path / "test.jsonl", [32] * 5, vocab_size=200, seed=1)
    run("train", "encoder", "--data", data, "--eval-data", test, "--out", tmp_path / "run", *SMALL, "--max-epochs", 2)
    done = summary(tmp_path / "run")
    assert (done["status"], done["steps"], done["tokens"]) == ("done", 3, 320) and done["eval"]["loss"]
    assert not (tmp_path / "run/model/tokenizer.json").exists()
    assert json.loads(run("eval", tmp_path / "run", "--data", test, "--json").out) == done["eval"]


def test_masks_are_filled(tmp_path):
    data = tmp_path / "lines.jsonl"
    write_jsonl(data, [{"text": "The weaver mends red wool."}, {"text": "A miller counts seven sacks."}] * 50)
    train(data, tmp_path / "run", "--steps", 120, "--optim.lr", 0.01, "--batch-rows", 8, "--holdout", 0)
    assert (
        run("sample", tmp_path / "run", "--prompt", "The [MASK] mends red <mask>.").out
        == "The weaver mends red wool.\n"
    )
    assert "likeliest" in refused("sample", tmp_path / "run", "--prompt", "[MASK]", "--temperature", 2)
    assert "the prompt has none" in refused("sample", tmp_path / "run", "--prompt", "The weaver")


def test_embeddings_do_not_depend_on_their_company(short):
    loaded, texts = treadle.load(short), ["The weaver mends", "by the river. " * 900, "", "Zoë"]
    together = loaded.embed(texts)
    assert together.shape == (4, 32) and loaded.embed([]).shape == (0, 32)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(4))
    torch.testing.assert_close(together, torch.stack([loaded.embed(text) for text in texts]))
    assert together[0] @ together[3] < 0.99


def test_pretraining_goes_on_from_a_model(text, short, tmp_path):
    run("train", "encoder-laptop", "--init", short, "--data", text, "--out", tmp_path, "--steps", 1, "--seq-len", 32)
    assert summary(tmp_path)["first_eval"] == summary(short)["eval"]


def test_pushes_have_their_own_cadence_and_tags_and_a_failed_push_stops_nothing(text, short, tmp_path, monkeypatch):
    pushed, tags = [], []

    class Hub:
        def create_tag(self, name, tag, revision, **_):
            tags.append((tag, revision))

        def create_repo(self, name, **_):
            return type("Repository", (), {"repo_id": name})

        def upload_folder(self, repo_id, folder_path, **_):
            pushed.append((repo_id, json.loads((folder_path / "treadle.json").read_text())["step"]))
            if len(pushed) == 1:
                raise ConnectionError("the line is down")
            return type("Commit", (), {"oid": len(pushed)})

    monkeypatch.setattr("huggingface_hub.HfApi", Hub)
    assert "the line is down" in train(text, tmp_path, "--save-every", 1, "--push-every", 2, "--push-to", "me/loom").err
    assert pushed == [("me/loom", 2), ("me/loom", 4), ("me/loom", 6)]
    assert tags == [("step-4", 2), ("step-6", 3)]
    assert_identical(weights(tmp_path), weights(short))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.num-hidden-layers", 6], "multiple of 4"),
        (["--model.num-attention-heads", 32], "heads have the size 4"),
        (["--window.end", 100], "divides both ends"),
        (["--mask.start", 0.9, "--noise.start", 0.09], "108%"),
        (["--model.mask-token-id", 77], "the tokenizer's is"),
        (["--model.vocab-size", 100], "vocabulary only 100"),
        (["--steps", 10, "--schedule.warmup-steps", 6, "--schedule.decay-steps", 6], "do not fit"),
    ],
)
def test_bad_settings_are_refused(text, tmp_path, flags, cause):
    assert cause in refused("train", "encoder-laptop", "--data", text, "--out", tmp_path, *flags)
