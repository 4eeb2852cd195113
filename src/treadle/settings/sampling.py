"""How tokens are drawn."""

from dataclasses import dataclass

from treadle.errors import SettingsError
from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: Count = 200
    """The most new tokens to generate."""
    temperature: Amount = 0.8
    """Sampling temperature. 0 is greedy decoding."""
    top_p: Proportion = 1.0
    """Nucleus sampling: sample from the likeliest tokens that together have this probability."""
    top_k: Size | None = None
    """Sample from only this many of the likeliest tokens."""
    min_p: Proportion = 0.0
    """Sample only from tokens that have at least this fraction of the likeliest token's probability."""
    stop: tuple[str, ...] = ()
    """Stop at any of these strings. The string is left out of the text."""
    seed: Count = 0
    """Random seed. The same seed gives the same text."""
    loops: Size | None = None
    """The loop count of a looped model. Default: the model's own."""
    batch_size: Size | None = None
    """The most sequences to generate at once. Default: chosen from the device's memory."""
    cache: bool = True
    """Use a KV cache. With --no-cache the whole text is run again for each token, which is slow and serves only as a
    check."""

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise SettingsError("--stop has an empty string, which would stop every text at once. Leave it out.")
