"""What the recipes that predict the next token of plain text share: the corpus, its tokenizer and its rows."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import Source, local_copy, total_bytes
from treadle.data.stream import ConcatRows, Rows, SubsampledRows
from treadle.data.tokens.choose import choose_tokenizer
from treadle.data.tokens.store import Tokens, open_source, prepared_folders, record_files
from treadle.data.tokens.token_files import is_token_file, open_token_file
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import EvalWindows, RandomRows, Span, Windows, hold_out
from treadle.errors import InputError, SettingsError, notice
from treadle.job import Evaluation, Job
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.objectives.tokens import TokenObjective
from treadle.recipes.common import check_fits, check_length, make_job
from treadle.recipes.mixing import evaluation_sources, make_stream, source_tags, training_sources
from treadle.recipes.pretrain.settings import TextSettings
from treadle.storage.cache import digest

VOCABULARY_MULTIPLE = 128
_TIKTOKEN_NAMES = {"r50k_base": "openai-community/gpt2", "gpt2": "openai-community/gpt2"}


@dataclass(frozen=True)
class Corpus:
    """Empty if the settings name no data."""

    tokenizer: Tokenizer | None = None
    train: dict[str, list[Span]] = field(default_factory=dict)
    held_out: dict[str, list[Span]] = field(default_factory=dict)
    learning_seconds: float = 0.0

    @property
    def spans(self) -> list[Span]:
        return [span for part in (self.train, self.held_out) for spans in part.values() for span in spans]

    @property
    def tokens(self) -> int:
        return sum(len(span) for spans in self.train.values() for span in spans)

    def vocab_size(self, settings: TextSettings, preset: int | None, otherwise: int = 50304) -> int:
        """The user's choice; else what the tokenizer needs; else the preset's; else what the ids need."""
        if preset is not None and ("model.vocab_size" in settings.given or self.tokenizer is None):
            return preset
        needed = (
            self.tokenizer.size if self.tokenizer else max((s.tokens.largest[0] + 1 for s in self.spans), default=0)
        )
        if preset is not None and needed <= preset and settings.tokenizer is None and needed > preset // 2:
            return preset
        return -(-needed // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE or otherwise


def load_corpus(
    settings: TextSettings, start: ModelFiles | None, own_tokenizer: Callable[[int], str], vocab_size: int | None = None
) -> Corpus:
    """`own_tokenizer` names the recipe's for data of so many bytes. `vocab_size` is the model's, if that is fixed."""
    if not settings.has_data:
        return Corpus(start.tokenizer if start else None)
    sources, options = training_sources(settings), ReadOptions.of(settings, "text", "ids", pieces=True)
    evaluated, share = evaluation_sources(settings), 0.0 if settings.eval_data else settings.holdout
    vocab_size = start.model.vocab_size if start else vocab_size
    name, seconds = settings.tokenizer, 0.0
    tokenizer = start.tokenizer if start and name is None else None
    if tokenizer is None and (name := name or _default_tokenizer(sources, options, own_tokenizer, start)):
        started, learns = time.perf_counter(), name.startswith("bpe:")
        texts = _texts(sources, options) if learns else []
        if learns and not texts:
            raise SettingsError(f"--tokenizer {name} is learned from text, and the data holds only ids. Leave it out.")
        tokenizer = (
            choose_tokenizer(name, texts, options, holdout=share) if learns else Tokenizer.named(name, vocab_size)
        )
        seconds = (time.perf_counter() - started) * learns

    def spans(source: Source) -> list[Span]:
        return [Span.whole(_with_eos(part, settings)) for part in open_source(source, tokenizer, options)]

    train, held_out = ({source.name: spans(source) for source in group} for group in (sources, evaluated))
    for source_name, parts in train.items() if share else ():
        parts[-1], end = hold_out(parts[-1].tokens, share, tokenizer.byte_lengths if tokenizer else None)
        held_out[source_name] = [end]
    return Corpus(tokenizer, train, held_out, seconds)


def _texts(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """The sources that hold text, without their files of ids."""
    found = [replace(source, files=tuple(record_files(source))) for source in sources]
    return [s for s in found if s.files and next(read_records(s.files, options)).kind == "text"]


def _default_tokenizer(
    sources: Sequence[Source], options: ReadOptions, own: Callable[[int], str], start: ModelFiles | None
) -> str | None:
    """Data that is already tokenized has only the tokenizer that it names."""
    for source in sources:
        for folder in prepared_folders(source):
            if (folder / "tokenizer.json").exists():
                return str(folder)
        if is_token_file(source.files[0]):
            name = open_token_file(str(local_copy(source.files[0]))).tokenizer
            if name and not name.startswith("bpe:"):
                return _TIKTOKEN_NAMES.get(name, name)
    texts = [file for source in _texts(sources, options) for file in source.files]
    if not texts:
        return None
    name = own(total_bytes(texts))
    if start and name.startswith("bpe:"):
        if start.weights:
            raise SettingsError("The model of --init has no tokenizer, and the data is text. Name it with --tokenizer.")
        size = min(int(name.removeprefix("bpe:")), start.model.vocab_size)
        return f"bpe:{size}" if size > 256 else "bytes"
    return name


def _with_eos(tokens: Tokens, settings: TextSettings) -> Tokens:
    if settings.eos_id is not None:
        return replace(tokens, eos_id=settings.eos_id)
    if settings.isolate_documents and tokens.ends is None and tokens.eos_id is None:
        notice(f"Warning: {tokens.place} does not say where documents end, so none is isolated. Give --eos-id.")
    return tokens


def text_job(
    settings: TextSettings,
    corpus: Corpus,
    model: Model,
    start: ModelFiles | None,
    rates: Mapping[str, Mapping[str, float]],
    *,
    z_weight: float = 0.0,
    penalty_weight: float = 0.0,
    self_contained: bool = False,
) -> Job:
    """`seq_len`, `batch_rows` and the length of the run are set."""
    seq_len, isolate, tokenizer = settings.seq_len, settings.isolate_documents, corpus.tokenizer
    assert seq_len is not None
    check_length(model, seq_len)
    if not model.causal:
        raise SettingsError(f"{settings.init} is an encoder. Train it with the encoder or classifier recipe.")
    check_fits(tokenizer, model.vocab_size)
    _refuse_unused(settings, corpus)
    for span in corpus.spans:
        span.tokens.check_vocabulary(model.vocab_size)
    parts: dict[str, Rows] = {}
    for name, spans in corpus.train.items():
        parts[name] = ConcatRows([Windows(s, seq_len, isolate=isolate, self_contained=self_contained) for s in spans])
        if not len(parts[name]):
            raise InputError(
                f"{spans[0].tokens.place}: too little text. {sum(map(len, spans))} tokens are left to train on, and "
                f"one row needs {seq_len + (not self_contained)}. Add text, or lower --seq-len."
            )
    schedule = make_stream(settings, parts or {"random": RandomRows(model.vocab_size, seq_len)})
    sets = {
        name: SubsampledRows(eval_windows(spans, seq_len, isolate), settings.eval_rows)
        for name, spans in corpus.held_out.items()
    }
    evaluations = [Evaluation(sets, tags=source_tags(settings))] if sets else []
    if settings.eval_train and sets:
        sample = SubsampledRows(ConcatRows(list(parts.values())), settings.eval_rows or sum(map(len, sets.values())))
        evaluations.append(Evaluation({"all": sample}, "eval/train"))
    return make_job(
        settings,
        schedule.steps,
        rates,
        model=model,
        objective=TokenObjective(tokenizer.byte_lengths if tokenizer else None, z_weight, penalty_weight),
        stream=schedule.stream,
        evaluations=evaluations,
        weights=start.weights if start else {},
        tokenizer=tokenizer,
        inference_defaults={"seq_len": seq_len, "isolate_documents": isolate, "eos_id": settings.eos_id},
        fingerprints=_fingerprints(corpus),
        facts={"tokens": corpus.tokens, "tokenizer": tokenizer and tokenizer.name, **schedule.facts},
        setup_seconds=corpus.learning_seconds,
        epilogue=(lambda loaded: _sample(loaded, settings)) if settings.sample_tokens and tokenizer else None,
    )


def _refuse_unused(settings: TextSettings, corpus: Corpus) -> None:
    if not corpus.train:
        return
    if settings.eos_id is not None and not (
        settings.isolate_documents and any(s.tokens.ends is None for s in corpus.spans)
    ):
        raise SettingsError("--eos-id would have no effect: it is for --isolate-documents on flat token files.")
    if settings.eval_train and not corpus.held_out and not type(settings)().eval_train:
        raise SettingsError("--eval-train would have no effect: --holdout 0 turns evaluation off. Leave one out.")


def eval_windows(spans: Sequence[Span], seq_len: int, isolate: bool) -> Rows:
    rows = ConcatRows([EvalWindows(span, seq_len, isolate=isolate) for span in spans])
    if not len(rows):
        raise InputError(f"{spans[0].tokens.place}: too little text to evaluate on. It needs at least two tokens.")
    return rows


def _fingerprints(corpus: Corpus) -> dict[str, str]:
    found = {"data": digest([[(s.tokens.content, s.stop) for s in spans] for spans in corpus.train.values()])}
    # Of the text, not of its tokens, so that runs with different tokenizers can be told to be comparable.
    found["eval_data"] = digest([[s.tokens.content for s in spans] for spans in corpus.held_out.values()])
    return found | ({"tokenizer": corpus.tokenizer.fingerprint} if corpus.tokenizer else {})


def _sample(loaded: Any, settings: TextSettings) -> dict[str, Any]:
    return {"samples": ["The" + loaded.generate("The", max_tokens=settings.sample_tokens, seed=settings.seed)]}
