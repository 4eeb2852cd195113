"""treadle score MODEL --data FILE"""

import json
from dataclasses import dataclass

from treadle.cli.parsing import LoadArguments, ReadArguments, parse, values_of
from treadle.settings.values import Size


@dataclass(frozen=True, kw_only=True)
class Arguments(ReadArguments, LoadArguments):
    """A JSON line for each record: a decoder's log-probability of each token after the first, or a label."""

    loops: Size | None = None
    """Passes through a looped model's middle."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "score", words)
    options = values_of(arguments, ReadArguments)
    del options["data"]
    for result in arguments.load().score(*arguments.data, loops=arguments.loops, **options):
        print(json.dumps(result, ensure_ascii=False), flush=True)
