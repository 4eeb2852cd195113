"""The docs hold: their commands run, shortened, their links lead somewhere, and the reference is current."""

import glob
import json
import math
import re
import runpy
import shlex
from pathlib import Path

import pytest

from support import TESTS, guide_data, logged, run, summary, weights

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
LENGTHS = ("--steps", "--epochs", "--tokens")


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("treadle ")]


def shortened(words):
    if words[0] not in ("train", "sweep"):
        return words
    if "--minutes" in words:
        words[words.index("--minutes") + 1] = "0.02"
        return words
    for flag in LENGTHS:
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    return [*words, "--steps", "4"]


def expanded(words):
    """As a shell would."""
    paths = []
    for word in words:
        paths += sorted(glob.glob(word)) or [word]
    return paths


def assert_did_its_work(words, printed):
    assert printed, words
    out = Path(words[words.index("--out") + 1]) if "--out" in words else None
    if words[0] == "train" and "--no-save" not in words:
        folder = out or Path(re.search(r" in (\S+)\.$", printed, re.MULTILINE)[1])
        assert summary(folder)["status"] in ("done", "stopped"), words
        assert all(math.isfinite(loss) for loss in logged(folder).values()), words
        assert weights(folder / "model"), words
    elif out is not None:
        assert out.exists(), words
    if "--json" in words or words[0] == "score":
        json.JSONDecoder().raw_decode(printed)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(guide_data.write(tmp_path))
    for words in commands(page):
        words = shortened(expanded(words))
        assert_did_its_work(words, run(*words).out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?://|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/settings_reference.py"
