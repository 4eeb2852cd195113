"""`encoder`: masked-token pretraining on .bin files, text, tables or FASTA."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.batch import Batch
from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.read.records import READER_VERSION, ReadOptions, read_records
from treadle.data.read.sources import Source, cache_key
from treadle.data.stream import ConcatRows, Rows, SubsampledRows
from treadle.data.tokens.store import open_source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import RandomRows
from treadle.errors import InputError, SettingsError
from treadle.inference.base import LoadedModel
from treadle.job import Job
from treadle.models.encoder.model import Encoder
from treadle.recipes.encoder.bin_files import bin_files_of, check_tokenizer, open_bin, read_bin
from treadle.recipes.encoder.holdout import DocumentHoldout
from treadle.recipes.encoder.labelled import read_examples
from treadle.recipes.encoder.masking import MaskedRows, MaskedStream, Masker
from treadle.recipes.encoder.objective import MaskedObjective
from treadle.recipes.encoder.settings import EncoderSettings
from treadle.recipes.encoder.training import encoder_fingerprints, order_rows, training_rows, with_momentum_warmup
from treadle.recipes.encoder.vocabulary import encoder_tokenizer, make_masker, planned_ids, with_vocabulary
from treadle.recipes.shared.init_model import open_init
from treadle.recipes.shared.job import make_job
from treadle.recipes.shared.mixing import has_length
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, find_data, hold_out, make_evaluations
from treadle.settings.run import shaped
from treadle.storage.cache import cached_array
from treadle.storage.fingerprints import digest

RATES: dict[str, Rates] = {
    "large-model": {"muon": {"lr": 0.003, "embed_lr": 0.006, "adam_lr": 0.003}},
    "small-model": {"muon": {"lr": 0.008, "embed_lr": 0.01, "adam_lr": 0.01}, "adamw": {"lr": 0.002}},
}
"""By --lr-defaults."""
DEFAULT_TOKENS = 4_000_000
DEFAULT_EPOCHS = 24
"""A run whose settings give no length ends at whichever of the two comes first."""
COUNTED_TOKENS = 2**20


def build(settings: EncoderSettings) -> Job:
    settings.check()
    seq_len = shaped(settings).seq_len
    init = open_init(settings)
    config = settings.model
    weights = {}
    if init is not None:
        if not isinstance(init.model, Encoder):
            raise SettingsError(
                f"{settings.init} is not one of treadle's own encoders, so it cannot be pretrained further. "
                "A Hugging Face encoder is fine-tuned with `treadle train classifier --init`."
            )
        config = init.model.config
        weights = {name: read for name, read in init.weights.items() if name != "classifier.weight"}

    sources = find_data(settings)
    options = ReadOptions.of(settings, "text", "ids", pieces=True)
    tokenizer, learning_seconds = encoder_tokenizer(settings, init, sources, options)
    ids = 0
    if tokenizer is None and config.vocab_size is None:
        ids = _ids_in(sources, options) or planned_ids(settings)
    model = Encoder(with_vocabulary(config, tokenizer, ids), int(settings.window.end))
    if init is None:
        settings = replace(settings, model=model.config)
    masker = make_masker(model, tokenizer)

    def read(source: Source) -> Extents:
        documents = read_documents(source, model, tokenizer, options)
        vocabulary = tokenizer.fingerprint if tokenizer else None
        # One file may hold several splits, so the files alone do not tell which documents these are.
        records = (cache_key(source.files), options.for_source(source), READER_VERSION)
        key = digest(records, vocabulary, model.config.cls_token_id)
        keys = cached_array("documents", key, int(documents.lengths.sum()), documents.content_keys)
        return replace(documents, keys=keys)

    data = hold_out(sources.map(read), settings, DocumentHoldout(seq_len))
    train = training_rows(settings, data.train, seq_len) or {"random": RandomRows(model.vocab_size, seq_len)}
    held_out = {name: masked_rows(documents, seq_len, masker) for name, documents in data.held_out.items()}

    if not has_length(settings):
        row_count = sum(map(len, train.values()))
        settings = replace(settings, epochs=min(DEFAULT_EPOCHS, DEFAULT_TOKENS / seq_len / row_count))
    plan, row_limit = order_rows(settings, train)
    stream = MaskedStream(plan.stream, row_limit, masker, settings, plan.steps)

    def at_current_window(batch: Batch, steps_done: int) -> Batch:
        return replace(batch, window=stream.ramps(steps_done).window)

    evaluations = make_evaluations(settings, held_out, adjust=at_current_window)
    epilogue = None
    if evaluations:
        epilogue = functools.partial(_frequency_loss, train, evaluations[0].sets, masker)
    tokens = sum(int(documents.lengths.sum()) for documents in data.train.values())
    return make_job(
        with_momentum_warmup(settings, plan.steps),
        steps=plan.steps,
        rates=RATES[settings.lr_defaults],
        model=model,
        weights=weights,
        objective=MaskedObjective(masker.mask_id),
        stream=stream,
        evaluations=evaluations,
        evaluate_first=True,
        tokenizer=tokenizer,
        inference_defaults={"seq_len": seq_len},
        fingerprints=encoder_fingerprints(settings, sources, tokenizer),
        facts={"tokens": tokens, "tokenizer": tokenizer.name if tokenizer else None, **plan.facts},
        setup_seconds=learning_seconds,
        epilogue=epilogue,
    )


def read_documents(source: Source, model: Encoder, tokenizer: Tokenizer | None, options: ReadOptions) -> Extents:
    cls_id = model.config.cls_token_id
    bin_files = bin_files_of(source)
    if bin_files:
        check_tokenizer(bin_files, tokenizer)
        return Extents.join([read_bin(path, cls_id, model.vocab_size) for path in bin_files])

    any_kind = replace(options, kinds=("labelled", "text", "ids"), labels_optional=True, pieces=True)
    first_record = next(read_records(source.files, any_kind.for_source(source)))
    if "text_pair" in first_record.fields:  # read as text, a record would lose its second half
        (examples,) = read_examples(source, tokenizer, cls_id, model.vocab_size, any_kind, sys.maxsize)
        return examples.documents

    parts = []
    for tokens in open_source(source, tokenizer, options):
        tokens.check_vocabulary(model.vocab_size)
        if "trained" in tokens.columns:
            raise InputError(
                f"{tokens.place} has labels or a loss mask, and an encoder chooses the tokens to mask by itself. "
                "To do without such a field, give --columns ignore=NAME."
            )
        documents = tokens.documents()
        parts.append(documents[documents.lengths > 0])
    return Extents.join(parts)


def masked_rows(documents: Extents, seq_len: int, masker: Masker) -> Rows:
    return MaskedRows(DocumentRows(documents, seq_len), masker)


def _ids_in(sources: Split[Source], options: ReadOptions) -> int:
    """How large a vocabulary the training data needs, where there is no tokenizer to say."""
    largest = []
    for source in sources.train.values():
        bin_files = bin_files_of(source)
        if bin_files:
            largest += [int(open_bin(path)[:].max()) for path in bin_files]
        else:
            largest += [part.largest[0] for part in open_source(source, None, options)]
    return max(largest, default=-1) + 1


def _frequency_loss(
    train: Mapping[str, Rows], held_out: Mapping[str, Rows], masker: Masker, loaded: LoadedModel
) -> dict[str, Any]:
    """The loss at MASK of a model that knows only how often each token occurs: the figure to beat."""

    def sample(parts: Mapping[str, Rows]) -> Batch:
        count = max(1, COUNTED_TOKENS // loaded.inference_defaults["seq_len"])
        rows = SubsampledRows(ConcatRows(list(parts.values())), count)
        return rows.take(np.arange(len(rows)))

    seen = sample(train)
    counts = np.bincount(seen.tokens[seen.real], minlength=loaded.model.vocab_size) + 0.5  # none is impossible
    masked = sample(held_out)
    targets = masked.targets[(masked.tokens == masker.mask_id) & (masked.weights > 0)].numpy()
    if not len(targets):
        return {}
    loss = float(np.log(counts[masker.ordinary].sum() / counts[targets]).mean())
    return {"frequency_loss": loss, "lines": [f"At MASK, token frequencies alone give a loss of {loss:.4f}."]}
