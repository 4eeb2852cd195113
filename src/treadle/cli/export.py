"""treadle export RUN --out DIR|FILE.gguf"""

from dataclasses import asdict, dataclass
from typing import Literal

from treadle.cli.parsing import ModelArguments, parse


@dataclass(frozen=True, kw_only=True)
class Arguments(ModelArguments):
    """Write a model folder for transformers, or a GGUF file for llama.cpp and Ollama."""

    out: str
    """The folder to write, or a file that ends in .gguf. That gets an Ollama Modelfile beside it."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None
    """Default: as stored, or float16 in a GGUF file. q8_0 is only for GGUF."""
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
