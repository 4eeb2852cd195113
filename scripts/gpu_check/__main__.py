"""Does treadle work on this machine's GPU, and how fast? Writes one JSON file that can be attached to a report.

    python scripts/gpu_check [--device cpu] [--out FILE] [PART ...]

It needs treadle's dependencies, but no installation of treadle and no network. Each part runs in a process of its own
and with a time limit, so it goes on past any failure and ends within eight minutes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FAMILIES = (
    "moe",
    "encoder",
    "dpo+reward",
    "distill+rl",
    "looped",
    "dense",
    "lora",
    "transformers",
    "classifier",
    "writer",
    "ranks",
)
"""The slowest come first. Recipes that are joined by a + share a process, and so what it has compiled."""
BENCHMARKS = ("bench-dense", "bench-transformers", "bench-moe")
FAMILY_SECONDS = 220
"""By then the families must have ended, which leaves the rest to the benchmarks."""
TOTAL_SECONDS = 465
SIDE_BY_SIDE = 5
"""Each process takes about 1 GB of the card."""
TARGETS = {"mfu": 0.45, "speed_against_transformers": 1.3}
"""The aims for `dense` on an H100. They are reported beside the figures, and missing one fails nothing."""


def run_part(part: str, device: str, scratch: Path, deadline: float) -> list[dict]:
    """The results that the part wrote, and one more if it did not end well."""
    folder = scratch / part
    folder.mkdir()
    results_file = folder / "results.jsonl"
    results_file.touch()
    paths = [str(ROOT / "src"), str(ROOT / "tests")]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "HF_HUB_OFFLINE": "1",
        "TREADLE_CACHE": str(scratch / "cache"),
        "TREADLE_DEVICE": device,
    }
    if part in FAMILIES:
        environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, HERE / "parts.py", part, device, folder]
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = process.wait(max(0.0, deadline - time.monotonic()))
            problem = f"it ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = "it ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks and the compiler's workers
                process.wait()

    results = [json.loads(line) for line in results_file.read_text().splitlines()]
    if problem is not None:
        log_end = (folder / "log.txt").read_text(errors="replace")[-2000:]
        results.append({"name": "process", "status": "fail", "error": f"{log_end}\n{problem}"})
    for result in results:
        reason = result.get("error", "").strip().rpartition("\n")[2]
        print(f"{result['status']:4}  {part}: {result['name']}  {reason}".rstrip(), flush=True)
    return [{"part": part} | result for result in results]


def summarize(results: list[dict]) -> dict:
    figures = {result["part"]: result.get("figures", {}) for result in results}
    ours = figures.get("bench-dense", {})
    theirs = figures.get("bench-transformers", {})
    speed = None
    if ours and theirs:
        speed = ours["tokens_per_s"] / theirs["tokens_per_s"]
    return {"mfu": ours.get("mfu"), "speed_against_transformers": speed, "targets_on_an_h100": TARGETS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"default: {', '.join(FAMILIES + BENCHMARKS)}")
    parser.add_argument("--device", choices=("cuda", "mps", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    wanted = arguments.parts or FAMILIES + BENCHMARKS
    unknown = set(wanted) - set(FAMILIES + BENCHMARKS)
    if unknown:
        parser.error(f"unknown part {unknown.pop()}. Choose among {', '.join(FAMILIES + BENCHMARKS)}.")

    started = time.monotonic()
    end = started + TOTAL_SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        run = partial(run_part, device=arguments.device, scratch=Path(scratch))
        results = run("machine", deadline=started + FAMILY_SECONDS)
        if all(result["status"] == "pass" for result in results):
            families = [part for part in FAMILIES if part in wanted]
            benchmarks = [part for part in BENCHMARKS if part in wanted]
            # On a CPU the benchmarks are tiny, and need no time set aside.
            deadline = end - 60 if arguments.device == "cpu" else started + FAMILY_SECONDS
            with ThreadPoolExecutor(min(SIDE_BY_SIDE, os.cpu_count() or 1)) as pool:
                for part_results in pool.map(partial(run, deadline=deadline), families):
                    results += part_results
            for part in benchmarks:  # one at a time, as each fills the card
                results += run(part, deadline=end)

    passed = all(result["status"] != "fail" for result in results)
    summary = summarize(results)
    seconds = round(time.monotonic() - started)
    report = {"format_version": 1, "passed": passed, "seconds": seconds, "dense": summary, "results": results}
    arguments.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"dense: {json.dumps(summary)}")
    print(f"{'Passed' if passed else 'FAILED'} in {seconds} s. The report is {arguments.out}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
