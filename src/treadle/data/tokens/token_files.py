"""Flat files of token ids that other trainers also read and write: HDF5, NumPy, and several forms of .bin."""

import functools
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from treadle.data.read.sources import is_file, local_copy, open_binary, suffix
from treadle.data.tokens.file_array import FileArray
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, import_extra
from treadle.storage.files import check_format, check_is_utf8, replacing
from treadle.storage.fingerprints import digest
from treadle.storage.ranges import BucketFile, LocalFile, RangeFile
from treadle.storage.remote import is_object_store

FORMAT_VERSION = 1
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HEADER_BYTES = 1024
BIN_MAGIC = 20240520
BIN_VARIANTS = {BIN_MAGIC: (1, "<u2"), 20240801: (7, "<u4")}
"""From the header's first word to its second, the version, and the type of a token."""
LLMC_EVALUATION_MAGIC = 20240522
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MAX_CHUNK_BYTES = 256 << 20
"""HDF5 reads a chunk whole, however few of its tokens are wanted."""
MOST_OPEN_HDF5_FILES = 32


@dataclass
class TokenFile:
    path: str
    tokens: Any
    """Has a length, and slices to a numpy array. Never in memory whole."""
    tokenizer: str | None = None
    eos_id: int | None = None
    vocabulary: str | None = None
    """The `vocabulary_digest` of the tokenizer that wrote it."""


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers whose ids mean the same, whatever special tokens were added since."""
    return digest(tokenizer.backend.get_vocab(with_added_tokens=False))


def tokenizer_folder(hdf5_file: Path) -> Path:
    """Where a copy of the tokenizer is kept."""
    return hdf5_file.resolve().with_suffix(".tokenizer")


def is_token_file(path: str) -> bool:
    if suffix(str(path)) in (".bin", ".h5", ".hdf5", ".npy"):
        return True
    magic = _first_bytes(str(path), 8)
    return magic in (HDF5_MAGIC, MEGATRON_MAGIC[:8]) or int.from_bytes(magic[:4], "little") in BIN_VARIANTS


def _first_bytes(path: str, count: int) -> bytes:
    if is_object_store(path):  # an open file there reads many megabytes ahead
        return BucketFile(path).head()[:count]
    with open_binary(path) as file:
        return file.read(count)


def open_token_file(path: str, by_ranges: bool = False) -> TokenFile:
    """A remote file is downloaded. With `by_ranges`, one in a bucket stays there, unless it is HDF5."""
    path = str(path)
    file: RangeFile
    if by_ranges and is_object_store(path):
        file = BucketFile(path)
    else:
        file = LocalFile(local_copy(path))
    start = file.head()[:HEADER_BYTES]
    if not start:
        raise InputError(f"{path}: the file is empty. Prepare it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Fetch the data with: git lfs pull")
    if start.startswith(HDF5_MAGIC) or suffix(path) in (".h5", ".hdf5"):
        return _open_hdf5(path)
    if start.startswith(MEGATRON_MAGIC):
        raise InputError(f"{path} is the index of a Megatron dataset. Give the .bin file beside it.")
    if start.startswith(b"\x93NUMPY") or suffix(path) == ".npy":
        return TokenFile(path, _open_npy(path, file))
    has_header = int.from_bytes(start[:4], "little") in BIN_VARIANTS
    dtype = None if has_header else _megatron_dtype(path)
    if dtype is not None:
        if file.size % np.dtype(dtype).itemsize:
            raise InputError(f"{path}: its size does not fit the type that its index names. Copy it again.")
        return TokenFile(path, FileArray(file, dtype))
    return TokenFile(path, _open_bin(path, file, start))


def megatron_index(path: str) -> str | None:
    """Where Megatron would keep the index of a .bin file."""
    return path.removesuffix(".bin") + ".idx" if path.endswith(".bin") else None


def _megatron_dtype(path: str) -> str | None:
    index = megatron_index(path)
    if index is None or not is_file(index):
        return None
    header = _first_bytes(index, 18)  # the magic, a version of 8 bytes, and the code of the type
    if len(header) < 18 or not header.startswith(MEGATRON_MAGIC):
        return None
    if header[17] not in MEGATRON_DTYPES:
        raise InputError(f"{index} names a type that is no integer, so {path} holds no token ids. Give other data.")
    return MEGATRON_DTYPES[header[17]]


def _open_npy(path: str, file: RangeFile) -> FileArray:
    header = io.BytesIO(file.head())
    try:
        if np.lib.format.read_magic(header) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(
            f"{path}: not a whole NumPy file ({error}). Copy it again, or if it holds bare uint16 ids, name it .bin."
        ) from error
    if len(shape) != 1 or dtype.kind not in "iu" or shape[0] < 1:
        raise InputError(f"{path} is {dtype} of shape {shape}. Token ids are integers in one dimension.")
    if header.tell() + shape[0] * dtype.itemsize > file.size:
        raise InputError(f"{path}: not a whole NumPy file, as it is too short for {shape[0]:,} ids. Copy it again.")
    return FileArray(file, dtype, header.tell(), shape[0])


def _open_bin(path: str, file: RangeFile, start: bytes) -> FileArray:
    """With llm.c's header, or else as bare uint16 ids. `start` is the file's first bytes."""
    size = file.size
    magic, version, count = map(int, np.frombuffer(start.ljust(12, b"\0")[:12], "<i4"))
    if magic == LLMC_EVALUATION_MAGIC:
        raise InputError(f"{path} is one of llm.c's multiple-choice evaluation files, not text. Give its token shards.")
    # Real tokens never run to 500 zeros, so that is a header whatever its first word.
    if magic in BIN_VARIANTS or (len(start) == HEADER_BYTES and not any(start[12:])):
        if magic not in BIN_VARIANTS:
            raise InputError(f"{path}: the header's magic number is {magic}, not {BIN_MAGIC}. Prepare it again.")
        expected, dtype = BIN_VARIANTS[magic]
        if version != expected:
            raise InputError(f"{path}: the header's version is {version}, not {expected}. Prepare it again.")
        if count <= 0 or size != HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise InputError(
                f"{path}: the header claims {count:,} tokens, but the file's size is {size:,} bytes. "
                "It is empty, cut off or damaged: copy or prepare it again."
            )
        return FileArray(file, dtype, HEADER_BYTES)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"{path} is an archive or a model, not bare uint16 ids. Write them with tofile().")
    if size % 2:
        raise InputError(f"{path}: its size, {size:,} bytes, is odd, so it is cut off or not uint16. Prepare it again.")
    words = np.frombuffer(start, "<u2")
    # Read as pairs of 16 bits, wider ids have a high half that is nearly always 0.
    if len(words) >= 64 and words[1::2].max() < 4 < words[::2].max():
        raise InputError(f"{path}: the ids seem wider than 16 bits, and no header says so. Save them as HDF5.")
    return FileArray(file, "<u2")


class _Hdf5Tokens:
    """The dataset `tokens` of a chunked or compressed file, which only h5py can read."""

    def __init__(self, path: str, local: LocalFile, length: int) -> None:
        self.path = path
        self.local = local
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> np.ndarray:
        try:
            dataset = _hdf5_dataset(self.local, os.getpid())
            ids = dataset[index]
            self.local.check_unchanged(os.fstat(dataset.file.id.get_vfd_handle()))
        except (OSError, RuntimeError) as error:
            raise _damaged(self.path, error) from error
        return ids


@functools.lru_cache(MOST_OPEN_HDF5_FILES)
def _hdf5_dataset(local: LocalFile, process: int) -> Any:
    """A handle does not survive a fork, so each process opens its own."""
    local.check_unchanged(local.path.stat())
    return _h5py().File(local.path, "r")["tokens"]


def _h5py() -> Any:
    return import_extra("h5py", "hdf5", "An HDF5 file")


def _damaged(path: str, error: Exception) -> InputError:
    return InputError(f"{path}: not a whole HDF5 file ({error}). Copy or prepare it again.")


def _open_hdf5(path: str) -> TokenFile:
    h5py = _h5py()
    local = LocalFile(local_copy(path))
    try:
        with h5py.File(local.path, "r") as file:
            if not isinstance(file.get("tokens", getlink=True), h5py.HardLink) or not hasattr(file["tokens"], "shape"):
                raise InputError(f"{path}: has no dataset named 'tokens', only {list(file)[:20]}. Rename the ids.")
            dataset = file["tokens"]
            _check_dataset(path, dataset, local.size)
            notes = {**file.attrs, **dataset.attrs}
            check_format({"format_version": int(notes.get("format_version", 1))}, FORMAT_VERSION, path)
            token_file = TokenFile(path, _Hdf5Tokens(path, local, len(dataset)))
            if dataset.chunks is None and dataset.id.get_offset():  # one run of bytes: reading that is faster
                token_file.tokens = FileArray(local, dataset.dtype, dataset.id.get_offset(), len(dataset))
            if "tokenizer" in notes:
                name = notes["tokenizer"]
                token_file.tokenizer = name.decode() if isinstance(name, bytes) else str(name)
            if "eos_id" in notes:
                token_file.eos_id = int(notes["eos_id"])
            if "vocabulary" in notes:
                token_file.vocabulary = str(notes["vocabulary"])
            return token_file
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise _damaged(path, error) from error


def _load_filters(path: str, dataset: Any) -> None:
    """Compression other than gzip and LZF is a plugin, which importing hdf5plugin registers."""
    properties = dataset.id.get_create_plist()
    for number in range(properties.get_nfilters()):
        if not _h5py().h5z.filter_avail(properties.get_filter(number)[0]):
            try:
                import hdf5plugin  # noqa: F401
            except ImportError as error:  # few files need it, so it is in no extra
                raise InputError(f"{path} is compressed by a plugin of HDF5. Run: pip install hdf5plugin") from error


def _check_dataset(path: str, dataset: Any, file_size: int) -> None:
    """Refuse one that is not a list of ids, or that is not all in this file."""
    if dataset.ndim != 1 or dataset.dtype.kind not in "iu" or not dataset.size:
        raise InputError(
            f"{path}: 'tokens' is {dataset.dtype} of shape {dataset.shape}. "
            "It must be one-dimensional (rank 1), of an integer type, and not empty."
        )
    if dataset.external or dataset.is_virtual:
        raise InputError(f"{path}: 'tokens' points into other files. Store the ids in this one.")
    _load_filters(path, dataset)
    if dataset.chunks is None:
        whole = dataset.nbytes <= min(dataset.id.get_storage_size(), file_size)
    else:
        if dataset.chunks[0] * dataset.dtype.itemsize > MAX_CHUNK_BYTES:
            raise InputError(f"{path}: its chunks pass the limit of {MAX_CHUNK_BYTES >> 20} MB. Use smaller ones.")
        whole = dataset.id.get_num_chunks() * dataset.chunks[0] >= len(dataset)
    if not whole:  # HDF5 would read what was never written as zeros
        raise InputError(f"{path}: claims {len(dataset):,} tokens, but not all were written. Prepare it again.")


class _DeferringFile(io.FileIO):
    """HDF5 crashes the process after a write that fails. So the error is kept from it, and raised by `check`."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def write_hdf5(
    path: Path, chunks: Iterable[np.ndarray], tokenizer: str | None, eos_id: int | None, vocabulary: str | None = None
) -> int:
    """Returns the number of tokens."""
    if tokenizer is not None and Path(tokenizer).is_absolute():
        check_is_utf8(Path(tokenizer))
    notes = {"format_version": FORMAT_VERSION, "tokenizer": tokenizer, "eos_id": eos_id, "vocabulary": vocabulary}
    with replacing(path) as scratch, _DeferringFile(scratch, "w+") as output:
        with _h5py().File(output, "w") as file:
            dataset = file.create_dataset("tokens", (0,), "<i4", maxshape=(None,), chunks=(1 << 14,))
            for chunk in filter(len, chunks):
                dataset.resize((len(dataset) + len(chunk),))
                dataset[-len(chunk) :] = chunk
                output.check()
            for holder in (file, dataset):
                holder.attrs.update({key: value for key, value in notes.items() if value is not None})
            count = len(dataset)
        output.check()
    return count


def written_here(path: Path) -> bool:
    """True if `write_hdf5` made the file, and nothing was added since."""
    try:
        with _h5py().File(path, "r") as file:
            return list(file) == ["tokens"] and "format_version" in file.attrs
    except OSError:
        return False


def write_bin(path: Path, tokens: np.ndarray) -> None:
    """A shard in llm.c's format: a header, and then uint16 ids."""
    ids_fit = len(tokens) == 0 or (tokens.min() >= 0 and tokens.max() < 2**16)
    if len(tokens) >= 2**31 or not ids_fit:
        raise InputError(f"{path}: a shard holds fewer than 2**31 ids, each from 0 to 65,535. Use HDF5 for others.")
    header = np.zeros(HEADER_BYTES // 4, "<i4")
    header[:3] = BIN_MAGIC, BIN_VARIANTS[BIN_MAGIC][0], len(tokens)
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(header.tobytes())
        file.write(np.ascontiguousarray(tokens, "<u2").data)
