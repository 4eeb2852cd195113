"""`writer`: copies of the base's MLPs and a LoRA, trained on the fields of contexts that a frozen reader reads."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.data.read.records import ReadOptions, read_records
from treadle.data.stream import SubsampledRows
from treadle.errors import InputError, SettingsError, notice
from treadle.job import Evaluation, Job
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.writer.model import Writer
from treadle.models.writer.origin import Frozen, Origin
from treadle.recipes.common import make_job, model_tokenizer, resolve_rates
from treadle.recipes.mixing import evaluation_sources, make_stream, source_tags, training_sources
from treadle.recipes.writer.data import (
    LAYOUTS,
    Groups,
    Plain,
    Sets,
    cost,
    group,
    random_groups,
    split_records,
    tokenize,
)
from treadle.recipes.writer.objective import WriterObjective
from treadle.recipes.writer.settings import WriterSettings
from treadle.run.checkpoints import MANIFEST
from treadle.run.finding import find_model
from treadle.settings.values import flag, flatten
from treadle.storage.cache import digest

RATES = {"adamw": {"lr": 1e-5, "adapter_lr": 2e-4}, "muon": {"lr": 2e-4, "adapter_lr": 2e-4, "adam_lr": 1e-5}}
LONGEST_DEFAULT_ITEM = 4096
DROPS = {
    "not_kept": "marked keep: false",
    "too_long": "longer than --max-item-tokens",
    "empty": "with an empty context or prompt",
}


def build(settings: WriterSettings) -> Job:
    _refuse_unsuitable(settings)
    assert settings.init is not None
    start = _find(settings.init, settings)
    earlier = start.model.origin if isinstance(start.model, Writer) else None
    if earlier is None and start.path and (start.path / MANIFEST).exists():
        raise InputError(
            f"The reader {start.path} is a checkpoint, which its run may delete. "
            f"Make it a model folder with: treadle export {settings.init} --out DIR"
        )
    reader = earlier.reader if earlier else _frozen(settings.init, start, settings)
    settings = _resolved(settings, reader, earlier)
    base = _base(settings, reader)
    assert settings.seq_len and settings.max_item_tokens and settings.writer_alpha is not None
    facts: dict[str, Any] = {}
    val: dict[str, Groups] = {}
    tokenizer, fingerprints, notes, end_ids, epilogue = None, {}, {}, [], None
    train = {"random": random_groups(reader.model.vocab_size, settings.seq_len, settings.max_item_tokens)}
    if settings.has_data:
        layout = LAYOUTS[settings.item_layout](model_tokenizer(settings, start))
        tokenizer = layout.tokenizer
        train, val, facts, epilogue = _load(settings, layout)
        hashes = {"reader": reader.sha256, "base": (base or reader).sha256, "tokenizer": tokenizer.fingerprint}
        fingerprints = {"data": _content(train), "eval_data": _content(val), **hashes}
        resolved = flatten(replace(settings, optim=resolve_rates(settings.optim, RATES)))
        kept = {key: value for key, value in resolved.items() if settings.defines_run(key)}
        notes = {"base": {"name": (base or reader).name, "sha256": hashes["base"]}, "settings": kept}
        end_ids = [layout.end_id]
    shape: dict[str, Any] = {"rank": settings.writer_rank, "alpha": settings.writer_alpha}
    origin = Origin(reader=reader, base=base, layout=settings.item_layout, notes=notes, **shape)
    model = Writer(origin, hold_base=settings.kl_base > 0)
    model.written_share = _written_share(train)
    schedule = make_stream(settings, train, by_epoch=True)
    sets = {name: SubsampledRows(groups, settings.eval_rows) for name, groups in val.items()}
    return make_job(
        settings,
        schedule.steps,
        RATES,
        model=model,
        objective=WriterObjective(tokenizer.byte_lengths if tokenizer else None, settings.kl_base),
        stream=schedule.stream,
        evaluations=[Evaluation(sets, tags=source_tags(settings))] if sets else [],
        weights=model.starting_weights() | (start.weights if earlier else {}),
        tokenizer=tokenizer,
        inference_defaults={
            "seq_len": settings.seq_len,
            "max_item_tokens": settings.max_item_tokens,
            "stop_ids": end_ids,
        },
        fingerprints=fingerprints,
        facts={"model": model.parameter_counts() | {"holds_base": model.base is not None}, **facts, **schedule.facts},
        epilogue=epilogue,
    )


def _refuse_unsuitable(settings: WriterSettings) -> None:
    if settings.init is None:
        raise SettingsError("writer needs a reader: the frozen model that reads each context. Name it with --init.")
    for axis in ("shard", "expert", "pipeline"):
        if getattr(settings.layout, axis) > 1:
            raise SettingsError(
                f"writer cannot take --layout.{axis}: each rank holds the whole reader. Leave it out; --ranks works."
            )
    if not settings.writer_rank and settings.writer_alpha:
        raise SettingsError("--writer-alpha would have no effect: --writer-rank 0 means no LoRA. Leave it out.")


def _find(name: str, settings: WriterSettings) -> ModelFiles:
    return find_model(name, LoadOptions({}, settings.trust_remote_code, task_heads=True))


def _frozen(name: str, stored: ModelFiles, settings: WriterSettings) -> Frozen:
    if not stored.weights and settings.has_data:
        raise InputError(f"{name} has a configuration but no weights, and would stay frozen. Train it first.")
    return Frozen(str(stored.path.resolve()) if stored.path and Path(name).expanduser().exists() else name, stored)


def _base(settings: WriterSettings, reader: Frozen) -> Frozen | None:
    """None if it is the reader."""
    if settings.base is None:
        return None
    base = _frozen(settings.base, _find(settings.base, settings), settings)
    reader.check_base(base)
    return None if base.name == reader.name else base


def _resolved(settings: WriterSettings, reader: Frozen, earlier: Origin | None) -> WriterSettings:
    if earlier is not None:  # going on from a writer's weights
        fixed = {"writer_rank": earlier.rank, "writer_alpha": earlier.alpha, "item_layout": earlier.layout}
        for key in fixed.keys() & settings.given:
            if getattr(settings, key) != fixed[key]:
                raise SettingsError(f"{flag(key)} differs from the {fixed[key]} of the writer in --init. Leave it out.")
        base = (earlier.notes.get("base") or {}).get("name") if settings.kl_base else None
        settings = replace(settings, base=settings.base or base, **fixed)  # type: ignore[arg-type]
    seq_len = settings.seq_len or LONGEST_DEFAULT_ITEM
    reach = reader.model.context_length or settings.max_item_tokens or LONGEST_DEFAULT_ITEM
    longest = settings.max_item_tokens or min(LONGEST_DEFAULT_ITEM, seq_len, reach)
    if longest > reach:
        raise SettingsError(
            f"--max-item-tokens {longest} is beyond the reader's context of {reach}. Give that or less."
        )
    local_base = settings.base and Path(settings.base).exists()
    return replace(
        settings,
        seq_len=seq_len,
        batch_rows=settings.batch_rows or 1,
        max_item_tokens=longest,
        writer_alpha=2.0 * settings.writer_rank if settings.writer_alpha is None else settings.writer_alpha,
        save_every=settings.save_every if "save_every" in settings.given else settings.eval_every,
        base=str(Path(str(settings.base)).resolve()) if local_base else settings.base,
    )


def _load(settings: WriterSettings, layout: Plain) -> tuple[dict[str, Groups], dict[str, Groups], dict[str, Any], Any]:
    """The groups to train and to evaluate on, figures about them, and the epilogue."""
    options, tally = ReadOptions.of(settings, "contexts"), Counter[str]()
    sources, given = (
        {source.name: list(read_records(source.files, options)) for source in found}
        for found in (training_sources(settings), evaluation_sources(settings))
    )
    train, val = split_records(sources, given, 0 if settings.eval_data else settings.holdout, tally)
    if tally["ignored_records"]:
        notice(f"Ignored {tally['ignored_records']:,} records whose split is neither train nor val.")
    train, val = ({n: s[n][:most] for n in s} for s, most in ((train, settings.limit), (val, settings.val_limit)))
    files = ", ".join(sorted({record.path for records in (sources | given).values() for record in records})[:3])
    trained, train_facts = grouped(train, layout, settings, "training", files)
    if idle := [name for name in settings.mixture.trained if name not in trained]:
        raise InputError(f"The source {idle[0]} has nothing left to train on. Take it out of the mixture.")
    evaluates = settings.holdout or settings.eval_data or any(val.values())
    evaluated, val_facts = grouped(val, layout, settings, "validation", files) if evaluates else ({}, {})
    costs = [cost(passages) for part in (trained, evaluated) for g in part.values() for passages in g.groups]
    if max(costs) > (settings.seq_len or 0):
        notice(f"Warning: some records cost more than --seq-len (up to {max(costs):,}), and run by themselves.")
    shown = next(iter((evaluated or trained).values())).groups[0][0]
    return trained, evaluated, {"train": train_facts, "val": val_facts, **tally}, lambda loaded: loaded.example(shown)


def grouped(
    sets: Sets, layout: Plain, settings: WriterSettings, purpose: str, files: str
) -> tuple[dict[str, Groups], dict[str, int]]:
    """Each source's groups, and counts of what was kept and dropped."""
    assert settings.max_item_tokens and settings.seq_len
    tally, found = Counter(dict.fromkeys(("items", "target_tokens", *DROPS), 0)), {}
    for name, records in sets.items():
        if passages := tokenize(records, layout, settings.max_item_tokens, settings.skip_bad_records, tally):
            found[name] = Groups(group(passages, settings.seq_len))
    drops = " and ".join(f"{tally[key]:,} {reason}" for key, reason in DROPS.items() if tally[key])
    if not found:
        split = "train" if purpose == "training" else "val"
        remedy = f'Add records with "split": "{split}"' + ", or give --eval-data" * (split == "val")
        if drops:
            remedy = f"Dropped: {drops}. The longest item allowed is {settings.max_item_tokens:,} tokens. {remedy}"
        raise InputError(f"{files}: the {purpose} set is empty. {remedy}.")
    kept = f"{purpose.capitalize()}: {tally['items']:,} fields, {tally['target_tokens']:,} target tokens"
    notice(f"{kept}; dropped {drops}." if drops else f"{kept}.")
    return found, dict(tally)


def _content(parts: dict[str, Groups]) -> str:
    return digest([part.groups for part in parts.values()])


def _written_share(parts: dict[str, Groups]) -> float:
    passages = [passage for part in parts.values() for passages in part.groups for passage in passages]
    written = sum(field.slots for passage in passages for field in passage.fields)
    return written / (written + sum(len(passage.context) for passage in passages))
