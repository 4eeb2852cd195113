"""Orthogonalising a stack of matrices for Muon: the Newton-Schulz iteration pushes singular values towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.ops.layers import by_hand, stacked_matmul
from treadle.ops.twins import slow

Round = tuple[float, float, float]
"""The coefficients of one iteration, which turns each singular value s into a s + b s^3 + c s^5."""

MUON_ROUNDS: tuple[Round, ...] = ((3.4445, -4.7750, 2.0315),)
MUONH_ROUNDS: tuple[Round, ...] = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def newton_schulz(matrices: Tensor, rounds: Sequence[Round], eps: float, dtype: torch.dtype | None = None) -> Tensor:
    """[N, rows, columns] -> the same. Each matrix is treated on its own, and the products are in `dtype`."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + eps)  # no singular value is then above 1
    tall = matrices.shape[-2] > matrices.shape[-1]
    if tall:  # transposed, it has the smaller Gram matrix
        x = x.mT
    if dtype is not None:
        x = x.to(dtype)
    for a, b, c in rounds:
        gram = stacked_matmul(x, x.mT)
        if slow():
            x = a * x + (b * gram + c * gram @ gram) @ x
        elif by_hand(x) and x.dtype != torch.bfloat16:  # which would round the sums twice
            polynomial = stacked_matmul(gram, gram).mul_(c).add_(gram, alpha=b)
            polynomial.diagonal(dim1=-2, dim2=-1).add_(a)
            x = stacked_matmul(polynomial, x)
        else:
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if tall:
        x = x.mT
    return x.to(matrices.dtype)
