"""`chat`: supervised fine-tuning on packed conversations."""

import functools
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
from treadle.errors import InputError, notice
from treadle.inference.decoder import LoadedDecoder
from treadle.inference.opening import can_stretch
from treadle.job import Job
from treadle.models.folder import ModelFiles
from treadle.objectives.tokens import TokenObjective
from treadle.recipes.chat.holdout import ConversationHoldout
from treadle.recipes.chat.settings import ChatSettings
from treadle.recipes.shared.dialogue import (
    dialogue_defaults,
    dialogue_fingerprints,
    dialogue_rates,
    grown_context,
    grown_holdout,
    longest_example,
    make_tunable,
    open_decoder,
    open_template,
    with_choices,
)
from treadle.recipes.shared.job import make_job, round_up
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE, USUAL_SEQ_LEN, check_few_too_long
from treadle.recipes.shared.loop_counts import with_loop_counts
from treadle.recipes.shared.markers import Markers, find_markers
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.splitting import Split, find_data, hold_out, make_evaluations
from treadle.recipes.shared.tuning import balance_experts

LOOPED_SEQ_LEN = 16384
LOOPED_EXAMPLE_LEN = 12288
MOST_BATCH_ROWS = 16
ENOUGH_STEPS = 64
"""On small data, rows and batches shrink so that an epoch has at least this many steps."""


@dataclass(frozen=True, kw_only=True)
class _ChatData:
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


def build(settings: ChatSettings) -> Job:
    opened = open_decoder(settings)
    if not opened.model.looped:
        settings.refuse_loops()
    sources = find_data(settings)
    data = _read(settings, opened, sources) if settings.has_data else _stand_in(settings, opened)
    init = _ready_to_tune(settings, opened, data)
    model = init.model
    balance_weight = balance_experts(model, settings.balance_weight, pretraining=False)
    settings = _resolved(replace(settings, balance_weight=balance_weight), model, data)

    plan = make_stream(settings, data.rows.train, by_epoch=True)
    evaluations = make_evaluations(settings, data.rows.held_out)

    tokenizer = None
    inference_defaults = {}
    fingerprints = {}
    epilogue = None
    if data.template is not None:
        tokenizer = data.template.tokenizer
        inference_defaults = dialogue_defaults(settings, init, data.template, data.seq_len)
        if data.facts["dropped"]["too_long"]:  # then `eval` leaves out the same examples
            inference_defaults["max_example_len"] = data.max_example_len
        trained = [part.fingerprint for part in data.examples.train.values()]
        fingerprints = dialogue_fingerprints(settings, model, sources, trained, tokenizer)
        shown = data.examples.held_out or data.examples.train
        prompts, max_tokens = _prompts(next(iter(shown.values())), settings.sample_replies)
        if prompts:
            epilogue = functools.partial(_sample, prompts, max_tokens, settings.seed)
    job = make_job(
        settings,
        steps=plan.steps,
        rates=dialogue_rates(model),
        model=model,
        weights=init.weights,
        objective=TokenObjective(
            tokenizer.byte_lengths if tokenizer else None, penalty_weight=balance_weight, penalty_name="balance_loss"
        ),
        stream=plan.stream,
        evaluations=evaluations,
        evaluate_first=True,
        tokenizer=tokenizer,
        inference_defaults=inference_defaults,
        fingerprints=fingerprints,
        facts={**data.facts, "tokenizer": tokenizer.name if tokenizer else None, **plan.facts},
        epilogue=epilogue,
    )
    return with_loop_counts(job, settings) if model.looped else job


def _ready_to_tune(settings: ChatSettings, opened: ModelFiles, data: _ChatData) -> ModelFiles:
    wanted = dict(data.longer_context)
    if len(set(settings.loops)) == 1:
        wanted["n_recurrent_loops"] = settings.loops[0]
    return make_tunable(settings, opened, data.markers, wanted)


def _resolved(settings: ChatSettings, model: Any, data: _ChatData) -> ChatSettings:
    loops = settings.loops
    if model.looped and not loops:
        loops = (model.config.n_recurrent_loops,)
    return replace(
        with_choices(settings, model),
        seq_len=data.seq_len,
        max_example_len=data.max_example_len,
        holdout=data.holdout,
        batch_rows=settings.batch_rows or data.batch_rows,
        loops=loops,
    )


def _stand_in(settings: ChatSettings, opened: ModelFiles) -> _ChatData:
    seq_len, limit = _lengths(settings, opened, None)
    rows: Split[Rows] = Split({"random": RandomRows(opened.model.vocab_size, seq_len)})
    return _ChatData(seq_len=seq_len, max_example_len=limit, holdout=settings.holdout, rows=rows)


def _read(settings: ChatSettings, opened: ModelFiles, sources: Split[Source]) -> _ChatData:
    model = opened.model
    template = open_template(settings, opened)
    options = ReadOptions.of(settings, *KINDS, "ids")
    most = settings.max_example_len or min(
        settings.seq_len or LONGEST_DEFAULT_EXAMPLE, longest_example(settings, opened)
    )
    everything = sources.map(lambda source: open_conversations(source, template, options, most))

    lengths = np.concatenate([part.lengths for part in everything.parts()])
    lengths = np.minimum(lengths, most + 1)  # the cache may or may not know by how much an example is too long
    seq_len, limit = _lengths(settings, opened, lengths)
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
    return _ChatData(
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


def _lengths(settings: ChatSettings, opened: ModelFiles, lengths: np.ndarray | None) -> tuple[int, int]:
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
    usable = examples.map(lambda part: part.usable(limit))
    for name, part in usable.train.items():
        if not len(part):
            advice = advice or " Check the data, or hold nothing out with --holdout 0."
            raise InputError(f"{name} has no example left to train on: dropped {dropped}.{advice}")
    held_out = {}
    for name, part in usable.held_out.items():
        if len(part):
            held_out[name] = part
        else:
            notice(f"Warning: {name} leaves no example to evaluate on.")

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
    return Split(usable.train, held_out), facts


def _prompts(examples: ChatExamples, count: int) -> tuple[list[list[int]], int]:
    """What precedes the first reply of some examples, and a length that a reply like theirs stays well within."""
    chosen = examples.documents[np.unique(np.linspace(0, len(examples) - 1, count).astype(int))]
    prompts = []
    max_tokens = 64
    for start, length in zip(chosen.starts.tolist(), chosen.lengths.tolist(), strict=True):
        trained = np.append(chosen.trained[start : start + length], False)  # so that every reply ends
        reply_start = int(trained.argmax())
        reply_length = int(trained[reply_start:].argmin())
        prompts.append(chosen.ids[start : start + reply_start].tolist())
        max_tokens = max(max_tokens, 2 * reply_length)
    return prompts, max_tokens


def _sample(prompts: Sequence[list[int]], max_tokens: int, seed: int, loaded: LoadedDecoder) -> dict[str, Any]:
    replies = []
    for number, prompt in enumerate(prompts):
        replies.append(list(loaded.generate_ids(prompt, max_tokens=max_tokens, seed=seed + number)))
    stopped = len([reply for reply in replies if reply[-1] in loaded.stop_ids()])
    share = stopped / len(replies)
    return {
        "lines": [f"{stopped} of {len(replies)} sampled replies ({share:.0%}) stop within {max_tokens} tokens."],
        "samples": ["".join(loaded.as_text(reply)) for reply in replies],
        "stop_share": share,
    }
