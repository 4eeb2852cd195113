"""`writer`: copies of the base's MLPs and a LoRA, trained on the fields of contexts that a frozen reader reads."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError, SettingsError, notice
from treadle.inference.opening import lasting_name
from treadle.job import Job
from treadle.models.folder import LoadOptions, ModelFiles, fill_model_folder
from treadle.models.identity import weights_digest
from treadle.models.own_files import model_files_in
from treadle.models.writer.model import Writer
from treadle.models.writer.origin import Frozen, Origin
from treadle.recipes.shared.init_model import model_tokenizer
from treadle.recipes.shared.job import make_job
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, make_evaluations
from treadle.recipes.writer.data import Groups, Passage, make_prompt_format, random_groups
from treadle.recipes.writer.grouping import StoredGroups, survey
from treadle.recipes.writer.objective import WriterObjective
from treadle.recipes.writer.reading import read_groups
from treadle.recipes.writer.settings import GROUP_TOKENS, WriterSettings
from treadle.run.checkpoints import MANIFEST
from treadle.run.finding import described_model, find_model
from treadle.settings.run import Settings, shaped
from treadle.settings.values import changed, flag, flatten
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest, file_digest

RATES: Rates = {"adamw": {"lr": 1e-5, "adapter_lr": 2e-4}, "muon": {"lr": 2e-4, "adapter_lr": 2e-4, "adam_lr": 1e-5}}


def build(settings: WriterSettings) -> Job:
    _check_settings(settings)
    init_name = str(settings.init)
    init = _find(init_name, settings)
    is_checkpoint = False
    if isinstance(init.model, Writer):  # going on from a writer's weights
        reader = init.model.origin.reader
        earlier_weights = init.weights
        settings = _as_earlier_writer(settings, init.model.origin)
    else:
        is_checkpoint = init.path is not None and (init.path / MANIFEST).exists()
        if is_checkpoint:
            init_name = str(_as_model_folder(init_name, settings))
            init = _find(init_name, settings)
        reader = _frozen(init_name, init, settings)
        earlier_weights = {}
    if reader.files.model.quantized_layers and reader.class_head is not None:
        raise SettingsError(
            f"{init_name} gives its labels in 4 bits, and a reader is not quantized, so some could change. "
            f"Write an unquantized one with `treadle export {init_name} --out DIR`, and give that."
        )
    settings = _resolved(settings, reader)
    assert settings.max_item_tokens is not None and settings.writer_alpha is not None
    base = _base(settings, reader)

    tokenizer = None
    stop_ids = []
    facts: dict[str, Any] = {}
    fingerprints = {}
    epilogue = None
    if settings.has_data:
        prompt_format = make_prompt_format(
            settings.item_layout, model_tokenizer(settings, init), settings.template_date
        )
        tokenizer = prompt_format.tokenizer
        stop_ids = [prompt_format.end_id]
        stored, facts = read_groups(settings, prompt_format, reader.model.vocab_size)
        data = stored.map(Groups)
        written_share = _written_share(list(stored.train.values()))
        fingerprints = {
            "data": survey(list(stored.train.values())).fingerprint,
            "eval_data": survey(list(stored.held_out.values())).fingerprint,
            "reader": reader.sha256,
            "base": (base or reader).sha256,
            "tokenizer": tokenizer.fingerprint,
        }
        shown = next(iter((data.held_out or data.train).values()))
        epilogue = functools.partial(_example, shown.groups[0][0])
    else:
        stand_in = random_groups(reader.model.vocab_size, shaped(settings).seq_len, settings.max_item_tokens)
        data = Split({"random": stand_in})
        written_share = 0.5  # its fields cost as much as its contexts

    origin = Origin(
        reader=reader,
        base=base,
        rank=settings.writer_rank,
        alpha=settings.writer_alpha,
        prompt_format=settings.item_layout,
        bundled=is_checkpoint,
    )
    model = Writer(origin, hold_base=settings.kl_base > 0)
    model.written_share = written_share
    plan = make_stream(settings, data.train, by_epoch=True)
    job = make_job(
        settings,
        steps=plan.steps,
        rates=RATES,
        model=model,
        weights=model.starting_weights() | earlier_weights,
        objective=WriterObjective(tokenizer.byte_lengths if tokenizer else None, settings.kl_base),
        stream=plan.stream,
        evaluations=make_evaluations(settings, data.held_out),
        tokenizer=tokenizer,
        inference_defaults={
            "seq_len": settings.seq_len,
            "max_item_tokens": settings.max_item_tokens,
            "stop_ids": stop_ids,
        },
        fingerprints=fingerprints,
        facts={"model": model.parameter_counts() | {"holds_base": model.base is not None}, **facts, **plan.facts},
        epilogue=epilogue,
    )
    if settings.has_data:  # from the resolved settings, which are the same after a resume
        model.origin = replace(origin, notes=_notes(job.settings, base or reader))
    return job


def _check_settings(settings: WriterSettings) -> None:
    if settings.init is None:
        raise SettingsError("writer needs a reader: the frozen model that reads each context. Name it with --init.")
    for axis in ("shard", "expert", "pipeline"):
        if getattr(settings.layout, axis) > 1:
            raise SettingsError(
                f"writer cannot take --layout.{axis}: each rank holds the whole reader. Leave it out; --ranks works."
            )
    if settings.special_tokens == "ids":
        raise SettingsError("writer always reads a spelled special token as text. Leave out --special-tokens ids.")
    if not settings.writer_rank and settings.writer_alpha:
        raise SettingsError("--writer-alpha would have no effect: --writer-rank 0 means no LoRA. Leave it out.")
    if settings.micro_rows not in (None, 1):
        notice("--micro-rows has no effect: a writer runs one group at a time. To use less memory, lower --seq-len.")


def _find(name: str, settings: WriterSettings) -> ModelFiles:
    return find_model(name, LoadOptions(trust_remote_code=settings.trust_remote_code, task_heads=True))


def _as_model_folder(checkpoint: str, settings: WriterSettings) -> Path:
    """A copy in the cache, as a run may delete its checkpoints. The writer's model/ gets a copy of its own."""
    files = find_model(checkpoint, LoadOptions(trust_remote_code=settings.trust_remote_code))
    assert files.path is not None
    description = [file_digest(file) for file in model_files_in(described_model(files.path))]
    key = digest(description, weights_digest(files.weights, None))
    return cached("readers", key, lambda folder: fill_model_folder(folder, files))


def _frozen(name: str, files: ModelFiles, settings: WriterSettings) -> Frozen:
    if not files.weights and settings.has_data:
        raise InputError(f"{name} has a configuration but no weights, and would stay frozen. Train it first.")
    return Frozen(lasting_name(name, files), files)


def _base(settings: WriterSettings, reader: Frozen) -> Frozen | None:
    """None if it is the reader."""
    if settings.base is None:
        return None
    base = _frozen(settings.base, _find(settings.base, settings), settings)
    reader.check_base(base)
    return None if base.name == reader.name else base


def _as_earlier_writer(settings: WriterSettings, earlier: Origin) -> WriterSettings:
    """With what the writer in --init fixes."""
    fixed = {"writer_rank": earlier.rank, "writer_alpha": earlier.alpha, "item_layout": earlier.prompt_format}
    for key, value in fixed.items():
        if key in settings.given and getattr(settings, key) != value:
            raise SettingsError(f"{flag(key)} differs from the {value} of the writer in --init. Leave it out.")
    if settings.kl_base and not settings.base and earlier.notes.get("base"):
        fixed["base"] = earlier.notes["base"].get("name")
    return changed(settings, fixed)


def _resolved(settings: WriterSettings, reader: Frozen) -> WriterSettings:
    """With the defaults that follow from the reader or from other settings."""
    seq_len = settings.seq_len or GROUP_TOKENS
    context_length = reader.model.context_length
    max_item_tokens = settings.max_item_tokens
    if max_item_tokens is None:
        longest = seq_len if "seq_len" in settings.given else LONGEST_DEFAULT_EXAMPLE
        max_item_tokens = min(longest, context_length or longest)
    elif context_length is not None and max_item_tokens > context_length:
        raise SettingsError(
            f"--max-item-tokens {max_item_tokens} is beyond the reader's context of {context_length}. "
            "Give that or less."
        )
    alpha = settings.writer_alpha
    if alpha is None:
        alpha = 2.0 * settings.writer_rank
    save_every = settings.save_every if "save_every" in settings.given else settings.eval_every
    base = settings.base
    if base and Path(base).exists():
        base = str(Path(base).resolve())
    return replace(
        settings,
        seq_len=seq_len,
        batch_rows=settings.batch_rows or 1,
        max_item_tokens=max_item_tokens,
        writer_alpha=alpha,
        save_every=save_every,
        base=base,
    )


def _notes(settings: Settings, base: Frozen) -> dict[str, Any]:
    """For writer.json: what the writer was trained from, and how."""
    values = flatten(settings)
    defining = {key: value for key, value in values.items() if settings.defines_run(key)}
    return {"base": {"name": base.name, "sha256": base.sha256}, "settings": defining}


def _written_share(parts: Sequence[StoredGroups]) -> float:
    """Of all slots, the share that runs through the writer."""
    written_slots = sum(part.written_slots for part in parts)
    return written_slots / (written_slots + sum(part.context_slots for part in parts))


def _example(passage: Passage, loaded: Any) -> dict[str, Any]:
    return loaded.example(passage)
