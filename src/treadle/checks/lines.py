"""A line of the report, and how far apart two results are."""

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
        return CheckResult(name, None, limit, "fail", f"{what}: not finite")
    return CheckResult(name, difference, limit, "pass" if difference <= limit else "fail", what)


def skipped(name: str, reason: str) -> CheckResult:
    return CheckResult(name, None, None, "skip", reason)


def compared(
    name: str, got: Mapping[str, Tensor], want: Mapping[str, Tensor], what: str, limit: float = ROUNDING
) -> CheckResult:
    """The largest relative distance of any tensor, which a failing line names.

    A tensor counts as at least a hundredth of those of its KIND/..., as some gradients are zero but for rounding.
    """
    if odd := got.keys() ^ want.keys():
        return CheckResult(name, None, limit, "fail", f"{what}: only one has {min(odd)}")
    sizes, kinds = {key: _norm(tensor) for key, tensor in want.items()}, dict[str, float]()
    for key, size in sizes.items():
        kind = key.partition("/")[0]
        kinds[kind] = math.hypot(kinds.get(kind, 0), size)
    distances = {key: distance(got[key], want[key], kinds[key.partition("/")[0]] / 100) for key in want}
    worst = max(distances, key=lambda key: math.inf if math.isnan(distances[key]) else distances[key])
    return measured(name, distances[worst], what if distances[worst] <= limit else f"{what}: most in {worst}", limit)


def distance(got: Tensor, want: Tensor, least: float = 0.0) -> float:
    """The norm of the difference over the norm of what is wanted."""
    if got.shape != want.shape:
        return math.inf
    apart = _norm(got.cpu().double() - want.cpu().double())
    return apart / (max(_norm(want), least) or 1.0)


def worst_slot(got: Tensor, want: Tensor) -> float:
    """The same for the worst of N vectors, [N, D]: a leak into one token must not drown among the others."""
    apart, sizes = ((x.cpu().double()).norm(dim=-1) for x in (got - want, want))
    return float((apart / sizes.clamp(min=float(sizes.mean()) or 1.0)).max())


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.cpu().double()))
