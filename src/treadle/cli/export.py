"""treadle export RUN --out DIR|FILE.gguf"""

from dataclasses import asdict, dataclass
from typing import Literal

from treadle.cli.parsing import ModelArguments, parse
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments(ModelArguments):
    """Export a model as a folder for transformers, or as a GGUF file for llama.cpp and Ollama."""

    out: str
    """The folder to write, or a file whose name ends in .gguf. A GGUF file gets an Ollama Modelfile beside it."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None
    """The type of the exported weights. q8_0 is only for GGUF. Default: as stored, or float16 in a GGUF file."""
    merge: bool = True
    """Merge a LoRA adapter into the weights. With --no-merge, the adapter is exported for PEFT."""
    bundle: bool = False
    """For a writer, also copy the reader's files, so that the folder can be used alone."""
    push_to: str | None = None
    """Also upload the model to this Hugging Face Hub repository. A new repository is private."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "export", words)
    from treadle import api

    api.export(**asdict(arguments))
    show(arguments.out)
