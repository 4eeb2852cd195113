"""treadle score MODEL --data FILE [--out FILE]"""

from array import array
from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import LoadArguments, TokenizeArguments, parse, values_of
from treadle.errors import notice
from treadle.settings.values import Size
from treadle.storage.files import to_json
from treadle.terminal import show

VALUES_AT_ONCE = 2**14


@dataclass(frozen=True, kw_only=True)
class Arguments(TokenizeArguments, LoadArguments):
    """Print a line of JSON for each record, with its tokens' log-probabilities, a classifier's label or a reward."""

    out: str | None = None
    """Write a copy of the input, with the results in added columns, to this .csv, .xlsx or .jsonl file."""
    loops: Size | None = None
    """The loop count of a looped model. Default: the model's own."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "score", words)
    from treadle.data.read.sources import find_sources
    from treadle.inference.progress import with_progress
    from treadle.inference.result_files import write_results

    options = values_of(arguments, TokenizeArguments)
    del options["data"]
    rows = with_progress(arguments.load().score_rows(*arguments.data, loops=arguments.loops, **options), "records")
    if arguments.out is None:
        for _, results in rows:
            _show_line(results)
        return
    inputs = [file for source in find_sources(arguments.data) for file in source.files]
    keeps_lists = arguments.out.lower().endswith(".jsonl")
    write_results(arguments.out, ((own, _with_totals(results, keeps_lists)) for own, results in rows), inputs)
    notice(f"Wrote {arguments.out}.")


def _show_line(results: dict[str, Any]) -> None:
    from treadle.inference.result_files import json_line

    logprobs = results.get("logprobs")
    if not isinstance(logprobs, array):
        show(json_line(results), flush=True)
        return
    # In parts, as the line of a long text would take several times the memory of its numbers.
    show('{"logprobs": [', end="")
    for start in range(0, len(logprobs), VALUES_AT_ONCE):
        if start:
            show(", ", end="")
        show(to_json(logprobs[start : start + VALUES_AT_ONCE].tolist())[1:-1], end="")
    show("]}", flush=True)


def _with_totals(results: dict[str, Any], keeps_lists: bool) -> dict[str, Any]:
    """A table is sorted and filtered by numbers, so it gets the sum and the count of a record's log-probabilities."""
    from treadle.inference.rows import with_lists

    if "logprobs" not in results:
        return results
    totals: dict[str, Any] = {"logprob": None, "tokens": None}
    logprobs = results["logprobs"]
    if logprobs is not None:
        if logprobs and isinstance(logprobs[0], list):  # a writer's, for each field
            logprobs = [value for field in logprobs for value in field]
        totals = {"logprob": sum(logprobs), "tokens": len(logprobs)}
    return totals | with_lists({name: value for name, value in results.items() if keeps_lists or name != "logprobs"})
