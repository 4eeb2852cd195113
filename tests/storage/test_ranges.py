"""Parts of local files: few open at once, and never of a file that has changed."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.tokens import file_array
from treadle.data.tokens.file_array import FileArray, values_within
from treadle.errors import InputError
from treadle.storage import fingerprints, ranges
from treadle.storage.ranges import LocalFile


def replace_with_other(path):
    status = path.stat()
    path.with_name("new").write_bytes(b"other text")
    os.utime(path.with_name("new"), ns=(status.st_atime_ns, status.st_mtime_ns))
    path.with_name("new").replace(path)
    ranges._handle.cache_clear()  # as when many other files have been read since


def overwrite(path):
    path.write_bytes(b"other text")
    os.utime(path, (1, 1))


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 4), overwrite, replace_with_other])
def test_a_file_that_changes_while_in_use_is_refused_and_one_that_is_touched_is_not(change, tmp_path):
    path = tmp_path / "a.bin"
    path.write_bytes(b"first text")
    file = LocalFile(path)
    os.utime(path, (2, 2))
    assert file.read(6, 10) == b"text"
    change(path)
    with pytest.raises(InputError, match=r"a\.bin was changed or cut off"):
        file.read(0, 4)


def test_an_array_in_a_file_slices_as_numpy_does(tmp_path):
    values = np.arange(50, dtype=">i4")
    (tmp_path / "a").write_bytes(b"abc" + values.tobytes() + b"more")
    array = FileArray(LocalFile(tmp_path / "a"), values.dtype, 3, 50)
    for index in (slice(None), slice(7, 9), slice(45, 99), slice(-3, None), slice(9, 7), slice(60, 70), 0, -1):
        assert np.array_equal(array[index], values[index])
    assert np.array_equal(array, values)


@given(st.lists(st.integers(0, 30), max_size=40), st.integers(-1, 31), st.integers(-1, 31))
def test_a_search_in_slices_equals_the_plain_definition(values, low, high):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_array, "SEARCHED_AT_ONCE", 3)
        found = values_within(np.array(sorted(values), np.int64), low, high)
    assert found.tolist() == sorted({value for value in values if low < value <= high})


def test_a_damaged_memo_is_worked_out_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    key = fingerprints.digest("key")
    assert fingerprints.remembered_under(key, lambda: "12") == fingerprints.remembered_under(key, lambda: "no") == "12"
    memo = tmp_path / "digests" / f"treadle-{key[:32]}"
    memo.write_bytes(memo.read_bytes()[:-1])
    assert fingerprints.remembered_under(key, lambda: "12") == "12"
