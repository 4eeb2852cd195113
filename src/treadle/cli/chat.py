"""treadle chat MODEL"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from treadle.cli.parsing import LoadArguments, parse, values_of
from treadle.errors import notice
from treadle.recipes.chat.settings import Variables
from treadle.settings.sampling import Sampling
from treadle.settings.values import Count


@dataclass(frozen=True, kw_only=True)
class Arguments(Sampling, LoadArguments):
    """Talk to a model. Each line, typed or piped, is a message of one conversation. Only replies go to stdout."""

    system: str | None = None
    """A system prompt."""
    template_kwargs: Variables = field(default_factory=dict)
    """Variables for the template, beside those that the model was trained with."""
    max_tokens: Count = 512
    """Cut a reply off after this many tokens."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "chat", words)
    from treadle.inference.chat import Conversation

    conversation = Conversation(arguments.load(), arguments.system, **arguments.template_kwargs)  # type: ignore[arg-type]
    sampling = values_of(arguments, Sampling)
    for turn, message in enumerate(_messages()):
        sampling["seed"] = arguments.seed + turn
        for piece in conversation.reply(message, **sampling):
            print(piece, end="", flush=True)
        print(flush=True)


def _messages() -> Iterator[str]:
    """The lines of stdin that are not blank."""
    interactive = sys.stdin.isatty()
    with contextlib.suppress(AttributeError):  # a stream that holds text already
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if interactive:
        notice("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        if text.strip():
            yield text
