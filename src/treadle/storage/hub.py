"""Models and tokenizers by name: a local path, or a repository on the Hugging Face Hub."""

import functools
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from treadle.errors import InputError
from treadle.storage.cache import cached
from treadle.storage.files import read_json
from treadle.storage.fingerprints import digest

CARD_FILE = "README.md"
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
_HUB_URL = re.compile(r"hf://(models/)?(?!datasets/|spaces/|buckets/)(?P<name>[^/]+/[^/]+)/?")
_DESCRIPTION = ["*.json", "*.jinja", "vocab.txt", "merges.txt", "*.py"]  # code runs only with --trust-remote-code
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*", "adapter_model.safetensors"]
_INDEX = "model.safetensors.index.json"

_downloaded: dict[str, Path] = {}
"""By name, the snapshot that this process uses."""
_weights_are_optional = ContextVar("weights_are_optional", default=False)


def locate(name: str | Path, *, weights: bool) -> Path:
    """The local path if there is one; else the repository's files, downloaded once."""
    name = without_scheme(name)
    path = Path(name).expanduser()
    if path.exists():
        return path
    meant_as_path = path.suffix == ".pt" or path.parent.name == "runs"
    if meant_as_path or not _REPOSITORY.fullmatch(str(name)):
        raise InputError(f"{name}: no such file or folder. Check the path.")
    if weights and weights_are_optional():
        return _as_far_as_downloaded(str(name))
    return _download(str(name), weights)


def without_scheme(name: str | Path) -> str:
    """hf://org/model is the Hub's org/model."""
    url = _HUB_URL.fullmatch(str(name))
    return url["name"] if url else str(name)


def split_revision(name: str) -> tuple[str, str | None]:
    """org/model@revision as its two parts. A path has no revision."""
    if "@" not in name or not _REPOSITORY.fullmatch(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision


def hub_model(name: str | None) -> dict[str, str] | None:
    """The name, commit and licence of a model that has been opened, if it came from the Hub."""
    from huggingface_hub import metadata_load

    name = without_scheme(name or "")
    if not _REPOSITORY.fullmatch(name) or Path(name).exists() or name not in _downloaded:
        return None
    folder = _downloaded[name]
    model = {"name": split_revision(name)[0], "commit": folder.name}
    with suppress(Exception):  # there may be no card, or one that is not YAML
        model["license"] = str(metadata_load(folder / CARD_FILE)["license"])
    return model


@contextmanager
def optional_weights() -> Iterator[None]:
    """Inside, no weights are downloaded, and a model's configuration can stand in for it. It is for planning."""
    before = _weights_are_optional.set(True)
    try:
        yield
    finally:
        _weights_are_optional.reset(before)


def weights_are_optional() -> bool:
    return _weights_are_optional.get()


def may_lack_weights(name: str) -> bool:
    """Whether it names a Hub model whose weights a plan has left undownloaded."""
    return weights_are_optional() and not Path(name).expanduser().exists()


def _as_far_as_downloaded(name: str) -> Path:
    """With its weights if they are all here already, and otherwise as a folder that has only a configuration."""
    folder = _download(name, False)
    if not (folder / "config.json").exists():  # an adapter, which is small, and is described by its tensors
        return _download(name, True)
    index = folder / _INDEX
    if not index.exists() or all((folder / file).exists() for file in read_json(index).get("weight_map", {}).values()):
        return folder

    def copy_description(into: Path) -> None:
        shutil.copytree(folder, into, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)

    return cached("descriptions", digest(name, folder.name), copy_description)


@functools.cache
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        folder = _snapshot(*split_revision(name), weights)
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{name}: the repository has no such branch, tag or commit. Check what follows the @."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{split_revision(name)[0]}, "
            "then run: hf auth login"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a local path nor a model on the Hub. Check the name. "
            "If it is private, run: hf auth login"
        ) from error
    except Exception as error:  # what the client raises for a failed connection differs between its versions
        raise InputError(
            f"{name} is not a local path, and it could not be fetched from the Hub ({first_line(error)}). "
            "Check the name and the network, or download it elsewhere and give its folder."
        ) from error
    if weights and not any(folder.glob("*.safetensors*")):
        raise InputError(
            f"{name} has no safetensors weights on the Hub or in the local cache. "
            "Load it with transformers, call save_pretrained, and give that folder."
        )
    _downloaded[name] = folder
    return folder


def _snapshot(repository: str, revision: str | None, weights: bool) -> Path:
    """The model at the top of a repository. Other formats and other models, in folders or beside it, are left."""
    from huggingface_hub import snapshot_download

    patterns = [*_DESCRIPTION, CARD_FILE]
    if weights:
        patterns += _WEIGHTS
    revision = _commit_of_config(repository, revision) or revision
    folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))

    further = []
    if (folder / "chat_template.jinja").exists():
        further.append("additional_chat_templates/*.jinja")
    if weights and (folder / "writer.json").exists():
        further += ["writer.safetensors", "reader/*"]
    if weights and (folder / _INDEX).exists():
        shards = set(read_json(folder / _INDEX).get("weight_map", {}).values())
        further += [shard for shard in shards if shard.endswith(".safetensors") and not (folder / shard).exists()]
    if further:  # at the same commit, though the branch may have moved
        snapshot_download(repository, revision=folder.name, allow_patterns=further)
    return folder


def _commit_of_config(repository: str, revision: str | None) -> str | None:
    """The commit that transformers would load. On a mirror, the API may name another, whose files cannot be listed."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:  # an adapter or a tokenizer
        return None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
