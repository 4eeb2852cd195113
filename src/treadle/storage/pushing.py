"""Uploading a model folder to the Hugging Face Hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError, notice
from treadle.storage.files import link_or_copy, read_json, write_text
from treadle.storage.hub import CARD_FILE, first_line, split_revision
from treadle.storage.local_paths import remove_local_paths
from treadle.storage.outputs import written_files

CARD_MARK = "<!-- Written by treadle. A later push replaces this card, unless this line is deleted. -->"
_REPLACED = [
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors-*",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
    "adapter_base.json",
    "writer.json",
    "writer.safetensors",
    "config.json",
]
"""An earlier push's files of these names go, or a loader could prefer them to the new model."""


def push(folder: Path, repository: str, card: str | None = None, tag: str | None = None) -> None:
    """A new repository is private. `card` is the text of a model card, for a folder that has none of its own."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        name = hub.create_repo(repository, private=True, exist_ok=True).repo_id
        if name.casefold() == _built_on(folder).casefold():
            raise InputError(f"{name} is the model that this one is built on, and would be lost. Push to another name.")
        with _copy_to_push(folder) as copy:
            if card is not None:
                write_text(copy / CARD_FILE, card)
            if _is_generated(copy / CARD_FILE) and not _may_replace_card(hub, name):
                (copy / CARD_FILE).unlink()
            commit = hub.upload_folder(
                repo_id=name, folder_path=copy, commit_message="Upload with treadle", delete_patterns=_REPLACED
            )
        if tag is not None:
            hub.create_tag(name, tag=tag, revision=commit.oid, exist_ok=True)
    except InputError:
        raise
    except Exception as error:
        raise TreadleError(f"Could not push to {repository} ({_reason(error)}). {_advice(error)}") from error


def _is_generated(card: Path) -> bool:
    return card.exists() and CARD_MARK.encode() in card.read_bytes()


def _may_replace_card(hub: Any, name: str) -> bool:
    try:
        if not hub.file_exists(name, CARD_FILE):
            return True
        text = Path(hub.hf_hub_download(name, CARD_FILE)).read_text(encoding="utf-8", errors="replace")
    except Exception as error:  # the weights matter more than the card
        notice(f"The model card of {name} could not be read ({first_line(error)}), so it is left as it is.")
        return False
    if CARD_MARK not in text:
        notice(f"{name} has a model card of its own, which is left as it is.")
    return CARD_MARK in text


def _reason(error: Exception) -> str:
    """The Hub's own words, such as that the storage is full, come below the first line."""
    return getattr(error, "server_message", None) or first_line(error)


def _advice(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None:
        return "Check the name and the network, and that you are logged in: hf auth login"
    if status in (401, 404):
        return "Check the name and run: hf auth login"
    return "Check the repository's storage, and that your token may write to it."


@contextmanager
def _copy_to_push(folder: Path) -> Iterator[Path]:
    """The model and nothing else: no file that the user has added, and no path of this machine."""
    with tempfile.TemporaryDirectory(prefix=".push-", dir=folder.parent) as scratch:
        for name in written_files(folder, lambda unlisted: unlisted.glob("[!.]*")):
            target = Path(scratch, name)
            target.parent.mkdir(exist_ok=True)
            link_or_copy(folder / name, target)
        remove_local_paths(Path(scratch))  # it replaces a file, so the original behind a link stays as it is
        yield Path(scratch)


def _built_on(folder: Path) -> str:
    """The name of an adapter's base or a writer's reader, if the folder holds such a model."""
    if (folder / "adapter_config.json").exists():
        return str(read_json(folder / "adapter_config.json").get("base_model_name_or_path"))
    if (folder / "writer.json").exists():
        return split_revision(str(read_json(folder / "writer.json")["reader"]["name"]))[0]
    return ""
