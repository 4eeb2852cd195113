"""Write a tiny sample of each stored format, with the figures that it gives, for the tests to open.

python scripts/store_samples.py tests/stored/VERSION

Samples stand for what users already have on disk. Add a folder for each release, and never rewrite an old one.
"""

import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import treadle

from support import logged, run, samples, write_jsonl

MODELS_BY_DATA = {
    "lines.jsonl": ("quick", "dense", "moe", "encoder", "custom"),
    "chats.jsonl": ("lora", "nf4", "added-tokens", "looped"),
    "pairs.jsonl": ("reward", "reward-lora"),
    "labels.csv": ("classifier", "classifier-lora"),
    "questions.json": ("writer",),
}
DENSE = f"dense-tiny --data lines.jsonl --steps 4 --batch-rows 2 --optim.lr 0.05 --log-every 1 {samples.DENSE}".split()


def write(out):
    samples.write_inputs()
    shutil.copytree("base", out / "base")
    train_models(out)
    write_small_data(out)
    expected = {"models": evaluate_models()}
    expected |= write_run(out)
    expected |= write_sweep(out)
    write_prepared_data(out)
    (out / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def train_models(out):
    commands = samples.commands(steps=4)
    for names in MODELS_BY_DATA.values():
        for name in names:
            run("train", *commands[name])
            shutil.copytree(f"{name}/model", out / "models" / name, ignore=shutil.ignore_patterns("__pycache__"))


def write_small_data(out):
    """The models have been trained, so their data is cut down to what an evaluation needs."""
    for name in ("lines.jsonl", "chats.jsonl", "pairs.jsonl", "labels.csv"):
        samples.keep_first_lines(Path(name), 12)
    articles = json.loads(Path("questions.json").read_text())["data"][:1]
    Path("questions.json").write_text(json.dumps({"data": articles}))
    documents = [list(range(first, first + 20)) for first in range(12)]
    write_jsonl(Path("masked.jsonl"), ({"input_ids": ids, "labels": [-100] * 5 + ids[5:]} for ids in documents))
    for name in (*MODELS_BY_DATA, "masked.jsonl"):
        shutil.copy(name, out / name)


def evaluate_models():
    expected = {}
    for data, names in MODELS_BY_DATA.items():
        for name in names:
            loss = treadle.load(name, trust_remote_code=True).evaluate(data)["loss"]
            expected[name] = {"data": data, "loss": loss}
    return expected


def write_run(out):
    command = ["train", *DENSE, "--ema", "0.5", "--out", "run"]
    run(*command, "--stop-after", 2)
    samples.copy_run("run", out / "run", command)
    run("export", "run", "--weights", "ema", "--out", "export")
    shutil.copytree("export", out / "export")
    ema_loss = treadle.load("run", weights="ema").evaluate("lines.jsonl")["loss"]
    run(*command)
    return {"run": logged("run"), "ema_loss": ema_loss}


def write_sweep(out):
    command = ["sweep", *DENSE, "--vary", "optim.beta1=0.5,0.9", "--out", "sweep"]
    run(*command)
    for folder in sorted(Path("sweep").iterdir()):
        samples.copy_run(folder, out / folder, command)
    scores = {group["runs"][0]: group["score"] for group in treadle.compare("sweep")["groups"]}
    return {"sweep": {"command": " ".join(command), "scores": scores}}


def write_prepared_data(out):
    prepare = ("data", "prepare", "lines.jsonl", "--tokenizer", "bytes")
    run(*prepare, "--out", out / "prepared")
    run(*prepare, "--out", out / "prepared.h5")
    for part in ("1/2", "2/2"):
        run(*prepare, "--out", out / "prepared-parts", "--part", part)
    run("data", "prepare", "masked.jsonl", "--out", out / "masked")
    run("data", "prepare", "labels.csv", "--format", "bin", "--tokenizer", "classifier/model", "--out", out / "shards")


if __name__ == "__main__":
    samples.store(write, "")
