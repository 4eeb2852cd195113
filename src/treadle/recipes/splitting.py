"""What a run trains on and what it is evaluated on. Every recipe takes these steps, and brings its own rule:

data = find_data(settings).map(read)
data = hold_out(data, settings, rule)
evaluations = make_evaluations(settings, data.map(rows).held_out)
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from treadle.batch import Batch
from treadle.data.read.sources import Source, find_sources
from treadle.data.stream import Rows, SubsampledRows
from treadle.errors import SettingsError, suggestion
from treadle.job import Evaluation
from treadle.recipes.mixing import with_sources_as_data
from treadle.settings.run import Settings

T = TypeVar("T")
U = TypeVar("U")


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
    """Held out are the sources of --eval-data, and those to which a mixture never gives weight."""
    mixture = settings.mixture
    sources = {source.name: source for source in find_sources(with_sources_as_data(settings).data)}
    mixture.check(list(sources))
    train = sources
    if sources and mixture.trained:
        # In the order of the weights, so that the data's fingerprint tells which source has which.
        train = {name: sources[name] for name in mixture.trained}

    held_out = {source.name: source for source in find_sources(settings.eval_data)}
    for name in mixture.named:
        if name in held_out and name not in mixture.trained:
            raise SettingsError(f"Two evaluation sets are named {name!r}. Rename one with NAME=PATH.")
    for name, source in sources.items():
        if name not in train:
            held_out[name] = source
    return Split(train, held_out)


def holdout_share(settings: Settings) -> float:
    """How much of each training source is held out."""
    return 0.0 if settings.eval_data else settings.holdout


def hold_out(data: Split[T], settings: Settings, rule: Callable[[str, T, float], tuple[T, T | None]]) -> Split[T]:
    """Take a part from each training source, if the settings ask for that.

    `rule(name, data, share)` returns what is trained on and what is held out, which is None if nothing can be.
    """
    share = holdout_share(settings)
    if not share:
        return data
    train = {}
    held_out = dict(data.held_out)
    for name, whole in data.train.items():
        train[name], part = rule(name, whole, share)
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
    return [Evaluation(samples, adjust=adjust, tags=settings.mixture.tags)]


def _check_tags(settings: Settings) -> None:
    if not settings.mixture.tags or not settings.has_data:
        return
    sources = find_data(settings)
    names = list(sources.held_out)
    if holdout_share(settings):
        names += sources.train
    for name in settings.mixture.tags:
        if name not in names:
            advice = suggestion(name, names) or "Give --eval-data."
            raise SettingsError(f"mixture.tags: no evaluation set is named {name!r}. {advice}")
