"""Weighted mixtures of data sources."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MixtureSettings:
    """Draw rows from named sources by weight."""
