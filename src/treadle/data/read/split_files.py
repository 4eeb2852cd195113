"""Which of a dataset's files hold which split: by its card, by how it was saved, or by the files' names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from treadle.data.read.formats import SUFFIXES
from treadle.data.read.sources import Listing, read_note, suffix
from treadle.data.read.split_names import ROLE_OF_WORD, TRAIN, role_of
from treadle.data.read.values import listed
from treadle.errors import InputError, SettingsError

NO_SPLIT = "no split"
"""Files whose names say nothing, beside those of a training split."""

COMPANIONS = ("tokenizer.json", "tokenizer_config.json", "labels.json")
"""They describe the token files beside them, and are no data themselves."""

Splits = dict[str, list[str]]
"""Files by the name of their split."""

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_HUB_SHARD = re.compile(r"([a-z][\w.]*)-\d{5}-of-\d{5}.*")
_TEXT_SUFFIXES = (".txt", ".raw", ".tokens")
_RECORD_SUFFIXES = (*SUFFIXES, ".bin", ".h5", ".hdf5")


def splits_of(listing: Listing, config: str | None) -> Splits:
    """Empty if the files are not divided into splits."""
    if listing.root is None:
        return _by_name(_relative(listing.files))
    files = {listing.relative(file): file for file in listing.files}
    if configs := card_configs(listing):
        return _by_card(_chosen_config(listing, configs, config), files, listing)
    saved = read_note(f"{listing.root}/dataset_dict.json")
    if saved is not None:  # DatasetDict.save_to_disk makes a folder for each split
        splits = defaultdict(list)
        for name, file in files.items():
            splits[name.partition("/")[0]].append(file)
        return dict(splits)
    return _by_name(files)


def card_configs(listing: Listing) -> list[dict[str, Any]]:
    """Those in the metadata of a Hugging Face dataset card."""
    if listing.root is None:
        return []
    card = f"{listing.root}/README.md"
    front_matter = _FRONT_MATTER.match(read_note(card) or "")
    if not front_matter or not re.search(r"^configs:", front_matter[1], re.MULTILINE):
        return []
    try:
        configs = yaml.safe_load(front_matter[1])["configs"]
    except (yaml.YAMLError, TypeError, KeyError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{card}: its metadata is not valid YAML ({cause}). Mend it.") from error
    if not isinstance(configs, list):
        return []
    return [config for config in configs if isinstance(config, dict)]


def _chosen_config(listing: Listing, configs: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if wanted is not None:
        if wanted not in by_name:
            raise SettingsError(f"--data-config {wanted}: {listing.root} has the configurations {listed(by_name)}.")
        return by_name[wanted]
    for name, config in by_name.items():
        if config.get("default") is True or name == "default" or len(by_name) == 1:
            return config
    raise SettingsError(f"{listing.root} has the configurations {listed(by_name)}. Choose one with --data-config NAME.")


def _by_card(config: dict[str, Any], files: Mapping[str, str], listing: Listing) -> Splits:
    folder = str(config.get("data_dir") or "")
    entries = config.get("data_files")
    if entries is None:
        within = {name: file for name, file in files.items() if PurePosixPath(name).is_relative_to(folder)}
        splits = _by_name(within) or {TRAIN: list(within.values())}
    else:
        splits = {}
        for split, patterns in _patterns_by_split(entries, listing).items():
            translated = [glob_translate(posixpath.normpath(posixpath.join(folder, each))) for each in patterns]
            splits[split] = [file for name, file in files.items() if any(re.match(each, name) for each in translated)]
    splits = {split: found for split, found in splits.items() if found}
    if not splits:
        raise InputError(
            f"{listing.root}/README.md names data files that are not there. Download them, or name the files."
        )
    return splits


def _patterns_by_split(entries: Any, listing: Listing) -> dict[str, list[str]]:
    """`data_files` is a pattern, a list of them, a list of {split, path}, or a table by split."""
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    patterns = defaultdict(list)
    for entry in _as_list(entries):
        if not isinstance(entry, dict):
            entry = {"path": entry}
        for path in _as_list(entry.get("path")):
            if not isinstance(path, str) or re.search(r"[^/]\*\*|\*\*[^/]", path):
                raise InputError(f"{listing.root}/README.md: an entry of data_files has no valid path. Give it one.")
            patterns[str(entry.get("split", TRAIN))].append(path)
    return patterns


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _relative(files: Sequence[str]) -> dict[str, str]:
    """By their paths below the last folder that they share."""
    shared = posixpath.commonprefix(list(files)).rpartition("/")[0]
    return {file.removeprefix(shared).lstrip("/"): file for file in files}


def _by_name(files: Mapping[str, str]) -> Splits:
    """`files` are by their relative paths."""
    marks = {name: _split_in_path(name) for name in files}
    if not _is_divided(marks):
        return {}
    has_training_files = any(mark and role_of(mark) == TRAIN for mark in marks.values())
    splits = defaultdict(list)
    for name, file in files.items():
        shard = _HUB_SHARD.fullmatch(PurePosixPath(name).name)
        if mark := marks[name]:
            splits[mark].append(file)
        elif PurePosixPath(name).name in COMPANIONS:
            continue
        elif not has_training_files:
            splits[TRAIN].append(file)
        else:
            splits[shard[1] if shard else NO_SPLIT].append(file)
    return dict(splits)


def named_split(file: str) -> str | None:
    """What a single file is for, if its name is nothing but that of a split, as test-00000-of-00001.parquet is."""
    words = _words(PurePosixPath(file).name.partition(".")[0])
    if words and words[1:] in ([], ["of"]):
        return ROLE_OF_WORD.get(words[0])
    return None


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _split_in_path(name: str) -> str | None:
    """The split that a file's path speaks of: a folder that is named for one, else a word of the file's own name."""
    *folders, last = name.split("/")
    for folder in folders:
        words = [word for word in _words(folder) if word not in ("split", "set", "data")]
        if len(words) == 1 and words[0] in ROLE_OF_WORD:
            return ROLE_OF_WORD[words[0]]
    shard = _HUB_SHARD.fullmatch(last)
    if shard and _words(shard[1])[0] in ROLE_OF_WORD:
        return shard[1]
    if suffix(name) not in (*_RECORD_SUFFIXES, *_TEXT_SUFFIXES):
        return None
    return role_of(" ".join(_words(last)))


def _is_divided(marks: Mapping[str, str | None]) -> bool:
    """Whether the files are a dataset's splits. `marks` has the split that each one's path speaks of.

    A word is not enough, or a folder of books would lose "The Acid Test". The rest of the name must agree.
    """
    data = {name: mark for name, mark in marks.items() if suffix(name) in (*_RECORD_SUFFIXES, *_TEXT_SUFFIXES)}
    roles = {name: role_of(mark) if mark else None for name, mark in data.items()}
    if len(set(roles.values())) < 2 or set(roles.values()) == {TRAIN, None}:
        return False
    if None not in roles.values():
        return True

    roles_by_rest = defaultdict(set)
    for name, role in roles.items():
        words = _words(name.rpartition(suffix(name))[0] or name)
        rest = tuple(word for word in words if word not in ROLE_OF_WORD)
        is_held_out = role not in (TRAIN, None)
        is_named_for_split = not rest or _split_in_path(posixpath.dirname(name) + "/") or _HUB_SHARD.search(name)
        if is_held_out and is_named_for_split and suffix(name) in _RECORD_SUFFIXES:
            return True
        roles_by_rest[rest].add(role)
    return any(len(twins) > 1 and twins != {TRAIN, None} for twins in roles_by_rest.values())
