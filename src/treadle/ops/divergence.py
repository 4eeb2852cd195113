"""KL divergence between two models' predictions, a chunk of tokens at a time. B rows, T slots, D width."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.ops.loss import Head, at_targets
from treadle.ops.twins import slow

CHUNK = 256
"""Tokens whose logits exist at once: 250 MB an array for a vocabulary of 250,000."""


def divergence(teacher_hidden: Tensor, teacher_head: Head, hidden: Tensor, head: Head, weights: Tensor) -> Tensor:
    """The weighted sum over hidden [B, T, D] of KL(teacher || model). The teacher gets no gradient."""

    def weighted_sum(weights: Tensor, teacher_hidden: Tensor, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_logprobs = teacher_head.logits(teacher_hidden).log_softmax(-1)
        logprobs = head.logits(hidden).log_softmax(-1)
        teacher_probs = teacher_logprobs.exp()
        terms = teacher_probs * (teacher_logprobs - logprobs)
        # These differences add up to 0 but for the softmaxes' rounding, which they cancel.
        terms = terms + (logprobs.detach().exp() - teacher_probs)
        return (weights * terms.sum(-1)).sum()

    return sum_in_chunks(weighted_sum, weights, teacher_hidden, hidden)


def sum_in_chunks(weighted_sum: Callable[..., Tensor], weights: Tensor, *per_slot: Tensor) -> Tensor:
    """Adds up a function of weights [N] and other tensors [N, ...] over the targets among weights [B, T]."""
    flat = at_targets(weights, *per_slot)
    if slow() or len(flat[0]) <= CHUNK:
        return weighted_sum(*flat)
    # Each chunk's logits are dropped, and computed again in the backward pass.
    chunks = zip(*(values.split(CHUNK) for values in flat), strict=True)
    sums = [checkpoint(weighted_sum, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum(0)
