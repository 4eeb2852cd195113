"""Weighted mixtures of data sources."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any, Literal

from tyro.constructors import PrimitiveConstructorSpec

from treadle.errors import SettingsError, suggestion
from treadle.settings.values import Amount, Size, field_types, flag


def _named(words: list[str]) -> dict[str, str]:
    table = {}
    for word in words:
        name, _, value = word.rpartition("=")
        table[name] = value
    if "" in table or len(table) < len(words):
        raise SettingsError(f"mixture: expected NAME=VALUE with each name once, found {' '.join(words)!r}.")
    return table


def _lists(words: list[str]) -> dict[str, list[str]]:
    return {name: value.split(",") for name, value in _named(words).items()}


def _stages(words: list[str]) -> dict[str, dict[str, str]]:
    stages: dict[str, list[str]] = {}
    start = None
    for word in words:
        is_weight = "=" in word
        if is_weight and start is not None:
            stages[start].append(word)
        elif not is_weight and word not in stages:
            start = word
            stages[start] = []
        else:
            raise SettingsError(
                "mixture.stages: give each stage a start of its own, then its weights: 80% web=1 code=3."
            )
    return {start: _named(weights) for start, weights in stages.items()}


def _short_form(metavar: str, parse: Callable[[list[str]], Any]) -> Any:
    """How a table is spelled on the command line."""
    return PrimitiveConstructorSpec("*", metavar, parse, lambda value: isinstance(value, dict), list)


def stage_start(start: str) -> int | Fraction:
    """A step, or a share of the run."""
    if not re.fullmatch(r"([0-9]{1,15}|[0-9]{0,3}\.[0-9]{1,15})%?", start):
        raise SettingsError(
            f"mixture.stages: {start!r} is not a start. Give a step, such as 5000, or a share, such as 80% or 0.8."
        )
    if start.isdigit():
        return int(start)
    if start.endswith("%"):
        return Fraction(start.removesuffix("%")) / 100
    return Fraction(start)


@dataclass(frozen=True, kw_only=True)
class MixtureSettings:
    """A data mixture: sample training sequences from several named sources, by weight."""

    weights: Annotated[dict[str, Amount], _short_form("NAME=WEIGHT ...", _named)] = field(
        default_factory=dict, hash=False
    )
    """The sampling weight of each source from the start of the run. A source whose weight is always 0 is only
    evaluated."""
    stages: Annotated[dict[str, dict[str, Amount]], _short_form("START NAME=WEIGHT ... ...", _stages)] = field(
        default_factory=dict, hash=False
    )
    """Weights for later stages of the run. Each stage is its start, as a step or a percentage, followed by its weights:
    80% web=1 code=3."""
    sources: Annotated[dict[str, tuple[str, ...]], _short_form("NAME=PATH,... ...", _lists)] = field(
        default_factory=dict, hash=False
    )
    """The paths of each source. This is --data NAME=PATH in a form that suits a config file."""
    tags: Annotated[dict[str, tuple[str, ...]], _short_form("NAME=TAG,... ...", _lists)] = field(
        default_factory=dict, hash=False
    )
    """Tags for each validation set. Results are also reported for each tag, pooled over its sets."""
    block_rows: Size = 2048
    """Every block of this many sequences holds each source in its exact proportion. A stage can begin only between
    blocks."""
    target_tokens: Size | None = None
    """Simulate a run of this many tokens: every source is shortened so that this run repeats it as often as that one
    would."""
    exhausted: Literal["wrap", "stop-first", "stop-last"] = "wrap"
    """What to do when a source is used up. wrap starts it again. stop-first and stop-last end the run when the first or
    the last source is used up."""
    shuffle_rows: Size = 256
    """A source is shuffled once, in chunks of this many neighbouring sequences."""
    shuffle_window: Size = 512
    """The sequences of this many chunks are then shuffled among themselves."""

    @property
    def stage_weights(self) -> list[dict[str, float]]:
        return [self.weights, *self.stages.values()]

    @property
    def named(self) -> list[str]:
        """Every source that has a weight, in the order first listed."""
        return list(dict.fromkeys(name for stage in self.stage_weights for name in stage))

    @property
    def trained(self) -> list[str]:
        return [name for name in self.named if any(stage.get(name) for stage in self.stage_weights)]

    def check(self, sources: Sequence[str]) -> None:
        """Refuse what is at odds with itself or with the sources' names, if there is data."""
        if not self.weights:
            idle, defaults = replace(self, sources={}, tags={}), MixtureSettings()
            for key in field_types(MixtureSettings):
                if getattr(idle, key) != getattr(defaults, key):
                    raise SettingsError(f"{flag(f'mixture.{key}')} needs weights. Give --mixture.weights NAME=WEIGHT.")
            return
        for start, weights in zip(["0", *self.stages], self.stage_weights, strict=True):
            if not any(weights.values()):
                raise SettingsError(f"mixture: the stage at {start} has no weight above 0. Give it one.")
            if self.exhausted != "wrap" and (self.target_tokens or isinstance(stage_start(start), Fraction)):
                raise SettingsError(
                    f"mixture.exhausted {self.exhausted} lets the data end the run, but mixture.target_tokens and "
                    "stages given as shares need its length in advance. Give stages in steps and no target, or wrap."
                )
        if not sources:
            return
        for name in self.named:
            if name not in sources:
                raise SettingsError(
                    f"mixture: there is a weight for {name!r}, but no such source. {suggestion(name, sources)} "
                    "Name a source with --data NAME=PATH."
                )
        for name in sources:
            if name not in self.named:
                raise SettingsError(
                    f"mixture: the source {name!r} has no weight. Give it one, or 0 to only evaluate on it."
                )
