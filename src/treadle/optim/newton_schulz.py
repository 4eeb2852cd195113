"""Pushing the singular values of a stack of matrices towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.ops.twins import slow

Round = tuple[float, float, float]

MUON_ROUNDS: tuple[Round, ...] = ((3.4445, -4.7750, 2.0315),)
MUONH_ROUNDS: tuple[Round, ...] = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def newton_schulz(matrices: Tensor, rounds: Sequence[Round], eps: float, dtype: torch.dtype | None = None) -> Tensor:
    """[N, rows, columns] -> the same. Each matrix stands alone."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + eps)
    x = (x.mT if tall else x).to(dtype or x.dtype)
    for a, b, c in rounds:
        gram = x @ x.mT
        if slow():
            x = a * x + (b * gram + c * gram @ gram) @ x
        else:
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)
