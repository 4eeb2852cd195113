"""What the encoder and classifier recipes share: the tokenizer, the vocabulary, and the order of the rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from treadle.data.read.records import ReadOptions, detect_kind, is_fasta
from treadle.data.read.sources import Source, fingerprint, total_bytes
from treadle.data.stream import CyclingStream, Rows
from treadle.data.tokens.choose import learned_for_size
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError, notice
from treadle.models.encoder.config import EncoderModelSettings
from treadle.models.folder import ModelFiles
from treadle.recipes.common import check_fits
from treadle.recipes.encoder.bin_files import beside, map_shard, shard_files
from treadle.recipes.encoder.masking import Masker
from treadle.recipes.encoder.settings import MODERNBERT_ROWS, MODERNBERT_TOKENIZER, DocumentSettings
from treadle.recipes.encoder.special_tokens import RESIDUES, SPELLINGS, choose_framed, framed, special_ids
from treadle.recipes.mixing import DataPlan, make_stream
from treadle.recipes.registry import preset
from treadle.settings.values import changed, flag
from treadle.storage.cache import digest

S = TypeVar("S", bound=DocumentSettings)

VOCABULARY_MULTIPLE = 256
MODERNBERT_MASK = 50_284
PLANNED_IDS = 4000
"""In a plan without data, for a tokenizer that would be learned."""


def unless_given(settings: S, defaults: Mapping[str, Any]) -> S:
    return changed(settings, {key: value for key, value in defaults.items() if key not in settings.given})


def own_tokenizer(files: Sequence[str], learned: bool) -> str:
    """The name of the tokenizer for these files of text."""
    if all(map(is_fasta, files)):
        return RESIDUES
    return learned_for_size(total_bytes(files)) if learned else MODERNBERT_TOKENIZER


def find_tokenizer(
    settings: DocumentSettings, start: ModelFiles | None, sources: Sequence[Source], options: ReadOptions, learned: bool
) -> tuple[Tokenizer | None, float]:
    """The user's, else that of --init, else the shards', else the recipe's; and the seconds spent learning it."""
    shards = [file for source in sources for file in shard_files(source)]
    for shard in shards:
        map_shard(shard)  # a broken one is refused before anything is downloaded
    texts = [s for s in sources if not shard_files(s) and detect_kind(s.files[0], options) != "ids"]
    name = settings.tokenizer if sources else None
    inherited = framed(start.tokenizer) if name is None and start and start.tokenizer else None
    if name is None and inherited is None:
        if shards and (file := beside(shards[0], "tokenizer.json")):
            name = str(file.parent)
        elif texts and start and start.weights:
            raise SettingsError("The model of --init has no tokenizer, and the data is text. Name it with --tokenizer.")
        elif shards and (texts or (not start and settings.model.mask_token_id in (None, MODERNBERT_MASK))):
            name = MODERNBERT_TOKENIZER
        elif texts:
            name = own_tokenizer([file for source in texts for file in source.files], learned)
    learns = name is not None and name.startswith("bpe:")
    if learns and not texts:
        raise SettingsError(f"--tokenizer {name} is learned from text, and the data holds only ids. Leave it out.")
    if sources and not learns and not settings.lowercase:
        raise SettingsError("--no-lowercase would have no effect: no tokenizer is learned. Leave it out.")
    started = time.perf_counter()
    tokenizer = choose_framed(name, texts, options, settings.lowercase) if name else inherited
    return tokenizer, (time.perf_counter() - started) * learns


def with_vocabulary(config: EncoderModelSettings, tokenizer: Tokenizer | None, ids: int = 0) -> EncoderModelSettings:
    """With its size and special ids: the tokenizer's, or failing that room for so many ids and MASK."""
    needed = tokenizer.size if tokenizer else ids + 1 if ids else MODERNBERT_ROWS
    size = config.vocab_size or -(-needed // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
    check_fits(tokenizer, size)
    found: dict[str, Any] = {"mask_token_id": size - 1} if config.mask_token_id is None else {}
    for role in SPELLINGS:
        key = f"{role}_token_id"
        own = getattr(config, key)
        if tokenizer is not None:
            found[key] = tokenizer.special_id(role)
        if own is not None and (own != found.get(key, own) or own >= size):
            whose = f"the tokenizer's is {found[key]}" if key in found else f"the vocabulary has only {size} ids"
            raise SettingsError(f"The model's {role.upper()} id ({flag(f'model.{key}')}) is {own}, but {whose}.")
    return replace(config, vocab_size=size, **found)


def make_masker(model: Any, tokenizer: Tokenizer | None) -> Masker:
    if tokenizer is not None:
        return Masker(tokenizer.special_id("mask") or 0, special_ids(tokenizer), tokenizer.size)
    named = {role: getattr(model.config, f"{role}_token_id", None) for role in SPELLINGS}
    mask_id = model.vocab_size - 1 if named["mask"] is None else named["mask"]
    return Masker(mask_id, {index for index in named.values() if index is not None}, model.vocab_size)


def order_rows(settings: S, parts: Mapping[str, Rows]) -> tuple[S, DataPlan, CyclingStream, int | None]:
    """The settings with the momentum's warm-up fitted to the run, its schedule and stream, and its limit in rows."""
    schedule = make_stream(settings, parts, shuffle=settings.shuffle)
    stream, limit = schedule.stream, None
    assert isinstance(stream, CyclingStream)
    if settings.max_epochs is not None:
        if settings.mixture.weights:
            raise SettingsError("A mixture's sources end at different times. For --max-epochs give mixture.exhausted.")
        limit, steps = settings.max_epochs * len(stream.data), stream.steps_for(settings.max_epochs)
        if steps < schedule.steps:
            notice(f"--max-epochs {settings.max_epochs} shortens the run from {schedule.steps:,} steps to {steps:,}.")
            schedule = replace(schedule, steps=steps, facts=schedule.facts | {"epochs": settings.max_epochs})
    if settings.optim.name in ("muon", "muonh"):
        share = min(1.0, schedule.steps / (preset(settings.recipe).steps or 2000))
        settings = unless_given(
            settings, {"optim.momentum_warmup": max(1, int(settings.optim.momentum_warmup * share))}
        )
    return settings, schedule, stream, limit


def fingerprints(
    settings: DocumentSettings, sources: Sequence[Source], evaluated: Sequence[Source], tokenizer: Tokenizer | None
) -> dict[str, str]:
    if not sources:
        return {}
    data, others = ([fingerprint(source.files) for source in group] for group in (sources, evaluated))
    held_out = None if settings.eval_data else [data, settings.holdout]
    found = {"data": digest(data, held_out), "eval_data": digest(others, held_out)}
    return found | ({"tokenizer": tokenizer.fingerprint} if tokenizer else {})
