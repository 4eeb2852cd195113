"""Write a tiny sample of each stored format, with the figures that it gives, for the tests to open.

python scripts/store_samples.py tests/stored/VERSION

Samples stand for what users already have on disk. Add a folder when a format changes, and never rewrite an old one.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import logged, run, tiny_runs
from support.chat import write_decoder

DATA = {"lora": "chats.jsonl", "looped": "chats.jsonl", "writer": "questions.json", "classifier": "labels.csv"}
SMALLER = {
    "quick": "--model.depth 1 --tokenizer bytes",
    "dense": "--model.hidden-size 8 --model.num-hidden-layers 1 --model.num-attention-heads 2",
    "moe": "--model.hidden-size 8 --model.head-dim 8 --model.gated-norm-rank 2 --model.moe-intermediate-size 4",
    "encoder": "--model.hidden-size 16 --model.intermediate-size 8",
    "classifier": "--model.hidden-size 16 --model.intermediate-size 8",
    "lora": "",
    "looped": "",
    "writer": "",
}


def write(out):
    here, expected = tiny_runs.prepare(Path()), {}
    for name in ("lines.jsonl", "chats.jsonl", "labels.csv"):
        (out / name).write_text("".join(Path(name).read_text().splitlines(keepends=True)[:12]))
    articles = json.loads(Path("questions.json").read_text())["data"][:1]
    (out / "questions.json").write_text(json.dumps({"data": articles}))
    shutil.rmtree("base")
    shutil.copytree(write_decoder(Path("base"), hidden_size=16, intermediate_size=8, num_hidden_layers=1), out / "base")
    for name, flags in SMALLER.items():
        run("train", *tiny_runs.words(name, here), *flags.split(), "--optim.lr", 0.01, "--out", f"runs/{name}")
        shutil.copytree(f"runs/{name}/model", out / "models" / name)
        data = DATA.get(name, "lines.jsonl")
        loss = json.loads(run("eval", f"runs/{name}", "--data", out / data, "--json").out)["loss"]
        expected[name] = {"data": data, "loss": loss}

    shutil.copy(out / "lines.jsonl", "lines.jsonl")
    words = ["dense-tiny", "--data", "lines.jsonl", "--steps", 4, "--batch-rows", 2, *SMALLER["dense"].split()]
    run("train", *words, "--optim.lr", 0.05, "--ema", 0.5, "--log-every", 1, "--out", "run", "--stop-after", 2)
    shutil.copytree("run", out / "run", ignore=shutil.ignore_patterns(".lock"))
    run("train", "run/config.toml")
    record = json.loads((out / "run/record.json").read_text()) | {"command": ["treadle", "train"], "source": None}
    (out / "run/record.json").write_text(json.dumps(record, indent=2))

    for name in ("prepared", "prepared.h5"):
        run("data", "prepare", "lines.jsonl", "--out", out / name, "--tokenizer", "bytes")
    (out / "expected.json").write_text(json.dumps({"models": expected, "run": logged("run")}, indent=2) + "\n")
    for file in (*out.rglob("*.json"), *out.rglob("*.toml")):  # paths become relative to the sample's folder
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        write(target)
