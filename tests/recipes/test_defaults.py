"""With no flag, a run takes all of its data, for a sensible time, at rates that suit its starting weights."""

import numpy as np
import pytest

import treadle
from treadle.data.tokens.token_files import write_bin
from treadle.errors import InputError

from support import job, story, write_jsonl
from support.chat import GPT2, turns, write_decoder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(story(600), encoding="utf-8")
    return path


def records_for(recipe, lengths):
    texts = [f"{n} " + "~" * length for n, length in enumerate(lengths)]  # a token for each ~
    if recipe == "chat":
        return [{"messages": turns(text, "Yes.")} for text in texts]
    return [{"context": text, "prompt": "What?", "target": "That."} for text in texts]


@pytest.mark.parametrize("recipe", ["dense-tiny", "moe-laptop", "encoder"])
def test_a_length_that_the_user_did_not_give_stops_at_four_epochs(recipe, text):
    settings = {"data": text, "batch_rows": 4, "seq_len": 32, "tokenizer": "bytes"}
    assert job(recipe, **settings).steps == job(recipe, **settings, epochs=4).steps
    assert job(recipe, **settings, steps=50_000).steps == 50_000


def test_the_encoder_shuffles():
    assert job("encoder").settings.shuffle


@pytest.mark.parametrize("recipe", ["quick", "dense"])
def test_trained_weights_get_rates_for_going_on_and_no_dropout(recipe, text, tmp_path):
    base = write_decoder(tmp_path / "base", GPT2, n_embd=256, n_layer=1)
    settings = {"init": base, "data": text, "seq_len": 32, "steps": 2}
    tuned = job(recipe, **settings)
    assert (tuned.settings.optim.adam_lr or tuned.settings.optim.lr) == pytest.approx(0.06 / 256, rel=0.05)
    config = tuned.model.config
    assert config.embed_dropout == config.attention_dropout == config.residual_dropout == 0
    assert job(recipe, **settings, keep_dropout=True).model.config.embed_dropout == 0.1

    (base / "model.safetensors").unlink()
    assert job(recipe, **settings).settings.optim.lr > tuned.settings.optim.lr


def test_dropout_that_is_asked_for_applies_to_the_model_of_init(text, tmp_path):
    base = write_decoder(tmp_path / "base", GPT2)
    config = job("dense", init=base, data=text, model={"residual_dropout": 0.2}).model.config
    assert (config.embed_dropout, config.residual_dropout) == (0, 0.2)


def test_isolating_documents_that_have_no_ends_is_refused(tmp_path):
    write_bin(tmp_path / "tokens.bin", np.random.default_rng(0).integers(200, size=4000))
    settings = {"data": tmp_path / "tokens.bin", "isolate_documents": True, "steps": 2}
    with pytest.raises(InputError, match="does not say where documents end"):
        job("dense-tiny", **settings)
    assert job("dense-tiny", **settings, eos_id=199).stream.rows(0, 0, 192).documents.max() >= 1


@pytest.mark.parametrize("recipe", ["chat", "writer"])
def test_an_example_may_be_as_long_as_the_context(recipe, tmp_path):
    base = write_decoder(tmp_path / "base", max_position_embeddings=16_384)
    data = write_jsonl(tmp_path / "data.jsonl", records_for(recipe, [10] * 39 + [9000]))
    facts = job(recipe, init=base, data=data, holdout=0).facts
    assert (facts["examples"] if recipe == "chat" else facts["train"]["items"]) == 40


@pytest.mark.parametrize(("recipe", "limit"), [("chat", "max_example_len"), ("writer", "max_item_tokens")])
def test_a_limit_that_would_drop_over_a_twentieth_must_be_the_users(recipe, limit, tmp_path):
    base = write_decoder(tmp_path / "base", GPT2)
    few = write_jsonl(tmp_path / "few.jsonl", records_for(recipe, [10] * 38 + [300] * 2))
    many = write_jsonl(tmp_path / "many.jsonl", records_for(recipe, [11] * 37 + [301] * 3))
    job(recipe, init=base, data=few, holdout=0)
    for data in ({"data": many, "holdout": 0}, {"data": few, "eval_data": many}):
        with pytest.raises(InputError, match=rf"3 of 40 examples .* --{limit.replace('_', '-')} 256"):
            job(recipe, init=base, **data)
        job(recipe, init=base, **data, **{limit: 256})


@pytest.mark.parametrize("recipe", ["chat", "writer"])
def test_an_evaluation_says_how_much_it_left_out(recipe, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", records_for(recipe, [10] * 39 + [300]))
    treadle.train(recipe, init=write_decoder(tmp_path / "base", GPT2), data=data, steps=1, out=tmp_path / "run")
    assert treadle.load(tmp_path / "run").evaluate(data)["left_out"] == 1
