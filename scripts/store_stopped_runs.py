"""Stop a tiny run of each recipe half way, and note the losses with which this version finishes it.

python scripts/store_stopped_runs.py tests/release/VERSION/stopped

Run it once for a release, and never rewrite what it wrote: the runs stand for those that users have on disk.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import logged, run, summary, tiny_runs
from support.chat import write_decoder
from support.relocating import PLACEHOLDER, relocate

STEPS = 6
DATA = ("story.txt", "lines.jsonl", "chats.jsonl", "labels.csv", "questions.json")
SMALLER = {
    "quick": "--model.depth 1",
    "dense": "--model.hidden-size 8 --model.num-hidden-layers 1 --model.num-attention-heads 2",
    "moe": "--model.hidden-size 8 --model.head-dim 8 --model.gated-norm-rank 2 --model.moe-intermediate-size 4",
    "encoder": "--model.hidden-size 16 --model.intermediate-size 8",
    "classifier": "--model.hidden-size 16 --model.intermediate-size 8",
}
DEMO = "demo --data story.txt --model.depth 1 --seq-len 32 --batch-rows 4 --eval-rows 2 --tokenizer bytes"


def commands():
    found = {"demo": [*DEMO.split(), "--steps", str(STEPS)]}
    for name in tiny_runs.RUNS:
        words = tiny_runs.words(name, Path(), STEPS) + SMALLER.get(name, "").split()
        found[name] = [word.replace(str(tiny_runs.LOOPED / "model"), "looped-base") for word in words]
    return {name: [*words, "--log-every", "1", "--out", name] for name, words in found.items()}


def write(out):
    tiny_runs.prepare(Path())
    shutil.rmtree("base")
    write_decoder(Path("base"), hidden_size=16, intermediate_size=8, num_hidden_layers=1)
    shutil.copytree(tiny_runs.LOOPED / "model", "looped-base")
    for name in ("base", "looped-base"):
        shutil.copytree(name, out / name)
    for name in DATA:
        shutil.copy(name, out / name)

    expected = {}
    for name, words in commands().items():
        run("train", *words, "--stop-after", STEPS // 2)
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns(".lock"))
        record = json.loads((out / name / "record.json").read_text())
        record |= {"command": ["treadle", "train", *words], "source": None}
        (out / name / "record.json").write_text(json.dumps(record, indent=2) + "\n")

        run("train", *words)
        losses = list(logged(name).values())
        expected[name] = {"command": " ".join(words), "losses": losses, "eval_loss": summary(name)["eval"]["loss"]}
    (out / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    relocate(out, str(Path.cwd()), PLACEHOLDER)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        write(target)
