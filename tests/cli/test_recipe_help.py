"""A recipe's help is short, its example is a valid command, and its defaults are those that a run gets."""

import re
import shlex

import pytest

from treadle.cli.flags import flags_of, recipe_flags
from treadle.cli.help import COMMON_FLAGS
from treadle.cli.parsing import parse_recipe
from treadle.recipes.load_settings import load_settings
from treadle.recipes.registry import RECIPES, presets, recipe_of
from treadle.settings.values import flag, flatten

from support import chat, job, run
from support.mentions import ARGUMENTS, RECIPE_OPTIONS, wrong_commands_in_plain

NUMBER = re.compile(r"\d[\d.]*(?:e-\d+)?")
RECIPE_FILE = '''"""An idea. {}"""
import treadle
RECIPE = "quick"
class Settings(treadle.QuickSettings):
{}
build = treadle.build
'''


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def short_help(*words):
    text = run(*words, "--help").out
    lines = text.splitlines()
    assert len(lines) <= 70, words
    assert [line for line in lines if len(line) > 80 and "treadle " not in line] == []
    return text


def listed(text):
    return set(re.findall(r"^\W (--\w[\w.-]*\w)(?![\w.-])", text, re.MULTILINE))


def in_one_line(text):
    return " ".join(text.replace("│", " ").replace("|", " ").split())


def example_in(text):
    """What follows `treadle COMMAND`."""
    return shlex.split(text.partition("Example:\n")[2].partition("\n\n")[0].replace("\\\n", " "))[2:]


@pytest.mark.parametrize("name", presets())
def test_all_the_usual_flags_fit_and_the_example_has_what_a_run_needs(name):
    text = short_help("train", name)
    recipe = recipe_of(presets()[name])
    assert listed(text) == {flag(key) for key in (*recipe.guide.flags, *COMMON_FLAGS)}
    assert "learning rate" in in_one_line(text)
    assert name == recipe.name or name in recipe.guide.presets

    settings, _ = parse_recipe("train", example_in(text))
    assert settings.recipe == name and settings.has_data == recipe.needs_data
    if hasattr(settings, "check"):
        settings.check()


@pytest.mark.parametrize("command", ["plan", "check", "bench", "sweep"])
@pytest.mark.parametrize("name", ["chat", "moe-d512", "dapo"])
def test_other_commands_show_their_own_flags_and_the_recipes(command, name):
    text = short_help(command, name)
    options = RECIPE_OPTIONS[command]
    assert {found.name for found in flags_of(options)} | {"--data", "--optim.lr"} <= listed(text)
    assert parse_recipe(command, example_in(text), options)[0].has_data


def test_chat_speaks_the_fields_words():
    text = in_one_line(short_help("train", "chat"))
    for words in ("SFT", "LoRA rank", "Peak learning rate", "batch size", "Sequence length", "Activation checkpoint"):
        assert words in text
    assert "gradient accumulation" in text


def test_a_config_files_values_are_the_defaults(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(f'recipe = "chat"\ndata = {[f"part-{n}.jsonl" for n in range(500)]}\nsteps = 7\noptim.lr = 4e-6')
    text = short_help("train", config)
    assert "(default: 4e-6)" in in_one_line(text) and "(default: 2)" not in in_one_line(text)
    assert example_in(text)[:2] == [str(config), "--init"] and "--data" not in example_in(text)


def test_a_large_recipe_file_leaves_the_rest_to_help_all(tmp_path):
    fields = "".join(f'    knob_{n}: int = {n}\n    """Turns knob {n}. At length."""\n' for n in range(80))
    idea = tmp_path / "idea.py"
    idea.write_text(RECIPE_FILE.format("It is long. " * 200, fields))
    text = in_one_line(short_help("train", idea))
    assert text.startswith("An idea.") and "Turns knob 3. (default: 3)" in text and "--knob-79" not in text
    assert "Turns knob 79. At length. (default: 79)" in in_one_line(run("train", idea, "--help-all").out)


@pytest.mark.parametrize("name", ["chat", "moe", "encoder"])
def test_help_all_lists_every_flag(name):
    settings = presets()[name]
    names = listed(run("train", name, "--help-all").out)
    assert names == {found.name for found in flags_of(type(settings))}
    assert {"--from", "--optim.offload", "--mixture.stages"} < names and "--reader-version" not in names


def test_every_flag_is_explained_in_words_that_name_only_real_flags():
    flags = [found for name in RECIPES for found in recipe_flags(presets()[name])]
    flags += [found for cls in [*ARGUMENTS.values(), *RECIPE_OPTIONS.values()] if cls for found in flags_of(cls)]
    assert {found.name for found in flags if not found.text.endswith(".")} == set()
    texts = {f"Help: {found.text} {found.default}" for found in flags}
    texts |= {f"Help: {recipe.guide.details}" for recipe in RECIPES.values()}
    assert wrong_commands_in_plain("\n".join(texts)) == []


def assert_stated(name, keys, **changes):
    """The value that a job gets is among the numbers in the help's default."""
    stated = {found.key: found.default for found in recipe_flags(load_settings(name))}
    resolved = flatten(job(name, **changes).settings)
    for key in keys:
        numbers = [float(number) for number in NUMBER.findall(stated[key])]
        assert any(resolved[key] == pytest.approx(number, rel=0.02) for number in numbers), key


@pytest.mark.parametrize("name", ["dense-tiny", "moe", "moe-laptop", "encoder", "encoder-laptop", "classifier-mnli"])
def test_the_stated_defaults_of_a_preset_are_the_real_ones(name):
    keys = ["optim.lr", "seq_len", "batch_rows"]
    assert_stated(name, keys if name == "encoder-laptop" else [*keys, "steps"])


def test_the_stated_learning_rates_of_small_models_are_the_real_ones():
    for depth in (2, 4):
        assert_stated("quick", ["optim.lr"], model={"depth": depth})
    assert_stated("classifier", ["optim.lr"])


@pytest.mark.parametrize("name", ["chat", "dpo", "reward", "rl", "distill"])
def test_the_stated_learning_rate_of_fine_tuning_is_the_real_one(name, tmp_path):
    (stated,) = [found.default for found in recipe_flags(presets()[name]) if found.key == "optim.lr"]
    factor, _, usual, width, with_lora = map(float, NUMBER.findall(stated))
    assert usual == pytest.approx(factor / width, rel=0.02)

    chat.write_decoder(tmp_path, hidden_size=256, num_hidden_layers=1)
    more = {"rl": {"max_tokens": 4}, "distill": {"teacher": tmp_path}}.get(name, {})
    for rank, rate in ((None, usual), (2, with_lora)):
        built = job(name, init=tmp_path, seq_len=32, steps=9, adapter={"rank": rank}, **more)
        assert built.settings.optim.lr == pytest.approx(rate * width / 256, rel=0.03)


def test_the_stated_learning_rates_of_the_writer_are_the_real_ones(tmp_path):
    chat.write_decoder(tmp_path)
    assert_stated("writer", ["optim.lr", "optim.adapter_lr"], init=tmp_path, seq_len=32)
