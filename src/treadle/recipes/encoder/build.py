"""`encoder`: masked-token pretraining on shards, text, tables or FASTA."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.documents import DocumentRows, Documents, RandomDocuments, spread
from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source
from treadle.data.stream import ConcatRows, Rows, SubsampledRows
from treadle.data.tokens.store import open_source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import MAX_HELD_OUT
from treadle.errors import InputError, SettingsError
from treadle.job import Evaluation, Job
from treadle.models.encoder.model import Encoder
from treadle.recipes.common import make_job, open_init
from treadle.recipes.encoder.bin_files import map_shard, read_shard, shard_files
from treadle.recipes.encoder.common import (
    PLANNED_IDS,
    find_tokenizer,
    fingerprints,
    make_masker,
    order_rows,
    with_vocabulary,
)
from treadle.recipes.encoder.labelled import read_examples
from treadle.recipes.encoder.masking import MaskedRows, MaskedStream, Masker
from treadle.recipes.encoder.objective import MaskedObjective
from treadle.recipes.encoder.settings import EncoderSettings
from treadle.recipes.mixing import evaluation_sources, source_tags, training_sources

RATES = {"muon": {"lr": 0.003, "embed_lr": 0.006, "adam_lr": 0.003}}
LAPTOP_RATES = {"muon": {"lr": 0.008, "embed_lr": 0.01, "adam_lr": 0.01}, "adamw": {"lr": 0.002}}
LAPTOP_TOKENS, LAPTOP_EPOCHS = 4_000_000, 24
"""The laptop's run ends at whichever comes first."""
COUNTED_TOKENS = 2**20


def build(settings: EncoderSettings) -> Job:
    settings.check()
    assert settings.seq_len is not None
    seq_len, laptop, start = settings.seq_len, settings.recipe == "encoder-laptop", open_init(settings)
    if start and not isinstance(start.model, Encoder):
        raise SettingsError(
            f"{settings.init} is not one of treadle's own encoders, so it cannot be pretrained further. "
            "A Hugging Face encoder is fine-tuned with `treadle train classifier --init`."
        )
    sources, evaluated = training_sources(settings), evaluation_sources(settings)
    options = ReadOptions.of(settings, "text", "ids", pieces=True)
    tokenizer, seconds = find_tokenizer(settings, start, sources, options, learned=laptop)
    config = start.model.config if start and isinstance(start.model, Encoder) else settings.model
    ids = 0 if tokenizer or config.vocab_size else _ids_in(sources, options) or laptop * PLANNED_IDS
    model = Encoder(with_vocabulary(config, tokenizer, ids), int(settings.window.end))
    masker = make_masker(model, tokenizer)

    train, held_out = ({s.name: read_documents(s, model, tokenizer, options) for s in g} for g in (sources, evaluated))
    for source in sources if settings.holdout and not settings.eval_data else ():
        train[source.name], held_out[source.name] = _hold_out(train[source.name], settings.holdout, seq_len, source)
    if settings.shuffle:
        train = {name: documents.shuffled(settings.order_seed) for name, documents in train.items()}
    parts: dict[str, Rows] = {name: DocumentRows(documents, seq_len) for name, documents in train.items()}
    parts = parts or {"random": RandomDocuments(model.vocab_size, seq_len)}
    sets = {
        name: SubsampledRows(masked_rows(found, seq_len, masker), settings.eval_rows)
        for name, found in held_out.items()
    }

    if not (settings.steps or settings.epochs or settings.tokens):
        settings = replace(settings, epochs=min(LAPTOP_EPOCHS, LAPTOP_TOKENS / seq_len / sum(map(len, parts.values()))))
    settings, schedule, rows, limit = order_rows(settings if start else replace(settings, model=model.config), parts)
    stream = MaskedStream(rows, limit, masker, settings, schedule.steps)
    evaluation = Evaluation(
        sets, adjust=lambda batch, step: replace(batch, window=stream.ramps(step)[2]), tags=source_tags(settings)
    )
    tokens = sum(int(documents.lengths.sum()) for documents in train.values())
    return make_job(
        settings,
        schedule.steps,
        LAPTOP_RATES if laptop else RATES,
        model=model,
        objective=MaskedObjective(masker.mask_id),
        stream=stream,
        evaluations=[evaluation] if sets else [],
        evaluate_first=True,
        weights={n: read for n, read in start.weights.items() if n != "classifier.weight"} if start else {},
        tokenizer=tokenizer,
        inference_defaults={"seq_len": seq_len},
        fingerprints=fingerprints(settings, sources, evaluated, tokenizer),
        facts={"tokens": tokens, "tokenizer": tokenizer and tokenizer.name, **schedule.facts},
        setup_seconds=seconds,
        epilogue=(lambda loaded: _beside_frequencies(loaded, parts, sets, masker)) if sets else None,
    )


def read_documents(source: Source, model: Encoder, tokenizer: Tokenizer | None, options: ReadOptions) -> Documents:
    cls_id = model.config.cls_token_id
    if shards := shard_files(source):
        return Documents.join([read_shard(path, cls_id, model.vocab_size) for path in shards])
    either = replace(options, kinds=("labelled", "text", "ids"), labels_optional=True)
    if "text_pair" in next(read_records(source.files, either)).fields:
        return read_examples(source, tokenizer, cls_id, model.vocab_size, either, sys.maxsize)[0].documents
    parts = []
    for tokens in open_source(source, tokenizer, options):
        tokens.check_vocabulary(model.vocab_size)
        ends = np.union1d(tokens.ends_within(0, len(tokens.ids)), [0, len(tokens.ids)])
        parts.append(Documents.within(tokens.ids, ends[:-1], ends[1:]))
    return Documents.join(parts)


def masked_rows(documents: Documents, seq_len: int, masker: Masker) -> Rows:
    return MaskedRows(DocumentRows(documents, seq_len), masker)


def _ids_in(sources: Sequence[Source], options: ReadOptions) -> int:
    """How large a vocabulary the data needs, where there is no tokenizer to say."""
    largest = [int(map_shard(path).max()) for source in sources for path in shard_files(source)]
    largest += [part.largest[0] for s in sources if not shard_files(s) for part in open_source(s, None, options)]
    return max(largest, default=-1) + 1


def _hold_out(documents: Documents, share: float, seq_len: int, source: Source) -> tuple[Documents, Documents]:
    """Evenly spaced, as files often come sorted. A text is held out whole, unless it is a large part of the data."""
    total = int(documents.lengths.sum())
    share = min(share, MAX_HELD_OUT / total)
    if documents.lengths.max() > share * total / 4:
        documents = documents.cut(seq_len)
    held = spread(len(documents), max(share, 1 / len(documents)))
    if held.all():
        raise InputError(
            f"{source.files[0]}: too little text. Nothing is left of its {total} tokens once a part is held out. "
            "Add text, or give --holdout 0."
        )
    return documents[~held], documents[held]


def _beside_frequencies(
    loaded: Any, parts: Mapping[str, Rows], sets: Mapping[str, Rows], masker: Masker
) -> dict[str, Any]:
    """The loss at MASK of a model that knows only how often each token occurs: the figure to beat."""

    def sample(rows: Rows) -> Any:
        rows = SubsampledRows(rows, max(1, COUNTED_TOKENS // loaded.inference_defaults["seq_len"]))
        return rows.take(np.arange(len(rows)))

    train, held_out = sample(ConcatRows(list(parts.values()))), sample(ConcatRows(list(sets.values())))
    counts = np.bincount(train.tokens[train.real], minlength=loaded.model.vocab_size) + 0.5
    targets = held_out.targets[(held_out.tokens == masker.mask_id) & (held_out.weights > 0)].numpy()
    if not len(targets):
        return {}
    loss = float(np.log(counts[masker.ordinary].sum() / counts[targets]).mean())
    return {"frequency_loss": loss, "lines": [f"At MASK, token frequencies alone give a loss of {loss:.4f}."]}
