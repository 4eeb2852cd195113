"""Models and tokenizers by name: a local path, or a repository on the Hugging Face Hub."""

import functools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from treadle.errors import InputError, TreadleError
from treadle.storage.cache import cached, digest
from treadle.storage.files import read_json
from treadle.storage.local_paths import remove_local_paths
from treadle.storage.outputs import written_files

CARD_FILE = "README.md"
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
_HUB_URL = re.compile(r"hf://(models/)?(?!datasets/|spaces/|buckets/)(?P<name>[^/]+/[^/]+)/?")
_DESCRIPTION = ["*.json", "*.jinja", "vocab.txt", "merges.txt", "*.py"]  # code runs only with --trust-remote-code
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*", "adapter_model.safetensors"]
_INDEX = "model.safetensors.index.json"
_REPLACED = [
    *_WEIGHTS,
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_base.json",
    "writer.json",
    "writer.safetensors",
    "config.json",
]
"""An earlier push's files of these names go, or a loader could prefer them to the new model."""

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
        model["license"] = str(metadata_load(folder / CARD_FILE)["license"])  # type: ignore[index]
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


def push(folder: Path, repository: str) -> None:
    """Upload a model folder. A new repository is private."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        name = hub.create_repo(repository, private=True, exist_ok=True).repo_id
        if name.casefold() == _built_on(folder).casefold():
            raise InputError(f"{name} is the model that this one is built on, and would be lost. Push to another name.")
        with _copy_to_push(folder) as copy:
            hub.upload_folder(
                repo_id=name, folder_path=copy, commit_message="Upload with treadle", delete_patterns=_REPLACED
            )
    except InputError:
        raise
    except Exception as error:
        raise TreadleError(
            f"Could not push to {repository} ({first_line(error)}). Check the name and run: hf auth login"
        ) from error


@contextmanager
def _copy_to_push(folder: Path) -> Iterator[Path]:
    """The model and nothing else: no file that the user has added, and no path of this machine."""
    with tempfile.TemporaryDirectory(prefix=".push-", dir=folder.parent) as scratch:
        for name in written_files(folder, lambda unlisted: unlisted.glob("[!.]*")):
            target = Path(scratch, name)
            target.parent.mkdir(exist_ok=True)
            try:
                target.hardlink_to(folder / name)
            except OSError:  # some file systems have no links
                shutil.copyfile(folder / name, target)
        remove_local_paths(Path(scratch))  # it replaces a file, so the original behind a link stays as it is
        yield Path(scratch)


def _built_on(folder: Path) -> str:
    """The name of an adapter's base or a writer's reader, if the folder holds such a model."""
    if (folder / "adapter_config.json").exists():
        return str(read_json(folder / "adapter_config.json").get("base_model_name_or_path"))
    if (folder / "writer.json").exists():
        return str(read_json(folder / "writer.json")["reader"]["name"])
    return ""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
