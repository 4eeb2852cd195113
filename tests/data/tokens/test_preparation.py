"""`treadle data prepare` on several cores, across kills, and in parts."""

import itertools
import json
import os
import shutil
import signal

import numpy as np
import pytest

from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import find_sources
from treadle.data.tokens import chunks, cutting, encode, preparation, store, workers
from treadle.data.tokens.resumable import ResumableWriter
from treadle.data.tokens.tokenizer import Tokenizer

from support import attempt, job, refused, run, story, write_jsonl
from support.forking import Processes


def in_small_steps(patch):
    patch.setattr(chunks, "CHUNK_BYTES", 4000)
    patch.setattr(cutting, "PIECE_CHARACTERS", 500)
    patch.setattr(encode, "BATCH_CHARACTERS", 1500)
    patch.setattr(preparation, "SAVE_SECONDS", 0)
    patch.setattr(workers, "usable_cores", lambda: 1)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    in_small_steps(monkeypatch)


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a.txt").write_text(story(150) + "<|endoftext|>", encoding="utf-8")
    (folder / "b.txt").touch()
    write_jsonl(folder / "c.jsonl", [{"input_ids": [5, 6, 7], "labels": [5, -100, 7]}] * 30)
    write_jsonl(folder / "d.jsonl", ({"text": story(n % 4, seed=n), "url": n} for n in range(60)))
    (folder / "e.txt").write_text(story(5), encoding="utf-8")
    return folder


def words(data, out, *flags):
    return ["data", "prepare", data, "--out", out, "--tokenizer", "bytes", *flags]


def contents(path):
    return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}


def opened(path):
    (tokens,) = store.open_source(find_sources([str(path)])[0], Tokenizer.of_bytes(), ReadOptions())
    return tokens


def arrays(tokens):
    return [array[:].tolist() for array in (tokens.ids, tokens.ends, tokens.columns["trained"])], tokens.largest[0]


def test_chunks_in_any_number_of_processes_give_what_training_would_have_cached(data, tmp_path, monkeypatch):
    run(*words(data, tmp_path / "one"))
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    run(*words(data, tmp_path / "two"))
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    cached = opened(data)
    assert arrays(opened(tmp_path / "two")) == arrays(cached)
    assert json.loads((tmp_path / "two/prepared.json").read_text())["reading"] == cached.tally.to_json()


class Killed(BaseException):
    """Nothing catches it."""


@pytest.mark.parametrize(
    ("name", "flags"), [("out", []), ("out", ["--max-tokens", 9000]), ("out.h5", []), ("out", ["--format", "bin"])]
)
def test_a_stop_before_any_save_costs_only_the_work_since_the_last(name, flags, data, tmp_path, monkeypatch):
    if "bin" in flags or name.endswith(".h5"):  # neither holds a loss mask
        (data / "c.jsonl").unlink()
    run(*words(data, tmp_path / "whole" / name, *flags))
    save = ResumableWriter.save
    saves = itertools.count()
    period = 8 if "bin" in flags else 2  # shards are saved after each record

    def stop_or_save(writer, **progress):
        if next(saves) % period == period - 1:
            raise Killed
        save(writer, **progress)

    monkeypatch.setattr(ResumableWriter, "save", stop_or_save)
    for starts in range(1, 100):  # noqa: B007
        try:
            run(*words(data, tmp_path / "broken" / name, *flags))
            break
        except Killed:
            pass
    assert 3 < starts < 99
    assert contents(tmp_path / "broken" / name) == contents(tmp_path / "whole" / name)
    assert os.listdir(tmp_path / "broken") == [name]


def killed_at_the_first(function, *command):
    patch = pytest.MonkeyPatch()
    in_small_steps(patch)
    patch.setattr(function, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    run(*command)


def test_nothing_is_tokenized_again_after_a_late_kill_or_once_it_is_done(data, tmp_path, monkeypatch):
    run(*words(data, tmp_path / "whole"))
    command = words(data, tmp_path / "broken")
    assert Processes(killed_at_the_first, "treadle.storage.outputs._move_in", *command).wait() == [-signal.SIGKILL]
    monkeypatch.setattr(Tokenizer, "encode_many", None)
    assert "Going on from" in run(*command).err
    assert "already prepared" in run(*command).err
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


@pytest.mark.parametrize("changed", ["a.txt", "c.jsonl", None])
def test_earlier_work_is_kept_only_for_files_that_are_unchanged(changed, data, tmp_path):
    sound = (data / "d.jsonl").read_text()
    (data / "d.jsonl").write_text(sound + "{\n")
    assert "d.jsonl, line 61" in refused(*words(data, tmp_path / "mended"))
    (data / "d.jsonl").write_text(sound)
    if changed:
        (data / changed).write_bytes((data / changed).read_bytes().replace(b"7", b"8").replace(b"wool", b"silk"))
    assert ("Going on from" in run(*words(data, tmp_path / "mended")).err) == (changed is None)
    run(*words(data, tmp_path / "whole"))
    assert contents(tmp_path / "mended") == contents(tmp_path / "whole")


def test_a_part_may_be_empty(data, tmp_path):
    for part in ("1/2", "2/2"):
        run(*words(data / "e.txt", tmp_path / "parts", "--part", part))
    assert (tmp_path / "parts/part-0001-of-0002/tokens.bin").read_bytes() == b""
    assert opened(tmp_path / "parts").ids[:].tolist() == [*story(5).encode(), 256]


def test_parts_together_are_the_whole(data, tmp_path):
    run(*words(data, tmp_path / "whole"))
    for number in range(5, 0, -1):
        run(*words(data, tmp_path / "parts", "--part", f"{number}/5"))
    whole, parts = opened(tmp_path / "whole"), opened(tmp_path / "parts")
    assert arrays(parts) == arrays(whole)
    for start, length in np.random.default_rng(0).integers(len(whole.ids), size=(50, 2)):
        assert parts.ids[start : start + length].tolist() == whole.ids[start : start + length].tolist()

    settings = {"seq_len": 32, "batch_rows": 8, "isolate_documents": True}
    jobs = [job("quick", data=tmp_path / name, **settings) for name in ("whole", "parts")]
    assert jobs[0].facts["tokens"] == jobs[1].facts["tokens"]
    for step in range(3):
        batches = [each.stream.rows(step, 0, 8) for each in jobs]
        for name in ("tokens", "weights", "documents"):
            assert getattr(batches[0], name).tolist() == getattr(batches[1], name).tolist()


def test_a_set_of_parts_that_is_not_whole_is_refused(data, tmp_path):
    out = tmp_path / "parts"
    train = ["train", "quick", "--data", out, "--out", tmp_path / "run"]
    for part in ("1/4", "3/4"):
        run(*words(data, out, "--part", part))
    assert "lacks 2/4, 4/4" in refused(*train)
    run(*words(data, out, "--part", "2/4"))
    run(*words(data / "a.txt", out, "--part", "4/4"))
    assert "part-0004-of-0004 was prepared from other files" in refused(*train)
    shutil.copytree(out / "part-0001-of-0004", out / "copy")
    assert "both part 1" in refused(*train)

    assert "not a folder of the parts of 2" in refused(*words(data, out, "--part", "1/2"))
    assert "is not earlier prepared data" in refused(*words(data, out))
    for flags in (["0/2"], ["3/2"], ["half"], ["1/2", "--max-tokens", 9], ["1/2", "--format", "bin"]):
        result = attempt(*words(data, tmp_path / "other", "--part", *flags))
        assert (result.status, "--part" in result.err) == (2, True)
