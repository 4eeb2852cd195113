"""`chat`: supervised fine-tuning on packed conversations."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from treadle.batch import Batch
from treadle.data.chat.conversations import KINDS, Examples, account, open_conversations
from treadle.data.chat.targets import examples_of, tokenize
from treadle.data.chat.templates import Template
from treadle.data.packing import Packed
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import fingerprint
from treadle.data.stream import Rows, SubsampledRows
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import RandomRows
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.opening import can_stretch, open_start
from treadle.job import Evaluation, Job
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.models.lora import Adapted
from treadle.objectives.tokens import TokenObjective
from treadle.recipes.chat.loop_counts import LoopCounts
from treadle.recipes.chat.settings import ChatSettings
from treadle.recipes.common import make_job, model_tokenizer
from treadle.recipes.mixing import evaluation_sources, make_stream, source_tags, training_sources
from treadle.run.finding import find_model
from treadle.storage.cache import digest
from treadle.storage.hub import locate

LOOPED_SEQ_LEN, LOOPED_EXAMPLE_LEN, LOOPED_RATE = 16384, 12288, 1e-5
USUAL_SEQ_LEN, LONGEST_DEFAULT_SEQ_LEN = 2048, 8192
ENOUGH_STEPS, MOST_BATCH_ROWS = 64, 16
"""Rows and batches are only as large as leaves an epoch this many steps."""
ENOUGH_HELD_OUT = 20

Parts = dict[str, Examples]


def build(settings: ChatSettings) -> Job:
    settings.check()
    start = open_start(settings)
    if not settings.has_data:
        settings = _with_lengths(settings, start, None)
        stand_in = RandomRows(start.model.vocab_size, settings.seq_len or 1)
        return _job(replace(settings, batch_rows=settings.batch_rows or 1), start, {"random": stand_in}, {}, None)
    template = Template(model_tokenizer(settings, start), settings.template_kwargs, settings.template)
    stop_ids = [template.end_id, template.tokenizer.eos_id, *start.inference_defaults.get("stop_ids", ())]
    sources, apart = training_sources(settings), evaluation_sources(settings)
    options = ReadOptions.of(settings, *KINDS)
    train, held_out = ({s.name: open_conversations(s, template, options) for s in group} for group in (sources, apart))
    everything = [*train.values(), *held_out.values()]
    lengths = np.concatenate([part.table["length"] for part in everything])
    settings = _with_lengths(settings, start, lengths)
    seq_len, limit = settings.seq_len or 1, settings.max_example_len or 1
    if (longest := int(lengths[lengths <= limit].max(initial=0))) > (start.model.context_length or longest):
        notice(f"The model's context grows from {start.model.context_length:,} to {limit:,} tokens, to fit the data.")
        start = open_start(settings, limit)
    if not settings.eval_data and settings.holdout:
        if "holdout" not in settings.given and not start.model.looped:
            enough = ENOUGH_HELD_OUT / sum(part.records for part in train.values())
            settings = replace(settings, holdout=max(settings.holdout, min(0.1, round(enough + 5e-5, 4))))
        for name, part in train.items():
            train[name], held_out[name] = part.hold_out(settings.holdout)
    train, held_out, facts = _drop_and_report(train, held_out, everything, limit)
    pad_id = template.tokenizer.special_id("pad") or 0
    parts, sets = ({n: Packed(p.documents, seq_len, pad_id) for n, p in group.items()} for group in (train, held_out))
    rows = sum(map(len, parts.values()))
    facts["fill"] = facts["tokens"] / (rows * seq_len)
    notice(f"Packed into {rows:,} rows of {seq_len:,}, {facts['fill']:.1%} full.")
    batch_rows = 1 if start.model.looped else min(max(1, rows // ENOUGH_STEPS), MOST_BATCH_ROWS)
    inference_defaults = {"stop_ids": [i for i in dict.fromkeys(stop_ids) if i is not None], "isolate_documents": True}
    inference_defaults |= {
        "seq_len": min(seq_len, start.model.context_length or seq_len),
        "template_kwargs": settings.template_kwargs,
    }
    evaluated = [fingerprint(source.files) for source in apart + sources * (not settings.eval_data)]
    prompts, reach = _prompts(next(iter((held_out or train).values())), settings.sample_replies)
    return _job(
        replace(settings, batch_rows=settings.batch_rows or batch_rows),
        start,
        parts,
        sets,
        template.tokenizer,
        inference_defaults=inference_defaults | ({"max_example_len": limit} if facts["dropped"]["too_long"] else {}),
        fingerprints={
            "data": digest([part.fingerprint for part in train.values()]),
            "eval_data": digest(evaluated, not settings.eval_data and settings.holdout, settings.columns),
            "tokenizer": template.tokenizer.fingerprint,
        }
        | ({"base": start.model.adapter.base_fingerprint} if isinstance(start.model, Adapted) else {}),
        facts=facts,
        epilogue=functools.partial(_sample, prompts, reach, settings.seed) if prompts else None,
    )


def marked_tokens(model: str, records: Sequence[Record], template: str | None) -> Iterator[list[tuple[str, bool]]]:
    """For each record, the text of each token and whether it is trained. Several examples follow one another."""
    folder = locate(model, weights=False)
    tokenizer = Tokenizer.load(model) if (folder / "tokenizer.json").exists() else find_model(model).tokenizer
    if tokenizer is None:
        raise InputError(f"{model} has no tokenizer. Give a model that has one.")
    rendering = Template(tokenizer, file=template)
    for record in records:
        text = DecodeStream(skip_special_tokens=False)
        yield [
            (text.step(tokenizer.backend, token) or "", is_target)
            for ids, trained in tokenize(examples_of(record, rendering), rendering)
            for token, is_target in zip(ids.tolist(), trained.tolist(), strict=True)
        ]


def _with_lengths(settings: ChatSettings, start: ModelFiles, lengths: np.ndarray | None) -> ChatSettings:
    """With the length of a row and the limit on an example's. A row may be longer than the context; no example may."""
    model, seq_len, limit = start.model, settings.seq_len, settings.max_example_len
    context = sys.maxsize if can_stretch(start) else model.context_length or sys.maxsize
    if limit is not None and limit > context:
        raise SettingsError(f"--max-example-len {limit} is more than the model's context. Give {context} or less.")
    if seq_len is None and model.looped:
        seq_len = max(min(LOOPED_SEQ_LEN, context), limit or 0)
    elif seq_len is None and lengths is None:
        seq_len = max(min(USUAL_SEQ_LEN, model.context_length or context), limit or 0)
    elif seq_len is None and lengths is not None:
        longest = limit or int(lengths[lengths <= LONGEST_DEFAULT_SEQ_LEN].max(initial=0)) or LONGEST_DEFAULT_SEQ_LEN
        wanted = max(longest, min(USUAL_SEQ_LEN, int(lengths.sum()) // ENOUGH_STEPS))
        seq_len = min(-(-wanted // 128) * 128, context)
    assert seq_len is not None
    limit = limit or min(seq_len, context, LOOPED_EXAMPLE_LEN if model.looped else seq_len)
    return replace(settings, seq_len=seq_len, max_example_len=limit)


def _drop_and_report(
    train: Parts, held_out: Parts, everything: Sequence[Examples], limit: int
) -> tuple[Parts, Parts, dict[str, Any]]:
    counts, dropped = account(everything, limit)
    advice = " Raise --seq-len or --max-example-len, up to the model's context, to keep more." * bool(
        counts["too_long"]
    )
    train, held_out = ({name: part.usable(limit) for name, part in group.items()} for group in (train, held_out))
    if empty := [name for name, part in train.items() if not len(part)]:
        advice = advice or " Check the data, or hold nothing out with --holdout 0."
        raise InputError(f"{empty[0]} has no example left to train on: dropped {dropped}.{advice}")
    for name in [name for name, part in held_out.items() if not len(held_out[name])]:
        notice(f"Warning: {name} leaves no example to evaluate on.")
        del held_out[name]
    table = np.concatenate([part.table for part in train.values()])
    held = np.concatenate([table["hash"][:0], *(part.table["hash"] for part in held_out.values())])
    tokens, targets = int(table["length"].sum()), int(table["targets"].sum())
    twice = int(np.isin(held, table["hash"]).sum())
    if turns := sum(len(part) - part.records for part in everything):
        notice(f"The template rewrites earlier turns, so each reply is an example of its own: {turns:,} more in all.")
    notice(
        f"Kept {len(table) + len(held):,} examples and dropped {dropped or 'none'}.{advice}\n"
        f"Training on {len(table):,}: {tokens:,} tokens, of which {targets:,} ({targets / tokens:.1%}) are trained.\n"
        f"Held out {len(held):,}, of which {twice:,} also occur in training."
    )
    facts = {"examples": len(table), "dropped": counts, "tokens": tokens, "targets": targets}
    return train, held_out, facts | {"held_out": len(held), "held_out_in_training": twice}


def _job(
    settings: ChatSettings,
    start: ModelFiles,
    parts: Mapping[str, Rows],
    sets: Mapping[str, Rows],
    tokenizer: Tokenizer | None,
    **more: Any,
) -> Job:
    model, schedule = start.model, make_stream(settings, parts, by_epoch=True)
    stream, sets = schedule.stream, {name: SubsampledRows(rows, settings.eval_rows) for name, rows in sets.items()}
    evaluations = [Evaluation(sets, tags=source_tags(settings))]
    if model.looped:
        settings = replace(settings, loops=settings.loops or (model.config.n_recurrent_loops,))  # type: ignore[union-attr, arg-type]
        stream = LoopCounts(stream, settings.loops, settings.loop_probs, settings.seed)
        for loops in dict.fromkeys(settings.eval_loops):
            adjust = functools.partial(_at_loops, loops)
            evaluations.append(replace(evaluations[0], name=f"eval/loops_{loops}", adjust=adjust))
    if settings.template not in (None, "default"):
        settings = replace(settings, template=str(Path(str(settings.template)).expanduser().resolve()))
    more["facts"] = {**more.get("facts", {}), "tokenizer": tokenizer and tokenizer.name, **schedule.facts}
    return make_job(
        settings,
        schedule.steps,
        _rates(model),
        model=model,
        objective=TokenObjective(tokenizer.byte_lengths if tokenizer else None),
        stream=stream,
        evaluations=evaluations if sets else (),
        evaluate_first=True,
        weights=start.weights,
        tokenizer=tokenizer,
        **more,
    )


def _at_loops(loops: int, batch: Batch, steps_done: int) -> Batch:
    return replace(batch, loops=loops)


def _rates(model: Model) -> dict[str, dict[str, float]]:
    """Adam moves each entry by about the rate, so its effect grows with the width. LoRA wants ten times as much."""
    rate = LOOPED_RATE if model.looped else min(1e-3, 0.06 / model.head().weight.shape[1])
    rate = float(f"{min(3e-3, 10 * rate) if isinstance(model, Adapted) else rate:.1e}")
    # Muon's steps have a spectral norm near 1, and the H rules' are relative: both need larger rates.
    factors = {"muon": 10, "muonh": 5, "adamh": 5}
    return {"adamw": {"lr": rate}} | {name: {"lr": n * rate, "adam_lr": rate} for name, n in factors.items()}


def _prompts(examples: Examples, count: int) -> tuple[list[list[int]], int]:
    """What precedes the first reply of some examples, and a length that a reply like theirs stays well within."""
    rows = examples.table[np.unique(np.linspace(0, len(examples) - 1, count).astype(int))]
    prompts, reach = [], 64
    for start, length in zip(rows["start"].tolist(), rows["length"].tolist(), strict=True):
        trained = np.append(examples.trained[start : start + length], False)
        first = int(trained.argmax())
        prompts.append(examples.ids[start : start + first].tolist())
        reach = max(reach, 2 * int(trained[first:].argmin()))
    return prompts, reach


def _sample(prompts: Sequence[list[int]], reach: int, seed: int, loaded: Any) -> dict[str, Any]:
    replies = [list(loaded.generate_ids(ids, max_tokens=reach, seed=seed + n)) for n, ids in enumerate(prompts)]
    stopped = sum(reply[-1] in loaded.stop_ids() for reply in replies)
    return {
        "lines": [
            f"{stopped} of {len(replies)} sampled replies ({stopped / len(replies):.0%}) stop within {reach} tokens."
        ],
        "samples": ["".join(loaded.as_text(reply)) for reply in replies],
        "stop_share": stopped / len(replies),
    }
