"""A Hub classifier gives transformers' probabilities, and a default run reads its texts whole."""

import json

import pytest
import torch

import treadle
from treadle.errors import InputError

from support import job, refused, run, write_jsonl
from support.encoder import SHAPE, tickets, write_csv

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "wool", "tea", "rope", "is", "late", "good", "torn"]
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"vocab_size": len(WORDS), "initializer_range": 0.4, "pad_token_id": 0}
TEXTS = [" ".join(WORDS[5 + (length * k) % 8] for k in range(length)) for length in range(2, 12)]
PAIRS = [(f"the {thing} is", f"the {thing} is {state}") for thing in WORDS[6:9] for state in WORDS[10:]]


def write_classifier(folder, family="bert", tokenizer_folder=None, tokenizer=None, **config):
    from transformers import AutoConfig, AutoModelForSequenceClassification, BertTokenizer

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **SMALL | config)).eval()
    words = BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, **tokenizer or {})
    model.save_pretrained(folder)
    words.save_pretrained(tokenizer_folder or folder)
    return model, words


def scored(model, records, folder, *flags):
    output = run("score", model, "--data", write_jsonl(folder / "texts.jsonl", records), *flags).out
    return [json.loads(line) for line in output.splitlines()]


def assert_as_pipeline(folder, texts, results):
    from transformers import pipeline

    wanted = pipeline("text-classification", str(folder), device="cpu")(texts, truncation=True)
    assert [result["label"] for result in results] == [each["label"] for each in wanted]
    assert [result["probability"] for result in results] == pytest.approx([each["score"] for each in wanted], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mobilebert", {"embedding_size": 8, "intra_bottleneck_size": 8, "initializer_range": 0.25}),
        ("convbert", {"embedding_size": 16}),
        ("fnet", {}),
        ("albert", {"embedding_size": 8}),
        ("deberta", {"relative_attention": True}),
        ("deberta-v2", {"relative_attention": True, "conv_kernel_size": 3}),
    ],
)
def test_a_score_does_not_depend_on_the_files_other_texts(family, config, tmp_path):
    write_classifier(tmp_path / "model", family, **config)
    results = scored(tmp_path / "model", [{"text": text} for text in TEXTS], tmp_path)
    assert_as_pipeline(tmp_path / "model", TEXTS, results)


def test_a_family_that_reads_its_padding_cannot_be_sharded(tmp_path):
    write_classifier(tmp_path / "model", "fnet")
    with pytest.raises(InputError, match="may read its padding"):
        job("classifier", init=tmp_path / "model", ranks=2, layout={"shard": 2})


def test_pairs_get_the_token_types_of_a_named_tokenizer_in_use_and_in_training(tmp_path):
    model, words = write_classifier(tmp_path / "model", tokenizer_folder=tmp_path / "words")
    logits = torch.cat([model(**words(*pair, return_tensors="pt")).logits for pair in PAIRS])
    records = [{"text": a, "text_pair": b, "label": f"LABEL_{n % 2}"} for n, (a, b) in enumerate(PAIRS)]
    results = scored(tmp_path / "model", records, tmp_path, "--tokenizer", tmp_path / "words")
    wanted = logits.softmax(-1).amax(-1).tolist()
    assert [result["probability"] for result in results] == pytest.approx(wanted, abs=1e-5)

    data = tmp_path / "texts.jsonl"
    settings = {"init": tmp_path / "model", "tokenizer": tmp_path / "words", "data": data, "holdout": 0}
    treadle.train("classifier", **settings, steps=1, label_smoothing=0, batch_rows=1, out=tmp_path / "run")
    first_step = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(PAIRS)) % 2)
    assert first_step["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("config", [{"problem_type": "multi_label_classification", "num_labels": 3}, {"num_labels": 1}])
def test_labels_that_do_not_exclude_each_other_get_a_sigmoid(config, tmp_path):
    write_classifier(tmp_path / "model", **config)
    records = [{"text": text, "label": "LABEL_0"} for text in TEXTS]
    assert_as_pipeline(tmp_path / "model", TEXTS, scored(tmp_path / "model", records, tmp_path))
    assert "a probability of its own" in refused("eval", tmp_path / "model", "--data", tmp_path / "texts.jsonl")


def test_a_regression_head_gives_no_probabilities(tmp_path):
    write_classifier(tmp_path / "model", problem_type="regression", num_labels=2)
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": "the tea"}])
    assert "regression" in refused("score", tmp_path / "model", "--data", data)


def test_a_long_text_is_cut_where_and_as_short_as_its_tokenizer_says(tmp_path):
    for side in ("right", "left"):
        folder = tmp_path / side
        write_classifier(folder, tokenizer={"truncation_side": side, "model_max_length": 8})
        assert_as_pipeline(folder, TEXTS, scored(folder, [{"text": text} for text in TEXTS], tmp_path))
        assert_as_pipeline(folder, TEXTS, treadle.load(folder).classify(TEXTS))

        data = write_csv(tmp_path / "labels.csv", [("wool is late good torn", "a"), ("tea is torn good late", "b")])
        batch = job("classifier", init=folder, data=data, seq_len=5, holdout=0, batch_rows=2).stream.rows(0, 0, 2)
        kept = {WORDS[token] for token in batch.tokens.flatten()}
        assert ("wool" in kept) == (side == "right")

    data = write_csv(tmp_path / "labels.csv", [(text, "LABEL_0") for text in TEXTS])
    assert json.loads(run("eval", folder, "--data", data, "--json").out)["cut"] == 5


def test_a_default_run_cuts_only_at_the_context_and_refuses_to_cut_many(tmp_path):
    write_classifier(tmp_path / "model", max_position_embeddings=1024)
    short = [(" ".join(WORDS[5 + n // 8**k % 8] for k in range(4)), "ab"[n % 2]) for n in range(400)]
    data = write_csv(tmp_path / "few.csv", [*short, ("wool " * 900, "a")])
    made = job("classifier", init=tmp_path / "model", data=data, holdout=0, epochs=1)
    assert made.facts["cut"] == 0
    assert made.steps >= 400 / 16  # the long text does not make the steps larger

    data = write_csv(tmp_path / "many.csv", [*short[:18], ("wool " * 1100, "a"), ("tea " * 1100, "b")])
    with pytest.raises(InputError, match=r"2 of 20 examples .* --seq-len 1024"):
        job("classifier", init=tmp_path / "model", data=data)
    assert job("classifier", init=tmp_path / "model", data=data, seq_len=1024).facts["cut"] == 2


def test_after_short_training_texts_a_long_one_is_read_whole(tmp_path):
    write_classifier(tmp_path / "model")
    data = write_csv(tmp_path / "labels.csv", [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS)])
    treadle.train("classifier", init=tmp_path / "model", data=data, steps=1, out=tmp_path / "run")
    texts = ["the " * 260 + "wool " * 200, "the " * 260 + "torn " * 200]
    results = treadle.load(tmp_path / "run").classify(texts)
    assert results[0] != results[1]
    assert_as_pipeline(tmp_path / "run" / "model", texts, results)


@pytest.mark.parametrize(
    ("label", "cause"), [("Billing", "case"), ("billing.", "a full stop"), ("\uff42illing", "a full")]
)
def test_labels_that_are_spelled_nearly_alike_must_be_confirmed(label, cause, tmp_path):
    data = write_csv(tmp_path / "labels.csv", [*tickets(5), ("my invoice", label)])
    with pytest.raises(InputError, match=f"differ only in {cause}.* --num-labels 4"):
        job("classifier", data=data, model=SHAPE)
    assert job("classifier", data=data, model=SHAPE, num_labels=4).facts["labels"] == 4


def test_a_token_beyond_the_embedding_is_refused_only_in_a_text(tmp_path):
    _, words = write_classifier(tmp_path / "model")
    words.add_tokens(["picture"])
    words.save_pretrained(tmp_path / "model")
    rows = [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS)]
    job("classifier", init=tmp_path / "model", data=write_csv(tmp_path / "plain.csv", rows))
    with pytest.raises(InputError, match="line 12 needs the token 'picture'"):
        job("classifier", init=tmp_path / "model", data=write_csv(tmp_path / "spare.csv", [*rows, ("picture", "a")]))
