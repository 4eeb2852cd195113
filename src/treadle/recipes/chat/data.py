"""Which examples `chat` trains on: reading conversations, choosing the lengths, holding out and packing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from treadle.data.chat.conversations import KINDS, ChatExamples, count_dropped, open_conversations
from treadle.data.chat.templates import Template
from treadle.data.packing import Packed
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source
from treadle.data.stream import Rows
from treadle.data.windows import RandomRows
from treadle.errors import notice
from treadle.inference.opening import can_stretch
from treadle.models.folder import ModelFiles
from treadle.recipes.chat.holdout import ConversationHoldout
from treadle.recipes.chat.settings import ChatSettings
from treadle.recipes.shared.dialogue import (
    grown_context,
    grown_holdout,
    longest_example,
    open_template,
    without_empty_parts,
)
from treadle.recipes.shared.job import round_up
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE, USUAL_SEQ_LEN, check_few_too_long
from treadle.recipes.shared.markers import Markers, find_markers
from treadle.recipes.shared.splitting import Split, hold_out

LOOPED_SEQ_LEN = 16384
LOOPED_EXAMPLE_LEN = 12288
MOST_BATCH_ROWS = 16
ENOUGH_STEPS = 64
"""On small data, rows and batches shrink so that an epoch has at least this many steps."""


@dataclass(frozen=True, kw_only=True)
class ChatData:
    """What the data decides. Without data, the rows are random."""

    seq_len: int
    max_example_len: int
    holdout: float
    rows: Split[Any]
    batch_rows: int = 1
    longer_context: dict[str, int] = field(default_factory=dict)
    template: Template | None = None
    markers: Markers | None = None
    examples: Split[ChatExamples] = field(default_factory=Split)
    facts: dict[str, Any] = field(default_factory=dict)


def stand_in(settings: ChatSettings, opened: ModelFiles) -> ChatData:
    """Random rows, for a plan or a benchmark without data."""
    seq_len, limit = _choose_lengths(settings, opened, None)
    rows: Split[Rows] = Split({"random": RandomRows(opened.model.vocab_size, seq_len)})
    return ChatData(seq_len=seq_len, max_example_len=limit, holdout=settings.holdout, rows=rows)


def read_data(settings: ChatSettings, opened: ModelFiles, sources: Split[Source]) -> ChatData:
    model = opened.model
    template = open_template(settings, opened)
    options = ReadOptions.of(settings, *KINDS, "ids")
    # No example beyond this can be kept, whatever lengths are chosen below.
    upper_limit = settings.max_example_len
    if upper_limit is None:
        upper_limit = min(settings.seq_len or LONGEST_DEFAULT_EXAMPLE, longest_example(settings, opened))
    everything = sources.map(lambda source: open_conversations(source, template, options, upper_limit))

    lengths = np.concatenate([part.lengths for part in everything.parts()])
    lengths = np.minimum(lengths, upper_limit + 1)  # the cache may not know by how much an example is too long
    seq_len, limit = _choose_lengths(settings, opened, lengths)
    if settings.seq_len is None and settings.max_example_len is None:
        _check_few_dropped(everything, limit, opened)
    markers = find_markers(everything.parts(), template.tokenizer, model.vocab_size)
    longer_context = grown_context(model, _longest_within(lengths, limit), limit)

    records = sum(part.records for part in everything.train.values())
    holdout = settings.holdout if model.looped else grown_holdout(settings, records)
    examples = hold_out(everything, replace(settings, holdout=holdout), ConversationHoldout())
    examples, facts = _drop_and_report(examples, everything.parts(), limit)

    pad_id = template.tokenizer.special_id("pad") or 0
    if pad_id >= model.vocab_size:  # padding is never read, so any id serves
        pad_id = 0
    rows = examples.map(lambda part: Packed(part.documents, seq_len, pad_id))
    row_count = sum(map(len, rows.train.values()))
    facts["fill"] = facts["tokens"] / (row_count * seq_len)
    notice(f"Packed into {row_count:,} rows of {seq_len:,}, {facts['fill']:.1%} full.")
    batch_rows = min(max(1, row_count // ENOUGH_STEPS), MOST_BATCH_ROWS)
    return ChatData(
        seq_len=seq_len,
        max_example_len=limit,
        holdout=holdout,
        rows=rows,
        batch_rows=1 if model.looped else batch_rows,
        longer_context=longer_context,
        template=template,
        markers=markers,
        examples=examples,
        facts=facts,
    )


def _choose_lengths(settings: ChatSettings, opened: ModelFiles, lengths: np.ndarray | None) -> tuple[int, int]:
    """The length of a row, and the limit on an example's. A row may be longer than the context; no example may."""
    model = opened.model
    context = longest_example(settings, opened)
    limit = settings.max_example_len

    if settings.seq_len is not None:
        seq_len = settings.seq_len
    elif model.looped:
        seq_len = max(min(LOOPED_SEQ_LEN, context), limit or 0)
    elif lengths is None:
        seq_len = max(min(USUAL_SEQ_LEN, model.context_length or context), limit or 0)
    else:
        longest = limit or _longest_within(lengths, LONGEST_DEFAULT_EXAMPLE) or LONGEST_DEFAULT_EXAMPLE
        usual = min(USUAL_SEQ_LEN, int(lengths.sum()) // ENOUGH_STEPS)
        seq_len = min(round_up(max(longest, usual), 128), context)

    if limit is None:
        limit = min(seq_len, context)
        if model.looped:
            limit = min(limit, LOOPED_EXAMPLE_LEN)
    return seq_len, limit


def _check_few_dropped(everything: Split[ChatExamples], limit: int, opened: ModelFiles) -> None:
    remedy = f"Give --max-example-len {limit} to drop them"
    if limit == opened.model.context_length and not can_stretch(opened):
        remedy += ", or start from a model with a longer context."
    else:
        remedy += ", or a higher limit to keep them."
    for name, part in (*everything.train.items(), *everything.held_out.items()):
        check_few_too_long(name, int((part.lengths > limit).sum()), len(part), limit, remedy)


def _longest_within(lengths: np.ndarray, limit: int) -> int:
    return int(lengths[lengths <= limit].max(initial=0))


def _drop_and_report(
    examples: Split[ChatExamples], everything: Sequence[ChatExamples], limit: int
) -> tuple[Split[ChatExamples], dict[str, Any]]:
    """Without the examples that are too long or have no target, and figures about the rest."""
    counts, dropped = count_dropped(everything, limit)
    advice = ""
    if counts["too_long"]:
        advice = " Raise --seq-len or --max-example-len, up to the model's context, to keep more."
    advice_if_empty = advice or " Check the data, or hold nothing out with --holdout 0."
    usable = without_empty_parts(examples.map(lambda part: part.usable(limit)), f"dropped {dropped}.{advice_if_empty}")
    held_out = usable.held_out

    train = usable.train.values()
    train_count = sum(map(len, train))
    held_out_count = sum(map(len, held_out.values()))
    tokens = sum(int(part.lengths.sum()) for part in train)
    targets = sum(int(part.columns["targets"].sum()) for part in train)
    train_hashes = np.concatenate([part.columns["hash"] for part in train])
    on_both_sides = sum(int(np.isin(part.columns["hash"], train_hashes).sum()) for part in held_out.values())
    extra = sum(len(part) - part.records for part in everything)
    if extra:
        notice(f"The template rewrites earlier turns, so each reply is an example of its own: {extra:,} more in all.")
    notice(
        f"Kept {train_count + held_out_count:,} examples and dropped {dropped or 'none'}.{advice}\n"
        f"Training on {train_count:,}: {tokens:,} tokens, of which {targets:,} ({targets / tokens:.1%}) are trained.\n"
        f"Held out {held_out_count:,}, of which {on_both_sides:,} also occur in training."
    )
    facts = {
        "examples": train_count,
        "dropped": counts,
        "tokens": tokens,
        "targets": targets,
        "held_out": held_out_count,
        "held_out_in_training": on_both_sides,
    }
    return usable, facts
