"""A flag reads a number or a choice as a config file does, and a list of numbers takes commas or spaces."""

import pytest

from treadle.cli import compare
from treadle.cli.parsing import parse, parse_recipe
from treadle.recipes.load_settings import load_settings
from treadle.settings.values import flatten

from support import refused


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("--loops 1 2 4", "loops", (1, 2, 4)),
        ("--loops 1,2,4", "loops", (1, 2, 4)),
        ("--loops=1,2 4", "loops", (1, 2, 4)),
        ("--loop_probs 0.5, 0.25,0.25", "loop_probs", (0.5, 0.25, 0.25)),
        ("--reward-weights -1,-0.5", "reward_weights", (-1, -0.5)),
        ("--layout.layers 3,5", "layout.layers", (3, 5)),
        ("--adapter.tokens 0,10", "adapter.tokens", (0, 10)),
        ("--adapter.tokens", "adapter.tokens", ()),
        ("--batch-schedule 100,32 200,64", "batch_schedule", ((100, 32), (200, 64))),
        ("--steps 1e3", "steps", 1000),
        ("--seed=9007199254740993", "seed", 2**53 + 1),
        ("--optim.clip none", "optim.clip", None),
        ("--recompute none", "recompute", "none"),
        ("--loops 1,2 --data 1,2.txt", "data", ("1,2.txt",)),
    ],
)
def test_on_the_command_line(words, key, value):
    settings, _ = parse_recipe("train", ["chat", *words.split()])
    assert flatten(settings)[key] == value and key in settings.given


def test_in_other_commands_and_as_text_in_python():
    assert parse(compare.Arguments, "compare", ["a,b", "--scales", "1e12,4e12"]).scales == (1e12, 4e12)
    assert load_settings("chat", {"loops": "1, 2,4"}).loops == (1, 2, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train chat --optim.lr fast", "--optim.lr is 'fast'. It must be a number."),
        ("train chat --steps=1,000", "--steps is '1,000'. It must be a whole number."),
        ("train chat --loops 1,2.5", "--loops is '2.5'. It must be a whole number."),
        ("train chat --watch.targets gradients weights", "--watch.targets is 'weights'. Choose one of: gradients, "),
        ("plan chat --mfu high", "--mfu is 'high'. It must be a number."),
        ("sample --max-tokens 5 run --precision half", "--precision is 'half'. Choose one of: fp32, bf16, fp16."),
    ],
)
def test_a_wrong_value_gets_one_plain_line(words, message):
    (line,) = refused(*words.split()).splitlines()
    assert message in line


def test_a_comma_between_thousands_is_refused():
    assert "a comma separates numbers" in refused("train", "quick", "--keep-steps", "1,050")
