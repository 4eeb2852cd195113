"""`classifier`: an encoder or a decoder, treadle's own or a Hugging Face one, fine-tuned on labelled texts or pairs."""

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.read.records import ReadOptions
from treadle.data.tokens.choose import ChosenTokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import RandomRows
from treadle.errors import SettingsError, suggestion
from treadle.inference.opening import ready_to_tune
from treadle.job import Job
from treadle.models.encoder.model import Encoder
from treadle.models.folder import ModelFiles
from treadle.models.hf.encoder import HFEncoder
from treadle.recipes.encoder.classifier.decoder import decoder_rates, decoder_tokenizer, refuse_misfits
from treadle.recipes.encoder.classifier.labels import choose_labels
from treadle.recipes.encoder.classifier.objective import ClassObjective
from treadle.recipes.encoder.classifier.settings import ClassifierSettings
from treadle.recipes.encoder.holdout import ClassHoldout
from treadle.recipes.encoder.labelled import LabelledExamples, numbered, read_labelled
from treadle.recipes.encoder.masking import TokenDropout
from treadle.recipes.encoder.special_tokens import truncation_side
from treadle.recipes.encoder.training import (
    encoder_fingerprints,
    order_rows,
    training_rows,
    unless_given,
    with_momentum_warmup,
)
from treadle.recipes.encoder.vocabulary import encoder_tokenizer, make_masker, planned_ids, with_vocabulary
from treadle.recipes.shared.init_model import ENLARGE, check_fits, open_init
from treadle.recipes.shared.job import make_job, round_up
from treadle.recipes.shared.length_limits import check_few_too_long
from treadle.recipes.shared.mixing import has_length
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, find_data, hold_out, make_evaluations
from treadle.settings.run import shaped
from treadle.settings.values import Amount, changed, convert

FIXED_MUON_RATES = {"lr": 3e-4, "embed_lr": 1e-4, "adam_lr": 3e-4, "head_lr": 0.02}
USUAL_SEQ_LEN = 256
LONGEST_DEFAULT_SEQ_LEN = 8192
"""For an encoder whose context has no limit, or a higher one."""
FEW_EXAMPLES = 2000
"""With fewer, twice as much is held out, and a step takes half as many."""
MOST_EVALUATIONS = 10


def build(settings: ClassifierSettings) -> Job:
    settings.check_adapter()
    init = open_init(settings)
    decoder = init if init is not None and init.model.causal else None
    causal = decoder is not None
    refuse_misfits(settings, causal)
    sources = find_data(settings)
    options = ReadOptions.of(settings, "labelled")
    if decoder is not None:
        tokenizer, learning_seconds = ChosenTokenizer(decoder_tokenizer(settings, decoder))
    else:
        tokenizer, learning_seconds = encoder_tokenizer(settings, init, sources, options)
    base = _base_model(settings, init, tokenizer)
    native = isinstance(base, Encoder)
    pretrained = init is not None and bool(init.weights)
    if init is None:
        settings = replace(settings, model=base.config)

    if isinstance(base, HFEncoder) and not base.blind_to_padding and settings.layout.shard > 1:
        raise SettingsError(
            f"A {base.config.model_type} may read its padding, so each length of text runs apart, which "
            "--layout.shard cannot do. Leave it out; --ranks works."
        )
    if tokenizer is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.config = tokenizer.config | {"truncation_side": settings.cut_side or truncation_side(tokenizer)}
    settings = changed(settings, {"cut_side": truncation_side(tokenizer) if tokenizer else "right"})

    context = min(base.context_length or sys.maxsize, LONGEST_DEFAULT_SEQ_LEN)
    limit = settings.seq_len or context
    examples = sources.map(lambda source: read_labelled(source, base, tokenizer, options, limit))
    cut_count = _count_cut(examples, limit, is_default=settings.seq_len is None)
    training_parts = [part for parts in examples.train.values() for part in parts]
    labels = choose_labels(training_parts, getattr(base, "labels", ()), settings)
    data = examples.map(lambda parts: numbered(parts, labels))
    if data.train:
        settings = _sized(settings, data, native)
    data = hold_out(data, settings, ClassHoldout())
    class_sizes = np.zeros(len(labels))
    for documents in data.train.values():
        class_sizes += np.bincount(documents.label_numbers(), minlength=len(labels))
    example_count = int(class_sizes.sum())

    settings = _with_defaults(settings, native, pretrained, example_count)
    seq_len = shaped(settings).seq_len
    longest_text = min(seq_len, base.context_length or seq_len)
    train = training_rows(settings, data.train, seq_len, settings.row_examples or 0, causal)
    plan, row_limit = order_rows(settings, train or {"random": RandomRows(base.vocab_size, longest_text, len(labels))})
    held_out = {name: DocumentRows(documents, seq_len, causal=causal) for name, documents in data.held_out.items()}
    if settings.eval_every is None:
        eval_every = max(plan.stream.steps_for(epochs=1), math.ceil(plan.steps / MOST_EVALUATIONS))
        settings = replace(settings, eval_every=eval_every)

    if decoder is not None:
        decoder = ready_to_tune(settings, decoder, {}, labels=labels)
        model: Any = decoder.model
        weights = decoder.weights
        rates = decoder_rates(model, with_adapter=settings.adapter.rank is not None)
    else:
        model, weights = base.for_labels(labels, settings.dropout, init.weights if init else {})
        rates = _rates(settings, model.config.hidden_size, pretrained)
    masker = make_masker(model, tokenizer)
    fingerprints = encoder_fingerprints(settings, sources, tokenizer)
    # In use, a text is cut as it was in training. If none was, only the model's context limits it.
    limit_in_use = longest_text if cut_count else max(longest_text, context)
    if tokenizer is not None and isinstance(model, HFEncoder):
        if settings.token_types == "tokenizer":
            model.use_tokenizer(tokenizer)
        tokenizer = model.described(tokenizer, limit_in_use)
    return make_job(
        with_momentum_warmup(settings, plan.steps),
        steps=plan.steps,
        rates=rates,
        model=model,
        weights=weights,
        objective=ClassObjective(labels, _class_weights(settings, labels, class_sizes), settings.label_smoothing),
        stream=TokenDropout(plan.stream, row_limit, masker, settings.token_dropout or 0.0, settings.order_seed),
        evaluations=make_evaluations(settings, held_out),
        evaluate_first=True,
        tokenizer=tokenizer,
        inference_defaults={"seq_len": limit_in_use},
        fingerprints=fingerprints,
        facts={"examples": example_count, "labels": len(labels), "cut": cut_count, **plan.facts},
        setup_seconds=learning_seconds,
    )


def _base_model(settings: ClassifierSettings, init: ModelFiles | None, tokenizer: Tokenizer | None) -> Any:
    """Without this run's labels. Every kind of encoder has `config`, `labels` and `for_labels`."""
    ids = 0 if settings.has_data else planned_ids(settings)
    if init is None:
        return Encoder(with_vocabulary(settings.model, tokenizer, ids))
    if isinstance(init.model, Encoder):
        return Encoder(with_vocabulary(init.model.config, tokenizer, ids), labels=init.model.labels)
    check_fits(tokenizer, init.model.vocab_size, ENLARGE, spare_tokens=True)
    return init.model


def _count_cut(examples: Split[list[LabelledExamples]], limit: int, is_default: bool) -> int:
    """How many texts were truncated. Under a limit that the user did not give, too many are refused."""
    count = 0
    for name, parts in (*examples.train.items(), *examples.held_out.items()):
        was_cut = np.concatenate([part.was_cut for part in parts])
        count += int(was_cut.sum())
        if is_default:
            remedy = f"Give --seq-len {limit} to cut them, or start from an encoder with a longer context."
            check_few_too_long(name, int(was_cut.sum()), len(was_cut), limit, remedy)
    return count


def _sized(settings: ClassifierSettings, data: Split[Extents], native: bool) -> ClassifierSettings:
    """With a row that holds the longest text, and a batch and a held-out share that suit the amount of data."""
    seq_len = settings.seq_len
    if seq_len is None:
        longest = max(int(part.lengths.max()) for part in data.parts())
        seq_len = round_up(longest, USUAL_SEQ_LEN)
    lengths = np.concatenate([part.lengths for part in data.train.values()])
    examples_per_step = 64 if native else 32  # a step of treadle's own encoder must repay Muon's iteration
    if len(lengths) < FEW_EXAMPLES:
        examples_per_step //= 2
        settings = unless_given(settings, {"holdout": 2 * ClassifierSettings.holdout})
    rows = round(examples_per_step * lengths.mean() / seq_len)
    row_examples = settings.row_examples
    if row_examples is None:
        # A few long texts make every row long. Full rows would then leave the run too few steps.
        is_stretched = rows == 0 and settings.seq_len is None and seq_len > USUAL_SEQ_LEN
        row_examples = examples_per_step if is_stretched else 0
    batch_rows = settings.batch_rows or max(1, rows)
    return replace(settings, seq_len=seq_len, batch_rows=batch_rows, row_examples=row_examples)


def _with_defaults(settings: ClassifierSettings, native: bool, pretrained: bool, examples: int) -> ClassifierSettings:
    """`native` is true of treadle's own encoder, and `examples` is how many are trained on."""
    if not native:
        settings = unless_given(settings, {"optim.name": "adamw", "optim.beta1": 0.9, "optim.beta2": 0.99})
    if settings.optim.name == "muon" and settings.muon_weight_decay:
        settings = unless_given(settings, {"optim.weight_decay": settings.muon_weight_decay})

    missing: dict[str, Any] = {}
    if not has_length(settings) and examples:
        # Ten times the data needs about a third of the passes. A model that knows less needs more of them.
        at_ten_thousand = 3 if pretrained and not native else 10
        epochs = round(at_ten_thousand * math.sqrt(10_000 / examples))
        missing["epochs"] = min(30, max(1, epochs))
    elif not has_length(settings):
        missing["steps"] = 2000
    if settings.seq_len is None:
        missing["seq_len"] = USUAL_SEQ_LEN
    if settings.batch_rows is None:
        missing["batch_rows"] = 2
    if settings.token_dropout is None:
        missing["token_dropout"] = 0.2 if native else 0.0
    return changed(settings, missing)


def _rates(settings: ClassifierSettings, width: int, pretrained: bool) -> Rates:
    """Wider models take smaller steps."""
    if pretrained:
        adam = min(3e-4, 4e-5 * (768 / width) ** 2)
        adam_head = 25 * adam  # the head alone is new
        muon = 0.002 * (128 / width) ** 1.5
    else:
        adam = 0.1 / width
        adam_head = adam
        muon = 0.007 * (128 / width) ** 1.5
    muon_rates = {"lr": muon, "embed_lr": muon, "adam_lr": muon, "head_lr": 0.007}
    if settings.lr_defaults == "fixed":
        muon_rates = FIXED_MUON_RATES
    return {"adamw": {"lr": adam, "head_lr": adam_head}, "muon": muon_rates}


def _class_weights(settings: ClassifierSettings, labels: Sequence[str], class_sizes: np.ndarray) -> list[float]:
    if settings.class_weights == ("balanced",):
        mean_size = max(1, class_sizes.sum()) / len(labels)
        return (mean_size / np.maximum(class_sizes, 1)).tolist()
    weights = dict.fromkeys(labels, 1.0)
    if not class_sizes.any():  # a plan without data does not know the labels
        return list(weights.values())
    for word in settings.class_weights:
        name, _, value = word.rpartition("=")
        if name not in weights:
            advice = suggestion(name, labels) if name else "Give LABEL=WEIGHT pairs, or the one word balanced."
            raise SettingsError(f"--class-weights {word} names no label of the data. {advice}")
        weights[name] = convert(value, Amount, f"The weight of {name!r}")
    if not any(weights.values()):
        raise SettingsError("--class-weights are all 0, so nothing would be learned. Raise one.")
    return list(weights.values())
