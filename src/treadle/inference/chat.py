"""Talking to a decoder, through the template that it was trained with."""

from collections.abc import Iterator
from typing import Any

from treadle.data.chat.templates import Message
from treadle.errors import InputError, notice
from treadle.generate.generator import Request
from treadle.inference.decoder import LoadedDecoder, pieces_of

_MARKER = "zqz"
"""Text that no template would write by itself."""


class Conversation:
    """The messages so far, which each reply sees and joins."""

    def __init__(self, loaded: LoadedDecoder, system: str | None = None, **variables: Any) -> None:
        """`variables` are for the template, beside those that it was trained with."""
        if loaded.model.task != "decoder":
            raise InputError(f"Only a decoder can chat, not this {loaded.model.task}. Use `treadle sample` or `score`.")
        self.loaded = loaded
        self.template = loaded.make_template(variables)
        self.messages: list[Message] = []
        if system:
            trial = [{"role": "system", "content": _MARKER}, {"role": "user", "content": "Hello"}]
            if _MARKER not in self.template.render(trial, prompt=True):
                raise InputError(f"{self.template.name} drops a system prompt. Put it in your first message instead.")
            self.messages.append({"role": "system", "content": system})
        self._never_forgotten = len(self.messages)

    def reply(self, text: str, **sampling: Any) -> Iterator[str]:
        """The answer to a user's message, piece by piece. Takes max_tokens, temperature, top_p, seed and loops."""
        generator = self.loaded.generator(**sampling)
        generator.stop_ids = {*generator.stop_ids, self.template.end_id}
        self.messages.append({"role": "user", "content": text})
        request = Request(self._prompt())
        answer = {"role": "assistant", "content": ""}
        self.messages.append(answer)
        for piece in pieces_of(generator.stream(request)):
            answer["content"] += piece
            yield piece

    def _prompt(self) -> list[int]:
        """Whole exchanges are forgotten, oldest first, so that the prompt keeps its form."""
        context_length = self.loaded.model.context_length
        oldest = self._never_forgotten
        while True:
            ids = self.template.ids(self.messages, prompt=True)
            fits = context_length is None or len(ids) < context_length
            if fits or len(self.messages) <= oldest + 1:
                return ids
            del self.messages[oldest : oldest + 2]
            notice("The conversation has outgrown the model's context, so its oldest exchange is forgotten.")
