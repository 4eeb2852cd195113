"""An encoder's tokenizer, and the vocabulary size and special ids that follow from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.data.read.records import ReadOptions, is_fasta
from treadle.data.read.sources import Source, total_bytes
from treadle.data.tokens.choose import ChosenTokenizer, TokenizerRules, learned_for_size, resolve_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError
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
from treadle.recipes.shared.job import round_up
from treadle.recipes.shared.splitting import Split
from treadle.settings.values import flag

VOCABULARY_MULTIPLE = 256
MODERNBERT_MASK = 50_284
PLANNED_IDS = 4000
"""In a plan without data, for a tokenizer that would be learned."""
TOKENIZER_RULES = TokenizerRules(specials=SPECIALS, further_names={RESIDUES: residue_tokenizer}, lowercase=True)


def tokenizer_for_text(files: Sequence[str], learned: bool) -> str:
    """The name of the default tokenizer."""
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
