"""Fine-tuning Hugging Face encoders, against transformers' own pipeline."""

import json

import pytest
import torch
import transformers
from tokenizers import processors

import treadle
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.recipes.encoder.special_tokens import SPECIALS

from support import assert_identical, job, logged, refused, run, weights, write_jsonl
from support.encoder import tickets, write_csv
from support.forking import Processes

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 2}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 40, "initializer_range": 0.3}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 32},
    "electra": {"embedding_size": 8},
    "mpnet": {"pad_token_id": 1},
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 1, "bos_token_id": 0, "eos_token_id": 1},
}
PAIRS = [
    {"text": text, "text_pair": "is " * (n % 3) + "it", "label": label} for n, (text, label) in enumerate(tickets(6))
]
LONG = {"text": "my parcel is late " * 30, "text_pair": "why", "label": "delivery"}


def pretrained(family, folder):
    """As masked-token training leaves it: with a vocabulary head, and no pooler."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer.learn([text for text, _ in tickets()], 320, SPECIALS)
    ends = [("[CLS]", 0), ("[SEP]", 1)]
    if family in ("bert", "electra"):
        tokenizer.backend.post_processor = processors.BertProcessing(*ends[::-1])
    else:
        tokenizer.backend.post_processor = processors.RobertaProcessing(*ends[::-1])
    tokenizer.save(folder)
    return folder


def assert_the_pipeline_agrees(out, data, records):
    ours = [json.loads(line) for line in run("score", out, "--data", data).out.splitlines()]
    pipeline = transformers.pipeline("text-classification", str(out / "model"))
    theirs = pipeline([{key: record[key] for key in record if key != "label"} for record in records], truncation=True)
    assert [result["label"] for result in ours] == [result["label"] for result in theirs]
    assert [result["probability"] for result in ours] == pytest.approx([r["score"] for r in theirs], abs=2e-6)
    assert len({round(result["probability"], 4) for result in ours}) > 3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pipeline_opens_the_result(family, tmp_path):
    records = [*PAIRS, LONG, *PAIRS[:4]]  # under 5% of them are cut, or the run would be refused
    start, data = pretrained(family, tmp_path / "start"), write_jsonl(tmp_path / "a.jsonl", records)
    words = ["--init", start, "--data", data, "--steps", 3, "--out", tmp_path / "run"]
    assert "a.jsonl, line 19" in run("train", "classifier", *words).err
    assert_the_pipeline_agrees(tmp_path / "run", data, records)
    before, after = weights(start), weights(tmp_path / "run")
    prefix = "model" if family == "modernbert" else family
    assert 0 < max((after[f"{prefix}.{name}"] - before[name]).abs().max() for name in before) < 0.01


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_bare_encoder_gives_transformers_embeddings(family, tmp_path):
    loaded, texts = treadle.load(pretrained(family, tmp_path)), ["my parcel", "why is the new invoice wrong again", "a"]
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    states = [theirs(torch.tensor([loaded.tokenizer.backend.encode(text).ids]))[0][0].mean(0) for text in texts]
    torch.testing.assert_close(loaded.embed(texts), torch.nn.functional.normalize(torch.stack(states)))
    assert "vocabulary head" in refused("sample", tmp_path, "--prompt", "[MASK]")


def test_a_run_resumes_repeats_and_can_take_other_labels(tmp_path):
    start, data = pretrained("bert", tmp_path / "start"), write_jsonl(tmp_path / "a.jsonl", PAIRS)
    words = ["train", "classifier", "--init", start, "--data", data, "--steps", 4, "--dropout", 0.1, "--out"]
    run(*words, tmp_path / "broken", "--stop-after", 2)
    run("eval", tmp_path / "broken", "--data", data)
    run(*words, tmp_path / "broken")
    run("train", tmp_path / "broken/config.toml", "--out", tmp_path / "again")
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "again"))
    other = job("classifier", init=tmp_path / "again", data=write_csv(tmp_path / "b.csv", [("a", "x"), ("b", "y")]))
    assert weights(tmp_path / "again").keys() - other.weights.keys() == {"classifier.weight", "classifier.bias"}
    assert "own encoders" in refused("train", "encoder", "--init", start, "--data", data)


def train_both(folder, name, changes):
    for family in ("bert", "modernbert"):
        sizes = {"steps": 3, "seq_len": 64, "batch_rows": 3, "log_every": 1}
        treadle.train(
            "classifier", init=folder / family, data=folder / "a.jsonl", out=folder / family / name, **sizes, **changes
        )


def test_sharded_ranks_agree_with_one_process(tmp_path):
    starts = [pretrained(family, tmp_path / family) for family in ("bert", "modernbert")]
    write_jsonl(tmp_path / "a.jsonl", [*PAIRS, LONG])
    train_both(tmp_path, "single", {})
    Processes(train_both, tmp_path, "sharded", {"layout.shard": 2}, ranks=2).succeed()
    for start in starts:
        for key in ("loss", "grad_norm", "eval/loss"):
            assert logged(start / "sharded", key) == pytest.approx(logged(start / "single", key), rel=1e-5)


def test_a_real_encoder(hub, tmp_path):
    records = [{"text": text, "label": label} for text, label in tickets(4)]
    data, start = write_jsonl(tmp_path / "a.jsonl", records), hub("sentence-transformers/all-MiniLM-L6-v2")
    run("train", "classifier", "--init", start, "--data", data, "--steps", 2, "--out", tmp_path / "run")
    assert_the_pipeline_agrees(tmp_path / "run", data, records)
