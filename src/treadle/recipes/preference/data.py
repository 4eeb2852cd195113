"""Which pairs a run trains on: reading them, holding some out by prompt, and dropping those that are too long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from treadle.data.chat.judged import KINDS
from treadle.data.chat.judged_rows import Replies, open_replies
from treadle.data.chat.templates import Template
from treadle.data.documents import Extents
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source
from treadle.errors import InputError, notice
from treadle.models.folder import ModelFiles
from treadle.recipes.preference.settings import PreferenceSettings
from treadle.recipes.shared.dialogue import grown_holdout, longest_example, without_empty_parts
from treadle.recipes.shared.job import round_up
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE, USUAL_SEQ_LEN, check_few_too_long
from treadle.recipes.shared.splitting import HoldoutRule, Split, hold_out
from treadle.seeds import numpy_generator

FEWEST_BATCH_ROWS = 8
MOST_BATCH_ROWS = 32
ENOUGH_STEPS = 64
"""On small data, the batch shrinks so that an epoch has about this many steps."""
STAND_IN_ROWS = 64
_RAISE_LIMIT = "Raise --seq-len or --max-example-len"


@dataclass(frozen=True)
class PreferenceData:
    settings: PreferenceSettings
    """With the lengths, the batch size and the held-out share that the data decides."""
    replies: Split[Replies]
    facts: dict[str, Any] = field(default_factory=dict)


class ReplyHoldout(HoldoutRule[Replies]):
    """All the records of a prompt go to one side, or the held-out replies would have been seen in other pairs."""

    unit = "records"

    def size(self, part: Replies) -> int:
        return len(part)

    def first(self, part: Replies, count: int) -> Replies:
        return part[np.arange(min(count, len(part)))]

    def choose(self, name: str, part: Replies, share: float) -> Replies | None:
        """The prompts with the lowest hashes, as far as the share goes: at least one, and never all."""
        prompts, sizes = np.unique(part.prompts, return_counts=True)
        if len(prompts) < 2:
            notice(f"Warning: {name} has only one prompt, so none is held out. Give --eval-data to evaluate.")
            return None
        count = int(np.searchsorted(sizes.cumsum(), round(share * len(part), 6), side="right"))
        count = min(max(1, count), len(prompts) - 1)
        return part[np.isin(part.prompts, prompts[:count])]

    def remover(self, evaluated: Sequence[Replies]) -> Callable[[Replies], Replies]:
        held_out = np.concatenate([part.prompts for part in evaluated])
        return lambda part: part[~np.isin(part.prompts, held_out)]


def read_data(
    settings: PreferenceSettings, opened: ModelFiles, template: Template, sources: Split[Source]
) -> PreferenceData:
    options = ReadOptions.of(settings, *KINDS)
    everything = sources.map(lambda source: open_replies(source, template, options))
    _check_kinds(settings, everything.parts())
    limit = _example_limit(settings, opened)
    for name, part in (*everything.train.items(), *everything.held_out.items()):
        _check_lengths(settings, name, part, limit)

    # Holding out comes before dropping, so that what is held out depends on neither the tokenizer nor the limit.
    records = sum(map(len, everything.train.values()))
    settings = replace(settings, holdout=grown_holdout(settings, records))
    replies, too_long = _without_long(settings, hold_out(everything, settings, ReplyHoldout()), limit)
    if settings.loss == "kto":
        replies = replies.map(Replies.unpaired)
        _check_labels(list(replies.train.values()))
    facts = _report(replies, too_long)
    return PreferenceData(_with_shapes(settings, replies, limit), replies, facts)


def stand_in(settings: PreferenceSettings, opened: ModelFiles) -> PreferenceData:
    """Random pairs that fill their rows, for a plan or a benchmark without data."""
    limit = _example_limit(settings, opened)
    length = max(2, min(limit, (settings.seq_len or USUAL_SEQ_LEN) // 2))
    count = 2 * STAND_IN_ROWS
    ids = numpy_generator(0, "stand-in").integers(opened.model.vocab_size, size=count * length)
    trained = np.arange(count * length) % length >= length // 2
    documents = replace(Extents.between(ids, np.arange(count + 1) * length), trained=trained)
    columns = {name: np.zeros(count, np.int64) for name in ("hash", "margin", "file", "line")}
    columns |= {"good": 1 - np.arange(count) % 2, "targets": np.full(count, length - length // 2)}
    replies = Split({"random": Replies(documents, columns, ["random"], paired=settings.loss != "kto")})
    settings = replace(settings, batch_rows=settings.batch_rows or MOST_BATCH_ROWS)
    return PreferenceData(_with_shapes(settings, replies, limit), replies)


def _check_kinds(settings: PreferenceSettings, parts: Sequence[Replies]) -> None:
    for part in parts:
        if not part.paired and settings.loss != "kto":
            raise InputError(
                f"{part.files[0]} holds single replies with labels, and --loss {settings.loss} compares a chosen reply "
                "with a rejected one. Use `treadle train kto`, or give pairs."
            )
        if part.margins.any() and settings.loss != "reward":
            notice(f"{part.files[0]} has a margin, which is not used: only --loss reward reads it.")


def _check_labels(parts: Sequence[Replies]) -> None:
    labels = np.concatenate([part.columns["good"] for part in parts])
    if len(labels) < 2:
        raise InputError("KTO joins each prompt to another record's reply, and only one record is left. Add more.")
    good = int(labels.sum())
    notice(f"Good replies: {good:,}. Bad ones: {len(labels) - good:,}.")
    if not 1 / 3 <= good / len(labels) <= 2 / 3:
        notice("KTO works best when both weigh about the same in all. --good-weight and --bad-weight even them out.")


def _example_limit(settings: PreferenceSettings, opened: ModelFiles) -> int:
    """The most tokens in a prompt and one reply."""
    context = longest_example(settings, opened)
    return settings.max_example_len or min(context, settings.seq_len or LONGEST_DEFAULT_EXAMPLE)


def _is_too_long(settings: PreferenceSettings, part: Replies, limit: int) -> np.ndarray:
    """For each record. Nothing is ever cut, as that could leave a reply empty, or two replies equal."""
    too_long = part.lengths.max(1) > limit
    if _seq_len_limits_pairs(settings):
        too_long |= part.lengths.sum(1) > settings.seq_len
    return too_long


def _seq_len_limits_pairs(settings: PreferenceSettings) -> bool:
    """Both replies of a pair must fit in one row. KTO takes them apart, and a default --seq-len grows to fit."""
    return settings.seq_len is not None and settings.loss != "kto"


def _describe_too_long(settings: PreferenceSettings, limit: int) -> str:
    if _seq_len_limits_pairs(settings):
        return f"longer than {limit:,} tokens with one reply, or than --seq-len {settings.seq_len} with both"
    return f"longer than {limit:,} tokens"


def _check_lengths(settings: PreferenceSettings, name: str, source: Replies, limit: int) -> None:
    too_long = _is_too_long(settings, source, limit)
    if settings.seq_len is None and settings.max_example_len is None:
        remedy = f"Give --max-example-len {limit} to drop them, or start from a model with a longer context."
        check_few_too_long(name, int(too_long.sum()), len(source), limit, remedy)
    if too_long.all():
        raise InputError(f"{name}: every record is {_describe_too_long(settings, limit)}. {_RAISE_LIMIT}.")


def _without_long(settings: PreferenceSettings, replies: Split[Replies], limit: int) -> tuple[Split[Replies], int]:
    """The records that fit, and how many others there are."""
    places = []
    for part in replies.parts():
        places += [part.place(row) for row in np.flatnonzero(_is_too_long(settings, part, limit)).tolist()]
    reason = _describe_too_long(settings, limit)
    if places:
        notice(
            f"Dropped {len(places):,} of {sum(map(len, replies.parts())):,} records that are {reason} "
            f"(the first: {places[0]}). {_RAISE_LIMIT} to keep more."
        )
    fitting = replies.map(lambda part: part[~_is_too_long(settings, part, limit)])
    return without_empty_parts(fitting, f"its records are {reason}. {_RAISE_LIMIT}."), len(places)


def _report(replies: Split[Replies], too_long: int) -> dict[str, Any]:
    train = list(replies.train.values())
    facts = {
        "examples": sum(map(len, train)),
        "dropped": {"too_long": too_long},
        "tokens": sum(int(part.lengths.sum()) for part in train),
        "targets": sum(int(part.columns["targets"].sum()) for part in train),
        "held_out": sum(map(len, replies.held_out.values())),
    }
    unit = "pairs" if train[0].paired else "replies"
    notice(
        f"Training on {facts['examples']:,} {unit}: {facts['tokens']:,} tokens, of which {facts['targets']:,} are in "
        f"replies. Held out {facts['held_out']:,}, whose prompts are not trained on."
    )
    return facts


def mean_row_length(replies: Split[Replies]) -> int:
    return round(np.concatenate([part.lengths.sum(1) for part in replies.train.values()]).mean())


def _with_shapes(settings: PreferenceSettings, replies: Split[Replies], limit: int) -> PreferenceSettings:
    """With a batch size and a --seq-len. A row has room for any of the records, so a resume drops no further ones."""
    rows = sum(map(len, replies.train.values()))
    batch_rows = settings.batch_rows
    if batch_rows is None:
        batch_rows = min(max(rows // ENOUGH_STEPS, FEWEST_BATCH_ROWS), MOST_BATCH_ROWS, rows)
    seq_len = settings.seq_len
    if seq_len is None:
        if settings.loss == "kto":  # a prompt is also joined to another record's reply
            longest = min(limit, 2 * max(int(part.lengths.max()) for part in replies.parts()))
        else:
            longest = max(int(part.lengths.sum(1).max()) for part in replies.parts())
        usual = min(USUAL_SEQ_LEN, batch_rows * mean_row_length(replies))
        seq_len = round_up(max(longest, usual, settings.max_example_len or 0), 128)
    return replace(settings, batch_rows=batch_rows, seq_len=seq_len, max_example_len=min(limit, seq_len))
