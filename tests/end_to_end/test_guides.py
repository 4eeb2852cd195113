"""The guides' commands run, shortened."""

import io
import json
import math
import re
from pathlib import Path

import pytest

from support import TESTS, guide_data, logged, run, summary, weights
from support.guides import TYPED, commands, expanded, shortened, write_stand_ins

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_did_its_work(words, printed):
    assert printed or "--out" in words, words
    out = Path(words[words.index("--out") + 1]) if "--out" in words else None
    if words[0] == "train" and "--no-save" not in words:
        folder = out or Path(re.search(r" in (\S+)\.$", printed, re.MULTILINE)[1])
        assert summary(folder)["status"] in ("done", "stopped"), words
        assert all(math.isfinite(loss) for loss in logged(folder).values()), words
        assert weights(folder / "model"), words
    elif out is not None:
        assert out.exists(), words
    if "--json" in words or (words[0] == "score" and out is None):
        json.JSONDecoder().raw_decode(printed)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(guide_data.write(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO(TYPED))
    write_stand_ins(page)
    for words in commands(page):
        words = shortened(expanded(words))
        assert_did_its_work(words, run(*words).out)
