"""README.md of an export or a push: the base, the settings and the held-out figures.

It is made of numbers, names on the Hub and a few chosen settings, so no path or file name can get into it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.run.best import judged_ema, main_result
from treadle.run.checkpoints import PROGRESS
from treadle.run.finding import Which, shipped_step
from treadle.run.progress import Progress
from treadle.run.record import MODEL, RECORD, read_record, read_summary
from treadle.storage.files import read_json
from treadle.storage.pushing import CARD_MARK

_SETTINGS = (
    *("recipe", "steps", "epochs", "tokens", "seq_len", "batch_rows", "seed", "precision", "quantize", "add_tokens"),
    *("optim.name", "optim.lr", "adapter.rank", "adapter.targets", "loss", "beta"),
)
"""Always shown. Any other setting is shown if the user gave it and it is a number or a switch."""
_OWN_TYPES = ("treadle_decoder", "treadle_custom", "grug_moe", "dory", "kbert")
"""The architectures that transformers lacks."""
_FIGURES = {
    "loss": "Loss, in nats for each target",
    "bpb": "Bits per byte",
    "accuracy": "Accuracy",
    "reward": "Reward",
    "tokens": "Target tokens",
}


def card_of_export(folder: Path, stored: Path | None, which: Which | None) -> str:
    """`folder` holds the exported model. `stored` is the folder or checkpoint that it was read from."""
    run = _run_of(stored)
    if run is None or stored is None:
        return model_card(folder, None, None, {})
    if (stored / PROGRESS).exists():
        progress = Progress(**read_json(stored / PROGRESS))
        results = progress.current_results
        if which != "best" and judged_ema(results) != (which == "ema"):  # they are of the other weights
            results = None
        return model_card(folder, run, progress.step, main_result(results))
    summary = read_summary(run)
    return model_card(folder, run, shipped_step(summary), summary.get("eval") or {})


def model_card(folder: Path, run: Path | None, step: int | None, figures: Mapping[str, Any]) -> str:
    record = read_record(run / RECORD) if run else {}
    base = record.get("hub_model") or {}
    lines = ["---", *_metadata(folder, base), "---", CARD_MARK, "", "# Model card", "", _origin(record, base, step)]
    shown = {_FIGURES[key]: figures[key] for key in _FIGURES if isinstance(figures.get(key), (int, float))}
    if shown:
        lines += ["", "## Held-out figures", "", "They were measured in training, before any merging or rounding.", ""]
        lines += _table("Figure", {name: round(value, 4) for name, value in shown.items()})
    if record:
        lines += ["", "## Settings", "", *_table("Setting", _settings(record))]
    return "\n".join(lines) + "\n"


def _run_of(stored: Path | None) -> Path | None:
    if stored is None:
        return None
    if stored.name == MODEL and (stored.parent / RECORD).exists():
        return stored.parent
    if stored.parent.name == "checkpoints" and (stored.parent.parent / RECORD).exists():
        return stored.parent.parent
    return None


def _metadata(folder: Path, base: Mapping[str, str]) -> list[str]:
    """YAML, of which JSON is a part."""
    metadata: dict[str, Any] = {"library_name": "treadle", "tags": ["treadle"]}
    if (folder / "adapter_config.json").exists():
        metadata["library_name"] = "peft"
    elif (folder / "config.json").exists() and read_json(folder / "config.json").get("model_type") not in _OWN_TYPES:
        metadata["library_name"] = "transformers"
    if base:
        metadata["base_model"] = base["name"]
    if base.get("license"):
        metadata["license"] = base["license"]
    return [f"{key}: {json.dumps(value)}" for key, value in metadata.items()]


def _origin(record: Mapping[str, Any], base: Mapping[str, str], step: int | None) -> str:
    if not record:
        return "This model was exported with treadle."
    if base:
        start = f"from `{base['name']}`, at commit `{base['commit']}`"
    elif record["definition"].get("init"):
        start = "from a local model"
    else:
        start = "from scratch"
    sentence = f"This model was trained with treadle {record['versions']['treadle']} {start}."
    if step is not None:
        sentence += f" These are the weights after step {step:,}."
    return sentence


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    definition = record["definition"]
    settings = {key: definition[key] for key in _SETTINGS if definition.get(key) not in (None, [])}
    for key in record.get("given", ()):
        if isinstance(definition.get(key), (int, float)):
            settings[key] = definition[key]
    return settings


def _table(heading: str, rows: Mapping[str, Any]) -> list[str]:
    lines = [f"| {heading} | Value |", "|---|---|"]
    for name, value in rows.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = text.replace("`", "'").replace("|", "\\|")
        lines.append(f"| {name} | `{text}` |")
    return lines
