"""`classifier`: an encoder, treadle's own or a Hugging Face one, fine-tuned on labelled texts or pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.documents import DocumentRows, Documents, RandomDocuments
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source
from treadle.data.stream import Rows, SubsampledRows
from treadle.errors import InputError, SettingsError, notice, suggestion
from treadle.job import Evaluation, Job
from treadle.models.encoder.model import Encoder
from treadle.recipes.common import check_fits, make_job, open_init
from treadle.recipes.encoder.classifier.objective import ClassObjective
from treadle.recipes.encoder.classifier.settings import ClassifierSettings
from treadle.recipes.encoder.common import (
    PLANNED_IDS,
    find_tokenizer,
    fingerprints,
    make_masker,
    order_rows,
    unless_given,
    with_vocabulary,
)
from treadle.recipes.encoder.labelled import LabelledExamples, in_order, read_examples, stratified
from treadle.recipes.encoder.masking import TokenDropout
from treadle.recipes.mixing import evaluation_sources, source_tags, training_sources
from treadle.settings.values import Amount, changed, convert

MNLI_RATES = {"lr": 3e-4, "embed_lr": 1e-4, "adam_lr": 3e-4, "head_lr": 0.02}
ROW, LONGEST_ROW = 256, 512
"""A row is the first, unless a text needs more."""
FEW_EXAMPLES = 2000
"""With fewer, twice as much is held out, and a step takes half as many."""


def build(settings: ClassifierSettings) -> Job:
    start, mnli = open_init(settings), settings.recipe == "classifier-mnli"
    if start and start.model.causal:
        raise SettingsError(f"{settings.init} is a decoder. A classifier starts from an encoder, such as BERT.")
    sources, evaluated = training_sources(settings), evaluation_sources(settings)
    options = ReadOptions.of(settings, "labelled")
    tokenizer, seconds = find_tokenizer(settings, start, sources, options, learned=not mnli)
    base: Any = start.model if start else None
    if own := base is None or isinstance(base, Encoder):
        config, before = (base.config, base.labels) if base else (settings.model, ())
        base = Encoder(with_vocabulary(config, tokenizer, 0 if sources or mnli else PLANNED_IDS), labels=before)
        settings = settings if start else replace(settings, model=base.config)
    check_fits(tokenizer, base.vocab_size)
    limit = min(settings.seq_len or LONGEST_ROW, base.context_length or 10**9)

    def read(source: Source) -> list[LabelledExamples]:
        cls_id = tokenizer.special_id("cls") if tokenizer else getattr(base.config, "cls_token_id", None)
        return read_examples(source, tokenizer, cls_id, base.vocab_size, options, limit)

    found = {source.name: read(source) for source in sources}
    labels = _labels([part for parts in found.values() for part in parts], base.labels, settings)
    train = {name: numbered(parts, labels) for name, parts in found.items()}
    held_out = {source.name: numbered(read(source), labels) for source in evaluated}
    if train:
        settings = _sized(settings, Documents.join(list(train.values())), list(held_out.values()), own)
    for name in train if settings.holdout and not settings.eval_data else ():
        held = stratified(train[name].labels, settings.holdout)
        if held.any():
            train[name], held_out[name] = train[name][~held], train[name][held]
        else:
            notice(f"{name} has too few examples to hold any out.")
    counts = sum((np.bincount(part.labels, minlength=len(labels)) for part in train.values()), np.zeros(len(labels)))

    pretrained = bool(start and start.weights)
    settings = _resolved(settings, own, pretrained, int(counts.sum()))
    seq_len = settings.seq_len or ROW
    limit = min(limit, seq_len)
    if settings.shuffle:
        train = {name: documents.shuffled(settings.order_seed) for name, documents in train.items()}
    parts: dict[str, Rows] = {name: DocumentRows(documents, seq_len) for name, documents in train.items()}
    parts = parts or {"random": RandomDocuments(base.vocab_size, limit, len(labels))}
    sets = {name: SubsampledRows(DocumentRows(part, seq_len), settings.eval_rows) for name, part in held_out.items()}
    settings, schedule, rows, last_row = order_rows(settings, parts)
    if not mnli:
        settings = unless_given(settings, {"eval_every": max(rows.steps_for(1), -(-schedule.steps // 10))})
    model, weights = base.for_labels(labels, settings.dropout, start.weights if start else {})
    masker = make_masker(model, tokenizer)
    return make_job(
        settings,
        schedule.steps,
        _rates(model.config.hidden_size, own, pretrained, mnli),
        model=model,
        objective=ClassObjective(labels, _class_weights(settings, labels, counts), settings.label_smoothing),
        stream=TokenDropout(rows, last_row, masker, settings.token_dropout or 0.0, settings.order_seed),
        evaluations=[Evaluation(sets, tags=source_tags(settings))] if sets else [],
        evaluate_first=True,
        weights=weights,
        tokenizer=tokenizer if own or tokenizer is None else model.described(tokenizer, limit),
        inference_defaults={"seq_len": limit},
        fingerprints=fingerprints(settings, sources, evaluated, tokenizer),
        facts={"examples": int(counts.sum()), "labels": len(labels), **schedule.facts},
        setup_seconds=seconds,
    )


def numbered(parts: Sequence[LabelledExamples], labels: Sequence[str]) -> Documents:
    return Documents.join([part.numbered(labels) for part in parts])


def _labels(parts: Sequence[LabelledExamples], before: Sequence[str], settings: ClassifierSettings) -> list[str]:
    """Those of the training data. Numbers may leave gaps, and a classifier of --init keeps the order of its own."""
    wanted, names = settings.num_labels, in_order(name for part in parts for name in part.names)
    if wanted is not None and "0" in (names or ["0"]) and all(map(str.isdecimal, names)):
        names = [str(number) for number in range(wanted)]
    if not parts:
        return names or list(before) or ["0", "1"]
    file = parts[0].place(0).rpartition(", ")[0]
    if wanted is not None and len(names) != wanted:
        raise InputError(
            f"{file}: --num-labels is {wanted}, but the data has the {len(names)} "
            f"labels {', '.join(names[:10])}{', ...' * (len(names) > 10)}. Correct them, or give --num-labels None."
        )
    found = numbered(parts, names).labels
    if len(used := np.unique(found)) > max(100, len(found) / 2):
        raise InputError(
            f"{file}: {len(found):,} examples have {len(used):,} different labels, so these are hardly classes. "
            "Name the right column with --columns label=NAME."
        )
    if len(used) < 2:
        raise InputError(
            f"{file}: every example has the label {names[used[0]]!r}, and a classifier "
            "needs at least two classes. Add examples of another, or name the right column with --columns label=NAME."
        )
    spellings = {name.casefold(): name for name in names}
    for name in [name for name in names if spellings[name.casefold()] != name][:1]:
        notice(f"Warning: the labels {name!r} and {spellings[name.casefold()]!r} are two classes. Is one misspelt?")
    return list(before) if set(before) == set(names) else names


def _sized(
    settings: ClassifierSettings, train: Documents, others: Sequence[Documents], own: bool
) -> ClassifierSettings:
    """A row holds the longest text, and a step about 32 examples, or 64 where it must repay Muon's iteration."""
    few, longest = len(train) < FEW_EXAMPLES, max(int(part.lengths.max()) for part in (train, *others))
    seq_len = settings.seq_len or (ROW if longest <= ROW else LONGEST_ROW)
    rows = max(1, round((16 if few else 32) * (1 + own) * train.lengths.mean() / seq_len))
    settings = replace(settings, seq_len=seq_len, batch_rows=settings.batch_rows or rows)
    return unless_given(settings, {"holdout": 2 * ClassifierSettings.holdout} if few else {})


def _resolved(settings: ClassifierSettings, own: bool, pretrained: bool, examples: int) -> ClassifierSettings:
    if not own:
        settings = unless_given(settings, {"optim.name": "adamw", "optim.beta1": 0.9, "optim.beta2": 0.99})
    if not (settings.steps or settings.epochs or settings.tokens):
        # Ten times the data needs about a third of the passes. A model that knows less needs more of them.
        at_ten_thousand = 10 if own or not pretrained else 3
        epochs = min(30, max(1, round(at_ten_thousand * math.sqrt(10_000 / max(1, examples)))))
        settings = replace(settings, epochs=epochs) if examples else replace(settings, steps=2000)
    if settings.recipe == "classifier" and settings.optim.name == "muon":
        settings = unless_given(settings, {"optim.weight_decay": 0.1})
    usual = {"seq_len": ROW, "batch_rows": 2, "token_dropout": 0.2 * own}
    return changed(settings, {key: value for key, value in usual.items() if getattr(settings, key) is None})


def _rates(width: int, own: bool, pretrained: bool, mnli: bool) -> dict[str, dict[str, float]]:
    """Wider models take smaller steps."""
    adam = min(3e-4, 4e-5 * (768 / width) ** 2) if pretrained else 0.1 / width
    muon = (0.002 if pretrained else 0.007) * (128 / width) ** 1.5
    own_rates = {"lr": muon, "embed_lr": muon, "adam_lr": muon, "head_lr": 0.007}
    return {
        "adamw": {"lr": adam, "head_lr": 25 * adam if pretrained else adam},
        "muon": MNLI_RATES if mnli else own_rates,
    }


def _class_weights(settings: ClassifierSettings, labels: Sequence[str], counts: np.ndarray) -> list[float]:
    if settings.class_weights == ("balanced",):
        return (max(1, counts.sum()) / len(labels) / np.maximum(counts, 1)).tolist()
    weights = dict.fromkeys(labels, 1.0)
    for word in settings.class_weights if counts.any() else ():
        name, _, value = word.rpartition("=")
        if name not in weights:
            advice = suggestion(name, labels) if name else "Give LABEL=WEIGHT pairs, or the one word balanced."
            raise SettingsError(f"--class-weights {word} names no label of the data. {advice}")
        weights[name] = convert(value, Amount, f"The weight of {name!r}")
    if not any(weights.values()):
        raise SettingsError("--class-weights are all 0, so nothing would be learned. Raise one.")
    return list(weights.values())
