"""A recipe's default learning rates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.settings.optim import RATES, OptimSettings

Rates = Mapping[str, Mapping[str, float]]
"""A recipe's default learning rates: by the optimizer's name, and then by the setting's."""

USUAL_RATES: Rates = {
    "adamw": {"lr": 3e-4},
    "muon": {"lr": 0.02, "adam_lr": 3e-3},
    "muonh": {"lr": 0.01, "adam_lr": 2.3e-3},
    "adamh": {"lr": 0.01, "adam_lr": 2.3e-3},
}
"""For an optimizer that a recipe has no rates of its own for."""


def resolve_rates(optim: OptimSettings, rates: Rates) -> OptimSettings:
    """The rates that the user did not give are the recipe's, scaled as the main one is."""
    defaults = rates.get(optim.name, USUAL_RATES[optim.name])
    scale = 1.0 if optim.lr is None else optim.lr / defaults["lr"]
    chosen: dict[str, Any] = {}
    for key in RATES:
        if key in defaults and getattr(optim, key) is None:
            chosen[key] = defaults[key] * scale
    return replace(optim, **chosen)
