"""From a recipe's rows, by source, to the stream that the settings ask for and the length of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from treadle.data.mixture import Mixture
from treadle.data.read.sources import Source, find_sources, split_name
from treadle.data.stream import BatchSizes, ByEpoch, ConcatRows, CyclingStream, Epochs, Rows, Stream
from treadle.errors import SettingsError, notice, suggestion
from treadle.settings.mixture import stage_start
from treadle.settings.run import Settings

S = TypeVar("S", bound=Settings)

MANY_EPOCHS = 10


@dataclass(frozen=True)
class DataPlan:
    stream: Stream
    steps: int
    facts: dict[str, Any] = field(default_factory=dict)


def with_sources_as_data(settings: S) -> S:
    """The table of sources is another way to write --data, and a resolved run knows only the one."""
    table, given = settings.mixture.sources, {split_name(pattern)[0] for pattern in settings.data}
    named = [f"{name}={path}" for name, paths in table.items() if name not in given for path in paths]
    return replace(settings, data=(*named, *settings.data), mixture=replace(settings.mixture, sources={}))


def _sources(settings: Settings) -> dict[str, Source]:
    found = {source.name: source for source in find_sources(with_sources_as_data(settings).data)}
    settings.mixture.check(list(found))
    return found


def training_sources(settings: Settings) -> list[Source]:
    """A mixture's come in the order of its weights, so that the data's fingerprint tells which has which."""
    found = _sources(settings)
    return [found[name] for name in settings.mixture.trained or found] if found else []


def evaluation_sources(settings: Settings) -> list[Source]:
    """Those of --eval-data, and those to which a mixture never gives weight. Without the first, hold out as well."""
    mix, given = settings.mixture, find_sources(settings.eval_data)
    idle = [name for name in mix.named if name not in mix.trained]
    if twice := [source.name for source in given if source.name in idle]:
        raise SettingsError(f"Two evaluation sets are named {twice[0]!r}. Rename one with NAME=PATH.")
    return given + [source for name, source in (_sources(settings) if idle else {}).items() if name in idle]


def source_tags(settings: Settings) -> dict[str, tuple[str, ...]]:
    """Further evaluation tags, by source."""
    tags = settings.mixture.tags
    if tags and settings.has_data:
        held_out = training_sources(settings) if settings.holdout and not settings.eval_data else []
        names = [source.name for source in evaluation_sources(settings) + held_out]
        if unknown := [name for name in tags if name not in names]:
            advice = suggestion(unknown[0], names) or "Give --eval-data."
            raise SettingsError(f"mixture.tags: no evaluation set is named {unknown[0]!r}. {advice}")
    return tags


def make_stream(
    settings: Settings, parts: Mapping[str, Rows], *, by_epoch: bool = False, shuffle: bool = True
) -> DataPlan:
    """`seq_len`, `batch_rows` and one way of giving the length are set.

    `by_epoch` ends a step with each epoch, unless it is a mixture, whose sources' epochs end at different times.
    """
    assert settings.batch_rows is not None and settings.seq_len is not None
    settings.mixture.check([])
    source_tags(settings)  # so that a wrong tag is refused even where nothing is evaluated
    rows, sizes = ConcatRows(list(parts.values())), BatchSizes(settings.batch_rows, settings.batch_schedule)
    in_epochs = ByEpoch if by_epoch and not settings.mixture.weights else CyclingStream
    stream = in_epochs(rows, sizes, Epochs(len(rows), settings.order_seed, shuffle))
    if settings.steps is not None:
        steps = settings.steps
    elif settings.tokens is not None:
        steps = max(1, sizes.steps_for(settings.tokens / settings.seq_len))
    else:
        steps = stream.steps_for(settings.epochs or 0)
    if settings.mixture.weights:
        return _mixed(settings, parts, sizes, steps, shuffle)
    epochs = stream.first_row(steps) / len(rows)
    if epochs > MANY_EPOCHS and settings.has_data and settings.epochs is None:
        notice(
            f"Warning: this run repeats its data {epochs:,.0f} times, and may learn it by heart. "
            "Add data, or shorten the run with --epochs."
        )
    return DataPlan(stream, steps, {"rows": len(rows), "epochs": epochs})


def _mixed(settings: Settings, parts: Mapping[str, Rows], sizes: BatchSizes, steps: int, shuffle: bool) -> DataPlan:
    mix = settings.mixture
    if not settings.has_data:  # a plan or a benchmark: the stand-in rows say nothing of the sources' sizes
        parts = dict.fromkeys(mix.trained, next(iter(parts.values())))
        mix = replace(mix, target_tokens=None, exhausted="wrap")
    stream = Mixture(parts, mix, sizes, steps, settings.seq_len or 1, settings.order_seed, shuffle)
    for start, first in zip(mix.stages, stream.first_steps[1:], strict=True):
        share = stage_start(start)
        if not isinstance(share, int) and first != int(share * steps):
            notice(
                f"The mixture's stage at {start} begins after step {first:,} of {steps:,} ({first / steps:.1%}), "
                "where a block of rows ends. A smaller --mixture.block-rows comes closer."
            )
    facts = stream.facts()
    if not settings.has_data:
        facts["components"] = {name: {"tokens": figures["tokens"]} for name, figures in facts["components"].items()}
    elif mix.target_tokens is None:
        name, figures = max(facts["components"].items(), key=lambda item: item[1]["epochs"])
        if figures["epochs"] > MANY_EPOCHS:
            notice(
                f"Warning: this run repeats {name} {figures['epochs']:,.0f} times, and may learn it by heart. "
                "Add data, or lower its weight."
            )
    rows = len(stream.data)
    return DataPlan(
        stream, stream.steps, {"rows": rows, "epochs": stream.first_row(stream.steps) / rows, "mixture": facts}
    )
