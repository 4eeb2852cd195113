"""Named tensors that are read only when asked for, so that no process has to hold a whole model."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.models.prequantized import dequantized
from treadle.storage.files import read_json, write_json

LazyTensor = Callable[[], Tensor]
"""Reads or computes a tensor each time it is called."""
LazyStateDict = dict[str, LazyTensor]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FILE_BYTES = 2**30


def lazy_state_dict(tensors: Mapping[str, Tensor]) -> LazyStateDict:
    """Tensors that are already in memory, as a lazy state dict."""
    return {name: tensor.detach for name, tensor in tensors.items()}


def lazy_apply(function: Callable[..., Tensor], *sources: LazyTensor) -> LazyTensor:
    """`function` of the sources, computed when it is asked for."""
    return lambda: function(*(source() for source in sources))


def lazy_cat(sources: Sequence[LazyTensor]) -> LazyTensor:
    return lambda: torch.cat([source() for source in sources])


def lazy_chunks(source: LazyTensor, count: int) -> list[LazyTensor]:
    def chunk(index: int) -> Tensor:
        return source().chunk(count)[index]

    return [partial(chunk, index) for index in range(count)]


def in_dtype(weights: LazyStateDict, dtype: torch.dtype) -> LazyStateDict:
    return {name: lazy_apply(lambda tensor: tensor.to(dtype), read) for name, read in weights.items()}


def read_file(path: Path) -> LazyStateDict:
    def read(name: str) -> Tensor:
        # Opened each time: pages of a file that stays mapped count as this process's memory.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: not a whole safetensors file ({error}). Copy or download it again.") from error


def write_file(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """With the permissions of any new file. The library would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))  # the library keeps the system's error only as text
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(mode)


def read_weights(folder: Path) -> LazyStateDict:
    """A model folder's tensors, with any that bitsandbytes has quantized as ordinary matrices."""
    return dequantized(read_stored(folder), folder)


def read_stored(folder: Path) -> LazyStateDict:
    """A model folder's tensors under their stored names; none if it has only a configuration."""
    if (folder / SINGLE_FILE).exists():  # it wins over an index beside it, as in transformers
        return read_file(folder / SINGLE_FILE)
    if (folder / INDEX_FILE).exists():
        files = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
        weights: LazyStateDict = {}
        for file in files:
            weights |= read_file(folder / file)
        return weights
    others = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if others:  # starting from random weights beside real ones would be a silent fault
        raise InputError(
            f"{folder} has {others[0].name} but neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "Save the model again with transformers' save_pretrained, which writes them."
        )
    return {}


def write_weights(folder: Path, weights: LazyStateDict) -> None:
    """As transformers lays them out. At most one file's tensors are in memory."""
    # A file's name says how many there are, so the files are named once all are written.
    contents: list[list[str]] = []
    total_size = 0
    for number, tensors in enumerate(_split_into_files(weights)):
        write_file(folder / f"{number}.part", tensors)
        contents.append(list(tensors))
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (folder / "0.part").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _split_into_files(weights: LazyStateDict) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, read in weights.items():
        if size >= FILE_BYTES:
            yield tensors
            tensors.clear()  # in place, which frees them though the caller still has the dictionary
            size = 0
        tensors[name] = read().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensors[name].nbytes
    yield tensors


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied one appears once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def check_names(model: nn.Module, weights: LazyStateDict, place: object) -> None:
    """Refuse missing and unknown weights. A lenient loader would carry on with random values."""
    expected = model_tensors(model).keys()
    for problem, names in (("lacks", expected - weights.keys()), ("has the unknown", weights.keys() - expected)):
        if names:
            listed = ", ".join(sorted(names)[:5])
            if len(names) > 5:
                listed += f" and {len(names) - 5} more"
            raise InputError(f"{place} {problem} weights {listed}. Check that they belong to its configuration.")
