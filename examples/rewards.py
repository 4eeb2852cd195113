"""A reward function. Each parameter is a list with an entry for each completion, and may be any field of the records.

treadle train rl --init runs/chat --data sums.jsonl --reward number examples/rewards.py:closeness
"""

import re


def closeness(completions: list[str], answer: list[str]) -> list[float | None]:
    """Partial credit for a number near the answer, so that the model learns even when no completion is right."""
    rewards: list[float | None] = []
    for completion, right in zip(completions, answer, strict=True):
        numbers = re.findall(r"-?\d{1,15}", completion)
        if not str(right).lstrip("-").isdecimal():
            rewards.append(None)  # this function cannot judge the problem
        elif not numbers:
            rewards.append(0.0)
        else:
            rewards.append(1 / (1 + abs(int(numbers[-1]) - int(right))))
    return rewards
