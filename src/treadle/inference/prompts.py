"""From what a user asks to the tokens that a decoder reads."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.data.chat.templates import Message, Template
from treadle.data.read.records import Record
from treadle.data.tokens.cutting import encode_in_pieces
from treadle.data.tokens.special_text import reading_specials
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.generate.generator import Request

Tools = Sequence[Mapping[str, Any]]
"""JSON schemas of the functions that a model may call."""
_MARKER = "zqz"
"""Text that no template would write by itself."""


class Chat(NamedTuple):
    """A conversation that waits for a reply."""

    messages: Sequence[Message]
    tools: Tools = ()
    variables: Mapping[str, Any] | None = None
    """For the template."""


Prompt = str | list[int] | Chat
"""Text and ids are continued as they are."""


def prompt_of(record: Record) -> Prompt:
    fields = record.fields
    if record.kind == "text":
        return fields["text"]
    if record.kind == "ids":
        return list(fields["input_ids"])
    return Chat(fields["prompt"], fields.get("tools", ()), fields.get("chat_template_kwargs"))


@dataclass
class Prompter:
    """All that it takes to prompt a model, but its weights.

    A `SettingsError` would hold for every prompt. Another `InputError` is about one, whose place the caller adds.
    """

    tokenizer: Tokenizer | None
    inference_defaults: Mapping[str, Any]
    vocab_size: int
    context_length: int | None

    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SettingsError("The model has no tokenizer, so it cannot read text. Name one with --tokenizer.")
        return self.tokenizer

    def make_template(self, variables: Mapping[str, Any]) -> Template:
        """The chat template, with these variables beside those that the model was trained with."""
        if self.tokenizer is None:
            raise SettingsError("Conversations are text, and the model has no tokenizer. Name one with --tokenizer.")
        variables = {**self.inference_defaults.get("template_kwargs", {}), **variables}
        template = Template(self.tokenizer, variables, date=self.inference_defaults.get("template_date"))
        return template.reading_specials() if self._special_ids else template

    @property
    def _special_ids(self) -> bool:
        """Text that spells a special token is that token, as with --special-tokens ids."""
        return self.inference_defaults.get("special_tokens") == "ids"

    @functools.cached_property
    def _encoder(self) -> Tokenizer:
        return reading_specials(self.text_tokenizer()) if self._special_ids else self.text_tokenizer()

    @functools.cached_property
    def template(self) -> Template:
        return self.make_template({})

    def stop_ids(self) -> list[int]:
        if self.inference_defaults.get("stop_ids"):
            return self.inference_defaults["stop_ids"]
        if self.tokenizer is None or self.tokenizer.eos_id is None:
            return []
        return [self.tokenizer.eos_id]

    def text_ids(self, text: str) -> list[int]:
        tokenizer = self._encoder
        if text.encode(errors="ignore").decode() != text:
            raise InputError("The prompt is not valid Unicode. Give it as UTF-8.")
        return self.in_vocabulary(tokenizer.start_ids + encode_in_pieces(text, tokenizer))

    def in_vocabulary(self, ids: list[int]) -> list[int]:
        outside = [token for token in ids if not 0 <= token < self.vocab_size]
        if outside:
            raise InputError(
                f"The id {max(outside)} is outside the model's vocabulary of {self.vocab_size}. "
                "Use the model that the ids were made for."
            )
        return ids

    def request(self, prompt: Prompt, max_tokens: int) -> Request:
        if isinstance(prompt, Chat):
            template = self.template.with_variables(prompt.variables)
            if prompt.tools:
                check_takes_tools(template)
            return self.reply_request(template, template.ids(prompt.messages, prompt.tools, prompt=True), max_tokens)
        ids = self.text_ids(prompt) if isinstance(prompt, str) else self.in_vocabulary(prompt)
        ids = ids or self.stop_ids()[:1]  # an empty prompt asks for a new document
        if not ids:
            raise InputError("The prompt has no tokens. Give some text to continue.")
        return Request(ids, max_tokens=max_tokens, continues_text=True)

    def reply_request(self, template: Template, ids: list[int], max_tokens: int) -> Request:
        """A reply ends where the context does. Going on would push the question out of the model's sight."""
        if self.context_length is not None:
            if len(ids) > self.context_length:
                raise InputError(
                    f"The prompt has {len(ids):,} tokens, which is too long for the model's context of "
                    f"{self.context_length:,}. Shorten it."
                )
            max_tokens = min(max_tokens, self.context_length - len(ids) + 1)  # the last new token is never read
        return Request(self.in_vocabulary(ids), max_tokens=max_tokens, stop_ids=template.stop_ids)


def check_takes_system_prompt(template: Template) -> None:
    messages = [{"role": "system", "content": _MARKER}, {"role": "user", "content": "Hello"}]
    if _MARKER not in template.render(messages, prompt=True):
        raise InputError(f"{template.name} drops a system prompt. Put it in your first message instead.")


def check_takes_tools(template: Template) -> None:
    parameters = {"type": "object", "properties": {}, "required": []}
    tool = {"type": "function", "function": {"name": _MARKER, "description": _MARKER, "parameters": parameters}}
    if _MARKER not in template.render([{"role": "user", "content": "Hello"}], [tool], prompt=True):
        raise InputError(
            f"{template.name} does not show tools to the model. Leave them out, or use a model that was tuned on tools."
        )
