"""The docs hold: their commands run, shortened, their links lead somewhere, and the reference is current."""

import re
import runpy
import shlex

import pytest

from support import TESTS, guide_data, run

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LENGTHS = ("--steps", "--epochs", "--tokens", "--minutes")


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("treadle ")]


def shortened(words):
    if words[0] not in ("train", "sweep"):
        return words
    for flag in (flag for flag in LENGTHS if flag in words):
        del words[words.index(flag) : words.index(flag) + 2]
    return [*words, "--steps", 4]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(guide_data.write(tmp_path))
    for words in commands(page):
        # As a shell would expand them.
        words = [str(found) for word in words for found in ("*" in word and sorted(tmp_path.glob(word))) or [word]]
        assert run(*shortened(words)).out, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?://|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/settings_reference.py"
