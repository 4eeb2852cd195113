"""The tensors of a checkpoint: a PyTorch Distributed Checkpoint in safetensors, which any layout can read.

PyTorch's writer shares the work among ranks. Reading is by ranges of bytes, which serves a disk and a bucket alike,
and lets a rank take only its own rows.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from treadle import collectives
from treadle.errors import InputError
from treadle.models.weights import LazyStateDict, write_file
from treadle.storage.remote import Folder, names_in

FILE_BYTES = 2**27
"""The writer holds a file's bytes twice over, so files are kept small."""

_OFFSETS = "DCP_SHARDING_INFO"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool}


class Piece(NamedTuple):
    """Some rows of one tensor."""

    file: Folder
    first_byte: int
    rows: range
    shape: list[int]
    dtype: torch.dtype


def write_shards(folder: Path, state: Mapping[str, Tensor], group: collectives.Group = None) -> list[Path]:
    """All ranks call it, and each gets the files that it wrote. What several hold is written once."""
    numbers, size = {}, 0
    for name, tensor in state.items():
        numbers[name] = 1 + size // FILE_BYTES
        size += collectives.local(tensor).nbytes
    if collectives.ranks() == 1:
        _write_alone(folder, state, numbers)
    else:
        from torch.distributed import checkpoint as dcp

        # The writer takes the first rank's numbers for all, and a pipeline's stages have other tensors.
        numbers = {name: number for found in collectives.gather(numbers, group) for name, number in found.items()}
        writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
        try:
            dcp.save(dict(state), storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:  # not an Exception, so nothing else would catch it
            raise OSError(str(next(iter(error.failures.values()))[0])) from error
    return sorted(folder.glob(f"shard-{collectives.rank() + 1:05d}-*.safetensors"))


def _write_alone(folder: Path, state: Mapping[str, Tensor], numbers: Mapping[str, int]) -> None:
    """The same files without PyTorch's writer, which takes longer to import than a small run takes to train."""
    for number in set(numbers.values()):
        tensors = {name: state[name].cpu().contiguous() for name in state if numbers[name] == number}
        offsets = {name: {"saved_offsets": [0] * tensor.ndim} for name, tensor in tensors.items()}
        file = folder / f"shard-00001-model-{number:05d}-of-{max(numbers.values()):05d}.safetensors"
        try:
            write_file(file, tensors, {"DCP_VERSION": "1.0", _OFFSETS: json.dumps(offsets)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def load_shards(folder: Folder, state: Mapping[str, Tensor]) -> None:
    """Fill the tensors of `state` in place."""
    pieces = collectives.on_first_rank(partial(_find_pieces, folder))

    def load() -> None:
        for name, tensor in state.items():
            if name not in pieces or _shape(pieces[name]) != tensor.shape:
                found = f"the shape {list(_shape(pieces[name]))} for" if name in pieces else "no"
                raise InputError(f"{folder} does not fit this run: it has {found} {name}. Use another --out.")
            own = collectives.local(tensor)
            own.copy_(_read(name, pieces[name], collectives.local_rows(tensor)).view(own.shape))

    collectives.on_every_rank(load)


def read_shards(folder: Folder) -> LazyStateDict:
    """In one process: each tensor is put together from its pieces when it is asked for."""
    return {name: partial(_read, name, found) for name, found in _find_pieces(folder).items()}


def _find_pieces(folder: Folder) -> dict[str, list[Piece]]:
    def in_file(file: Folder) -> dict[str, Piece]:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        offsets, found = json.loads(header.pop("__metadata__")[_OFFSETS]), {}
        for name, entry in header.items():
            first, count = (*offsets[name]["saved_offsets"], 0)[0], (*entry["shape"], 1)[0]
            rows, start = range(first, first + count), 8 + length + entry["data_offsets"][0]
            found[name] = Piece(file, start, rows, entry["shape"], _DTYPES[entry["dtype"]])
        return found

    pieces = defaultdict(list)
    with ThreadPoolExecutor(16) as pool:  # a bucket is slow to answer each request
        for found in pool.map(in_file, [folder / name for name in names_in(folder) if name.endswith(".safetensors")]):
            for name, piece in found.items():
                pieces[name].append(piece)
    return dict(pieces)


def _shape(pieces: list[Piece]) -> tuple[int, ...]:
    return (sum(len(piece.rows) for piece in pieces), *pieces[0].shape[1:]) if pieces[0].shape else ()


def _read(name: str, pieces: list[Piece], rows: range | None = None) -> Tensor:
    shape, dtype = _shape(pieces), pieces[0].dtype
    rows = range(shape[0] if shape else 1) if rows is None else rows
    row_bytes, filled = math.prod(shape[1:]) * dtype.itemsize, 0
    values = torch.empty(len(rows) * row_bytes, dtype=torch.uint8)
    for piece in pieces:
        first, stop = max(rows.start, piece.rows.start), min(rows.stop, piece.rows.stop)
        if first < stop:
            with piece.file.open("rb") as stream:
                stream.seek(piece.first_byte + (first - piece.rows.start) * row_bytes)
                filled += stream.readinto(
                    values.numpy().data[(first - rows.start) * row_bytes : (stop - rows.start) * row_bytes]
                )
    if filled != len(values):
        raise InputError(f"{pieces[0].file} and the files beside it hold only part of {name}. Use another checkpoint.")
    return values.view(dtype).view((len(rows), *shape[1:]) if shape else ())
