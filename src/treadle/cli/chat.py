"""treadle chat MODEL"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from treadle.cli.parsing import LoadArguments, parse, values_of
from treadle.data.read.decoding import lines
from treadle.errors import InputError, notice
from treadle.settings.dialogue import Variables
from treadle.settings.sampling import Sampling
from treadle.settings.values import Count
from treadle.terminal import show


@dataclass(frozen=True, kw_only=True)
class Arguments(Sampling, LoadArguments):
    """Chat with a fine-tuned model. Each line that you type or pipe in is a message, and only replies go to stdout."""

    system: str | None = None
    """The system prompt."""
    tools: str | None = None
    """A JSON file with the schemas of the tools that the model may call. After a tool call, type its result."""
    template_kwargs: Variables = field(default_factory=dict)
    """Variables for the chat template, in addition to those that the model was trained with."""
    max_tokens: Count = 512
    """The most new tokens in a reply."""


def main(words: list[str]) -> None:
    arguments = parse(Arguments, "chat", words)
    from treadle.inference.chat import Conversation
    from treadle.inference.tools import read_tools

    variables: dict[str, Any] = dict(arguments.template_kwargs)
    if arguments.tools is not None:
        variables["tools"] = read_tools(arguments.tools)
    conversation = Conversation(arguments.load(), arguments.system, **variables)  # type: ignore[arg-type]
    sampling = values_of(arguments, Sampling)
    results: list[str] = []
    for turn, message in enumerate(_messages()):
        sampling["seed"] = arguments.seed + turn
        if not conversation.calls:
            _show_reply(conversation.reply(message, **sampling))
        else:
            results.append(message)
            if len(results) == len(conversation.calls):
                _show_reply(conversation.reply_to_results(results, **sampling))
                results = []
        if conversation.calls:
            notice(f"The next line is the result of {conversation.calls[len(results)].name}.")


def _show_reply(reply: Iterator[str]) -> None:
    try:
        for piece in reply:
            show(piece, end="", flush=True)
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        notice(str(error))  # whoever is typing keeps the conversation, and can try again
    show(flush=True)


def _messages() -> Iterator[str]:
    """The lines of stdin that are not blank."""
    interactive = sys.stdin.isatty()
    with contextlib.suppress(AttributeError):  # a stream that holds text already
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if interactive:
        notice("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        if interactive:
            sys.stderr.write("> ")
            sys.stderr.flush()
        line = next(lines("stdin", sys.stdin), "")
        if not line:
            return
        text = line.rstrip("\r\n")
        if text.strip():
            yield text
