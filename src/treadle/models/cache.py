"""What a decoder remembers of earlier tokens while it generates."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor


class Cache:
    def __init__(self) -> None:
        self.length = 0
        """Tokens already seen. The caller advances it after each forward pass."""
        self.state: dict[Hashable, Any] = {}

    def extend(self, key: Hashable, new: Tensor) -> Tensor:
        """Append new [B, T, ...] to what is stored under `key`, and return all of it."""
        stop = self.length + new.shape[1]
        stored = self.state.get(key)
        if stored is None or stored.shape[1] < stop:
            grown = new.new_empty(new.shape[0], 2 * stop, *new.shape[2:])  # doubling keeps the copying linear
            if stored is not None:
                grown[:, : self.length] = stored[:, : self.length]
            stored = self.state[key] = grown
        stored[:, self.length : stop] = new
        return stored[:, :stop]
