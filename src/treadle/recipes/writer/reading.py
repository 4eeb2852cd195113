"""From a writer's data files to the groups that it trains and is evaluated on."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.read.records import ReadOptions
from treadle.data.read.split_names import VALIDATION, is_split
from treadle.errors import InputError, notice
from treadle.recipes.shared.init_model import check_ids_fit
from treadle.recipes.shared.length_limits import check_few_too_long
from treadle.recipes.shared.splitting import Split, find_data, holdout_share
from treadle.recipes.writer.contexts import Contexts, Mark, RecordSets, open_contexts, split_records
from treadle.recipes.writer.data import PlainFormat
from treadle.recipes.writer.grouping import StoredGroups, kept_fields, survey
from treadle.recipes.writer.settings import WriterSettings
from treadle.settings.run import shaped

DROP_REASONS = {
    "not_kept": "marked keep: false",
    "too_long": "longer than --max-item-tokens",
    "empty": "with an empty context or prompt",
}


def read_groups(
    settings: WriterSettings, prompt_format: PlainFormat, vocab_size: int
) -> tuple[Split[StoredGroups], dict[str, Any]]:
    """The groups to train and to evaluate on, and figures about them."""
    options = ReadOptions.of(settings, "contexts")
    sources = find_data(settings)
    stores = sources.map(
        lambda source: open_contexts(source, prompt_format, replace(options, split=source.split), distinct_ids=True)
    )
    contexts = Contexts(stores.parts())
    numbers = iter(contexts.by_store())  # in the order in which `map` goes through the stores
    records = stores.map(lambda _: next(numbers))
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
    for store in stores.train.values():
        for split, count in store.tally.splits_left.items():
            if not is_split(split, evaluated):
                tally["ignored_records"] += count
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


def _marks(contexts: Contexts, given: RecordSets, options: ReadOptions) -> np.ndarray:
    """Records that name a split are marked with their use. A run of 0.1 keeps the marks as stored."""
    stored = contexts.columns["split"]
    if options.reader_version == 1:
        return stored
    uses = np.full(len(stored), Mark.TRAIN)
    for records in given.values():
        uses[records] = Mark.VAL
    return np.where(stored == Mark.NONE, Mark.NONE, uses)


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
