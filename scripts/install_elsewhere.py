"""Install the last commit without extras, from a wheel and from a git URL, each in a new environment, and use it.

python scripts/install_elsewhere.py [flags for `treadle train demo`]
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = re.search(r"torch==\S+", (ROOT / "Makefile").read_text())[0]
NEEDING = {"tensorboard": ["--tensorboard"], "wandb": ["--wandb.project", "p"], "s3": ["--data", "s3://bucket/a.txt"]}


def try_out(folder, from_wheel):
    def run(program, *words, status=0):
        command = [folder / "venv/bin" / program, *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    venv.create(folder / "venv", with_pip=True)
    source = f"git+{ROOT.as_uri()}"
    if from_wheel:
        run("pip", "wheel", "--no-deps", source)
        source = next(folder.glob("treadle-*.whl"))
    run("pip", "install", "--no-compile", TORCH, source)
    assert str(folder) in run("python", "-c", "import treadle; print(treadle.__file__)")
    assert "transformers" not in run("pip", "list")
    result = re.search(r"Held out: .*bits per byte", run("treadle", "train", "demo", *sys.argv[1:]))
    run("treadle", "sample", "runs/demo", "--prompt", "The", "--max-tokens", "5")
    run("treadle", "report", "runs/demo")
    for extra, flags in NEEDING.items():
        assert f"[{extra}]" in run("treadle", "train", "demo", "--out", "other", *flags, status=2)
    print(f"From {'a wheel' if from_wheel else 'a git URL'}: {result[0]}", flush=True)


if __name__ == "__main__":
    for from_wheel in (True, False):
        with tempfile.TemporaryDirectory() as scratch:
            try_out(Path(scratch).resolve(), from_wheel)
