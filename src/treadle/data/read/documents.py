"""Records that are one document: a text, a text with a label, or token ids."""

import unicodedata
from typing import Any

from treadle.data.read.account import Account
from treadle.data.read.decoding import Malformed
from treadle.data.read.tally import CLASS_NAMES, MASKS, SECOND_TEXT, UNLABELLED
from treadle.data.read.values import (
    NO_CLASS,
    ClassName,
    Fields,
    NothingToLearn,
    as_text,
    from_cell,
    holds_something,
    required_text,
)

NOT_TRAINED = -100
"""In `labels`, as in PyTorch."""


def read_text(row: Account) -> Fields:
    if "labels" in row or "loss_mask" in row:
        _refuse_masks(row)
    return {"text": required_text(row.take("text"), "text")}


def _refuse_masks(row: Account) -> None:
    for column, value in (row.left("labels") | row.left("loss_mask")).items():
        is_labels = column in row.found.get("labels", ())
        if is_labels and str(NOT_TRAINED) not in str(value):
            continue
        reason = "masks tokens, and the text beside it would be trained whole"
        if "input_ids" in row:
            reason += f". To train on the input_ids, give --columns ignore={row.column('text')}"
        raise row.refusal(column, reason)


def read_labelled(row: Account) -> Fields:
    """Without a `label` if the row has no such field."""
    texts = _texts_to_label(row)
    fields = {"text": required_text(texts[0], "text")}
    if pair := as_text(texts[1], "text_pair"):
        fields["text_pair"] = pair
    for field in ("context", "history"):
        row.refuse(field, "would be a further text, and a classifier reads one or two")
    if "label" in row:
        fields["label"] = _label(row)
    return fields


def _texts_to_label(row: Account) -> tuple[Any, Any]:
    """A question comes before the text that it is about, and a context after it."""
    if "text" not in row:
        texts = [row.take("question")]
    else:
        texts = [row.take("text")]
    if "text_pair" in row:
        return texts[0], row.take("text_pair")
    if "text" in row and "text" not in row.columns.given and holds_something(row.peek("question")):
        texts.insert(0, row.take("question"))
    elif holds_something(row.peek("context")):
        texts.append(row.take("context"))
    else:
        return texts[0], None
    row.remarks.append(SECOND_TEXT)
    return texts[0], texts[1]


def _label(row: Account) -> str:
    label = row.take("label")
    if label is NO_CLASS:
        raise NothingToLearn(UNLABELLED)
    if isinstance(label, list):
        if len(label) > 1:
            raise Malformed(f"the label is a list of {len(label)}, and a record has one label. Keep one")
        label = label[0] if label else None
    if isinstance(label, ClassName) and label != str(label.number):
        row.remarks.append(CLASS_NAMES)
    if isinstance(label, float) and label.is_integer():  # one missing value turns a data frame's 1 into 1.0
        label = int(label)
    text = required_text(label, "label").strip()
    text = unicodedata.normalize("NFC", text)  # two spellings of one accent must not be two classes
    return ClassName(text, label.number) if isinstance(label, ClassName) else text


def read_ids(row: Account) -> Fields:
    """The `input_ids` without padding; and `trained`, a flag for each, unless all but the first are targets."""
    ids = from_cell(row.take("input_ids"))
    if not ids and not isinstance(ids, int | float):
        raise NothingToLearn("empty input_ids")
    if not isinstance(ids, list) or set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= 1 << 31:
        raise Malformed("input_ids is not a list of whole numbers from 0 to 2**31 - 1. Mend it")
    if len(row.found) == 1:
        return {"input_ids": ids}

    start, stop = _without_padding(row, len(ids))
    _refuse_packed(row, start, stop)
    trained = _trained(row, ids, start, stop)
    fields: Fields = {"input_ids": ids[start:stop]}
    if trained is not None and not all(trained[1:]):
        fields["trained"] = [False, *trained[1:]]  # nothing comes before the first to predict it from
        if not any(fields["trained"]):
            raise NothingToLearn("no token to train on")
    if "trained" in fields or stop - start < len(ids):
        row.remarks.append(MASKS)
    return fields


def _for_each_id(row: Account, column: str, value: Any, length: int) -> list[Any]:
    values = from_cell(value)
    if not isinstance(values, list) or len(values) != length or not set(map(type, values)) <= {int, bool, float}:
        raise row.refusal(column, f"is not a list of {length:,} numbers, one for each of the input_ids")
    return values


def _mask(row: Account, column: str, value: Any, length: int) -> list[Any]:
    mask = _for_each_id(row, column, value, length)
    if not set(mask) <= {0, 1}:
        raise row.refusal(column, "holds other values than 0 and 1, and a token is trained or not")
    return mask


def _without_padding(row: Account, length: int) -> tuple[int, int]:
    """Where the real tokens start and stop."""
    start = 0
    stop = length
    for column, value in row.take_all("attention_mask").items():
        mask = _mask(row, column, value, length)
        if 1 not in mask:
            raise NothingToLearn("no token to train on")
        start = mask.index(1)
        stop = start + mask.count(1)
        if 0 in mask[start:stop]:
            raise row.refusal(column, "hides tokens between others. Only padding at either end is supported")
    return start, stop


def _refuse_packed(row: Account, start: int, stop: int) -> None:
    reason = "shows several documents packed into one record. Give each its own, and treadle will pack them"
    positions = from_cell(row.peek("position_ids"))
    if isinstance(positions, list) and 0 in positions[start + 1 : stop]:
        raise row.refusal(row.column("position_ids"), reason)
    lengths = from_cell(row.peek("seq_lengths"))
    if isinstance(lengths, list) and len(lengths) > 1:
        raise row.refusal(row.column("seq_lengths"), reason)


def _trained(row: Account, ids: list[int], start: int, stop: int) -> list[bool] | None:
    """For each real token, whether `labels` and every loss mask let it be trained. None if there are none."""
    masks = []
    for column, value in row.take_all("loss_mask").items():
        masks.append(_mask(row, column, value, len(ids))[start:stop])
    labels = row.peek("labels")
    is_list = isinstance(labels, list) or (isinstance(labels, str) and labels.startswith("["))  # not one class
    if is_list and holds_something(labels):
        column = row.column("labels")
        labels = _for_each_id(row, column, row.take("labels"), len(ids))[start:stop]
        if labels != ids[start:stop]:
            if any(label not in (token, NOT_TRAINED) for label, token in zip(labels, ids[start:stop], strict=True)):
                reason = f"holds other ids than input_ids. Write the same id or {NOT_TRAINED} at each place, unshifted"
                raise row.refusal(column, reason)
            masks.append([label != NOT_TRAINED for label in labels])
    if not masks:
        return None
    return list(map(all, zip(*masks, strict=True)))
