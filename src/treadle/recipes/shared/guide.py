"""What `treadle train RECIPE --help` says about a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.settings.run import Settings

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Guide:
    title: str
    """What the recipe is for, in one line of the list of recipes."""
    details: str
    example: Mapping[str, str]
    """The flags of a command that works, by key."""
    flags: tuple[str, ...]
    """The keys of the settings that most runs use, the most needed first."""
    defaults: Callable[[Any], Mapping[str, str]]
    """Takes the settings, and says by key how `build` works out a default. tests/cli holds these to what it does."""
    presets: Mapping[str, str] = field(default_factory=dict)
    """For each other preset, the end of the sentence "The preset NAME is ..."."""


def tuning_defaults(reduced: bool = False) -> dict[str, str]:
    """Those of `dialogue_rates`. Preferences and RL have a `reduced` learning rate."""
    rate = "0.06 / hidden size and at most 1e-3, so 2.9e-5 at 2048; with LoRA 2.9e-4"
    if reduced:
        rate = "0.006 / hidden size and at most 1e-4, so 2.9e-6 at 2048; with LoRA 2.9e-5"
    return {
        "optim.lr": rate,
        "eval_data": "2% of --data is held out, or up to 10% of a small file",
        "tokenizer": "that of --init",
    }


def capped_steps(settings: Settings) -> dict[str, str]:
    """A preset's number of steps is lowered on small data."""
    if settings.steps is None:
        return {}
    return {"steps": f"{settings.steps}, but at most 4 epochs"}
