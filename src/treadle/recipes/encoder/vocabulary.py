"""What the encoder and classifier recipes share: the tokenizer, the vocabulary, and the order of the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.read.records import ReadOptions, is_fasta
from treadle.data.read.sources import Source, fingerprint, total_bytes
from treadle.data.stream import Rows
from treadle.data.tokens.choose import ChosenTokenizer, TokenizerRules, learned_for_size, resolve_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError, notice
from treadle.models.encoder.config import MODERNBERT_ROWS, EncoderModelSettings
from treadle.models.folder import ModelFiles
from treadle.recipes.encoder.bin_files import beside, bin_files_of, open_bin
from treadle.recipes.encoder.masking import Masker
from treadle.recipes.encoder.settings import MODERNBERT_TOKENIZER, DocumentSettings
from treadle.recipes.encoder.special_tokens import (
    RESIDUES,
    SPECIALS,
    SPELLINGS,
    add_cls_sep,
    residue_tokenizer,
    special_ids,
)
from treadle.recipes.shared.init_model import check_fits
from treadle.recipes.shared.job import make_fingerprints, round_up
from treadle.recipes.shared.mixing import DataPlan, make_stream
from treadle.recipes.shared.splitting import Split
from treadle.settings.values import changed, flag

S = TypeVar("S", bound=DocumentSettings)

VOCABULARY_MULTIPLE = 256
MODERNBERT_MASK = 50_284
PLANNED_IDS = 4000
"""In a plan without data, for a tokenizer that would be learned."""
TOKENIZER_RULES = TokenizerRules(specials=SPECIALS, further_names={RESIDUES: residue_tokenizer}, lowercase=True)


def unless_given(settings: S, defaults: Mapping[str, Any]) -> S:
    return changed(settings, {key: value for key, value in defaults.items() if key not in settings.given})


def tokenizer_for_text(files: Sequence[str], learned: bool) -> str:
    if all(map(is_fasta, files)):
        return RESIDUES
    return learned_for_size(total_bytes(files)) if learned else MODERNBERT_TOKENIZER


def encoder_tokenizer(
    settings: DocumentSettings, init: ModelFiles | None, sources: Split[Source], options: ReadOptions
) -> ChosenTokenizer:
    """One that puts CLS and SEP around each document."""
    bin_files = []
    other_sources = []
    for source in sources.train.values():
        files = bin_files_of(source)
        bin_files += files
        if not files:
            other_sources.append(source)
    for file in bin_files:
        open_bin(file)  # a broken one is refused before anything is downloaded

    def named_by_data() -> str | None:
        if not bin_files:
            return None
        file = beside(bin_files[0], "tokenizer.json")
        if file is not None:
            return str(file.parent)
        # .bin files that name no tokenizer are taken to hold ModernBERT's ids, unless the model says otherwise.
        if init is None and settings.model.mask_token_id in (None, MODERNBERT_MASK):
            return MODERNBERT_TOKENIZER
        return None

    def default(text_files: Sequence[str]) -> str | None:
        if init is not None and init.weights:
            return None
        if bin_files:
            return MODERNBERT_TOKENIZER
        return tokenizer_for_text(text_files, learned=settings.default_tokenizer == "learned")

    rules = replace(TOKENIZER_RULES, default=default, named_by_data=named_by_data, lowercase=settings.lowercase)
    if sources.train and not settings.lowercase:
        rules = replace(rules, learning_flag="--no-lowercase")
    name = settings.tokenizer if sources.train else None  # a plan without data downloads nothing
    tokenizer, seconds = resolve_tokenizer(name, init.tokenizer if init else None, other_sources, options, rules)
    return ChosenTokenizer(add_cls_sep(tokenizer) if tokenizer else None, seconds)


def planned_ids(settings: DocumentSettings) -> int:
    """For `with_vocabulary`, in a plan without data."""
    return PLANNED_IDS if settings.default_tokenizer == "learned" else 0


def with_vocabulary(config: EncoderModelSettings, tokenizer: Tokenizer | None, ids: int = 0) -> EncoderModelSettings:
    """With its size and special ids: the tokenizer's, or failing that room for so many ids and MASK."""
    if tokenizer is not None:
        needed = tokenizer.size
    elif ids:
        needed = ids + 1
    else:
        needed = MODERNBERT_ROWS
    size = config.vocab_size or round_up(needed, VOCABULARY_MULTIPLE)
    check_fits(tokenizer, size)

    special: dict[str, Any] = {}
    if config.mask_token_id is None:
        special["mask_token_id"] = size - 1
    for role in SPELLINGS:
        key = f"{role}_token_id"
        if tokenizer is not None:
            special[key] = tokenizer.special_id(role)
        configured = getattr(config, key)
        if configured is None:
            continue
        claim = f"The model's {role.upper()} id ({flag(f'model.{key}')}) is {configured}"
        if tokenizer is not None and configured != special[key]:
            raise SettingsError(f"{claim}, but the tokenizer's is {special[key]}.")
        if configured >= size:
            raise SettingsError(f"{claim}, but the vocabulary has only {size} ids.")
    return replace(config, vocab_size=size, **special)


def make_masker(model: Any, tokenizer: Tokenizer | None) -> Masker:
    if tokenizer is not None:
        return Masker(tokenizer.special_id("mask") or 0, special_ids(tokenizer), min(tokenizer.size, model.vocab_size))
    by_role = {role: getattr(model.config, f"{role}_token_id", None) for role in SPELLINGS}
    mask_id = model.vocab_size - 1 if by_role["mask"] is None else by_role["mask"]
    return Masker(mask_id, {token for token in by_role.values() if token is not None}, model.vocab_size)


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
