"""treadle eval MODEL --data PATH... [--json]"""

import json
from dataclasses import dataclass

from treadle.cli.parsing import LoadArguments, ReadArguments, parse, values_of
from treadle.settings.values import Size


@dataclass(frozen=True, kw_only=True)
class Arguments(ReadArguments, LoadArguments):
    """One pass over all the data."""

    seq_len: Size | None = None
    """Default: the length that the model was trained at."""
    loops: Size | None = None
    """Passes through a looped model's middle."""
    json: bool = False
    """Print every figure as JSON."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "eval", words)
    from treadle.run.console import confusions, in_words

    options = values_of(arguments, ReadArguments)
    del options["data"]
    if arguments.seq_len:
        options["seq_len"] = arguments.seq_len
    result = arguments.load().evaluate(*arguments.data, loops=arguments.loops, **options)
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"{in_words(result)}, over {result['tokens']:,} targets")
    for line in confusions(result):
        print(line)
    if len(result["sources"]) > 1:
        for name, figures in result["sources"].items():
            print(f"  {name}: {in_words(figures)}")
