"""KL divergence between two models' predictions, a chunk of tokens at a time. B rows, T slots, D width."""

import torch
from torch import Tensor

from treadle.ops.loss import Head, at_targets
from treadle.ops.twins import slow

CHUNK = 256
"""Tokens whose logits exist at once: 250 MB an array for a vocabulary of 250,000."""


def divergence(teacher_hidden: Tensor, teacher_head: Head, hidden: Tensor, head: Head, weights: Tensor) -> Tensor:
    """The weighted sum over hidden [B, T, D] of KL(teacher || model). The teacher gets no gradient."""

    def of(weight: Tensor, teacher: Tensor, student: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = teacher_head.logits(teacher).log_softmax(-1)
        got, chances = head.logits(student).log_softmax(-1), wanted.exp()
        # The differences add up to 0 but for the softmaxes' rounding, which they cancel.
        return (weight * (chances * (wanted - got) + (got.detach().exp() - chances)).sum(-1)).sum()

    flat = at_targets(weights, teacher_hidden, hidden)
    if slow() or len(flat[0]) <= CHUNK:
        return of(*flat)
    from torch.utils.checkpoint import checkpoint

    chunks = zip(*(values.split(CHUNK) for values in flat), strict=True)
    return torch.stack([checkpoint(of, *chunk, use_reentrant=False) for chunk in chunks]).sum()
