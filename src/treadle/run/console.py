"""Results as the console shows them: an evaluation's figures in words, and the commands to try after a run."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NEXT_COMMANDS = {
    "chat": "treadle chat {run}",
    "sample": 'treadle sample {run} --prompt "Once"',
    "score": "treadle score {run} --data FILE",
    "classifier": "treadle train classifier --init {run} --data FILE",
    "eval": "treadle eval {run} --data FILE",
    "export": "treadle export {run} --out {export}",
    "gguf": "treadle export {run} --out {export}.gguf",
}
_MAIN_FIGURES = {
    "loss": "loss {:.4f}",
    "bpb": "{:.4f} bits per byte",
    "accuracy": "accuracy {:.2%}",
    "macro_f1": "macro F1 {:.4f}",
    "exact_match": "exact match {:.1%}",
    "masked_loss": "loss at MASK {:.4f}",
}


def next_commands(summary: Mapping[str, Any], run: Path, trusted: bool) -> str:
    """With `trusted`, the model needs --trust-remote-code. A summary of version 0.1 lists no uses."""
    names = {"run": shlex.quote(str(run)), "export": shlex.quote(f"{run.resolve().name}-export")}
    lines = ["Next:"]
    if summary["status"] == "stopped":
        lines = ["To go on, run the same command without --stop-after. To use the model as it is:"]
    for use in summary.get("uses", ["eval", "export"]):
        command = NEXT_COMMANDS[use].format(**names)
        if trusted:
            command += " --trust-remote-code"
        lines.append(f"  {command}")
    return "\n".join(lines)


def in_words(result: Mapping[str, Any]) -> str:
    """An evaluation's main figures."""
    if "items" in result:
        return _task_in_words(result)
    figures = [form.format(result[key]) for key, form in _MAIN_FIGURES.items() if result.get(key) is not None]
    if len(result.get("sources", ())) > 1 and result.get("macro_loss") is not None:
        figures.append(f"macro loss {result['macro_loss']:.4f}")
    return ", ".join(figures) or "no targets"


def _task_in_words(result: Mapping[str, Any]) -> str:
    figures = []
    for name, value in result.items():
        if f"{name}_stderr" in result and name != "finished":
            form = "{:.4f}" if name.startswith("reward") else "{:.1%}"
            error = result[f"{name}_stderr"]
            spread = "" if error is None else f" +/- {form.format(error)}"
            figures.append(f"{name} {form.format(value)}{spread}")
    return ", ".join(figures) or "no result"


def by_class(result: Mapping[str, Any]) -> list[str]:
    """A table of a classifier's precision and recall."""
    lines = []
    for figures in result.get("classes", ()):
        cells = ["-" if figures[key] is None else f"{figures[key]:.3f}" for key in ("precision", "recall", "f1")]
        lines.append("  {:>9} {:>7} {:>7} {count:>8,}  {label!r}".format(*cells, **figures))
    return ["  precision  recall      F1  records  label", *lines] if lines else []


def confusions(result: Mapping[str, Any]) -> list[str]:
    """Lines on the labels that a classifier mixes up most."""
    pairs = result.get("most_confused", ())[:5]
    lines = [f"  {pair['label']!r} taken for {pair['predicted']!r}: {pair['count']}" for pair in pairs]
    return ["Most confused:", *lines] if lines else []
