"""The tensors of a checkpoint: a PyTorch Distributed Checkpoint (DCP) in safetensors, which any layout can read.

DCP writes them and loads them into a run. It is slow to import and fills all tensors at once, so commands that only
read a model take a tensor at a time with safetensors instead.
"""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from treadle import collectives
from treadle.errors import InputError
from treadle.models.weights import LazyStateDict
from treadle.ops.cpu import allocator
from treadle.run.checkpoint_mirror import Mirror, fetch_headers
from treadle.storage.remote import Folder

if TYPE_CHECKING:
    from torch.distributed.checkpoint import HuggingFaceStorageReader

FILE_BYTES = 2**27
"""The writer holds a file's bytes twice over, so files are kept small."""


def write_shards(folder: Path, state: Mapping[str, Tensor], group: collectives.Group = None) -> list[Path]:
    """All ranks call it, and each gets the files that it wrote. What several hold is written once."""
    from torch.distributed import checkpoint as dcp

    allocator.trim()  # or the writer's buffers would come on top of the step's peak
    # The writer takes the first rank's numbers for all, and a pipeline's stages have other tensors.
    file_numbers: dict[str, int] = {}
    for of_one_rank in collectives.gather(_file_numbers(state), group):
        file_numbers.update(of_one_rank)
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}  # safetensors takes no others
    with _calling_dcp():
        dcp.save(tensors, storage_writer=writer, process_group=group)
    return sorted(folder.glob(f"shard-{collectives.rank() + 1:05d}-*.safetensors"))


def _file_numbers(state: Mapping[str, Tensor]) -> dict[str, int]:
    """The file in which each tensor goes, so that each has about `FILE_BYTES`."""
    numbers = {}
    bytes_before = 0
    for name, tensor in state.items():
        numbers[name] = 1 + bytes_before // FILE_BYTES
        bytes_before += collectives.local(tensor).nbytes
    return numbers


def load_shards(folder: Folder, state: Mapping[str, Tensor]) -> None:
    """All ranks call it. It fills the tensors of `state` in place."""
    from torch.distributed import checkpoint as dcp

    from treadle.run.checkpoint_reader import BucketReader

    headers = []
    if not isinstance(folder, Path):
        headers = collectives.on_first_rank(partial(fetch_headers, folder))

    def load() -> None:
        if isinstance(folder, Path):
            reader = dcp.HuggingFaceStorageReader(str(folder))
        else:
            reader = BucketReader(Mirror(folder, headers))
        _check_fit(folder, reader, state)
        with _calling_dcp():
            dcp.load(dict(state), storage_reader=reader, no_dist=True)  # a rank needs no other to find its rows

    collectives.on_every_rank(load)


def _check_fit(folder: Folder, reader: "HuggingFaceStorageReader", state: Mapping[str, Tensor]) -> None:
    entries: Mapping[str, Any] = reader.read_metadata().state_dict_metadata
    for name, tensor in state.items():
        if name not in entries:
            raise InputError(f"{folder} does not fit this run: it has no {name}. Use another --out.")
        shape = entries[name].size
        if shape != tensor.shape:
            raise InputError(
                f"{folder} does not fit this run: it has the shape {list(shape)} for {name}. Use another --out."
            )
        _check_complete(folder, name, shape, [chunk.sizes for chunk in entries[name].chunks])


def _check_complete(folder: Folder, name: str, shape: Sequence[int], piece_shapes: Iterable[Sequence[int]]) -> None:
    """Rows that no file holds would be left as they are, in silence."""
    if sum(map(math.prod, piece_shapes)) != math.prod(shape):
        raise InputError(f"The files in {folder} hold only part of {name}. Use another checkpoint.")


@contextmanager
def _calling_dcp() -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    # One process is what we mean. `catch_warnings` is not safe in the thread of a background save.
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
    try:
        yield
    except CheckpointException as error:  # not an Exception, so nothing else would catch it
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise OSError(str(cause)) from error


class Piece(NamedTuple):
    """The part of a tensor that one rank wrote."""

    file: Path
    offsets: list[int]
    shape: list[int]

    @property
    def region(self) -> tuple[slice, ...]:
        """Where it lies in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.shape, strict=True))


def read_shards(folder: Folder) -> LazyStateDict:
    """In one process: each tensor is put together from its pieces when it is asked for."""
    pieces, mirror = _open(folder)

    def read(name: str) -> Tensor:
        shape = _whole_shape(pieces[name])
        _check_complete(folder, name, shape, [piece.shape for piece in pieces[name]])
        if mirror is not None:
            for piece in pieces[name]:
                mirror.fill(piece.file)
        return _join(name, shape, pieces[name])

    return {name: partial(read, name) for name in pieces}


def stored_shapes(folder: Folder) -> dict[str, list[int]]:
    """In one process, from the files' headers alone."""
    pieces, _ = _open(folder)
    return {name: _whole_shape(of_tensor) for name, of_tensor in pieces.items()}


def _open(folder: Folder) -> tuple[dict[str, list[Piece]], Mirror | None]:
    """Each tensor's pieces and, for a bucket, the local mirror in which their files lie."""
    if isinstance(folder, Path):
        return _find_pieces(folder), None
    mirror = Mirror(folder, fetch_headers(folder))
    return _find_pieces(mirror.folder), mirror


def _find_pieces(folder: Path) -> dict[str, list[Piece]]:
    pieces = defaultdict(list)
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
            for name in file.keys():  # noqa: SIM118
                pieces[name].append(Piece(path, places[name]["saved_offsets"], file.get_slice(name).get_shape()))
    return dict(pieces)


def _whole_shape(pieces: list[Piece]) -> list[int]:
    shape = []
    for axis in range(len(pieces[0].shape)):
        shape.append(max(piece.region[axis].stop for piece in pieces))
    return shape


def _join(name: str, shape: list[int], pieces: list[Piece]) -> Tensor:
    whole = None
    for piece in pieces:
        with safe_open(piece.file, "pt") as file:
            values = file.get_tensor(name)
        if whole is None:  # the first piece gives the dtype
            whole = values.new_empty(shape)
        whole[piece.region] = values
    assert whole is not None
    return whole
