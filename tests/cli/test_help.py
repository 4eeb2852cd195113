"""Help is answered without the slow libraries, which only a new process can show."""

import json
import subprocess
import sys

from treadle import cli
from treadle.recipes.registry import presets

from support import run

PROGRAM = """
import contextlib, io, json, sys
from treadle import cli

for words in json.loads(sys.argv[1]):
    out, status = io.StringIO(), 0
    try:
        with contextlib.redirect_stdout(out):
            cli.main([*words, "--help"])
    except SystemExit as exit:
        status = exit.code
    loaded = [name for name in ("torch", "numpy", "tyro") if name in sys.modules]
    print(json.dumps({"status": status, "text": out.getvalue(), "loaded": loaded}))
"""


def helps(commands):
    """What `treadle WORDS --help` gave, and which libraries were loaded by then, for each list of words in turn."""
    done = subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_list_of_commands_loads_no_slow_library():
    (answer,) = helps([[]])
    assert (answer["status"], answer["loaded"]) == (0, [])
    for name, command in cli.COMMANDS.items():
        assert f"{name:9}{command.summary}" in answer["text"]


def test_help_on_every_command_and_recipe_loads_no_torch():
    commands = [[name] for name in cli.COMMANDS]
    commands += [["data", "show"], ["data", "prepare"]]
    commands += [["train", name] for name in presets()]
    commands += [[name, "quick"] for name in ("plan", "check", "bench", "sweep")]
    for words, answer in zip(commands, helps(commands), strict=True):
        assert answer["status"] == 0, words
        assert "torch" not in answer["loaded"], words
        assert f"treadle {' '.join(words)}" in answer["text"]


def test_help_without_a_recipe_lists_the_commands_own_flags():
    text = run("sweep", "--help").out
    assert [name for name in ("--vary", "--pair", "--dry-run", "--json") if f"\n  {name} " not in text] == []


def test_help_without_a_recipe_lists_the_presets():
    text = run("train", "--help").out
    assert [name for name in presets() if name not in text] == []
