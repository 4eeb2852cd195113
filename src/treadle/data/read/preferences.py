"""Records of which reply is better: pairs of a chosen and a rejected one, and single replies with a label."""

import math
import re
from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.dialogues import (
    add_reasoning,
    as_turns,
    check_weight,
    conversation_of,
    earlier_turns,
    prompt_of,
    refuse_other_kinds,
    reply_of,
    template_fields,
    with_system_prompt,
)
from treadle.data.read.messages import ROLES, is_trained_reply
from treadle.data.read.values import Fields, NothingToLearn, as_flag, as_text, holds_something

_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant):")
"""As in Anthropic's hh-rlhf."""


def read_preference(row: Account) -> Fields:
    """The `prompt`, and the `chosen` and `rejected` replies, each as a list of messages."""
    refuse_other_kinds(row)
    check_weight(row)
    row.refuse("reasoning_content", "holds reasoning, and nothing says for which reply. Put it in that message")
    chosen = _side(row, "chosen")
    rejected = _side(row, "rejected")
    if not any(map(is_trained_reply, chosen)) or not any(map(is_trained_reply, rejected)):
        raise NothingToLearn("an empty reply")
    if chosen == rejected:
        raise NothingToLearn("two equal replies")

    extras: Fields = {}
    if chosen[0]["role"] == "assistant" and rejected[0]["role"] == "assistant" and _has_prompt(row):
        prompt = _given_prompt(row, extras)
    else:  # both are whole conversations, and a `prompt` beside them repeats their start
        shared = _shared_length(chosen, rejected)
        prompt = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
        row.refuse("context", "holds a context beside the messages. Put it in the message that it belongs to")
    if not any(message["content"].strip() for message in prompt):
        raise Malformed("chosen and rejected share no prompt. Give one, or begin both with the same messages")
    for name, reply in (("chosen", chosen), ("rejected", rejected)):
        _check_reply(name, reply)

    prompt = with_system_prompt(row, earlier_turns(row) + prompt)
    fields = {"prompt": prompt, "chosen": chosen, "rejected": rejected, **extras, **template_fields(row)}
    if holds_something(row.peek("margin")):
        fields["margin"] = _margin(row.take("margin"))
    return fields


def read_unpaired(row: Account) -> Fields:
    """The `prompt` and the `completion` as lists of messages, and a `label` that is true for a good one."""
    refuse_other_kinds(row)
    check_weight(row)
    value = row.take("kto_tag" if "kto_tag" in row else "label")
    if not holds_something(value):
        raise NothingToLearn("an empty label")
    label = as_flag(value)
    if label is None:
        raise Malformed(f"the label is {value!r:.40}. Make it true for a good reply and false for a bad one")

    if "answer" in row:
        completion = reply_of(row, "answer", row.take("answer"))
        prompt = conversation_of(row) if "messages" in row else as_turns(prompt_of(row))
    else:
        messages = conversation_of(row)
        prompt = messages[:-1]
        completion = messages[-1:]
    add_reasoning(row, completion)
    _check_reply("completion", completion)
    if not any(message["content"].strip() for message in prompt):
        raise NothingToLearn("an empty prompt")
    prompt = with_system_prompt(row, earlier_turns(row) + prompt)
    return {"prompt": prompt, "completion": completion, "label": label, **template_fields(row)}


def _side(row: Account, field: str) -> list[Fields]:
    value = row.take(field)
    if not isinstance(value, str) or not _TRANSCRIPT_TURN.match(value):
        return reply_of(row, field, value)
    _, *pieces = _TRANSCRIPT_TURN.split(value)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": text.strip()} for speaker, text in turns]


def _has_prompt(row: Account) -> bool:
    return any(row.left(field) for field in ("messages", "prompt", "input"))


def _given_prompt(row: Account, extras: Fields) -> list[Fields]:
    """OpenAI keeps messages and tools within `input`. The tools go into `extras`."""
    if isinstance(row.peek("input"), dict):
        inner = row.within(row.column("input"), row.take("input"), row.naming.item)
        if "messages" not in inner:
            raise Malformed('the input has no messages. Write it as {"messages": [...]}')
        extras.update(template_fields(inner))
        return conversation_of(inner)
    if row.left("messages"):
        return conversation_of(row)
    return as_turns(prompt_of(row))


def _shared_length(chosen: list[Fields], rejected: list[Fields]) -> int:
    """How many leading messages are the same. Each side keeps at least its last, also if one begins the other."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return shared


def _check_reply(name: str, reply: list[Fields]) -> None:
    if reply and reply[0]["role"] != "assistant":
        raise Malformed(
            f"after the prompt, {name} begins with a message of the {reply[0]['role']}. Begin it with the assistant's"
        )
    if not any(map(is_trained_reply, reply)):
        raise NothingToLearn("an empty reply")


def _margin(value: Any) -> float:
    try:
        margin = float(as_text(value, "margin"))
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise Malformed(f"the margin is {value!r:.40}. Make it a number")
    return margin
