"""A resume, a report and a status of a run with a million lines of metrics, beside the same with ten.

python benchmarks/long_metrics.py [LINES]
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

from common import python, show, train, write_ids


def pretend_steps(run: Path, steps: int) -> None:
    """Make a run that stopped after one step look as if it had logged so many."""
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            file.write(json.dumps(line | {"step": step}) + "\n")
    checkpoint = (run / "checkpoints" / "step-1").rename(run / "checkpoints" / f"step-{steps}")
    progress = json.dumps(json.loads((checkpoint / "progress.json").read_text()) | {"step": steps}).encode()
    (checkpoint / "progress.json").write_bytes(progress)
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | {"step": steps}
    manifest["files"]["progress.json"] = hashlib.sha256(progress).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def measure(folder: Path, lines: int) -> dict[str, float]:
    ids = write_ids(folder / "ids.jsonl", 100, 100, 256)
    words = ["dense-tiny", "--data", ids, "--batch-rows", 2, "--steps", 2 * lines, "--holdout", 0, "--no-keep-best"]
    train(folder, *words, "--stop-after", 1)
    run = folder / "run"
    pretend_steps(run, lines)
    resume = python("-m", "treadle", "train", *words, "--stop-after", lines + 1, "--log-every", 1, "--out", run)
    with (run / "metrics.jsonl").open() as file:
        assert sum('"loss"' in line for line in file) == lines + 1
    report = python("-m", "treadle", "report", run, "--out", folder / "report.html")
    return {
        "metrics_mb": (run / "metrics.jsonl").stat().st_size / 2**20,
        "resume_seconds": resume.seconds,
        "resume_memory_mb": resume.peak_memory_mb,
        "report_seconds": report.seconds,
        "report_memory_mb": report.peak_memory_mb,
        "status_seconds": python("-m", "treadle", "status", run).seconds,
    }


def main() -> None:
    lines = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        few, many = measure(Path(short), 10), measure(Path(long), lines)
    show(lines=10, **few)
    show(lines=lines, **many, memory_ratio=many["resume_memory_mb"] / few["resume_memory_mb"])


if __name__ == "__main__":
    main()
