"""The result of one check, and how far apart two tensors are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

ROUNDING = 1e-4
"""Float32 sums taken in another order differ by about 1e-6. Faults rarely show less than 1e-2."""
UPDATES = 1e-2
"""An update is a small difference of large weights, and Adam scales up gradients that are only rounding."""


@dataclass(frozen=True)
class CheckResult:
    name: str
    difference: float | None
    limit: float | None
    status: Literal["pass", "fail", "skip"]
    detail: str


def measured(name: str, difference: float, what: str, limit: float = ROUNDING) -> CheckResult:
    if not math.isfinite(difference):
        return failed(name, f"{what}: not finite", limit)
    status: Literal["pass", "fail"] = "pass" if difference <= limit else "fail"
    return CheckResult(name, difference, limit, status, what)


def failed(name: str, reason: str, limit: float = 0.0) -> CheckResult:
    """With no difference to show."""
    return CheckResult(name, None, limit, "fail", reason)


def skipped(name: str, reason: str) -> CheckResult:
    return CheckResult(name, None, None, "skip", reason)


def compared(
    name: str, got: Mapping[str, Tensor], want: Mapping[str, Tensor], what: str, limit: float = ROUNDING
) -> CheckResult:
    """The largest relative distance of any tensor, which a failing result names. Keys are KIND/NAME."""
    unmatched = got.keys() ^ want.keys()
    if unmatched:
        return failed(name, f"{what}: only one has {min(unmatched)}", limit)
    norm_by_kind: dict[str, float] = {}
    for key, tensor in want.items():
        kind = key.partition("/")[0]
        norm_by_kind[kind] = math.hypot(norm_by_kind.get(kind, 0), _norm(tensor))
    distances = {}
    for key in want:
        # Some gradients are zero but for rounding, so a tensor counts as at least a hundredth of its kind.
        kind = key.partition("/")[0]
        difference = distance(got[key], want[key], least_norm=norm_by_kind[kind] / 100)
        distances[key] = math.inf if math.isnan(difference) else difference
    worst = max(distances, key=lambda key: distances[key])
    if distances[worst] > limit:
        what = f"{what}: most in {worst}"
    return measured(name, distances[worst], what, limit)


def distance(got: Tensor, want: Tensor, least_norm: float = 0.0) -> float:
    """The norm of the difference over the norm of what is wanted."""
    if got.shape != want.shape:
        return math.inf
    difference = _norm(got.cpu().double() - want.cpu().double())
    scale = max(_norm(want), least_norm)
    return difference / scale if scale else difference


def worst_distance(got: Tensor, want: Tensor) -> float:
    """The same for the worst of N vectors, [N, D]: a leak into one token must not drown among the others."""
    differences = (got - want).cpu().double().norm(dim=-1)
    norms = want.cpu().double().norm(dim=-1)
    least_norm = float(norms.mean()) or 1.0
    return float((differences / norms.clamp(min=least_norm)).max())


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.cpu().double()))
