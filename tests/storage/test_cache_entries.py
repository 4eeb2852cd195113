"""`treadle cache list` and `treadle cache clear`."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

import treadle
from treadle.storage.cache import cached
from treadle.storage.cache_entries import KINDS
from treadle.storage.files import cache_path
from treadle.storage.fingerprints import remembered_under

from support import run
from support.forking import Processes

KEY = "0123456789abcdef" * 2
OTHER_KEY = "f" * 32


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "cache"


def write(file, size=10):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"x" * size)
    return file


def fill(kind, key, seconds=0):
    cached(kind, key, lambda into: write(into / "sub/data.bin", 5000))
    print("filled", flush=True)
    time.sleep(seconds)


def files_in(folder):
    return {file for file in folder.rglob("*") if file.is_file() and file.name != "lists.lock"}


def test_only_what_treadle_wrote_is_listed_and_removed(cache, tmp_path):
    for kind in ("tokens", "ends"):
        Processes(fill, kind, KEY).succeed()
    remembered_under(KEY, lambda: "12345")
    write(cache_path("uploads", f"{KEY[:16]}-0") / "state.bin", 40)  # of a save that was killed
    write(cache / f"tokens/.{OTHER_KEY}.partial/tokens.bin", 300)  # of a fill that was killed
    write(cache / f"conversations/{KEY}/ids.bin", 70)  # of 0.1
    write(cache / f"conversations/{KEY}.lock", 0)
    write(tmp_path / f"treadle-kernels/{KEY[:24]}.so", 90)

    users = ["notes.txt", "tokens/mine.txt", f"tokens/{KEY}/mine.txt", f"runs/{KEY}.lock", "digests/treadle-notes.txt"]
    for kind in KINDS:  # as other programs name things
        users += [
            f"{kind}/{OTHER_KEY}.jpg",
            f"{kind}/{OTHER_KEY}/mine.txt",
            f"{kind}/{KEY[:16]}-1",
            f"{kind}/{KEY * 2}",
        ]
    kept = {write(cache / name) for name in [*users, f"downloads/{KEY}"]} | {
        write(tmp_path / "treadle-kernels/mine.so")
    }
    kept |= {write(cache / f"downloads/{name}.lock", 0) for name in (KEY, KEY * 2)}
    kept |= files_in(shutil.copytree(cache / "ends", cache / "my-copy"))
    kept.add(write(tmp_path / "elsewhere/mine.txt"))
    links = [cache / "tokens" / ("e" * 32), cache_path("mirrors", KEY), cache / f"tokens/{KEY}/link"]
    for link in links:
        link.symlink_to(tmp_path / "elsewhere")

    sizes = {line["kind"]: line["bytes"] for line in map(json.loads, run("cache", "list", "--json").out.splitlines())}
    entry_size = sizes.pop("ends")
    assert entry_size > 5000
    assert sizes == {"tokens": entry_size + 300, "conversations": 70, "digests": 70, "uploads": 40, "kernels": 90}
    assert "tokenized data" in run("cache", "list").out
    run("cache", "clear")
    assert files_in(tmp_path) == kept
    assert all(link.is_symlink() for link in links)
    assert run("cache", "list", "--json").out == ""


def test_every_kind_that_is_cached_can_be_cleared():
    source = "".join(file.read_text(encoding="utf-8") for file in Path(treadle.__file__).parent.rglob("*.py"))
    kinds = set(re.findall(r'\b(?:cached|cached_array|cache_path)\(\s*"([\w-]+)"', source))
    assert "tokens" in kinds
    assert kinds <= KINDS.keys()


def test_what_a_running_job_uses_stays_until_it_has_died(cache):
    Processes(fill, "tokens", OTHER_KEY).succeed()
    running = Processes(fill, "tokens", KEY, 100)
    assert running.wait_for(lambda: "filled" in running.output)
    assert "in use by a running job" in run("cache", "clear").out
    assert [file.parents[1].name for file in cache.rglob("data.bin")] == [KEY]
    running.wait(timeout=0)
    run("cache", "clear")
    assert files_in(cache) == set()
