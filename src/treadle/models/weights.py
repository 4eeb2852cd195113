"""Named tensors that are read only when asked for, so that no process has to hold a whole model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.storage.files import read_json, write_json

LazyStateDict = dict[str, Callable[[], Tensor]]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FILE_BYTES = 2**30


def held(tensors: Mapping[str, Tensor]) -> LazyStateDict:
    return {name: tensor.detach for name, tensor in tensors.items()}


def derived(change: Callable[..., Tensor], *sources: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return lambda: change(*(source() for source in sources))


def in_dtype(weights: LazyStateDict, dtype: torch.dtype) -> LazyStateDict:
    return {name: derived(lambda tensor: tensor.to(dtype), read) for name, read in weights.items()}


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
    save_file(tensors, path, {"format": "pt", **(metadata or {})})
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(mode)


def read_weights(folder: Path) -> LazyStateDict:
    """A model folder's tensors under their stored names; none if it has only a configuration."""
    if (folder / INDEX_FILE).exists():
        files = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
        return {name: read for file in files for name, read in read_file(folder / file).items()}
    if (folder / SINGLE_FILE).exists():
        return read_file(folder / SINGLE_FILE)
    others = [path.name for pattern in ("*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern)]
    if others:  # starting from random weights beside real ones would be a silent fault
        raise InputError(
            f"{folder} has {others[0]} but neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "Save the model again with transformers' save_pretrained, which writes them."
        )
    return {}


def write_weights(folder: Path, weights: LazyStateDict) -> None:
    """As transformers lays them out. At most one file's tensors are in memory."""
    files: list[list[str]] = []
    size = 0
    for tensors in _filefuls(weights):
        write_file(folder / f"{len(files)}.part", tensors)
        files.append(list(tensors))
        size += sum(tensor.nbytes for tensor in tensors.values())
    names = [f"model-{n + 1:05d}-of-{len(files):05d}.safetensors" for n in range(len(files))]
    for number, name in enumerate(names if len(files) > 1 else [SINGLE_FILE]):
        (folder / f"{number}.part").rename(folder / name)
    if len(files) > 1:
        places = {tensor: name for name, tensors in zip(names, files, strict=True) for tensor in tensors}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": places})


def _filefuls(weights: LazyStateDict) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, read in weights.items():
        if size >= FILE_BYTES:
            yield tensors
            tensors.clear()
            size = 0
        tensors[name] = read().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensors[name].nbytes
    yield tensors


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and stored buffers; a tied one once."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def check_names(model: nn.Module, weights: LazyStateDict, place: object) -> None:
    """A lenient loader would carry on with random values."""
    wanted = model_tensors(model).keys()
    for problem, names in (("lacks", wanted - weights.keys()), ("has the unknown", weights.keys() - wanted)):
        if names:
            listed = ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            raise InputError(f"{place} {problem} weights {listed}. Check that they belong to its configuration.")
