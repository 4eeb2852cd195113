"""What the recipes that predict the next token of plain text share: the corpus, its tokenizer and its rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source, total_bytes
from treadle.data.stream import ConcatRows, Rows, SubsampledRows
from treadle.data.tokens.choose import TokenizerRules, is_learned, prepared_with, resolve_tokenizer
from treadle.data.tokens.store import Tokens, open_source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import RandomRows, Span, Windows, check_length, eval_windows
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.base import LoadedModel
from treadle.job import Evaluation, Job
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.objectives.tokens import TokenObjective
from treadle.recipes.pretrain.holdout import TextHoldout
from treadle.recipes.pretrain.settings import TextSettings
from treadle.recipes.shared.init_model import check_fits
from treadle.recipes.shared.job import make_fingerprints, make_job, round_up
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, find_data, hold_out, holdout_share, make_evaluations
from treadle.recipes.shared.tuning import balance_experts
from treadle.settings.fork import Fork
from treadle.settings.run import shaped

VOCABULARY_MULTIPLE = 128
LARGEST_BYTE_VOCABULARY = 384
"""A model with no more ids than this reads bare bytes by default."""


@dataclass(frozen=True)
class Corpus:
    """Empty if the settings name no data."""

    tokenizer: Tokenizer | None = None
    data: Split[list[Span]] = field(default_factory=Split)
    learning_seconds: float = 0.0
    tokenizer_is_assumed: bool = False
    """It only goes with the model. The run does not depend on it, and resumes with it or without."""

    @property
    def spans(self) -> list[Span]:
        return [span for spans in self.data.parts() for span in spans]

    @property
    def tokens(self) -> int:
        """Those that are trained on."""
        return sum(len(span) for spans in self.data.train.values() for span in spans)

    def largest_id(self) -> int:
        if any(span.tokens.unscanned is not None for span in self.spans):
            notice(
                "No tokenizer gives the size of the vocabulary, so the token files in the bucket are read whole, once, "
                "for their largest id. To avoid that, name their tokenizer with --tokenizer."
            )
        return max(span.tokens.largest_id() for span in self.spans)

    def vocab_size(self, settings: TextSettings, configured: int | None, without_data: int = 50304) -> int:
        """The user's choice; else what the tokenizer needs; else the settings' default; else what the ids need."""
        if configured is not None and ("model.vocab_size" in settings.given or self.tokenizer is None):
            return configured
        fork = Fork.of(settings)
        if fork is not None and fork.vocab_size is not None:  # other data may hold other ids
            return fork.vocab_size
        if self.tokenizer is not None:
            needed = self.tokenizer.size
        elif self.spans:
            needed = self.largest_id() + 1
        else:
            return without_data
        # The default stays if it is the default tokenizer's size with some padding.
        if configured is not None and settings.tokenizer is None and configured // 2 < needed <= configured:
            return configured
        return round_up(needed, VOCABULARY_MULTIPLE)


def load_corpus(
    settings: TextSettings,
    init: ModelFiles | None,
    tokenizer_for_size: Callable[[int], str],
    vocab_size: int | None = None,
) -> Corpus:
    """`tokenizer_for_size` names the default tokenizer for so many bytes. `vocab_size` is the model's, if fixed."""
    inherited = init.tokenizer if init else None
    if not settings.has_data:
        return Corpus(inherited)
    sources = find_data(settings)
    training_sources = list(sources.train.values())
    options = ReadOptions.of(settings, "text", "ids", pieces=True)
    rules = TokenizerRules(
        default=functools.partial(_default_tokenizer, tokenizer_for_size, init),
        named_by_data=functools.partial(prepared_with, training_sources),
        vocab_size=init.model.vocab_size if init else vocab_size,
        holdout=holdout_share(settings),
    )
    tokenizer, seconds = resolve_tokenizer(settings.tokenizer, inherited, training_sources, options, rules)

    def read(source: Source) -> list[Span]:
        parts = open_source(source, tokenizer, options, by_ranges=True)
        return [Span.whole(_with_eos(part, settings)) for part in parts]

    whole = Corpus(tokenizer, sources.map(read), seconds)
    rule = TextHoldout(tokenizer.byte_lengths if tokenizer else None, whole.spans)
    return replace(whole, data=hold_out(whole.data, settings, rule))


def _default_tokenizer(for_size: Callable[[int], str], init: ModelFiles | None, files: Sequence[str]) -> str | None:
    name = for_size(total_bytes(files))
    if init is None or not is_learned(name):
        return name
    if init.weights:
        return None  # they were trained on other ids
    size = min(int(name.removeprefix("bpe:")), init.model.vocab_size)
    return f"bpe:{size}" if size > 256 else "bytes"


def _with_eos(tokens: Tokens, settings: TextSettings) -> Tokens:
    if settings.eos_id is not None:
        return replace(tokens, eos_id=settings.eos_id)
    has_no_ends = tokens.ends is None and tokens.eos_id is None
    if settings.isolate_documents and has_no_ends and "eos_id" not in settings.given:
        raise InputError(
            f"{tokens.place} does not say where documents end, so they cannot be isolated. Give the id that ends one "
            "with --eos-id, or let attention cross their ends with --no-isolate-documents."
        )
    return tokens


def text_job(
    settings: TextSettings,
    corpus: Corpus,
    model: Model,
    init: ModelFiles | None,
    rates: Rates,
    *,
    z_weight: float = 0.0,
    penalty_weight: float = 0.0,
    self_contained: bool = False,
    limit_length: bool = True,
) -> Job:
    """The job of a model that predicts the next token of this corpus.

    The caller has set `seq_len`, `batch_rows` and the length of the run. `self_contained` is as for Windows, and
    `limit_length` as for `make_stream`.
    """
    seq_len = shaped(settings).seq_len
    isolate = settings.isolate_documents
    tokenizer = corpus.tokenizer
    check_length(seq_len, model.context_length)
    if not model.causal:
        raise SettingsError(f"{settings.init} is an encoder. Train it with the encoder or classifier recipe.")
    if model.task != "decoder":
        raise SettingsError(f"{settings.init} has a {model.task} head. Give the decoder that it was trained from.")
    check_fits(tokenizer, model.vocab_size, spare_tokens=init is not None)
    _refuse_unused(settings, corpus)
    for span in corpus.spans:
        span.tokens.check_vocabulary(model.vocab_size)

    train = {name: _windows(spans, seq_len, isolate, self_contained) for name, spans in corpus.data.train.items()}
    plan = make_stream(settings, train or {"random": RandomRows(model.vocab_size, seq_len)}, limit_length=limit_length)
    held_out = {name: eval_windows(spans, seq_len, isolate) for name, spans in corpus.data.held_out.items()}
    evaluations = make_evaluations(settings, held_out)
    if settings.eval_train and held_out:
        count = settings.eval_rows or sum(map(len, held_out.values()))
        sample = SubsampledRows(ConcatRows(list(train.values())), count)
        evaluations.append(Evaluation({"all": sample}, "eval/train"))

    byte_lengths = tokenizer.byte_lengths if tokenizer else None
    balance_weight = balance_experts(model, settings.balance_weight, pretraining=True)
    settings = replace(settings, balance_weight=balance_weight)
    if balance_weight:
        objective = TokenObjective(byte_lengths, z_weight, balance_weight, "balance_loss")
    else:
        objective = TokenObjective(byte_lengths, z_weight, penalty_weight)

    if tokenizer is not None and is_learned(tokenizer.name):
        # The default depends on the vocabulary's size, which has just been fitted to what was learned.
        settings = replace(settings, tokenizer=tokenizer.name)
    epilogue = None
    if settings.sample_tokens and tokenizer:
        epilogue = functools.partial(_sample, settings)
    return make_job(
        settings,
        steps=plan.steps,
        rates=rates,
        model=model,
        weights=init.weights if init else {},
        objective=objective,
        stream=plan.stream,
        evaluations=evaluations,
        tokenizer=tokenizer,
        inference_defaults={"seq_len": seq_len, "isolate_documents": isolate, "eos_id": settings.eos_id},
        fingerprints=_fingerprints(corpus),
        facts={"tokens": corpus.tokens, "tokenizer": tokenizer.name if tokenizer else None, **plan.facts},
        setup_seconds=corpus.learning_seconds,
        epilogue=epilogue,
    )


def _windows(spans: Sequence[Span], seq_len: int, isolate: bool, self_contained: bool) -> Rows:
    parts = [Windows(span, seq_len, isolate=isolate, self_contained=self_contained) for span in spans]
    rows = ConcatRows(parts)
    if not len(rows):
        raise InputError(
            f"{spans[0].tokens.place}: too little text. {sum(map(len, spans))} tokens are left to train on, and "
            f"one sequence needs {seq_len + parts[0].overlap}. Add text, or lower --seq-len."
        )
    return rows


def _refuse_unused(settings: TextSettings, corpus: Corpus) -> None:
    if not corpus.data.train:
        return
    has_flat_files = any(span.tokens.ends is None for span in corpus.spans)
    if settings.eos_id is not None and not (settings.isolate_documents and has_flat_files):
        raise SettingsError("--eos-id would have no effect: it is for --isolate-documents on flat token files.")
    on_by_default = type(settings)().eval_train
    if settings.eval_train and not on_by_default and not corpus.data.held_out:
        raise SettingsError("--eval-train would have no effect: --holdout 0 turns evaluation off. Leave one out.")


def _fingerprints(corpus: Corpus) -> dict[str, str]:
    train = []
    for spans in corpus.data.train.values():
        train.append([(span.tokens.content, span.stop) for span in spans])
    # Of the text, not of its tokens, so that runs with different tokenizers can be told to be comparable.
    held_out = []
    for spans in corpus.data.held_out.values():
        held_out.append([span.tokens.content for span in spans])
    tokenizer = None if corpus.tokenizer_is_assumed else corpus.tokenizer
    return make_fingerprints(data=(train,), eval_data=(held_out,), tokenizer=tokenizer)


def _sample(settings: TextSettings, loaded: LoadedModel) -> dict[str, Any]:
    prompt = "The"
    return {"samples": [prompt + loaded.generate(prompt, max_tokens=settings.sample_tokens, seed=settings.seed)]}
