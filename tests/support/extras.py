"""For each optional package, a command that needs it."""

import json
import tomllib
import zipfile
from pathlib import Path
from typing import NamedTuple

from support import TESTS, run, story, write_jsonl

EXTRAS = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Need(NamedTuple):
    extra: str
    module: str
    command: str


TRAIN = "train dense-tiny --data story.txt"
NEEDS = [
    Need("transformers", "transformers", f"{TRAIN} --init foreign"),
    Need("quantize", "bitsandbytes", "train chat --init tiny --data chats.jsonl --adapter.rank 2 --quantize nf4"),
    Need("gguf", "gguf", "export tiny --out tiny.gguf"),
    Need("excel", "python_calamine", "data show table.xlsx"),
    Need("excel", "xlsxwriter", "score tiny --data chats.jsonl --out scores.xlsx"),
    Need("harness", "lm_eval", "harness tiny --tasks piqa"),
    Need("hdf5", "h5py", "train dense-tiny --data tokens.h5"),
    Need("s3", "s3fs", "train dense-tiny --data s3://bucket/a.txt"),
    Need("gcs", "gcsfs", "train dense-tiny --data gs://bucket/a.txt"),
    Need("tensorboard", "tensorboard", f"{TRAIN} --tensorboard"),
    Need("wandb", "wandb", f"{TRAIN} --wandb.project p"),
]


def write_inputs(folder: Path):
    """What those commands name."""
    (folder / "story.txt").write_text(story(), encoding="utf-8")
    write_jsonl(folder / "chats.jsonl", ({"prompt": f"What is {n} plus 1?", "answer": f"{n + 1}"} for n in range(30)))
    (folder / "tokens.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with zipfile.ZipFile(folder / "table.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    (folder / "foreign").mkdir()
    (folder / "foreign/config.json").write_text(json.dumps({"model_type": "gemma2"}))
    run("train", "quick", "--data", folder / "story.txt", "--steps", 1, "--out", folder / "tiny")


def is_named_in(message: str, need: Need):
    return f"pip install {need.module}" in message and f"[{need.extra}]" in message
