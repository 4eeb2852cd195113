"""`writer`: copies of the base's MLPs and a LoRA, trained on the fields of contexts that a frozen reader reads."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.read.records import ReadOptions
from treadle.data.read.split_names import VALIDATION, is_split
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.opening import lasting_name
from treadle.job import Job
from treadle.models.folder import LoadOptions, ModelFiles, fill_model_folder
from treadle.models.identity import weights_digest
from treadle.models.own_files import model_files_in
from treadle.models.writer.model import Writer
from treadle.models.writer.origin import Frozen, Origin
from treadle.recipes.shared.init_model import check_ids_fit, model_tokenizer
from treadle.recipes.shared.job import make_job
from treadle.recipes.shared.length_limits import LONGEST_DEFAULT_EXAMPLE, check_few_too_long
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.splitting import Split, find_data, holdout_share, make_evaluations
from treadle.recipes.writer.contexts import Contexts, Mark, RecordSets, open_contexts, split_records
from treadle.recipes.writer.data import Groups, Passage, PlainFormat, make_prompt_format, random_groups
from treadle.recipes.writer.grouping import StoredGroups, kept_fields, survey
from treadle.recipes.writer.objective import WriterObjective
from treadle.recipes.writer.settings import WriterSettings
from treadle.run.checkpoints import MANIFEST
from treadle.run.finding import described_model, find_model
from treadle.settings.run import Settings, shaped
from treadle.settings.values import changed, flag, flatten
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest, file_digest

RATES: Rates = {"adamw": {"lr": 1e-5, "adapter_lr": 2e-4}, "muon": {"lr": 2e-4, "adapter_lr": 2e-4, "adam_lr": 1e-5}}
LONGEST_DEFAULT_ITEM = 4096
DROP_REASONS = {
    "not_kept": "marked keep: false",
    "too_long": "longer than --max-item-tokens",
    "empty": "with an empty context or prompt",
}


def build(settings: WriterSettings) -> Job:
    _refuse_unsuitable(settings)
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
        stored, facts = _read(settings, prompt_format, reader.model.vocab_size)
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


def _refuse_unsuitable(settings: WriterSettings) -> None:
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
    seq_len = settings.seq_len or LONGEST_DEFAULT_ITEM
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


def _marks(contexts: Contexts, given: RecordSets, options: ReadOptions) -> np.ndarray:
    """Records that name a split are marked with their use. A run of 0.1 keeps the marks as stored."""
    stored = contexts.columns["split"]
    if options.reader_version == 1:
        return stored
    uses = np.full(len(stored), Mark.TRAIN)
    for records in given.values():
        uses[records] = Mark.VAL
    return np.where(stored == Mark.NONE, Mark.NONE, uses)


def _read(
    settings: WriterSettings, prompt_format: PlainFormat, vocab_size: int
) -> tuple[Split[StoredGroups], dict[str, Any]]:
    """The groups to train and to evaluate on, and figures about them."""
    options = ReadOptions.of(settings, "contexts")
    sources = find_data(settings)
    stores = sources.map(
        lambda source: open_contexts(source, prompt_format, replace(options, split=source.split), distinct_ids=True)
    )
    contexts = Contexts(stores.parts())
    numbers = iter(contexts.by_store())
    records = stores.map(lambda _: next(numbers))
    ignored = Counter[str]()
    for store in stores.train.values():
        ignored.update(store.tally.splits_left)
    paths = {path for source in sources.parts() for path in source.files}
    files = ", ".join(sorted(paths)[:3])

    # Records may name their own split, and a context may recur in several sources. So one rule sees them all.
    tally = Counter[str]()
    has_validation_split = not sources.held_out.keys().isdisjoint(sources.train)
    share = 0.0 if has_validation_split else holdout_share(settings)
    marks = _marks(contexts, records.held_out, options)
    train_records, val_records = split_records(contexts, marks, records.train, records.held_out, share, tally)
    if tally["ignored_records"]:
        notice(f"Ignored {tally['ignored_records']:,} records whose split is neither train nor val.")
    evaluated = settings.eval_split or VALIDATION
    tally["ignored_records"] += sum(count for split, count in ignored.items() if not is_split(split, evaluated))
    train_records = {name: part[: settings.limit] for name, part in train_records.items()}
    val_records = {name: part[: settings.val_limit] for name, part in val_records.items()}

    train, train_facts = grouped(contexts, train_records, settings, "training", files)
    for name in settings.mixture.trained:
        if name not in train:
            raise InputError(f"The source {name} has nothing left to train on. Take it out of the mixture.")
    val: dict[str, StoredGroups] = {}
    val_facts: dict[str, int] = {}
    if settings.holdout or settings.eval_data or any(map(len, val_records.values())):
        val, val_facts = grouped(contexts, val_records, settings, "validation", files)

    data = Split(train, val)
    if not settings.given & {"seq_len", "max_item_tokens"}:
        _check_few_dropped(train_facts, settings, files)
        _check_few_dropped(val_facts, settings, files)
    if prompt_format.tokenizer.size > vocab_size:
        largest_id = max(survey(list(parts.values())).largest_id for parts in (train, val))
        check_ids_fit(largest_id, files, prompt_format.tokenizer, vocab_size)
    highest_cost = max(part.highest_cost for part in data.parts())
    if highest_cost > shaped(settings).seq_len:
        notice(f"Some records cost more than --seq-len (up to {highest_cost:,}), and run by themselves.")
    return data, {"train": train_facts, "val": val_facts, **tally}


def _check_few_dropped(facts: dict[str, int], settings: WriterSettings, files: str) -> None:
    assert settings.max_item_tokens is not None
    too_long = facts.get("too_long", 0)
    remedy = f"Give --max-item-tokens {settings.max_item_tokens} to drop them, or a reader with a longer context."
    check_few_too_long(files, too_long, too_long + facts.get("items", 0), settings.max_item_tokens, remedy)


def grouped(
    contexts: Contexts, sets: RecordSets, settings: WriterSettings, purpose: str, files: str
) -> tuple[dict[str, StoredGroups], dict[str, int]]:
    """Each source's groups, and counts of what was kept and dropped. `purpose` and `files` are for messages."""
    assert settings.max_item_tokens is not None
    tally = Counter(dict.fromkeys(("items", "target_tokens", *DROP_REASONS), 0))
    groups = {}
    for name, records in sets.items():
        fields = kept_fields(contexts, records, settings.max_item_tokens, settings.skip_bad_records, tally)
        if len(fields):
            groups[name] = StoredGroups(contexts, fields, shaped(settings).seq_len)
    drops = " and ".join(f"{tally[key]:,} {reason}" for key, reason in DROP_REASONS.items() if tally[key])
    if not groups:
        if purpose == "training":
            remedy = 'Add records with "split": "train"'
        else:
            remedy = 'Add records with "split": "val", or give --eval-data'
        if drops:
            remedy = f"Dropped: {drops}. The longest item allowed is {settings.max_item_tokens:,} tokens. {remedy}"
        raise InputError(f"{files}: the {purpose} set is empty. {remedy}.")
    kept = f"{purpose.capitalize()}: {tally['items']:,} fields, {tally['target_tokens']:,} target tokens"
    notice(f"{kept}; dropped {drops}." if drops else f"{kept}.")
    return groups, dict(tally)


def _written_share(parts: Sequence[StoredGroups]) -> float:
    """Of all slots, the share that runs through the writer."""
    written_slots = sum(part.written_slots for part in parts)
    return written_slots / (written_slots + sum(part.context_slots for part in parts))


def _example(passage: Passage, loaded: Any) -> dict[str, Any]:
    return loaded.example(passage)
