"""Reward models of each kind of decoder, against transformers and PEFT."""

import pytest
import torch

import treadle

from support import TESTS, chat, guide_data, logged, refused, run, summary, write_jsonl

CONVERSATIONS = [chat.turns("Hello.", "Go on.", "Any tea?", "Yes, tea at 3."), chat.turns("Any rope?", "No.")]
GEMMA = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA |= {"num_key_value_heads": 1, "head_dim": 16}
BASES = {
    "llama": chat.write_decoder,
    "gpt2": lambda folder: chat.write_decoder(folder, chat.GPT2),
    "gemma": lambda folder: chat.write_foreign(folder, "gemma2", **GEMMA),
    "pad is the end": lambda folder: chat.write_decoder(folder, words=chat.tokenizer(pad_token="<|im_end|>")),
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return guide_data.write(tmp_path_factory.mktemp("rewards")) / "pairs.jsonl"


def train(base, pairs, out, *flags):
    run("train", "reward", "--init", base, "--data", pairs, "--steps", 3, "--optim.lr", 0.01, "--out", out, *flags)
    return out


def their_scores(model, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    scores = []
    for messages in CONVERSATIONS:
        text = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
        with torch.no_grad():
            scores.append(float(model.eval()(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits))
    return scores


@pytest.mark.parametrize("kind", BASES)
def test_fault_42_scores_are_equal_packed_alone_and_in_transformers(pairs, tmp_path, kind):
    from transformers import AutoModelForSequenceClassification

    folder = train(BASES[kind](tmp_path / "base"), pairs, tmp_path / "run") / "model"
    loaded = treadle.load(folder)
    packed = loaded.rewards(CONVERSATIONS)
    assert abs(packed[0] - packed[1]) > 1e-3
    assert [loaded.rewards([messages])[0] for messages in CONVERSATIONS] == pytest.approx(packed, abs=1e-5)
    theirs = AutoModelForSequenceClassification.from_pretrained(folder)
    assert their_scores(theirs, folder) == pytest.approx(packed, abs=1e-4)
    assert treadle.load(tmp_path / "run/checkpoints" / checkpoint(tmp_path)).rewards(CONVERSATIONS) == packed


def test_scoring_again_replaces_the_earlier_results(pairs, tmp_path):
    folder = train(chat.write_decoder(tmp_path / "base"), pairs, tmp_path / "run") / "model"
    chats = write_jsonl(tmp_path / "chats.jsonl", ({"messages": messages} for messages in CONVERSATIONS))
    out = tmp_path / "scores.csv"
    for data, columns in ((pairs, "rejected_score,error"), (chats, ",score,error"), (pairs, "rejected_score,error")):
        run("score", folder, "--data", data, "--out", out)
        assert out.read_text().splitlines()[0].endswith(columns)


def checkpoint(tmp_path):
    return max(path.name for path in (tmp_path / "run/checkpoints").iterdir() if path.is_dir())


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_an_adapter_keeps_its_score_head_in_peft_and_when_merged(pairs, tmp_path, kind):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification

    base = BASES[kind](tmp_path / "base")
    folder = train(base, pairs, tmp_path / "run", "--adapter.rank", 2) / "model"
    ours = treadle.load(folder).rewards(CONVERSATIONS)
    assert abs(ours[0] - ours[1]) > 1e-3
    theirs = PeftModel.from_pretrained(AutoModelForSequenceClassification.from_pretrained(base, num_labels=1), folder)
    assert their_scores(theirs, folder) == pytest.approx(ours, abs=1e-4)
    run("export", tmp_path / "run", "--out", tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert their_scores(merged, folder) == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize("family", ["looped", "moe"])
def test_looped_and_expert_models_become_reward_models_and_policies(pairs, tmp_path, family):
    base = TESTS / "golden/looped/tiny/model"
    if family == "moe":
        base = tmp_path / "base"
        model = {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "head_dim": 16,
            "num_experts": 4,
            "moe_intermediate_size": 16,
        }
        data = pairs.with_name("story.txt")
        treadle.train("moe-laptop", data=data, model=model, tokenizer="bpe:300", steps=1, seq_len=128, out=base)
    out = train(base, pairs, tmp_path / "run", "--eval-data", write_jsonl(tmp_path / "held-out.jsonl", [PAIR]))
    [scores] = treadle.load(out).score(tmp_path / "held-out.jsonl")
    assert scores["chosen_score"] - scores["rejected_score"] == pytest.approx(summary(out)["eval"]["margin"], abs=1e-5)
    run("train", "kto", "--init", base, "--data", pairs, "--steps", 1, "--holdout", 0, "--out", tmp_path / "kto")
    assert logged(tmp_path / "kto")[1] == pytest.approx(0.5, abs=1e-4)


PAIR = {"prompt": "Any wool?", "chosen": "Yes, wool at 3.", "rejected": "No."}


def test_score_and_eval_account_for_every_record(pairs, tmp_path):
    out = train(chat.write_decoder(tmp_path / "base"), pairs, tmp_path / "run")
    records = [{"messages": CONVERSATIONS[1]}, {"messages": chat.turns("Any rope?", "rope, " * 600)}]
    records.append({"prompt": "Any rope?", "completion": "No."})
    loaded = treadle.load(out)
    first, too_long, last = loaded.score(write_jsonl(tmp_path / "replies.jsonl", records))
    assert first["score"] == pytest.approx(last["score"], abs=1e-5)
    assert too_long["score"] is None and "context" in too_long["error"]
    right = [pair["chosen_score"] > pair["rejected_score"] for pair in loaded.score(pairs)]
    assert loaded.evaluate(pairs)["accuracy"] == pytest.approx(sum(right) / len(right))
    assert "accuracy" in run("eval", out, "--data", pairs).out
    assert "causal decoder" in refused("train", "dpo", "--init", out, "--data", pairs, "--out", tmp_path / "dpo")
    assert "reward" in refused("sample", out, "--prompt", "Hello")
    assert "not a plain decoder" in refused("export", out, "--out", tmp_path / "reward.gguf")
    for recipe in ("quick", "dense", "chat"):
        data = pairs.with_name("story.txt")
        assert "reward" in refused("train", recipe, "--init", out, "--data", data, "--out", tmp_path / "other")
