"""The commands of a guide, cut down to a few steps, and stand-ins for what the tutorials have their readers fetch."""

import glob
import re
import shlex
from pathlib import Path

from support import run

LENGTHS = ("--steps", "--epochs", "--tokens")
TUTORIAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPED = "What is 2 plus 3?\n"
"""What a reader types into `treadle chat`."""


def commands(page):
    """The words after `treadle` in each line of its `bash` blocks."""
    lines = "".join(_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("treadle ")]


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shortened(words):
    if words[0] not in ("train", "sweep"):
        return words
    words = [re.sub(r"^((?:seed|optim.lr)=[^,]+,[^,]+),.*", r"\1", word) for word in words]  # two values an axis
    if "--minutes" in words:
        words[words.index("--minutes") + 1] = "0.02"
        return words
    if any(word.startswith("flops=") for word in words):
        return [re.sub(r"^flops=.*", "flops=1e9", word) for word in words]
    for flag in LENGTHS:
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    return [*words, "--steps", "4"]


def expanded(words):
    """As a shell would."""
    paths = []
    for word in words:
        paths += sorted(glob.glob(word)) or [word]
    return paths


def write_stand_ins(page):
    """In the current folder, which has the files of `guide_data`."""
    for block in _blocks(page, "python"):
        name = re.match(r"# (\w+\.py)\n", block)  # a file that the reader is told to save
        if name:
            Path(name[1]).write_text(block, encoding="utf-8")
    words = {word for command in commands(page) for word in command}
    if "input.txt" in words:
        Path("input.txt").write_bytes(Path("story.txt").read_bytes())
    if "test.jsonl" in words:
        chats = Path("chats.jsonl").read_text().splitlines(keepends=True)
        Path("test.jsonl").write_text("".join(chats[:8]))
        Path("train.jsonl").write_text("".join(chats[8:]))
    if TUTORIAL_MODEL in words:  # a folder of that name is found before the Hub is asked
        run("train", "quick", "--data", "story.txt", "--seq-len", 256, "--steps", 1, "--out", "stand-in")
        run("export", "stand-in", "--out", TUTORIAL_MODEL)
