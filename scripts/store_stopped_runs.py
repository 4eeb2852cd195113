"""Stop a tiny run of each kind half way, and note the losses with which this version finishes it.

python scripts/store_stopped_runs.py tests/release/VERSION/stopped

Run it once for a release, and never rewrite what it wrote: the runs stand for those that users have on disk.
"""

import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import logged, run, samples, summary
from support.relocating import PLACEHOLDER

STEPS = 6
MODELS = ("base", "teacher", "judge", "looped-base")
FILES = ("story.txt", "lines.jsonl", "chats.jsonl", "pairs.jsonl", "labels.csv", "questions.json", "squared.py")


def write(out):
    samples.write_inputs()
    for name in MODELS:
        shutil.copytree(name, out / name)
    for name in FILES:
        shutil.copy(name, out / name)

    commands = samples.commands(STEPS)
    # The parent is not stored, as a branch must finish without it. The branch keeps its checkpoints elsewhere.
    run("train", *commands["dense"], "--out", "parent", "--stop-after", 2)
    branch = "dense-tiny --from parent --optim.lr 0.02 --log-every 1 --checkpoints branch-checkpoints --out branch"
    commands["branch"] = branch.split()

    expected = {}
    for name, words in commands.items():
        run("train", *words, "--stop-after", STEPS // 2)
        samples.copy_run(name, out / name, ["train", *words])
        if name == "branch":
            shutil.copytree("branch-checkpoints", out / "branch-checkpoints")

        run("train", *words)
        losses = list(logged(name).values())
        expected[name] = {"command": " ".join(words), "losses": losses, "eval_loss": summary(name)["eval"]["loss"]}
    (out / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    samples.store(write, f"{PLACEHOLDER}/")
