"""A list of numbers takes commas or spaces."""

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
        ("--loops 1,2 --data 1,2.txt", "data", ("1,2.txt",)),
    ],
)
def test_on_the_command_line(words, key, value):
    settings, _ = parse_recipe("train", ["chat", *words.split()])
    assert flatten(settings)[key] == value and key in settings.given


def test_in_other_commands_and_as_text_in_python():
    assert parse(compare.Arguments, "compare", ["a,b", "--scales", "1e12,4e12"]).scales == (1e12, 4e12)
    assert load_settings("chat", {"loops": "1, 2,4"}).loops == (1, 2, 4)


def test_a_comma_between_thousands_is_refused():
    assert "a comma separates numbers" in refused("train", "quick", "--keep-steps", "1,050")
