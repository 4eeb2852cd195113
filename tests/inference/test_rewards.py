"""The built-in rewards, and users' functions with all the ways in which they go wrong."""

from fractions import Fraction

import pytest

from treadle.errors import InputError
from treadle.inference.numbers import read_number
from treadle.inference.rewards import Attempt, Problem, RewardError, Rewards

NUMBERS = {
    "It costs 8,000 dollars.": "8000",
    r"So \boxed{9{,}500}.": "9500",
    "It falls to -3.": "-3",
    "She has 72, in all,": "72",
    "A loss of -$1,234.50": "-1234.5",
    "\N{MINUS SIGN}.5": "-1/2",
    "pages 5-3": "3",
    "1,2,3": "3",
    "12,3456": "3456",
    "about 3/4 of it": "3/4",
    "1e-05": "1/100000",
    r"\boxed{1} or \boxed{-\dfrac{1}{2}} #### 3, or 4": "-1/2",
    r"\boxed{x = 18 \text{ cm}^2} after 2 tries": "18",
    "#### 1\n#### 25 apples in 2 days": "25",
    r"\boxed{2\sqrt{3}}": None,
    r"5 \boxed{}": None,
    "1/0": None,
    "none": None,
}
FUNCTIONS = """
def short(completions, limit):
    print("scoring")
    return [None if not text else len(text) <= most for text, most in zip(completions, limit)]
def echoes(prompts, completions, **fields):
    return [float(prompt == text) for prompt, text in zip(prompts, completions)]
def inverse(completions): return [1 / len(text) for text in completions]
def one(completions): return [1, 1, 1]
def text(completions): return completions
def nan(completions): return [float("nan") if not text else 0 for text in completions]
"""


def problem(answer=None, line=1, **row):
    return Problem([{"role": "user", "content": "Hi"}], answer, f"a.jsonl, line {line}", row)


def totals(rewards, asked, *texts):
    return [score.total for score in rewards.score([Attempt(asked, text) for text in texts])]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("text", NUMBERS)
def test_fault_51_numbers_are_read_rightly(text):
    assert read_number(text) == (NUMBERS[text] and Fraction(NUMBERS[text]))


def test_built_in_rewards_ignore_thinking_and_give_an_unfinished_completion_nothing():
    thoughts = ["<think>8</think> 7\n", "8</think>7", "7<think>8", "<think>7", "7.0", "77"]
    assert totals(Rewards(["exact"]), problem("7"), *thoughts) == [1, 1, 1, 0, 0, 0]
    assert totals(Rewards(["number"]), problem("3 + 4\n#### 7"), *thoughts) == [1, 1, 1, 0, 1, 0]
    assert totals(Rewards([r"regex:\d"]), problem(), *thoughts) == [1, 1, 1, 0, 0, 0]
    assert Rewards(["number"]).score([Attempt(problem("7"), "7", finished=False)])[0].total == 0


def test_rewards_add_up_with_weights_and_none_adds_nothing(file, capsys):
    both = Rewards([f"{file}:short", f"{file}:echoes"], [0.5, 2])
    assert totals(both, problem(limit=2), "Hi", "Ho", "Hello", "") == [2.5, 0.5, 0, 0]
    assert totals(Rewards([f"{file}:short"]), problem(limit=2), "") == [None]
    assert capsys.readouterr().out == ""
    before = both.fingerprints()
    file.write_text(FUNCTIONS + "\n")
    assert Rewards([f"{file}:short", f"{file}:echoes"]).fingerprints() != before


def test_what_a_problem_lacks_is_known_before_any_completion(file):
    assert Rewards(["exact"]).lacks(problem()) == "no answer, which the reward exact needs"
    assert "no number" in Rewards(["number"]).lacks(problem("Paris"))
    assert "no field limit" in Rewards([f"{file}:short"]).lacks(problem())
    assert Rewards(["regex:a", f"{file}:echoes"]).lacks(problem()) is None


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [("inverse", 2, "ZeroDivisionError"), ("one", 1, "a list of"), ("text", 1, "'a'"), ("nan", 2, "nan, which")],
)
def test_a_function_that_fails_is_named_with_its_record(file, name, line, cause):
    with pytest.raises(RewardError, match=f"line {line}: the reward .*mine.py:{name} failed: .*{cause}"):
        Rewards([f"{file}:{name}"]).score([Attempt(problem(), "a"), Attempt(problem(line=2), "")])


def test_a_reward_that_does_not_exist_is_refused(file):
    wrong = {"numbr": "unknown", "regex:(": "not a regular", "no.py:f": "no file", f"{file}:shrt": "mean 'short'"}
    for name, cause in wrong.items():
        with pytest.raises(InputError, match=cause):
            Rewards([name])
