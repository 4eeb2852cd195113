"""Hashes by which a stored model is known, wherever it lies and however its tensors are spread over files."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from treadle.models.weights import LazyStateDict, read_file, read_weights
from treadle.storage.files import read_json
from treadle.storage.fingerprints import digest, file_digest, remembered

_DESCRIPTIONS = ("config.json", "adapter_config.json", "adapter_base.json", "writer.json")
_INCIDENTAL_KEYS = {"_name_or_path", "base_model_name_or_path", "name", "settings", "transformers_version", "use_cache"}
"""They say where a model lies or what wrote it, and not what it computes."""


def model_digest(path: Path) -> str:
    """Of a model folder's weights and configuration, or of a .pt file."""
    if path.is_file():
        return file_digest(path)
    if (path / "config.json").exists():
        weights = read_weights(path)
    else:
        weights = {}
        for file in sorted(path.glob("*.safetensors")):
            weights |= read_file(file)
    return digest(description_digest(path), weights_digest(weights, path))


def description_digest(folder: Path) -> str:
    files = [folder / name for name in _DESCRIPTIONS if (folder / name).exists()]
    return digest([_essential(read_json(file)) for file in files])


def weights_digest(weights: LazyStateDict, folder: Path | None) -> str:
    """`folder` is where all of them are read from, if there is such a one. Then they are not read a second time."""

    def compute() -> str:
        content = hashlib.sha256()
        for name, read in sorted(weights.items()):
            tensor = read().contiguous()
            content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            content.update(tensor.flatten().view(torch.uint8).numpy().data)
        return content.hexdigest()

    if folder is None:
        return compute()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*.json")])
    return remembered(digest("tensors", sorted(weights)), files, compute)


def _essential(description: dict[str, Any]) -> dict[str, Any]:
    essential = {}
    for key, value in description.items():
        if key not in _INCIDENTAL_KEYS:
            essential[key] = _essential(value) if isinstance(value, dict) else value
    return essential
