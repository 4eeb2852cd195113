"""treadle as a user gets it: without the checkout, and without extras."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import TESTS, refused, story

EXTRAS = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
OPTIONAL = ["transformers", "peft", "h5py", "s3fs", "gcsfs", "tensorboard", "wandb"]
OPTIONAL += ["bitsandbytes", "gguf", "python_calamine", "xlsxwriter"]
NEEDING = {
    "transformers": ("transformers", "--init foreign"),
    "hdf5": ("h5py", "--data tokens.h5"),
    "s3": ("s3fs", "--data s3://bucket/a.txt"),
    "gcs": ("gcsfs", "--data gs://bucket/a.txt"),
    "tensorboard": ("tensorboard", "--tensorboard"),
    "wandb": ("wandb", "--wandb.project p"),
}


@pytest.mark.parametrize("extra", NEEDING)
def test_a_missing_extra_is_named_with_its_command(extra, tmp_path, monkeypatch):
    module, flags = NEEDING[extra]
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    Path("story.txt").write_text(story(), encoding="utf-8")
    Path("tokens.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    Path("foreign").mkdir()
    Path("foreign/config.json").write_text(json.dumps({"model_type": "gemma2"}))
    message = refused("train", "dense-tiny", "--data", "story.txt", *flags.split())
    assert f"pip install {module}" in message and f"[{extra}]" in message
    assert EXTRAS[extra][0].startswith(module)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_training_sampling_and_checking_import_no_extra(tmp_path):
    program = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import treadle.cli
for module in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if ".modeling_" in module.name:  # treadle only copies these into model folders, for transformers to run
        continue
    if not module.name.endswith(("__main__", "pipeline", "sharded")):  # the last two take seconds
        importlib.import_module(module.name)
for line in ("train demo --steps 3", "sample runs/demo --max-tokens 3", "check demo"):
    treadle.cli.main(line.split())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bits per byte" in done.stdout
    assert re.search(r"skip +export .*pip install transformers", done.stdout)
