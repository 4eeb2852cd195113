"""treadle sweep RECIPE --vary KEY=A,B [--vary ...] --out DIR [flags]"""

import traceback
from dataclasses import dataclass

import tyro

from treadle.analysis.sweep import grid
from treadle.cli.parsing import parse_recipe
from treadle.errors import InputError, RunFailed, SettingsError, TreadleError, notice


@dataclass(frozen=True, kw_only=True)
class Options:
    vary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """KEY=A,B,...: a setting and its values; give it once for each axis. flops=1e12,4e12 varies the budget."""


def main(words: list[str]) -> None:
    base, options = parse_recipe("sweep", words, Options)
    points = grid(base, options.vary)
    from treadle import api
    from treadle.analysis.compare import Method, compare
    from treadle.analysis.compare_text import comparison_text
    from treadle.analysis.runs import find_runs
    from treadle.ops import device as devices
    from treadle.parallel.launch import is_worker
    from treadle.recipes import registry

    if is_worker():  # after a failure, its ranks could not agree on how to go on
        raise SettingsError("A sweep starts each run's ranks itself. Run it without torchrun, and give --ranks.")
    finished, failures = [], {}
    for number, point in enumerate(points, 1):
        notice(f"Run {number} of {len(points)}: {point.name}")
        try:
            devices.forget_peak_memory(devices.choose(point.settings.device))
            status = api.train(point.sized(registry.build))["status"]
        except Exception as error:
            notice(str(error) if isinstance(error, TreadleError) else traceback.format_exc())
            failures[point.name] = (isinstance(error, InputError), str(error).partition("\n")[0])
            continue
        if status == "interrupted":
            return
        finished += [str(point.settings.out)] * (status == "done")
    if finished:
        print(comparison_text(compare(find_runs(finished), Method())))
    if failures:
        kind = InputError if all(refused for refused, _ in failures.values()) else RunFailed
        listing = "".join(f"\n  {name}: {message}" for name, (_, message) in failures.items())
        raise kind(f"{len(failures)} of {len(points)} runs failed:{listing}")
