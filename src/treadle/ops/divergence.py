"""KL divergence between two models' predictions, a chunk of tokens at a time. N tokens, D width."""

import torch
from torch import Tensor

from treadle.ops.loss import Head
from treadle.ops.twins import slow

CHUNK = 256
"""Tokens whose logits exist at once: 250 MB an array for a vocabulary of 250,000."""


def divergence(teacher_hidden: Tensor, teacher_head: Head, hidden: Tensor, head: Head) -> Tensor:
    """The sum over tokens [N, D] of KL(teacher || model), over the whole vocabulary. The teacher gets no gradient."""

    def of(teacher: Tensor, student: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = teacher_head.logits(teacher).log_softmax(-1)
        return (wanted.exp() * (wanted - head.logits(student).log_softmax(-1))).sum()

    if slow() or len(hidden) <= CHUNK:
        return of(teacher_hidden, hidden)
    from torch.utils.checkpoint import checkpoint

    pairs = zip(teacher_hidden.split(CHUNK), hidden.split(CHUNK), strict=True)
    return torch.stack([checkpoint(of, *pair, use_reentrant=False) for pair in pairs]).sum()
