"""Every command and flag that the docs and the examples name exists, and every link leads somewhere."""

import re
import runpy
import tomllib

import pytest

from treadle import cli
from treadle.recipes.load_settings import load_settings

from support import mentions
from support.mentions import ROOT, broken_links, wrong_commands, wrong_commands_in_plain

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES += sorted((ROOT / "examples").rglob("*.md"))
EXAMPLES = [path for path in sorted((ROOT / "examples").rglob("*")) if path.suffix in (".py", ".sh", ".toml")]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_and_flags_of_a_page_exist(page):
    assert wrong_commands(page.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_the_commands_and_flags_of_an_example_exist(example):
    assert wrong_commands_in_plain(example.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize("file", PAGES + EXAMPLES, ids=name_of)
def test_links_and_anchors_resolve(file):
    assert broken_links(file) == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_source_paths_of_a_page_exist(page):
    paths = re.findall(r"`(\w+/[\w/]*(?:\w\.py)?)`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    folders = [ROOT, ROOT / "src/treadle", ROOT / "src/treadle/recipes"]
    missing = {path for path in paths if not any((folder / path).exists() for folder in folders)}
    assert paths and missing <= {"model/"}  # that one is a run's


def test_the_config_files_of_the_docs_and_examples_load():
    texts = [path.read_text(encoding="utf-8") for path in EXAMPLES if path.suffix == ".toml"]
    for page in PAGES:
        texts += re.findall(r"^```toml\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert texts
    for values in map(tomllib.loads, texts):
        recipe = values.pop("recipe", "dense")
        assert load_settings(recipe, values).given


def test_the_generated_pages_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    for path, text in script["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"run scripts/settings_reference.py to rewrite {path.name}"


def test_the_flags_of_every_command_are_known_to_these_tests():
    assert {name.split()[0] for name in (*mentions.ARGUMENTS, *mentions.RECIPE_OPTIONS)} == cli.COMMANDS.keys()


@pytest.mark.parametrize(
    ("markdown", "problem"),
    [
        ("```bash\ntreadle train quick --data a.txt \\\n  --stepz 3\n```", "no flag --stepz"),
        ("```console\n$ torchrun --nnodes 2 -m treadle train dense --shards 2\n```", "no flag --shards"),
        ("Run `treadle train quick --adapter.rank 8`.", "no flag --adapter.rank"),
        ("Run `treadle sample RUN --epochs 2`.", "no flag --epochs"),
        ("Run `export --wieghts last`.", "no flag --wieghts"),
        ("| Flag |\n|---|\n| `--optim.rate` |", "no flag --optim.rate"),
        ("Give --no-steps.", "no flag --no-steps"),
        ("Give `--sharding.*`.", "no flag --sharding.*"),
        ("Give `--recompute some`.", "no choice some"),
        ("Run `treadle fit quick`.", "no such command"),
        ("Run `treadle data list`.", "no such command"),
        ("Run `treadle train quik`.", "no such recipe"),
        ("Run `treadle train examples/absent.py`.", "no such file"),
        ("Run `treadle sweep quick --vary optim.rate=1,2`.", "no setting optim.rate"),
        ("Run `python scripts/kill_and_resume.py --murders 3`.", "no flag --murders"),
        ("Run `make tests`.", "no such target"),
    ],
)
def test_a_wrong_command_or_flag_is_found(markdown, problem):
    (found,) = wrong_commands(markdown)
    assert found.endswith(problem)


def test_a_wrong_link_or_anchor_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# Other\n\n## The `--from` flag, again\n\n## Twice\n\n## Twice\n")
    right = ["other.md#the---from-flag-again", "other.md#twice-1", "#here", "https://example.org/a#b"]
    wrong = ["#there", "absent.md", "other.md#in-code", "other.md#thrice"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n\n" + "\n".join(f"[text]({link})" for link in right + wrong) + "\n![plot](absent.png)")
    assert broken_links(page) == sorted([*wrong, "absent.png"])
