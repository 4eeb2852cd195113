"""Install the last commit outside the checkout, from a wheel and from a git URL, and use it as a new user would.

python scripts/install_elsewhere.py [wheel] [git]

Each gets a new environment without extras. There every missing extra must be named by a command that needs it, and both
tutorials must run, on the small stand-ins of the tests.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import extras, guide_data, guides  # noqa: E402

TORCH = re.search(r"torch==\S+", (ROOT / "Makefile").read_text())[0]
GIT_URL = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older versions of pip want a host
WAYS = ("wheel", "git")


class Environment:
    """A new virtual environment, with a cache of its own and no path to the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.variables = os.environ | {"TREADLE_CACHE": str(folder / "cache")}
        self.variables.pop("PYTHONPATH", None)
        venv.create(folder, with_pip=True)

    def run(self, program: str, *words: str, status: int = 0) -> str:
        command = [str(self.folder / "bin" / program), *words]
        done = subprocess.run(command, env=self.variables, input=guides.TYPED, capture_output=True, text=True)
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr


def source_of(way: str, environment: Environment) -> str:
    """What follows `treadle @` in a requirement."""
    if way == "git":
        return GIT_URL
    environment.run("pip", "wheel", "--no-deps", "--wheel-dir", str(environment.folder), GIT_URL)
    return next(environment.folder.glob("treadle-*.whl")).as_uri()


def check_files(environment: Environment) -> None:
    """C sources, page templates and modelling files are read at run time, so every file has to be installed."""
    package = Path(environment.run("python", "-c", "import treadle; print(treadle.__path__[0])").strip())
    assert package.is_relative_to(environment.folder), package
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD"]
    names = subprocess.check_output(listing, cwd=ROOT / "src/treadle", text=True).splitlines()
    missing = [name for name in names if not (package / name).is_file()]
    assert names and not missing, missing
    print(f"  All {len(names)} files of the package are installed.", flush=True)


def check_missing_extras(environment: Environment, folder: Path) -> None:
    folder.mkdir()
    extras.write_inputs(folder)
    with chdir(folder):
        for need in extras.NEEDS:
            message = environment.run("treadle", *need.command.split(), status=2)
            assert extras.is_named_in(message, need), message
    print(f"  All {len(extras.NEEDS)} missing packages are named, with their extras.", flush=True)


def follow(tutorial: str, environment: Environment, folder: Path) -> None:
    page = ROOT / "docs" / f"{tutorial}.md"
    commands = guides.commands(page)
    assert commands, page
    with chdir(guide_data.write(folder / tutorial)):
        guides.write_stand_ins(page)
        for words in commands:
            environment.run("treadle", *guides.shortened(guides.expanded(words)))
    print(f"  The {len(commands)} commands of {page.name} ran.", flush=True)


def try_out(way: str, folder: Path) -> None:
    print(f"From {way}:", flush=True)
    environment = Environment(folder / "venv")
    source = source_of(way, environment)
    environment.run("pip", "install", "--no-compile", TORCH, f"treadle @ {source}")
    check_files(environment)
    check_missing_extras(environment, folder / "extras")
    follow("tutorial-idea", environment, folder)
    environment.run("pip", "install", "--no-compile", f"treadle[gguf] @ {source}")
    follow("tutorial-chat", environment, folder)


if __name__ == "__main__":
    ways = sys.argv[1:] or WAYS
    if not set(ways) <= set(WAYS):
        sys.exit(__doc__)
    for way in ways:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            try_out(way, Path(scratch).resolve())
