"""The tensors of a checkpoint: a PyTorch Distributed Checkpoint in safetensors, which any layout can read."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from treadle import collectives
from treadle.models.weights import Weights

FILE_BYTES = 2**27
"""The writer holds a file's bytes twice over, so files are kept small."""


def write_shards(folder: Path, state: Mapping[str, Tensor]) -> None:
    from torch.distributed import checkpoint as dcp

    files, size = {}, 0
    for name, tensor in state.items():
        files[name] = 1 + size // FILE_BYTES
        size += collectives.local(tensor).nbytes
    with _plain_errors():
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        dcp.save(dict(state), storage_writer=writer, no_dist=collectives.ranks() == 1)


def load_shards(folder: Path, state: Mapping[str, Tensor]) -> None:
    """Fill the tensors of `state` in place."""
    from torch.distributed import checkpoint as dcp

    with _plain_errors():
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load(dict(state), storage_reader=reader, no_dist=collectives.ranks() == 1)


def read_shards(folder: Path) -> Weights:
    """In one process: each tensor is put together from its pieces when it is asked for."""
    pieces: dict[str, list[tuple[Path, list[int]]]] = defaultdict(list)
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, piece in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                pieces[name].append((path, piece["saved_offsets"]))
    return {name: partial(_assemble, name, found) for name, found in pieces.items()}


def _assemble(name: str, pieces: list[tuple[Path, list[int]]]) -> Tensor:
    parts = []
    for path, offsets in pieces:
        with safe_open(path, "pt") as file:
            part = file.get_tensor(name)
        parts.append((part, tuple(slice(a, a + n) for a, n in zip(offsets, part.shape, strict=True))))
    if len(parts) == 1:
        return parts[0][0]
    shape = [max(region[axis].stop for _, region in parts) for axis in range(parts[0][0].ndim)]
    whole = torch.empty(shape, dtype=parts[0][0].dtype)
    for part, region in parts:
        whole[region] = part
    return whole


@contextmanager
def _plain_errors() -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:  # not an Exception, so nothing else would catch it
        raise OSError(str(next(iter(error.failures.values()))[0])) from error
