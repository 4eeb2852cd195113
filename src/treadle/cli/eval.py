"""treadle eval MODEL [--data PATH...] [--json]"""

import json
from dataclasses import dataclass
from typing import Any

from treadle.cli.parsing import LoadArguments, ReadArguments, parse, values_of
from treadle.errors import SettingsError, notice
from treadle.settings.values import Size, flag


@dataclass(frozen=True, kw_only=True)
class Arguments(ReadArguments, LoadArguments):
    """One pass over all the data."""

    data: tuple[str, ...] = ()
    """Files, folders, globs or URLs. Default: the run's own held-out data."""
    seq_len: Size | None = None
    """Default: the length that the model was trained at."""
    loops: Size | None = None
    """Passes through a looped model's middle."""
    json: bool = False
    """Print every figure as JSON."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "eval", words)
    from treadle.run.console import confusions, in_words

    result = _on_given_data(arguments) if arguments.data else _on_held_out_data(arguments)
    if arguments.json:
        print(json.dumps(result))
        return
    label = " (includes training data)" if result.get("trained_on") else ""
    print(f"{in_words(result)}, over {result['tokens']:,} targets{label}")
    for line in confusions(result):
        print(line)
    if len(result["sources"]) > 1:
        for name, figures in result["sources"].items():
            print(f"  {name}: {in_words(figures)}")


def _on_given_data(arguments: Arguments) -> dict[str, Any]:
    from treadle.recipes.held_out import trained_on

    options = values_of(arguments, ReadArguments)
    del options["data"]
    if arguments.seq_len:
        options["seq_len"] = arguments.seq_len
    result = arguments.load().evaluate(*arguments.data, loops=arguments.loops, **options)
    seen = trained_on(arguments.model, arguments.data)
    if seen:
        notice(f"The run was trained on {', '.join(seen)}. For its held-out figures, leave out --data.")
        result["trained_on"] = seen
    return result


def _on_held_out_data(arguments: Arguments) -> dict[str, Any]:
    from treadle import api

    usable = ("model", "weights", "loops", "device", "trust_remote_code", "json")
    defaults = Arguments(model=arguments.model)
    for key, value in values_of(arguments, Arguments).items():
        if key not in usable and value != getattr(defaults, key):
            raise SettingsError(f"{flag(key)} needs --data: a run's held-out data is evaluated as it was in training.")
    return api.evaluate(
        arguments.model,
        weights=arguments.weights,
        loops=arguments.loops,
        device=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
    )
