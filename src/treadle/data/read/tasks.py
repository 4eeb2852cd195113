"""Records that a model is asked to solve: problems, and multiple choice."""

import string
from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.dialogues import (
    as_turns,
    conversation_of,
    earlier_turns,
    is_messages,
    passages_of,
    prompt_of,
    refuse_other_kinds,
    reply_of,
    template_fields,
    with_system_prompt,
)
from treadle.data.read.messages import ONLY_TEXT
from treadle.data.read.values import (
    ClassName,
    Fields,
    NothingToLearn,
    as_text,
    from_cell,
    holds_something,
    listed,
    required_text,
)


def read_problem(row: Account) -> Fields:
    """The `prompt` as messages, without a final reply, and the right `answer`, which is None if there is none."""
    refuse_other_kinds(row)
    answer = _right_answer(row)
    if row.left("messages") or not ("prompt" in row or "input" in row):
        prompt = conversation_of(row)
    else:
        prompt = as_turns(prompt_of(row))
    if prompt and prompt[-1]["role"] == "assistant":
        final_reply = prompt.pop()
        answer = answer or final_reply["content"]
    if not any(message["content"].strip() for message in prompt):
        raise NothingToLearn("an empty prompt")
    prompt = with_system_prompt(row, earlier_turns(row) + prompt)
    return {"prompt": prompt, "answer": answer if answer.strip() else None, **template_fields(row)}


def _right_answer(row: Account) -> str:
    if "ground_truth" in row and "answer" not in row.columns.given:
        value = row.take("ground_truth")
        if isinstance(value, dict):  # verl's reward_model
            value = row.within(row.column("ground_truth"), value).take("ground_truth")
        if holds_something(value):
            return as_text(value, "ground_truth")
    value = row.peek("answer")
    if isinstance(value, list) and not all(isinstance(item, dict) for item in value):
        return ""  # several answers stay a further field, which a reward function can read
    if not is_messages(value):
        return as_text(row.take("answer"), "answer")
    return "".join(message["content"] for message in reply_of(row, "answer", row.take("answer"))[-1:])


def read_choices(row: Account) -> Fields:
    """The `choices`, the index of the right one as `answer`, and a `question` or else a `context` to be continued."""
    row.refuse("media", ONLY_TEXT)
    row.refuse("history", "holds earlier turns, which multiple choice cannot use")
    if "ctx" in row:
        fields: Fields = {"context": required_text(row.take("ctx"), "ctx")}
    else:
        passages = passages_of(row)
        question = row.take("goal") if "goal" in row else prompt_of(row)
        fields = {"question": "\n\n".join([*passages, required_text(question, "question")])}

    if "choices" in row:
        choices, labels = _choices(row)
    else:
        choices = [as_text(row.take(name), name) for name in ("sol1", "sol2")]
        labels = []
    if len(choices) < 2:
        raise Malformed(f"{row.column('choices')} holds fewer than two choices. Give at least two")
    if not all(map(str.strip, choices)):
        raise NothingToLearn("an empty choice")
    return fields | {"choices": choices, "answer": _right_choice(row, choices, labels)}


def _choices(row: Account) -> tuple[list[str], list[str]]:
    """Their texts, and their labels if they have any."""
    name = row.column("choices")
    value = from_cell(row.take("choices"))
    if isinstance(value, dict) and not any(isinstance(item, list) for item in value.values()):  # {"A": ..., "B": ...}
        return [as_text(text, name) for text in value.values()], list(value)
    if isinstance(value, dict):
        lists = row.within(name, value)
        texts = lists.take("text")
        labels = lists.take("label") or []
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        items = [row.within(name, item) for item in value]
        texts = [item.take("text") for item in items]
        labels = [item.take("label") for item in items if "label" in item]
    else:
        texts = value
        labels = []
    if not isinstance(texts, list) or not isinstance(labels, list) or len(labels) not in (0, len(texts)):
        raise Malformed(f'{name} is not a list of texts, nor {{"text": [...], "label": [...]}}. Write it as one')
    return [as_text(text, name) for text in texts], [as_text(label, "label").strip() for label in labels]


def _right_choice(row: Account, choices: list[str], labels: list[str]) -> int:
    field = next(name for name in ("answer_key", "answer", "label") if name in row)
    value: Any = row.take(field)
    if not holds_something(value) or value == -1:
        raise NothingToLearn("no answer")
    if isinstance(value, ClassName):
        value = value.number
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    word = as_text(value, row.column(field)).strip()
    # ARC labels some choices 1 to 4, so a label comes before an index. A bare number under `answer` is an index.
    is_index = isinstance(value, int) and field != "answer_key"
    if word in labels and not is_index:
        return labels.index(word)
    if word.isdecimal() and len(word) < 9 and int(word) < len(choices):
        return int(word)
    letters = list(string.ascii_uppercase[: len(choices)])
    if not labels and word.upper() in letters:
        return letters.index(word.upper())
    if isinstance(value, str) and not word.isdecimal() and value in choices:
        return choices.index(value)
    allowed = f"one of {listed(labels)}" if labels else f"an index from 0 to {len(choices) - 1}"
    raise Malformed(f"the {row.column(field)} {word[:40]!r} names none of the {len(choices)} choices. Give {allowed}")
