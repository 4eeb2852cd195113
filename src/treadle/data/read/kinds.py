"""The kinds of record: the fields that make each, and its parser."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from treadle.data.read.account import Account
from treadle.data.read.contexts import read_context
from treadle.data.read.decoding import Malformed
from treadle.data.read.dialogues import read_chat, read_pair, refuse_other_kinds, refuse_preferences
from treadle.data.read.documents import read_ids, read_labelled, read_text
from treadle.data.read.preferences import read_preference, read_unpaired
from treadle.data.read.tasks import read_choices, read_problem
from treadle.data.read.values import Fields, listed

Kind = Literal["text", "ids", "chat", "pairs", "labelled", "contexts", "preference", "unpaired", "problems", "choices"]

PARSERS: dict[Kind, Callable[[Account], Fields]] = {
    "text": read_text,
    "ids": read_ids,
    "chat": read_chat,
    "pairs": read_pair,
    "labelled": read_labelled,
    "contexts": read_context,
    "preference": read_preference,
    "unpaired": read_unpaired,
    "problems": read_problem,
    "choices": read_choices,
}

NEEDS: dict[Kind, tuple[str, ...]] = {
    "preference": ("chosen", "rejected"),
    "choices": ("prompt|goal|ctx", "choices|sol1", "answer|answer_key|label"),
    "chat": ("messages",),
    "pairs": ("prompt|input", "answer"),
    "contexts": ("context", "fields|prompt", "fields|target|answer"),
    "ids": ("input_ids",),
    "labelled": ("text|question", "label"),
    "text": ("text",),
    "problems": ("prompt|messages|input",),
    "unpaired": ("prompt|messages|input", "answer|messages", "label|kto_tag"),
}
"""The fields that make a record of each kind, where | means "or". Kinds are detected in this order."""

DIALOGUES: tuple[Kind, ...] = ("chat", "pairs")
"""The kinds that one file may mix."""


def fits(needs: Sequence[str], fields: Collection[str]) -> bool:
    return all(any(field in fields for field in need.split("|")) for need in needs)


def _usual_fields(kind: Kind) -> list[str]:
    return list(dict.fromkeys(need.partition("|")[0] for need in NEEDS[kind]))


def expected(kinds: Sequence[Kind]) -> str:
    return ", or ".join(" and ".join(_usual_fields(kind)) for kind in kinds)


def unrecognised(row: Account, names: Sequence[str], kinds: Sequence[Kind]) -> Malformed:
    """What to say of a row with these column names, in which too few fields were found."""
    for field, name in row.columns.given.items():
        if field not in row:
            return Malformed(f"--columns {field}={name} names none of the fields {listed(names)}. Choose among them")
    if "chat" in kinds or "pairs" in kinds:
        refuse_preferences(row)
        refuse_other_kinds(row)

    def closeness(fields: list[str]) -> tuple[int, bool]:
        return len(row.found.keys() & fields), len(fields) == len(names)

    if len(kinds) == len(NEEDS):  # nothing was asked for, so name only the commonest
        kinds = ("chat", "pairs", "labelled", "text")
    nearest = max(map(_usual_fields, kinds), key=closeness)
    example = " ".join(f"{field}=NAME" for field in nearest if field not in row)
    return Malformed(
        f"the fields are {listed(names)}, and a record needs {expected(kinds)}. "
        f"Say which is which with --columns {example}"
    )
