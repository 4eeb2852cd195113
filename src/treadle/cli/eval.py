"""treadle eval MODEL [--data PATH...] [--json]"""

from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import LoadArguments, TokenizeArguments, parse, values_of
from treadle.errors import InputError, SettingsError, notice
from treadle.settings.compute import Compute
from treadle.settings.tasks import ProblemSettings
from treadle.settings.values import Size, flag
from treadle.storage.files import to_json
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments(ProblemSettings, TokenizeArguments, LoadArguments):
    """Evaluate a model: loss and bits per byte on text, accuracy on labels or multiple choice, or a reward on
    problems."""

    data: tuple[str, ...] = ()
    """The data to evaluate on: files, folders, globs, URLs or Hub datasets. Default: the run's own validation data."""
    eval_split: str | None = None
    """The split to evaluate on, if the dataset has splits. Give `all` for every split. Default: validation, else
    test."""
    seq_len: Size | None = None
    """Sequence length, in tokens. Default: the length that the model was trained with."""
    loops: Size | None = None
    """The loop count of a looped model. Default: the model's own."""
    out: str | None = None
    """For multiple choice and problems, write each record's answer and score to this .jsonl, .csv or .xlsx file."""
    json: bool = False
    """Print the full results as JSON."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "eval", words)
    result = _on_given_data(arguments) if arguments.data else _on_held_out_data(arguments)
    if arguments.json:
        show(to_json(result))
    else:
        _print_in_words(result)
    if result.get("reward_errors"):
        raise InputError(f"A reward failed on {result['reward_errors']:,} records, which the figures leave out.")


def _print_in_words(result: dict[str, Any]) -> None:
    from treadle.run.console import by_class, confusions, in_words

    extent = f"{result['items']:,} records" if "items" in result else f"{result['tokens']:,} targets"
    if result.get("left_out"):
        extent += f" ({result['left_out']:,} more records were left out)"
    if result.get("cut"):
        extent += f" ({result['cut']:,} texts were cut)"
    if result.get("trained_on"):
        extent += " (includes training data)"
    show(f"{in_words(result)}, over {extent}")
    for line in (*by_class(result), *confusions(result)):
        show(line)
    if len(result["sources"]) > 1:
        for name, figures in result["sources"].items():
            show(f"  {name}: {in_words(figures)}")


def _given(arguments: Arguments, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that differ from their defaults."""
    defaults = Arguments(model=arguments.model)
    return {key: value for key, value in values.items() if value != getattr(defaults, key)}


def _on_given_data(arguments: Arguments) -> dict[str, Any]:
    from treadle.recipes.rebuilding import trained_on

    options = values_of(arguments, TokenizeArguments)
    del options["data"]
    options["eval_split"] = arguments.eval_split
    if arguments.seq_len:
        options["seq_len"] = arguments.seq_len
    for_tasks = _given(arguments, values_of(arguments, ProblemSettings) | {"out": arguments.out})
    loaded = arguments.load()
    if for_tasks and loaded.model.task != "decoder":
        raise SettingsError(
            f"{flag(next(iter(for_tasks)))} is for a decoder's tasks, not for this {loaded.model.task}. "
            "Leave it out. For each record's result, use `treadle score --out`."
        )
    result = loaded.evaluate(*arguments.data, loops=arguments.loops, **options, **for_tasks)
    choice = {key: options[key] for key in ("data_split", "eval_split", "data_config", "columns", "encoding")}
    seen = trained_on(arguments.model, arguments.data, **choice)
    if seen:
        notice(f"The run was trained on {', '.join(seen)}. For its held-out figures, leave out --data.")
        result["trained_on"] = seen
    return result


def _on_held_out_data(arguments: Arguments) -> dict[str, Any]:
    from treadle import api

    compute = values_of(arguments, Compute)
    usable = ("model", "weights", "loops", "trust_remote_code", "json", *compute)
    for key in _given(arguments, values_of(arguments, Arguments)):
        if key not in usable:
            raise SettingsError(f"{flag(key)} needs --data: a run's held-out data is evaluated as it was in training.")
    return api.evaluate(
        arguments.model,
        weights=arguments.weights,
        loops=arguments.loops,
        trust_remote_code=arguments.trust_remote_code,
        **compute,
    )
