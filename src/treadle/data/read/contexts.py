"""Records of a context, with prompts and targets about it."""

from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.values import Fields, NothingToLearn, as_flag, as_objects, as_text, holds_something, listed

_UNUSABLE = {"history", "reasoning_content", "loss_mask", "choices"}


def read_context(row: Account) -> Fields:
    context = as_text(row.take("context"), "context")
    items = [row]
    if "fields" in row:
        name = row.column("fields")
        items = [_open_item(row, name, raw) for raw in as_objects(row.take("fields"), name)]
    for account in [row, *items]:
        for field in sorted(_UNUSABLE.intersection(account.found)):
            account.refuse(field, "would change what is trained, and a record of a context cannot use it")
    fields = [_prompt_and_target(item) for item in items]
    if not any(field["target"] for field in fields):
        raise NothingToLearn("no target")
    return {"context": context, "fields": fields}


def _open_item(row: Account, name: str, raw: Fields) -> Account:
    if None in raw.values():  # a null target is an empty one, not a missing one
        raw = {key: "" if value is None else value for key, value in raw.items()}
    return row.within(name, raw, row.naming.item)


def _prompt_and_target(item: Account) -> Fields:
    target_field = "target" if "target" in item else "answer"
    if "prompt" not in item or target_field not in item:
        raise Malformed(f"a field has only {listed(item.rest)}. Give it a prompt and a target")
    prompt = as_text(item.take("prompt"), "prompt")
    target = _first_answer(item, item.column(target_field), item.take(target_field))
    keep = item.take("keep")
    is_kept = True if keep is None or not holds_something(keep) else as_flag(keep)
    if is_kept is None:
        raise Malformed(f"keep is {keep!r:.40}. Make it true or false")
    return {"prompt": prompt, "target": target, "keep": is_kept}


def _first_answer(owner: Account, name: str, value: Any) -> str:
    """Text, SQuAD's [{"text": ...}], or the Hub's {"text": [...]}. Further answers are other wordings of the first."""
    if isinstance(value, list):
        return _first_answer(owner, name, value[0]) if value else ""
    if isinstance(value, dict) and "text" in value:
        for key, other in value.items():
            if key != "text":
                owner.rest[f"{name}.{key}"] = other
        return _first_answer(owner, name, value["text"])
    return as_text(value, "target")
