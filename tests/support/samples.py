"""What the two scripts that store samples share: the smallest run of each kind, and taking this machine out of it."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from support import run, tiny_runs
from support.chat import write_decoder
from support.relocating import relocate

RECIPE_FILE = """import torch

import treadle

RECIPE = "dense-tiny"


class SquaredRelu(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.widen = treadle.Linear(width, 2 * width, treadle.normal(0.3))
        self.narrow = treadle.Linear(2 * width, width, treadle.normal(0.3))

    def forward(self, x):
        return self.narrow(self.widen(x).relu().square())


def build(settings):
    job = treadle.build(settings)
    for block in job.model.blocks():
        block.mlp = SquaredRelu(job.model.config.hidden_size)
    return job
"""
DENSE = "--model.hidden-size 4 --model.num-hidden-layers 1 --model.num-attention-heads 2"
_ENCODER = "--model.hidden-size 8 --model.num-attention-heads 1 --model.intermediate-size 8"
_SMALLER = {
    "quick": "--model.depth 1 --model.qk-norm --tokenizer bytes --ema None",
    "dense": DENSE,
    "moe": "--model.hidden-size 8 --model.head-dim 8 --model.gated-norm-rank 2 --model.moe-intermediate-size 4",
    "encoder": _ENCODER,
    "classifier": _ENCODER,
}
_CHAT = "chat --init base --data chats.jsonl --seq-len 192 --sample-replies 0"
_OTHER_RUNS = {
    "nf4": f"{_CHAT} --adapter.rank 2 --quantize nf4",
    "added-tokens": f"{_CHAT} --adapter.rank 2 --add-tokens plus",
    "reward-lora": "reward --init base --data pairs.jsonl --seq-len 128 --adapter.rank 2",
    "classifier-lora": "classifier --init base --data labels.csv --seq-len 64 --adapter.rank 2 --optim.lr 3e-4",
    "custom": f"squared.py --data lines.jsonl --tokenizer bytes {DENSE}",
}


def commands(steps):
    """By name, what follows `treadle train`, in a folder that `write_inputs` has filled."""
    found = {}
    for name, command in tiny_runs.RUNS.items():
        command = command.replace("{looped}/model", "looped-base").replace("{judge}", "judge").replace("{}/", "")
        found[name] = f"{command} {_SMALLER.get(name, '')}"
    words = {}
    for name, command in (found | _OTHER_RUNS).items():
        if "--optim.lr" not in command:
            command += " --optim.lr 0.01"  # so that the losses of a few steps depend on the optimizer's state
        words[name] = f"{command} --steps {steps} --batch-rows 4 --eval-rows 2 --log-every 1 --out {name}".split()
    return words


def write_inputs():
    """Into the current folder."""
    tiny_runs.prepare(Path())
    for name in ("lines.jsonl", "chats.jsonl", "pairs.jsonl", "labels.csv"):
        keep_first_lines(Path(name), 60)
    Path("squared.py").write_text(RECIPE_FILE)
    shutil.copytree(tiny_runs.JUDGE, "judge")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for seed, name in enumerate(("base", "teacher")):
        shutil.rmtree(name)
        write_decoder(Path(name), seed=seed, **shape)

    shutil.copytree(tiny_runs.LOOPED / "model", "looped-config", ignore=shutil.ignore_patterns("*.safetensors"))
    config = Path("looped-config/config.json")
    shape = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_attention_heads": 2}
    config.write_text(json.dumps(json.loads(config.read_text()) | shape))
    run("train", "dense-tiny", "--init", "looped-config", "--data", "lines.jsonl", "--steps", 1, "--out", "looped-run")
    shutil.copytree("looped-run/model", "looped-base")


def keep_first_lines(file, count):
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[:count]))


def copy_run(folder, to, command):
    """Without what tells of this process and this checkout."""
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns(".lock", "__pycache__"))
    record = json.loads((to / "record.json").read_text()) | {"command": ["treadle", *command], "source": None}
    (to / "record.json").write_text(json.dumps(record, indent=2) + "\n")


def store(write, prefix):
    """Calls `write` in a scratch folder, with the new folder that the command line names.

    In what it wrote there, paths then begin with `prefix` and not with the scratch folder.
    """
    out = Path(sys.argv[1]).resolve()
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ |= {"TREADLE_CACHE": f"{scratch}/cache", "TREADLE_DEVICE": "cpu"}
        write(out)
        relocate(out, f"{Path.cwd()}/", prefix)
        local_paths = [str(path).encode() for path in (Path.cwd(), out, tiny_runs.TESTS)]
    for file in filter(Path.is_file, out.rglob("*")):
        assert not any(path in file.read_bytes() for path in local_paths), f"{file} holds a path of this machine"
