"""What a run trains on and what it is evaluated on. Every recipe takes these steps, and brings its own rule:

data = find_data(settings).map(read)
data = hold_out(data, settings, rule)
evaluations = make_evaluations(settings, data.map(rows).held_out)
"""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from treadle.batch import Batch
from treadle.data.read.datasets import (
    Dataset,
    check_config,
    evaluation_parts,
    find_datasets,
    training_parts,
    validation_part,
)
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source, cache_key
from treadle.data.read.split_files import COMPANIONS, named_split
from treadle.data.read.split_names import TEST, VALIDATION
from treadle.data.stream import Rows, SubsampledRows
from treadle.data.tokens.store import prepared_folders
from treadle.errors import InputError, SettingsError, notice, suggestion
from treadle.job import Evaluation
from treadle.objectives.tags import MAIN_TAG
from treadle.recipes.shared.mixing import with_sources_as_data
from treadle.settings.run import Settings

T = TypeVar("T")
U = TypeVar("U")

LIMIT_MARGIN = 10_000
"""Records that are read beyond --limit. A source that is no longer than this holds out the same part at any limit."""


@dataclass(frozen=True)
class Split(Generic[T]):
    """Data in any form, by the name of its source. Empty in a plan or a benchmark without --data."""

    train: dict[str, T] = field(default_factory=dict)
    held_out: dict[str, T] = field(default_factory=dict)

    def map(self, convert: Callable[[T], U]) -> "Split[U]":
        train = {name: convert(part) for name, part in self.train.items()}
        held_out = {name: convert(part) for name, part in self.held_out.items()}
        return Split(train, held_out)

    def parts(self) -> list[T]:
        return [*self.train.values(), *self.held_out.values()]


def find_data(settings: Settings) -> Split[Source]:
    """Held out are the sources of --eval-data, those to which a mixture never gives weight, and validation splits."""
    mixture = settings.mixture
    patterns = with_sources_as_data(settings).data
    options = ReadOptions.of(settings)
    if patterns:
        check_config([*patterns, *settings.eval_data], settings.data_config)
    datasets = {dataset.name: dataset for dataset in find_datasets(patterns, options, settings.data_config)}
    mixture.check(list(datasets))
    trained = list(datasets.values())
    if datasets and mixture.trained:
        # In the order of the weights, so that the data's fingerprint tells which source has which.
        trained = [datasets[name] for name in mixture.trained]
    train, validation = _own_splits(trained, settings)

    given = find_datasets(settings.eval_data, options, settings.data_config)
    held_out = {source.name: source for source in evaluation_parts(given, settings.eval_split if given else None)}
    for name in mixture.named:
        if name in held_out and name not in mixture.trained:
            raise SettingsError(f"Two evaluation sets are named {name!r}. Rename one with NAME=PATH.")
    unweighted = [dataset for name, dataset in datasets.items() if name not in train]
    held_out |= {source.name: source for source in evaluation_parts(unweighted, None)}
    held_out |= validation
    if settings.holdout_by == "content" and held_out:
        whole_files = [file for source in held_out.values() if source.split is None for file in source.files]
        evaluated = {cache_key([file]) for file in whole_files}
        train = {name: _without_files(source, evaluated) for name, source in train.items()}
    return Split(train, held_out)


def find_data_again(settings: Settings) -> Split[Source]:
    """Without repeating its notices."""
    with redirect_stderr(io.StringIO()):
        return find_data(settings)


def _own_splits(datasets: Sequence[Dataset], settings: Settings) -> tuple[dict[str, Source], dict[str, Source]]:
    """By name, each dataset's part for training, and its own validation split where that is used."""
    wants_validation = not settings.eval_data and bool(settings.holdout or settings.eval_split)
    train = {}
    validation = {}
    for dataset, source in zip(datasets, training_parts(datasets, settings.data_split), strict=True):
        evaluated = validation_part(dataset, source, settings.eval_split) if wants_validation else None
        dataset.tell(("training on", source), ("evaluating on", evaluated))
        _warn_of_test_file(dataset, settings)
        if evaluated is not None:
            validation[source.name] = evaluated
        train[source.name] = replace(source, limit=_records_to_read(settings))
    if datasets and settings.eval_split and wants_validation and not validation:
        raise datasets[0].lacks(f"--eval-split {settings.eval_split}: the data has no such split", "--eval-split")
    return train, validation


def _warn_of_test_file(dataset: Dataset, settings: Settings) -> None:
    """A shell expands data/* into single files, and each is then a source that the user has named."""
    if len(settings.data) > 1 and len(dataset.undivided) == 1 and not settings.data_split:
        if named_split(dataset.undivided[0]) in (VALIDATION, TEST):
            notice(f"Warning: training on {dataset.undivided[0]}. To have its split left out, give its folder instead.")


def _records_to_read(settings: Settings) -> int | None:
    """--limit counts the records that train, so enough are read to hold some out too. `hold_out` cuts the rest."""
    if settings.limit is None:
        return None
    return int(settings.limit / (1 - min(settings.holdout, 0.99))) + LIMIT_MARGIN


def _without_files(source: Source, evaluated: set[str]) -> Source:
    """Before they are read, so that not even a learned tokenizer sees them. `hold_out` finds single records."""
    if prepared_folders(source):
        return source
    repeated = {file for file in source.files if cache_key([file]) in evaluated and Path(file).name not in COMPANIONS}
    others = tuple(file for file in source.files if file not in repeated)
    if not repeated or all(Path(file).name in COMPANIONS for file in others):
        return source  # one file may hold both splits
    more = f" and {len(repeated) - 1:,} more" if len(repeated) > 1 else ""
    notice(f"Left {min(repeated)}{more} out of training, as evaluation data.")
    return replace(source, files=others)


def holdout_share(settings: Settings) -> float:
    """How much of each training source is held out."""
    return 0.0 if settings.eval_data else settings.holdout


class HoldoutRule(Generic[T]):
    """How one form of data is split, and what makes two of its records the same."""

    unit: str
    """What `size` counts, in the plural."""

    def size(self, part: T) -> int:
        raise NotImplementedError

    def first(self, part: T, count: int) -> T:
        """Its first `count` records, for --limit."""
        raise NotImplementedError

    def choose(self, name: str, part: T, share: float) -> T | None:
        """What to hold out of a source: a share of its distinct content. None if nothing can be."""
        raise NotImplementedError

    def remover(self, evaluated: Sequence[T]) -> Callable[[T], T]:
        """A function that takes out of a source whatever also occurs in `evaluated`."""
        raise NotImplementedError

    def cut(self, name: str, part: T, share: float) -> tuple[T, T | None]:
        """For --holdout-by position: what is trained on and what is held out, with no regard to copies."""
        raise SettingsError("This recipe holds data out only by content. Leave out --holdout-by.")


def hold_out(data: Split[T], settings: Settings, rule: HoldoutRule[T]) -> Split[T]:
    """Take a part from each training source if the settings ask for that, and train on nothing that is evaluated."""
    share = holdout_share(settings)
    if settings.holdout_by == "position":
        data = _hold_out_by_position(data, share, rule)
    else:
        data = _hold_out_by_content(data, share, rule)
    if settings.limit is None:
        return data
    return Split({name: rule.first(part, settings.limit) for name, part in data.train.items()}, data.held_out)


def _hold_out_by_content(data: Split[T], share: float, rule: HoldoutRule[T]) -> Split[T]:
    train = _without(data.train, data.held_out, rule)
    chosen = {}
    if share:
        for name, whole in train.items():
            if name in data.held_out:  # it has a validation split of its own
                continue
            part = rule.choose(name, whole, share)
            if part is not None:
                chosen[name] = part
        train = _without(train, chosen, rule)

    for name, whole in data.train.items():
        copies = rule.size(whole) - rule.size(train[name])
        if name in chosen:
            copies -= rule.size(chosen[name])
        if copies > 0:
            notice(f"Left {copies:,} {rule.unit} of {name} out of training, because they repeat held-out data.")
    return Split(train, data.held_out | chosen)


def _without(train: dict[str, T], evaluated: dict[str, T], rule: HoldoutRule[T]) -> dict[str, T]:
    """The training sources without what they share with `evaluated`."""
    if not evaluated:
        return train
    remove = rule.remover(list(evaluated.values()))
    left = {name: remove(part) for name, part in train.items()}
    for name, part in left.items():
        if not rule.size(part):
            raise InputError(
                f"{name} has too little to train on: all of it is also in the evaluation data "
                f"({', '.join(evaluated)}), which is never trained on. Add data, or give other --eval-data."
            )
    return left


def _hold_out_by_position(data: Split[T], share: float, rule: HoldoutRule[T]) -> Split[T]:
    if not share:
        return data
    train = dict(data.train)
    held_out = dict(data.held_out)
    for name, whole in data.train.items():
        if name in data.held_out:
            continue
        train[name], part = rule.cut(name, whole, share)
        if part is not None:
            held_out[name] = part
    return Split(train, held_out)


def make_evaluations(
    settings: Settings, sets: Mapping[str, Rows], adjust: Callable[[Batch, int], Batch] | None = None
) -> list[Evaluation]:
    """The run's main evaluation, on at most --eval-rows rows of each set. There is none without sets."""
    _check_tags(settings)
    if not sets:
        return []
    samples = {name: SubsampledRows(rows, settings.eval_rows) for name, rows in sets.items()}
    mixture = settings.mixture
    tags = dict(mixture.tags)
    if settings.holdout_by == "content" and not settings.eval_data:
        # Sets of weight 0 are what the run is judged on. Parts of its training sources would blur their figures.
        for name in mixture.named:
            if name not in mixture.trained:
                tags[name] = (*tags.get(name, ()), MAIN_TAG)
    return [Evaluation(samples, adjust=adjust, tags=tags)]


def _check_tags(settings: Settings) -> None:
    if not settings.mixture.tags or not settings.has_data:
        return
    sources = find_data_again(settings)
    names = list(sources.held_out)
    if holdout_share(settings):
        names += sources.train
    for name in settings.mixture.tags:
        if name not in names:
            advice = suggestion(name, names) or "Give --eval-data."
            raise SettingsError(f"mixture.tags: no evaluation set is named {name!r}. {advice}")
