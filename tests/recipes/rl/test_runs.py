"""Whole runs of `rl` on a tiny model: what is drawn, what is trained, and what is refused."""

import json
import shutil

import pytest
import torch

from treadle.step import Trainer

from support import TESTS, assert_identical, attempt, job, logged, refused, run, summary, weights, write_jsonl
from support.chat import facts, write_decoder
from support.forking import Processes, command
from support.post import OTHER_MODELS, other_model

POLICY = TESTS / "golden" / "post" / "tiny" / "policy"
VOWELS = """
def vowels(completions):
    return [sum(letter in "aeiou" for letter in text) / 6 for text in completions]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rl")
    words = ("warp", "weft", "loom", "yarn", "dye", "flax")
    write_jsonl(folder / "problems.jsonl", ({"prompt": f"{a} {b}", "answer": b} for a in words for b in words))
    (folder / "rewards.py").write_text(VOWELS)
    write_decoder(folder / "base")
    return folder


def settings(folder, **changes):
    usual = {"init": POLICY, "data": folder / "problems.jsonl", "reward": f"{folder}/rewards.py:vowels"}
    return usual | {"steps": 3, "batch_rows": 3, "group_size": 4, "max_tokens": 6, "optim.lr": 3e-3} | changes


def train(folder, out, recipe="rl", **changes):
    """The words of a command."""
    words = ["train", recipe, "--out", out]
    for key, value in settings(folder, **changes).items():
        if value is not None:
            words += [f"--{key.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
    return words


def first_step(folder, **changes):
    """Its groups, and its microbatches."""
    trainer = Trainer(job("rl", **settings(folder, **changes)))
    experience = trainer.job.prepare
    groups = []
    rows = experience.rows
    experience.rows = lambda given: groups.extend(given) or rows(given)
    return groups, trainer.prepare(0, trainer.read(0)).batches


def drawn_ids(groups):
    return [rollout.ids.tolist() for group in groups for rollout in group.rollouts]


def with_generation_config(tmp_path, **values):
    model = shutil.copytree(POLICY, tmp_path / "edited")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 3} | values))
    return model


def reward_file(tmp_path, body):
    (tmp_path / "own.py").write_text(f"def own(completions, answer):\n    {body}\n")
    return f"{tmp_path}/own.py:own"


def test_the_reward_rises_and_is_what_the_run_shows(folder, tmp_path):
    result = run(*train(folder, tmp_path, steps=12, eval_every=4, **{"optim.lr": 1e-2}), "--keep-best")
    rewards = logged(tmp_path, "reward")
    held_out = logged(tmp_path, "eval/reward")
    assert rewards[12] > rewards[1] + 0.3
    assert summary(tmp_path)["eval"]["reward"] == max(held_out.values()) > held_out[0]
    assert f"step 12/12  reward {rewards[12]:.4f}" in result.err
    assert "Held out: reward" in result.out

    assert "--trust-remote-code" in refused("eval", tmp_path)
    again = json.loads(run("eval", tmp_path, "--json", "--trust-remote-code").out)
    assert again["reward"] == summary(tmp_path)["eval"]["reward"]
    run("report", tmp_path, "--out", tmp_path / "page.html")
    sample = logged(tmp_path, "samples")[12][0]
    assert f"{sample['prompt']}\n\n{sample['completion']}" in (tmp_path / "page.html").read_text()


def test_a_run_folders_reward_file_is_not_run_unasked(folder, tmp_path):
    marker = tmp_path / "ran"
    reward = reward_file(tmp_path, f"return [len(text) for text in completions]\nopen({str(marker)!r}, 'w').close()")
    out = tmp_path / "run"
    run(*train(folder, out, reward=reward, steps=1))
    marker.unlink()
    for words in (
        ("eval", out),
        ("train", "rl", "--out", out),
        ("train", out / "config.toml", "--out", tmp_path / "again"),
        ("train", "rl", "--from", out, "--steps", 2, "--out", tmp_path / "branch"),
    ):
        assert "--trust-remote-code" in refused(*words)
    assert not marker.exists()


@pytest.mark.parametrize("more", [{}, {"updates": 2, "adapter.rank": 2, "refill": 1}], ids=["full", "lora"])
def test_fault_38_a_resumed_run_keeps_its_reference_and_ends_identical(folder, tmp_path, more):
    run(*train(folder, tmp_path / "whole", "grpo", **more))
    run(*train(folder, tmp_path / "parts", "grpo", stop_after=1, **more))
    run(*train(folder, tmp_path / "parts", "grpo", **more))
    for key in ("kl", "reward", "loss", "samples"):
        assert logged(tmp_path / "parts", key) == logged(tmp_path / "whole", key)
    assert logged(tmp_path / "parts", "kl")[2] > 1e-4
    assert_identical(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_a_resume_refuses_a_changed_reward_file_or_reference_but_not_a_moved_one(folder, tmp_path):
    reward = reward_file(tmp_path, "return [len(text) for text in completions]")
    reference = shutil.copytree(POLICY.with_name("reference"), tmp_path / "reference")
    out = tmp_path / "run"
    run(*train(folder, out, "grpo", reward=reward, reference=reference, stop_after=1))
    assert "reference (by content)" in refused(*train(folder, out, "grpo", reward=reward, reference=POLICY))
    (tmp_path / "own.py").rename(tmp_path / "moved.py")
    reward_file(tmp_path, "return [-len(text) for text in completions]")
    assert "reward (by content)" in refused(*train(folder, out, "grpo", reward=reward, reference=reference))
    run(*train(folder, out, "grpo", reward=f"{tmp_path}/moved.py:own", reference=reference))


def test_fault_45_drawing_and_training_agree_at_a_low_temperature_also_after_updates(folder, tmp_path):
    run(*train(folder, tmp_path, temperature=0.6))
    assert all(norm > 0 for norm in logged(tmp_path, "grad_norm").values())
    assert 0 < max(logged(tmp_path, "logprob_gap").values()) < 1e-4


def test_a_padded_head_neither_draws_nor_trains_its_spare_rows(folder, tmp_path):
    run(*train(folder, tmp_path / "run", init=write_decoder(tmp_path / "padded", vocab_size=512)))
    assert 0 < max(logged(tmp_path / "run", "logprob_gap").values()) < 1e-4


def test_fault_46_a_models_saved_sampling_settings_change_no_draw(folder, tmp_path):
    edited = with_generation_config(tmp_path, do_sample=True, temperature=0.1, top_k=2, top_p=0.5, repetition_penalty=3)
    assert drawn_ids(first_step(folder, init=edited)[0]) == drawn_ids(first_step(folder)[0])


def each(commands):
    for words in commands:
        command(*words)


def test_fault_47_a_groups_completions_differ_and_are_the_same_on_two_ranks(folder, tmp_path):
    groups, _ = first_step(folder)
    assert len(set(map(tuple, drawn_ids(groups)))) >= 11
    more = {"updates": 2, "refill": 1, "optim.eps": 1e-4, "batch_rows": 1}  # one rank has no prompt of its own
    layouts = {"copies": {}, "shards": {"layout.shard": 2}}
    commands = [train(folder, tmp_path / name, "grpo", **more, **layout) for name, layout in layouts.items()]
    ranks = Processes(each, commands, ranks=2)
    run(*train(folder, tmp_path / "one", "grpo", **more))
    ranks.succeed()
    for name in layouts:
        for key in ("samples", "reward", "completion_length", "eval/reward"):
            assert logged(tmp_path / name, key) == logged(tmp_path / "one", key)
        for key in ("grad_norm", "kl", "clipped"):
            assert logged(tmp_path / name, key) == pytest.approx(logged(tmp_path / "one", key), rel=1e-3)


def test_fault_48_a_second_end_id_stops_is_trained_and_counts_as_finished(folder, tmp_path):
    groups, _ = first_step(folder)
    second = next(ids[2] for ids in drawn_ids(groups) if len(ids) == 6 and ids[2] not in ids[:2])
    edited = with_generation_config(tmp_path, eos_token_id=[3, second])
    groups, batches = first_step(folder, init=edited, mask_truncated=True, kl_weight=0.1)
    ended = [rollout for group in groups for rollout in group.rollouts if second in rollout.ids]
    assert ended
    assert all(rollout.finished and rollout.ids.tolist().index(second) == len(rollout.ids) - 1 for rollout in ended)
    assert sum(int((batch.targets[batch.weights > 0] == second).sum()) for batch in batches) == len(ended)


def test_fault_49_an_unusual_split_is_trained_as_drawn_and_the_prompt_runs_once(folder):
    changes = {"init": folder / "base", "kl_weight": 0.1, "batch_rows": 1, "group_size": 16}
    groups, [batch] = first_step(folder, **changes)
    trainer = Trainer(job("rl", **settings(folder, **changes)))
    tokenizer = trainer.job.tokenizer
    assert any(tokenizer.encode(one.text) != one.ids.tolist() for one in groups[0].rollouts if not one.finished)
    assert batch.targets[batch.weights > 0].tolist() == [token for ids in drawn_ids(groups) for token in ids]

    computed = []
    trainer.job.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    trainer.backward(0)
    prompt_length = len(trainer.job.prepare.sampler.prompts[groups[0].rollouts[0].prompt].ids)
    assert sum(computed) <= 2 * (prompt_length + 16 * 6) + 1  # drawing and training, and the cache's trial


def test_further_updates_reuse_the_completions_and_clip(folder, tmp_path):
    run(*train(folder, tmp_path / "one", "gspo", steps=1))
    run(*train(folder, tmp_path / "three", "gspo", steps=1, updates=3))
    assert logged(tmp_path / "one", "samples") == logged(tmp_path / "three", "samples")
    assert logged(tmp_path / "one", "clipped")[1] == 0
    assert logged(tmp_path / "three", "clipped")[1] > 0.3
    assert json.loads((tmp_path / "three/checkpoints/step-1/progress.json").read_text())["updates"] == 3


@pytest.mark.parametrize("more", [{"ema": 0.5}, {"optim.offload": True}], ids=["ema", "offload"])
def test_a_later_update_that_is_not_finite_takes_back_the_whole_step(folder, more):
    trainer = Trainer(job("rl", **settings(folder, updates=3, **more)))
    assert trainer.step(0).finite
    before = {name: tensor.clone() for name, tensor in (trainer.state() | trainer.layout.trained()).items()}
    norm = trainer.job.model.model.norm
    norm.register_forward_hook(lambda _, __, x: x * torch.nan if trainer.optimizer.updates == 5 else x)
    assert not trainer.step(1).finite
    assert trainer.optimizer.updates == 3
    assert_identical(trainer.state() | trainer.layout.trained(), before)


def test_refill_replaces_groups_of_equal_rewards_and_leaves_the_figures_honest(folder, tmp_path):
    reward = reward_file(tmp_path, "return [hash(text) % 97 * (a < 'm') for text, a in zip(completions, answer)]")
    run(*train(folder, tmp_path / "run", reward=reward, refill=12, batch_rows=12, steps=1))
    assert logged(tmp_path / "run", "equal_groups")[1] > 0.2
    assert logged(tmp_path / "run", "equal_groups_after_refill")[1] == 0


def test_steps_without_advantages_change_nothing_and_bring_a_warning(folder, tmp_path):
    result = run(*train(folder, tmp_path, reward="regex:never", steps=11, max_tokens=2))
    assert result.err.count("for 10 steps no trained completion") == 1
    assert_identical(weights(tmp_path), weights(POLICY))


def test_several_rewards_add_up_and_none_is_unscored(folder, tmp_path):
    partly = reward_file(tmp_path, "return [None if a == 'dye' else 1 for a in answer]")
    common = {"batch_rows": 36, "group_size": 2, "holdout": 0, "steps": 1}
    run(*train(folder, tmp_path / "alone", reward=partly, **common))
    assert logged(tmp_path / "alone", "unscored")[1] == pytest.approx(1 / 6)
    run(
        *train(
            folder, tmp_path / "both", reward=[partly, f"{folder}/rewards.py:vowels"], reward_weights=[3, 2], **common
        )
    )
    total, own, vowels = (logged(tmp_path / "both", key)[1] for key in ("reward", "reward/own", "reward/vowels"))
    assert own == 1
    assert total == pytest.approx(3 * 5 / 6 + 2 * vowels)


def test_a_reward_model_scores_the_completions(folder, tmp_path):
    import transformers

    judge = POLICY.with_name("reward")
    run(*train(folder, tmp_path, reward=judge, steps=1))
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    for sample in logged(tmp_path, "samples")[1]:
        turns = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["completion"]}]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True)["input_ids"]
        with torch.no_grad():
            assert sample["reward"] == pytest.approx(float(theirs(ids).logits), abs=1e-4)


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_other_models_draw_what_they_train(folder, tmp_path, kind):
    changes = other_model(kind, tmp_path)
    out = tmp_path / "run"
    run(*train(folder, out, "grpo", steps=2, **changes))
    assert max(logged(out, "logprob_gap").values()) < 1e-4
    assert logged(out, "kl")[1] < 1e-8 < logged(out, "kl")[2]


def test_check_passes_even_if_no_completion_earns_a_reward(folder, tmp_path):
    words = train(folder, tmp_path, "dapo", reward="regex:never", updates=2)
    results = {one["name"]: one for one in json.loads(run("check", *words[1:], "--json").out)}
    assert results["drawing"]["status"] == "pass"
    assert results["example"]["status"] == "pass"


def test_long_prompts_are_dropped_and_counted_and_a_prompt_is_held_out_whole(folder, tmp_path):
    records = [{"prompt": "a" * length} for length in (*range(1, 21), *range(1, 21), 60)]
    data = write_jsonl(tmp_path / "data.jsonl", records)
    result = run(*train(folder, tmp_path / "run", data=data, max_example_len=60, steps=1))
    assert "Dropped 1 prompts" in result.err
    counts = facts(tmp_path / "run")
    assert counts["examples"] == 2 * (20 - counts["held_out"])


def test_a_long_prompt_that_happens_to_be_held_out_does_not_stop_the_run(folder, tmp_path):
    def held_out(records, **changes):
        data = write_jsonl(tmp_path / "data.jsonl", records)
        built = job("rl", **settings(folder, data=data, **changes))
        return built.facts["held_out"], built.facts["dropped"]["too_long"]

    short = [{"prompt": f"warp {number}"} for number in range(29)]
    # What is held out goes by a hash, so of several long prompts some land on each side.
    found = {held_out([*short, {"prompt": "a" * length}], holdout=0.5) for length in range(300, 306)}
    assert found == {(14, 1), (15, 1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "needs a reward"),
        ({"reward": "numbers"}, "--reward numbers is unknown"),
        ({"group_size": 1}, "--group-size is 1"),
        ({"temperature": 0}, "--temperature 0"),
        ({"cap": 2}, "--cap would have no effect"),
        ({"surrogate": "cispo", "clip_low": 0.1}, "--clip-low would have no effect"),
        ({"reference": POLICY}, "--reference would have no effect"),
        ({"reward": "number"}, "problems.jsonl, line 1: The record has no number in its answer"),
        ({"max_tokens": 256}, "leaves no room for a prompt"),
        ({"max_tokens": 240}, "No prompt of problems leaves room for 240"),
        ({"ranks": 2, "layout.pipeline": 2}, "cannot run in a pipeline"),
    ],
)
def test_refusals(folder, tmp_path, changes, message):
    assert message in refused(*train(folder, tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_problems_without_the_answers_that_the_reward_reads_are_refused(folder, tmp_path):
    data = write_jsonl(tmp_path / "bare.jsonl", [{"prompt": "warp"}, {"prompt": "weft"}])
    for reward, lack in (("exact", "no answer"), (reward_file(tmp_path, "pass"), "no field answer")):
        assert f"line 1: The record has {lack}" in refused(*train(folder, tmp_path / "run", data=data, reward=reward))


def test_a_reference_with_other_tokens_is_refused(folder, tmp_path):
    assert "same tokenizer" in refused(*train(folder, tmp_path, "grpo", reference=folder / "base"))


@pytest.mark.parametrize("wrong", ["1 / 0", "[1]", "['1'] * n", "[float('nan')] * n", "[float('inf')] * n"])
def test_a_reward_that_fails_stops_the_run_before_the_update(folder, tmp_path, wrong):
    reward = reward_file(tmp_path, f"n = len(completions); return {wrong}")
    result = attempt(*train(folder, tmp_path / "run", reward=reward, holdout=0))
    assert result.status == 2
    assert "problems.jsonl, line" in result.err
    assert "own.py:own failed" in result.err
    assert logged(tmp_path / "run") == {}
