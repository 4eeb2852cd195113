"""The KV cache: what a decoder remembers of earlier tokens while it generates."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor


class Cache:
    def __init__(self) -> None:
        self.length = 0
        """Tokens already seen. The caller advances it after each forward pass."""
        self.state: dict[Hashable, Any] = {}

    def extend(self, key: Hashable, new: Tensor) -> Tensor:
        """Append new [B, T, ...] to what is cached under `key`, and return all of it."""
        stop = self.length + new.shape[1]
        buffer = self.state.get(key)
        if buffer is None or buffer.shape[1] < stop:
            larger = new.new_empty(new.shape[0], 2 * stop, *new.shape[2:])  # doubling keeps the copying linear
            if buffer is not None:
                larger[:, : self.length] = buffer[:, : self.length]
            buffer = larger
            self.state[key] = buffer
        buffer[:, self.length : stop] = new
        return buffer[:, :stop]
