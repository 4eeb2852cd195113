"""How the problems of a task are answered and scored."""

from dataclasses import dataclass

from treadle.errors import SettingsError
from treadle.settings.sampling import Sampling
from treadle.settings.values import Amount, Count, Proportion, Size


@dataclass(frozen=True, kw_only=True)
class ProblemSettings:
    reward: tuple[str, ...] = ()
    """Generate an answer to each record, and score it with this reward: exact, number, regex:PATTERN, FILE.py:FUNCTION
    or a reward model."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward function. Default: 1 each."""
    max_tokens: Size = 512
    """The most new tokens in an answer."""
    samples: Size = 1
    """Number of answers to sample for each problem. More than one gives pass@k."""
    temperature: Amount | None = None
    """Sampling temperature. Default: 0 (greedy) for one answer, and 0.8 for several."""
    top_p: Proportion = 1.0
    """Nucleus sampling: sample from the likeliest tokens that together have this probability."""
    top_k: Size | None = None
    """Sample from only this many of the likeliest tokens."""
    min_p: Proportion = 0.0
    """Sample only from tokens that have at least this fraction of the likeliest token's probability."""
    stop: tuple[str, ...] = ()
    """End an answer at any of these strings."""
    seed: Count = 0
    """Random seed. The same seed gives the same answers."""
    batch_size: Size | None = None
    """The most answers to generate at once. Default: chosen from the device's memory."""

    def sampling(self) -> Sampling:
        temperature = self.temperature
        if temperature is None:
            temperature = 0 if self.samples == 1 else Sampling.temperature
        check_samples(self.samples, temperature)
        return Sampling(
            max_tokens=self.max_tokens,
            temperature=temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            stop=self.stop,
            seed=self.seed,
            batch_size=self.batch_size,
        )


def check_samples(samples: int, temperature: float) -> None:
    if samples < 1:
        raise SettingsError(f"--samples is {samples}. It must be 1 or more.")
    if samples > 1 and temperature == 0:
        raise SettingsError(f"At --temperature 0, all {samples} samples would be the same. Leave out one of the two.")
