"""treadle export RUN --out DIR"""

from dataclasses import asdict, dataclass
from typing import Literal

from treadle.cli.parsing import ModelArguments, parse


@dataclass(frozen=True, kw_only=True)
class Arguments(ModelArguments):
    """Write a model folder. Where transformers has the architecture, from_pretrained opens it."""

    out: str
    """The folder to write."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Default: as stored."""
    merge: bool = True
    """Fold adapters into the weights."""
    bundle: bool = False
    """For a writer: copy the reader's files in, so that the folder stands alone."""
    push_to: str | None = None
    """Also upload to this Hub repository, which is private if it is new."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "export", words)
    from treadle import api

    api.export(**asdict(arguments))
    print(arguments.out)
