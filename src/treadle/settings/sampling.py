"""How tokens are drawn."""

from dataclasses import dataclass

from treadle.errors import SettingsError
from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: Count = 200
    """Stop after this many new tokens."""
    temperature: Amount = 0.8
    """0 is greedy."""
    top_p: Proportion = 1.0
    """Draw from the likeliest tokens that together have this much probability."""
    top_k: Size | None = None
    """Draw from only this many of the likeliest tokens."""
    min_p: Proportion = 0.0
    """Draw from the tokens that have at least this share of the likeliest one's probability."""
    stop: tuple[str, ...] = ()
    """Stop at any of these strings, which is left out of the text."""
    seed: Count = 0
    """The same seed gives the same text."""
    loops: Size | None = None
    """Passes through a looped model's middle. Default: the model's own."""
    batch_size: Size | None = None
    """The most sequences to generate at once. By default it is chosen from the device's memory."""
    cache: bool = True
    """--no-cache is the slow twin: the whole text runs again for each token."""

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise SettingsError("--stop has an empty string, which would stop every text at once. Leave it out.")
