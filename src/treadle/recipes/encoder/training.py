"""What the encoder and classifier recipes share in putting a job together: rows, defaults and fingerprints."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.read.sources import Source, fingerprint
from treadle.data.stream import Rows
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError, notice
from treadle.recipes.encoder.settings import DocumentSettings
from treadle.recipes.shared.job import make_fingerprints
from treadle.recipes.shared.mixing import DataPlan, make_stream
from treadle.recipes.shared.splitting import Split
from treadle.settings.values import changed

S = TypeVar("S", bound=DocumentSettings)


def unless_given(settings: S, defaults: Mapping[str, Any]) -> S:
    """With those of the defaults that the user has not set."""
    return changed(settings, {key: value for key, value in defaults.items() if key not in settings.given})


def training_rows(
    settings: DocumentSettings,
    train: Mapping[str, Extents],
    seq_len: int,
    most_documents: int = 0,
    causal: bool = False,
) -> dict[str, Rows]:
    rows: dict[str, Rows] = {}
    for name, documents in train.items():
        if settings.shuffle:
            documents = documents.shuffled(settings.order_seed)
        rows[name] = DocumentRows(documents, seq_len, most_documents, causal)
    return rows


def order_rows(settings: DocumentSettings, parts: Mapping[str, Rows]) -> tuple[DataPlan, int | None]:
    """The stream and the length of the run, and the most rows that --max-epochs lets it take."""
    plan = make_stream(settings, parts, shuffle=settings.shuffle, limit_length=settings.max_epochs is None)
    if settings.max_epochs is None:
        return plan, None
    if settings.mixture.weights:
        raise SettingsError("A mixture's sources end at different times. For --max-epochs give mixture.exhausted.")
    steps = plan.stream.steps_for(settings.max_epochs)
    if steps < plan.steps:
        notice(f"--max-epochs {settings.max_epochs} shortens the run from {plan.steps:,} steps to {steps:,}.")
        plan = replace(plan, steps=steps, facts=plan.facts | {"epochs": settings.max_epochs})
    return plan, settings.max_epochs * len(plan.stream.data)


def with_momentum_warmup(settings: S, steps: int) -> S:
    """With the default warm-up of Muon's momentum fitted to a run of so many steps."""
    if settings.optim.name not in ("muon", "muonh"):
        return settings
    share = min(1.0, steps / settings.reference_steps)
    warmup = max(1, int(settings.optim.momentum_warmup * share))
    return unless_given(settings, {"optim.momentum_warmup": warmup})


def encoder_fingerprints(
    settings: DocumentSettings, sources: Split[Source], tokenizer: Tokenizer | None
) -> dict[str, str]:
    if not sources.train:
        return {}
    contents = sources.map(lambda source: fingerprint(source.files))
    train = list(contents.train.values())
    evaluated = list(contents.held_out.values())
    cut_from_train = None if settings.eval_data else [train, settings.holdout]
    return make_fingerprints(data=(train, cut_from_train), eval_data=(evaluated, cut_from_train), tokenizer=tokenizer)
