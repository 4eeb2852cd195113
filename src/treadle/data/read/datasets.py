"""What to train on and what to evaluate on, where a dataset has splits. The user is told what was taken."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from treadle.data.read.formats import TOKEN_SUFFIXES
from treadle.data.read.records import ReadOptions, splits_named_in
from treadle.data.read.sources import Source, cache_key, find_listings, suffix
from treadle.data.read.split_files import NO_SPLIT, Splits, card_configs, splits_of
from treadle.data.read.split_names import ALL, ROLE_OF_WORD, TEST, TRAIN, VALIDATION, is_split, role_of, splits_overlap
from treadle.data.read.tally import MOST_NAMES
from treadle.data.read.values import listed
from treadle.errors import InputError, SettingsError, notice
from treadle.settings.run import Settings
from treadle.storage.cache import cached
from treadle.storage.files import read_json, write_json
from treadle.storage.fingerprints import digest

PEEKED_ROWS = 100
"""If none of a source's first rows names a split, it is not searched for a validation split."""


@dataclass
class Dataset:
    """The files of one source, before a split is chosen."""

    name: str
    options: ReadOptions
    undivided: list[str] = field(default_factory=list)
    splits: Splits = field(default_factory=dict)

    def whole(self) -> Source:
        return Source(self.name, (*self.undivided, *itertools.chain(*self.splits.values())))

    def named(self, wanted: str) -> list[str]:
        """The splits, of those that have files of their own, that `wanted` stands for."""
        exact = [split for split in self.splits if split.casefold() == wanted.casefold()]
        return exact or [split for split in self.splits if is_split(split, wanted)]

    def files_of(self, splits: Sequence[str]) -> tuple[str, ...]:
        return tuple(file for split in splits for file in self.splits[split])

    def has_splits(self) -> bool:
        return bool(self.splits or _splits_in_records(self.undivided, self.options))

    def training_splits(self) -> list[str]:
        if len(self.splits) == 1 and role_of(next(iter(self.splits))) is None:
            return list(self.splits)
        return self.named(TRAIN)

    def part(self, wanted: str) -> Source | None:
        """The split with its own files, or else the records that name it. None if there is neither."""
        if wanted == ALL:
            return self.whole()
        if splits := self.named(wanted):
            return Source(self.name, self.files_of(splits))
        files = (*self.undivided, *self.files_of(self.training_splits()))
        if any(is_split(split, wanted) for split in _splits_in_records(files, self.options)):
            return Source(self.name, files, split=wanted)
        return None

    def required_part(self, wanted: str, flag: str) -> Source:
        source = self.part(wanted)
        if source is None:
            raise self.lacks(f"{flag} {wanted}: {self.name} has no such split", flag)
        return source

    def lacks(self, problem: str, flag: str) -> SettingsError:
        names = [split for split in self.splits if split != NO_SPLIT]
        names += _splits_in_records(self.whole().files, self.options)
        if not names:
            return SettingsError(f"{problem}, nor any other. Leave {flag} out.")
        return SettingsError(f"{problem}. Its splits are {listed(names)}. Choose one with {flag} NAME, or {flag} all.")

    def tell(self, *uses: tuple[str, Source | None]) -> None:
        if self.splits:
            notice(f"Splits of {self.name}: {self.described(*uses)}.")

    def described(self, *uses: tuple[str, Source | None]) -> str:
        """`uses` are each what is done, such as "training on", and with which part. Empty without split files."""
        parts = []
        left = dict(self.splits)
        for verb, source in uses:
            files = set(source.files if source else ())
            taken = [split for split in left if left[split][0] in files]
            if taken:
                parts.append(f"{verb} {', '.join(_described(split, left.pop(split)) for split in taken)}")
        if left:
            parts.append(f"leaving out {', '.join(_described(split, files) for split, files in left.items())}")
        return "; ".join(parts)


def _described(split: str, files: Sequence[str]) -> str:
    first = PurePosixPath(files[0]).name
    shown = first if len(files) == 1 else f"{first} and {len(files) - 1:,} more"
    return f"the files of no split ({shown})" if split == NO_SPLIT else f"{split} ({shown})"


def find_datasets(patterns: Sequence[str], options: ReadOptions, config: str | None) -> list[Dataset]:
    datasets: dict[str, Dataset] = {}
    for listing in find_listings(patterns):
        dataset = datasets.setdefault(listing.name, Dataset(listing.name, options))
        splits = splits_of(listing, config) if options.reader_version != 1 else {}  # that one knew no splits
        if not splits:
            dataset.undivided += listing.files
        for split, files in splits.items():
            dataset.splits.setdefault(split, []).extend(files)
    return list(datasets.values())


def check_config(patterns: Sequence[str], config: str | None) -> None:
    if config is not None and not any(map(card_configs, find_listings(patterns))):
        raise SettingsError(f"--data-config {config}: none of the data has a card with configurations. Leave it out.")


def training_parts(datasets: Sequence[Dataset], wanted: str | None) -> list[Source]:
    """`wanted` is --data-split. Beside a dataset that has splits, it leaves those alone that have none."""
    if wanted is None or ROLE_OF_WORD.get(wanted.casefold()) == TRAIN:
        return [_training_part(dataset) for dataset in datasets]
    return _named_parts(datasets, wanted, "--data-split")


def _named_parts(datasets: Sequence[Dataset], wanted: str, flag: str) -> list[Source]:
    divided = [dataset for dataset in datasets if dataset.has_splits()] or datasets
    return [dataset.required_part(wanted, flag) if dataset in divided else dataset.whole() for dataset in datasets]


def _training_part(dataset: Dataset) -> Source:
    if dataset.options.reader_version == 1:
        return dataset.whole()
    splits = dataset.training_splits()
    if len(splits) > 1:
        raise dataset.lacks(f"{dataset.name} has more than one training split", "--data-split")
    if not splits and not dataset.undivided:
        raise dataset.lacks(f"{dataset.name} has no training split", "--data-split")
    return Source(dataset.name, (*dataset.undivided, *dataset.files_of(splits)), split=TRAIN)


def parts_to_show(datasets: Sequence[Dataset], wanted: str | None) -> list[Source]:
    """What training would read. Data that is only for evaluation is shown whole."""
    if wanted is not None:
        return training_parts(datasets, wanted)
    parts = []
    for dataset in datasets:
        is_for_evaluation = dataset.has_splits() and not dataset.training_splits() and dataset.part(TRAIN) is None
        parts.append(dataset.whole() if is_for_evaluation else _training_part(dataset))
    return parts


def validation_part(dataset: Dataset, trained: Source, wanted: str | None) -> Source | None:
    """That of a dataset which is trained on, if it has one. `wanted` is --eval-split."""
    if dataset.options.reader_version == 1:
        return None
    source = dataset.part(wanted or VALIDATION)
    if source is None or not _overlap(source, trained):
        return source
    if wanted is not None:
        raise SettingsError(f"--eval-split {wanted}: that part of {dataset.name} is trained on. Choose another.")
    return None


def _overlap(first: Source, second: Source) -> bool:
    return not set(first.files).isdisjoint(second.files) and splits_overlap(first.split, second.split)


def evaluation_parts(datasets: Sequence[Dataset], wanted: str | None, flag: str = "--eval-split") -> list[Source]:
    """Of datasets that are only evaluated: the validation split, else the test split, else everything."""
    if wanted is not None:
        parts = _named_parts(datasets, wanted, flag)
    else:
        parts = [_evaluation_part(dataset) for dataset in datasets]
    for dataset, part in zip(datasets, parts, strict=True):
        dataset.tell(("evaluating on", part))
    return parts


def _evaluation_part(dataset: Dataset) -> Source:
    if dataset.options.reader_version == 1:
        return dataset.whole()
    return dataset.part(VALIDATION) or dataset.part(TEST) or dataset.whole()


def sources_to_evaluate(settings: Settings) -> list[Source]:
    """For `eval` of --data. Either flag may name the split."""
    flag = "--eval-split" if settings.eval_split else "--data-split"
    return evaluation_parts(_datasets_of(settings), settings.eval_split or settings.data_split, flag)


def sources_to_score(settings: Settings) -> list[Source]:
    """For commands that give a result for each record of --data: all of them, unless --data-split says otherwise."""
    datasets = _datasets_of(settings)
    parts = _named_parts(datasets, settings.data_split or ALL, "--data-split")
    for dataset, part in zip(datasets, parts, strict=True):
        dataset.tell(("reading", part))
    return parts


def _datasets_of(settings: Settings) -> list[Dataset]:
    check_config(settings.data, settings.data_config)
    return find_datasets(settings.data, ReadOptions.of(settings), settings.data_config)


def _splits_in_records(files: Sequence[str], options: ReadOptions) -> list[str]:
    """The splits that records name in a field of their own."""

    def scan(folder: Path) -> None:
        names: dict[str, None] = {}
        for file in files:
            for split in splits_named_in(file, options):
                if split and len(names) < MOST_NAMES:
                    names[split] = None
        write_json(folder / "splits.json", {"names": list(names)})

    if not files or suffix(files[0]) in TOKEN_SUFFIXES:  # a look into one in a bucket would download much of it
        return []
    options = ReadOptions(columns=options.columns, encoding=options.encoding)
    try:
        if not any(itertools.islice(splits_named_in(files[0], options), PEEKED_ROWS)):
            return []
    except InputError:  # such as a file of tokens; if it is a fault, reading will say so
        return []
    return read_json(cached("splits", digest(cache_key(files), options), scan) / "splits.json")["names"]
