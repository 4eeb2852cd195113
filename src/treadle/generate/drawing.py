"""From logits to tokens. B sequences, V vocabulary."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import TreadleError
from treadle.settings.sampling import Sampling

SMALLEST_TEMPERATURE = 1e-30
"""Smaller ones round to 0 in fp32."""
LIKELY_ENOUGH = 256
"""This many tokens usually reach top-p, and finding them is far quicker than sorting the vocabulary."""


def draw(logits: Tensor, sampling: Sampling, streams: Sequence[np.random.Generator]) -> tuple[list[int], list[float]]:
    """A token for each row of logits [B, V], from that row's random stream, and its log-probability.

    The log-probability is that of logits / temperature, before top-k, top-p and min-p. Greedy decoding divides by 1.
    """
    largest, likeliest = logits.max(-1, keepdim=True)
    scaled = logits - largest  # with the largest at 0, a tiny temperature cannot overflow
    if sampling.temperature > 0:
        scaled /= max(sampling.temperature, SMALLEST_TEMPERATURE)
    weights = scaled.exp()  # in proportion to the probabilities; the likeliest token has 1
    log_total = weights.sum(-1).log()
    tokens = likeliest
    if sampling.temperature > 0:
        _drop_unlikely(weights, sampling)
        tokens = _choose(weights, streams)
    logprobs = scaled.gather(1, tokens)[:, 0] - log_total
    if logprobs.isnan().any():  # the token would be an arbitrary one
        raise TreadleError("The model's outputs are not finite. Try --precision fp32, or other weights.")
    return tokens[:, 0].tolist(), logprobs.tolist()


def _drop_unlikely(weights: Tensor, sampling: Sampling) -> None:
    """Top-k, then top-p of what is left, then min-p, as transformers orders them. Tokens that tie stay together."""
    size = weights.shape[1]
    if sampling.top_k is not None and sampling.top_k < size:
        weights.masked_fill_(weights < weights.topk(sampling.top_k).values[:, -1:], 0)
    if sampling.top_p < 1:
        wanted = sampling.top_p * weights.sum(-1, keepdim=True)
        ranked = weights.topk(min(LIKELY_ENOUGH, size)).values
        if (ranked.sum(-1, keepdim=True) < wanted).any():
            ranked = weights.sort(descending=True).values
        last_kept = (ranked.cumsum(-1)[:, :-1] < wanted).sum(-1, keepdim=True)
        weights.masked_fill_(weights < ranked.gather(1, last_kept), 0)
    if sampling.min_p > 0:
        weights.masked_fill_(weights < sampling.min_p, 0)


def _choose(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """[B, 1] a token for each row, in proportion to its weight.

    The largest weight / exponential noise wins. Rounding seldom changes that winner, whereas it often moves a point
    on a cumulative sum to the next token. Choosing a block first, then a token in it, needs only 2 sqrt(V) numbers,
    so they can come from the host and be the same on any device.
    """
    rows, size = weights.shape
    side = math.isqrt(size - 1) + 1
    blocks = F.pad(weights, (0, side * side - size)).view(rows, side, side)
    drawn = np.stack([stream.standard_exponential((2, side)) for stream in streams])
    noise = torch.from_numpy(drawn).float().clamp(min=1e-30).to(weights.device)  # [B, 2, side]
    block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
    within = (blocks[torch.arange(rows, device=weights.device), block] / noise[:, 1]).argmax(-1)
    return (block * side + within)[:, None]
