"""From a recipe's rows, by source, to the stream that the settings ask for and the length of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from treadle.data.read.sources import split_name
from treadle.data.stream import CyclingStream, Rows
from treadle.errors import notice
from treadle.recipes.shared.ordering import Ordering
from treadle.settings.mixture import stage_start
from treadle.settings.override import LENGTHS
from treadle.settings.run import Settings, ShapedSettings, shaped

S = TypeVar("S", bound=Settings)

MANY_EPOCHS = 10
MOST_DEFAULT_EPOCHS = 4
"""Up to about four passes, repeated data is nearly as good as new (Muennighoff et al. 2023)."""


@dataclass(frozen=True)
class DataPlan:
    stream: CyclingStream
    steps: int
    facts: dict[str, Any] = field(default_factory=dict)


def with_sources_as_data(settings: S) -> S:
    """The table of sources is another way to write --data, and a resolved run knows only the one."""
    names_in_data = {split_name(pattern)[0] for pattern in settings.data}
    patterns = []
    for name, paths in settings.mixture.sources.items():
        if name not in names_in_data:
            patterns += [f"{name}={path}" for path in paths]
    return replace(settings, data=(*patterns, *settings.data), mixture=replace(settings.mixture, sources={}))


def has_length(settings: Settings) -> bool:
    return bool(settings.steps or settings.epochs or settings.tokens)


def make_stream(
    settings: Settings,
    parts: Mapping[str, Rows],
    *,
    by_epoch: bool = False,
    shuffle: bool = True,
    limit_length: bool = True,
) -> DataPlan:
    """The caller has set `seq_len`, `batch_rows` and one way of giving the length.

    `by_epoch` ends a step with each epoch, unless it is a mixture, whose sources' epochs end at different times.
    `limit_length` shortens a number of steps or tokens that the user did not give, if the data is small for it.
    """
    settings = shaped(settings)
    settings.mixture.check([])
    ordering = Ordering.of_run(settings, by_epoch, shuffle)
    stream = ordering.plain(parts)
    rows = stream.data

    if settings.steps is not None:
        steps = settings.steps
    elif settings.tokens is not None:
        steps = ordering.steps_for(settings.tokens)
    else:
        steps = stream.steps_for(settings.epochs or 0)
    most_steps = steps
    if limit_length and _length_ignores_data(settings):
        most_steps = stream.steps_for(MOST_DEFAULT_EPOCHS)
    if steps > most_steps:
        notice(
            f"The run stops after {MOST_DEFAULT_EPOCHS} epochs, at step {most_steps:,} instead of {steps:,}. "
            "For another length, give --steps, --epochs or --tokens."
        )
        steps = most_steps
    if settings.mixture.weights:
        return _mixed(settings, parts, ordering, steps)

    epochs = stream.first_row(steps) / len(rows)
    if epochs > MANY_EPOCHS and settings.has_data and settings.epochs is None:
        notice(
            f"Warning: this run repeats its data {epochs:,.0f} times, and may learn it by heart. "
            "Add data, or shorten the run with --epochs."
        )
    return DataPlan(stream, steps, {"rows": len(rows), "epochs": epochs, **ordering.facts(parts, steps)})


def _length_ignores_data(settings: Settings) -> bool:
    chosen_by_user = settings.given & set(LENGTHS) or settings.mixture.target_tokens is not None
    return settings.has_data and settings.epochs is None and not chosen_by_user


def _mixed(settings: ShapedSettings, parts: Mapping[str, Rows], ordering: Ordering, steps: int) -> DataPlan:
    mixture = settings.mixture
    if not settings.has_data:  # a plan or a benchmark: the stand-in rows say nothing of the sources' sizes
        parts = dict.fromkeys(mixture.trained, next(iter(parts.values())))
        mixture = replace(mixture, target_tokens=None, exhausted="wrap")
    stream = ordering.mixed(parts, mixture, steps)

    for start, first_step in zip(mixture.stages, stream.first_steps[1:], strict=True):
        share = stage_start(start)
        if not isinstance(share, int) and first_step != int(share * steps):
            notice(
                f"The mixture's stage at {start} begins after step {first_step:,} of {steps:,} "
                f"({first_step / steps:.1%}), where a block of sequences ends. "
                "A smaller --mixture.block-rows comes closer."
            )

    facts = stream.facts()
    if not settings.has_data:
        facts["components"] = {name: {"tokens": figures["tokens"]} for name, figures in facts["components"].items()}
    elif mixture.target_tokens is None:
        name, figures = max(facts["components"].items(), key=lambda item: item[1]["epochs"])
        if figures["epochs"] > MANY_EPOCHS:
            notice(
                f"Warning: this run repeats {name} {figures['epochs']:,.0f} times, and may learn it by heart. "
                "Add data, or lower its weight."
            )
    rows = len(stream.data)
    epochs = stream.first_row(stream.steps) / rows
    all_facts = {"rows": rows, "epochs": epochs, "mixture": facts, **ordering.facts(parts, steps)}
    return DataPlan(stream, stream.steps, all_facts)
