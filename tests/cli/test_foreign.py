"""A setting of another trainer is refused, with the name of treadle's own."""

import re

import pytest

import treadle
from treadle.cli.flags import flags_of
from treadle.recipes.load_settings import load_settings
from treadle.recipes.registry import RECIPES, preset
from treadle.settings.foreign import advice, equivalent_among
from treadle.settings.foreign_names import COMMANDS, GUESSED_COMMANDS, SETTINGS
from treadle.settings.values import flatten

from support import refused
from support.mentions import FLAG, wrong_commands_in_plain


@pytest.mark.parametrize(
    ("recipe", "theirs", "ours", "difference"),
    [
        ("chat", "learning_rate", "--optim.lr", ""),
        ("chat", "lora_r", "--adapter.rank", "turns LoRA on"),
        ("writer", "lora_r", "--writer-rank", ""),
        ("chat", "num_train_epochs", "--epochs", ""),
        ("chat", "model_name_or_path", "--init", ""),
        ("chat", "per_device_train_batch_size", "--batch-rows", "packed sequences"),
        ("dpo", "per_device_train_batch_size", "--batch-rows", "pairs"),
        ("grpo", "per_device_train_batch_size", "--batch-rows", "prompts, not completions"),
        ("dense", "gradient_accumulation_steps", "--batch-rows", "global batch size"),
        ("chat", "max_length", "--max-example-len", "never truncated"),
        ("dense", "block_size", "--seq-len", ""),
        ("dense", "total_batch_size", "--batch-rows", "not tokens"),
        ("dense", "num_iterations", "--steps", ""),
        ("grpo", "num_iterations", "--updates", "TRL"),
        ("grpo", "beta", "--kl-weight", ""),
        ("quick", "n_layer", "--model.depth", ""),
        ("moe", "n_layer", "--model.num-hidden-layers", ""),
        ("chat", "optim", "--optim.name", "no 8-bit"),
    ],
)
def test_it_leads_to_this_recipes_flag_in_any_spelling(recipe, theirs, ours, difference):
    dashed = theirs.replace("_", "-")
    for words in ([f"--{theirs}", "2"], [f"--{dashed}=2"]):
        message = refused("train", recipe, *words)
        assert f"Use {ours}." in message and difference in message


def test_a_pasted_command_is_answered_whole():
    message = refused("plan", "chat", "--bf16", "--packing", "--stepz=3", "--output_dir=x", "--optim.learning-rate=1")
    for part in ("--precision", "always packed", "Did you mean '--steps'", "--out.", "--optim.lr", "coming-from.md"):
        assert part in message


def test_a_guess_leads_to_the_flags_that_have_its_word_and_never_to_an_unrelated_one():
    assert "'--adapter.rank'" in refused("train", "chat", "--rank", "8")
    assert "'--schedule.warmup-steps' or '--schedule.warmup-fraction'" in refused("train", "chat", "--warmup", "8")
    assert "Did you mean" not in refused("train", "chat", "--ddp_find_unused_parameters")
    assert "Did you mean" not in refused("download")


def test_a_recipe_that_lacks_the_setting_says_so():
    assert "The dense recipe has no equivalent" in refused("train", "dense", "--lora-r", "8")


def test_keys_of_a_file_keywords_and_axes_get_the_same_answer(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('recipe = "chat"\nnum-epochs = 3\nadapter = "lora"\n[optim]\nlearning_rate = 1\n[lora]\nr = 2')
    message = refused("train", config)
    assert str(config) in message
    assert re.findall(r"Use (\S+)\.", message)[:3] == ["epochs", "adapter.rank", "optim.lr"]
    with pytest.raises(treadle.SettingsError, match=r"Use optim\.lr\."):
        treadle.train("quick", learning_rate=0.1)
    with pytest.raises(treadle.SettingsError, match=r"Use adapter\.rank\."):
        treadle.plan("chat", adapter={"r": 8})
    assert "Use optim.lr." in refused("sweep", "quick", "--vary", "learning_rate=1,2", "--dry-run")


def test_treadles_own_setting_of_the_same_name_is_taken():
    assert load_settings("dpo", {"beta": 0.3, "optim": treadle.OptimSettings(lr=1), "adapter": {"rank": 2}}).beta == 0.3
    assert load_settings("classifier", {"dropout": 0.3}).dropout == 0.3
    assert load_settings("chat", {"template_kwargs": {"lr": 1}, "mixture": {"weights": {"r": 1}}}).template_kwargs


def test_other_commands_and_their_flags_lead_to_ours():
    assert "Use --max-tokens." in refused("sample", "run", "--max_new_tokens=5")
    assert "`treadle eval MODEL`" in refused("eval", "--model_name_or_path", "run")
    assert "`treadle train chat --adapter.rank 16`" in refused("train", "lora")
    assert "`treadle train chat`" in refused("sft")
    assert "`treadle train chat`" in refused("train", "sft")
    assert "`treadle train dpo`" in refused("dpo")
    assert "`treadle export`" in refused("merge-lora")
    assert "coming-from.md" in refused("train", "qlora.yml")


def test_each_name_has_one_entry():
    names = [name for entry in SETTINGS for name in entry.all_names]
    assert sorted(names) == sorted(set(names))


def test_every_answer_names_only_flags_that_its_recipe_has():
    reached = set()
    for name in RECIPES:
        settings = preset(name)
        keys = flatten(settings)
        flags = {found.name for found in flags_of(type(settings), documented=False)}
        for number, entry in enumerate(SETTINGS):
            equivalent = equivalent_among(entry, keys)
            if equivalent is not None:
                reached.add((number, entry.equivalents.index(equivalent)))
                answer = advice(f"--{entry.all_names[0]}", settings).partition(" is not a flag")[2]
                assert set(FLAG.findall(answer)) <= flags, (name, answer)
    for number, entry in enumerate(SETTINGS):
        for place, equivalent in enumerate(entry.equivalents):
            assert (number, place) in reached, equivalent
    commands = [*COMMANDS, *GUESSED_COMMANDS.values()]
    assert wrong_commands_in_plain("\n".join(f"treadle {command}" for command in commands)) == []
