"""Every random draw is a pure function of the seed and a name, so no generator state is ever saved or shared."""

import hashlib

import numpy as np
import torch


def derive(seed: int, *names: object) -> int:
    """A seed of its own for the draw that `names` describe."""
    label = "/".join(str(part) for part in (seed, *names))
    digest = hashlib.sha256(label.encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1  # 63 bits, to fit a signed integer


def numpy_generator(seed: int, *names: object) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *names))


def torch_generator(seed: int, *names: object) -> torch.Generator:
    """Always on the CPU, so that draws are the same whatever the device."""
    return torch.Generator().manual_seed(derive(seed, *names))
