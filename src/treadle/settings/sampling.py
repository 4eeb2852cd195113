"""How tokens are drawn."""

from dataclasses import dataclass

from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: Count = 200
    """Stop after this many new tokens."""
    temperature: Amount = 0.8
    """0 is greedy."""
    top_p: Proportion = 1.0
    """Draw from the likeliest tokens that together have this much probability."""
    seed: Count = 0
    """The same seed gives the same text."""
    loops: Size | None = None
    """Passes through a looped model's middle. Default: the model's own."""
    cache: bool = True
    """--no-cache is the slow twin: the whole text runs again for each token."""
