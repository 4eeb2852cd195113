"""`treadle cache list` and `treadle cache clear`."""

import json
import time

import pytest

from treadle.storage.cache import cached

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
    for kind in ("tokens", "a-later-kind"):
        Processes(fill, kind, KEY).succeed()
    write(cache / f"tokens/.{OTHER_KEY}.partial/tokens.bin", 300)  # of a fill that was killed
    write(cache / f"conversations/{KEY}/ids.bin", 70)  # of 0.1
    write(cache / f"conversations/{KEY}.lock", 0)
    write(tmp_path / f"treadle-kernels/{KEY[:24]}.so", 90)
    users = ["notes.txt", "tokens/mine.txt", f"tokens/{KEY}/mine.txt", f"models/{KEY}/model.pt", f"runs/{KEY}.lock"]
    kept = {write(cache / name) for name in users} | {write(tmp_path / "treadle-kernels/mine.so")}
    (cache / "tokens" / ("e" * 32)).symlink_to(cache / "models")
    write(cache / "tokens" / ("e" * 32 + ".lock"), 0)

    sizes = {line["kind"]: line["bytes"] for line in map(json.loads, run("cache", "list", "--json").out.splitlines())}
    entry_size = sizes.pop("a-later-kind")
    assert entry_size > 5000
    assert sizes == {"tokens": entry_size + 300, "conversations": 70, "kernels": 90}
    assert "tokenized data" in run("cache", "list").out
    run("cache", "clear")
    assert files_in(tmp_path) == kept
    assert run("cache", "list", "--json").out == ""


def test_what_a_running_job_uses_stays_until_it_has_died(cache):
    Processes(fill, "tokens", OTHER_KEY).succeed()
    running = Processes(fill, "tokens", KEY, 100)
    assert running.wait_for(lambda: "filled" in running.output)
    assert "in use by a running job" in run("cache", "clear").out
    assert [file.parents[1].name for file in cache.rglob("data.bin")] == [KEY]
    running.wait(timeout=0)
    run("cache", "clear")
    assert files_in(cache) == set()
