"""treadle cache list, and treadle cache clear"""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from treadle.cli.help import asks_for_help
from treadle.cli.parsing import parse
from treadle.errors import SettingsError, suggestion
from treadle.storage.cache import kernels_folder
from treadle.storage.cache_entries import KERNELS, KINDS, Entry, clear, find_entries
from treadle.storage.files import cache_folder, to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class List:
    """Show what the cache holds, with sizes."""

    json: bool = False
    """Print a JSON line for each kind of entry."""


@dataclass(frozen=True, kw_only=True)
class Clear:
    """Remove what treadle has cached, except what a running job uses."""


def main(words: list[str]) -> None:
    action = words[0] if words else "--help"
    if asks_for_help([action]):
        show(f"usage: treadle cache list|clear [--help]\n\n  list   {List.__doc__}\n  clear  {Clear.__doc__}")
    elif action == "list":
        list_entries(parse(List, "cache list", words[1:]))
    elif action == "clear":
        parse(Clear, "cache clear", words[1:])
        removed, kept = clear()
        show(f"Removed {_described(removed)}.")
        if kept:
            show(f"Kept {_described(kept)}, in use by a running job.")
    else:
        raise SettingsError(f"unknown command 'cache {action}'. {suggestion(action, ['list', 'clear'])}")


def list_entries(arguments: List) -> None:
    entries = list(find_entries())
    by_kind: dict[str, list[Entry]] = {}
    for entry in entries:
        by_kind.setdefault(entry.kind, []).append(entry)
    for kind, own in sorted(by_kind.items(), key=lambda item: -_size(item[1])):
        if kind == KERNELS:
            folder, description = kernels_folder(), "compiled CPU kernels"
        else:
            folder, description = cache_folder() / kind, KINDS[kind]
        if arguments.json:
            show(to_json({"kind": kind, "entries": _count(own), "bytes": _size(own), "folder": str(folder)}))
        else:
            show(f"{kind:14}{decimal(_size(own)):>10}{_entries(_count(own)):>16}  {description}")
    if not arguments.json:
        show(f"In all, {_described(entries)}. The cache is {cache_folder()}, and kernels are in {kernels_folder()}.")


def _size(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _count(entries: Sequence[Entry]) -> int:
    return len({(entry.kind, entry.key) for entry in entries})


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"


def _described(entries: Sequence[Entry]) -> str:
    return f"{decimal(_size(entries))} in {_entries(_count(entries))}"
