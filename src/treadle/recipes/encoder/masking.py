"""Hiding tokens for a model to recover. Every draw follows from a name, so none depends on how rows are split."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.batch import Batch
from treadle.data.stream import CyclingStream, Rows, WrappedStream
from treadle.recipes.encoder.settings import EncoderSettings
from treadle.seeds import numpy_generator

EVALUATION_MASK = 0.12
EVALUATION_NOISE = 0.015
RANDOM_SHARE = 0.25
"""Of the tokens that fine-tuning drops, these become another token rather than MASK."""


class Masker:
    def __init__(self, mask_id: int, specials: Collection[int], size: int) -> None:
        """Random tokens are drawn from the `size` first ids, without the special ones."""
        self.mask_id = mask_id
        self.specials = np.array(sorted({mask_id, *specials}))
        self.ordinary = np.setdiff1d(np.arange(size), self.specials)

    def __call__(self, batch: Batch, mask: float, noise: float, seeds: Iterable[tuple[Any, ...]]) -> Batch:
        """A token becomes MASK, or random, or is a target as it is. `seeds` has a seed and names for each row."""
        tokens = batch.tokens.numpy().copy()
        eligible = batch.real.numpy() & ~np.isin(tokens, self.specials)
        chosen = np.zeros_like(eligible)
        for row, seed in zip(range(len(tokens)), seeds, strict=True):
            generator = numpy_generator(*seed)
            # One draw for each slot decides: below `mask` it is masked, then replaced, then kept as a target.
            draws = np.where(eligible[row], generator.random(tokens.shape[1]), np.inf)
            replaced = (mask <= draws) & (draws < mask + noise)
            tokens[row, draws < mask] = self.mask_id
            tokens[row, replaced] = generator.choice(self.ordinary, replaced.sum())
            chosen[row] = draws < mask + 2 * noise
        weights = torch.from_numpy(chosen).float()
        return replace(batch, tokens=torch.from_numpy(tokens), targets=batch.tokens, weights=weights)


class MaskedRows(Rows):
    """For evaluation: the same masks every time, whatever the run's seed."""

    def __init__(self, data: Rows, masker: Masker) -> None:
        self.data = data
        self.masker = masker

    def __len__(self) -> int:
        return len(self.data)

    def take(self, indices: np.ndarray) -> Batch:
        seeds = [(0, "evaluation", index) for index in indices.tolist()]
        return self.masker(self.data.take(indices), EVALUATION_MASK, EVALUATION_NOISE, seeds)


class Limited(WrappedStream):
    """Another stream, of which the last step takes only what is left of `limit` rows."""

    def __init__(self, source: CyclingStream, limit: int | None) -> None:
        super().__init__(source)
        self.source = source
        self.limit = limit

    def size(self, step: int) -> int:
        size = self.source.size(step)
        if self.limit is None:
            return size
        return min(size, self.limit - self.source.first_row(step))

    def ends_epoch(self, step: int) -> bool:
        return False  # these recipes evaluate by --eval-every alone, as their epochs can be a few steps long


class RampValues(NamedTuple):
    mask: float
    noise: float
    window: int


class MaskedStream(Limited):
    """For pretraining: the shares and the window follow their ramps."""

    def __init__(self, source: CyclingStream, limit: int | None, masker: Masker, settings: EncoderSettings, steps: int):
        super().__init__(source, limit)
        self.masker = masker
        self.settings = settings
        self.steps = steps

    def ramps(self, step: int) -> RampValues:
        step = min(step, self.steps)
        return RampValues(
            mask=self.settings.mask.at(step, self.steps),
            noise=self.settings.noise.at(step, self.steps),
            window=int(self.settings.window.at(step, self.steps)),
        )

    def rows(self, step: int, start: int, stop: int) -> Batch:
        mask, noise, window = self.ramps(step)
        seeds = [(self.settings.order_seed, "mask", step, row) for row in range(start, stop)]
        masked = self.masker(super().rows(step, start, stop), mask, noise, seeds)
        return replace(masked, window=window)

    def describe(self, step: int) -> dict[str, Any]:
        return super().describe(step) | self.ramps(step)._asdict()


class TokenDropout(Limited):
    """For fine-tuning: some tokens are hidden, so that no label comes to rest on one word. The targets stay."""

    def __init__(self, source: CyclingStream, limit: int | None, masker: Masker, share: float, seed: int) -> None:
        super().__init__(source, limit)
        self.masker = masker
        self.share = share
        self.seed = seed

    def rows(self, step: int, start: int, stop: int) -> Batch:
        batch = super().rows(step, start, stop)
        seeds = [(self.seed, "mask", step, row) for row in range(start, stop)]
        noise = self.share * RANDOM_SHARE
        masked = self.masker(batch, self.share - noise, noise, seeds)
        return replace(batch, tokens=masked.tokens)
