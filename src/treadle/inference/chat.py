"""Talking to a decoder, through the template that it was trained with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle.data.chat.templates import Message
from treadle.errors import InputError, notice
from treadle.generate.generator import Completion
from treadle.inference.decoder import LoadedDecoder
from treadle.inference.prompts import Tools, check_takes_system_prompt, check_takes_tools
from treadle.inference.tools import Call, split_calls


class Conversation:
    """The messages so far, which each reply sees and joins."""

    def __init__(self, loaded: LoadedDecoder, system: str | None = None, tools: Tools = (), **variables: Any) -> None:
        """`tools` are JSON schemas. `variables` are for the template, beside those that it was trained with."""
        if loaded.model.task != "decoder":
            raise InputError(f"Only a decoder can chat, not this {loaded.model.task}. Use `treadle sample` or `score`.")
        self.loaded = loaded
        self.template = loaded.prompter.make_template(variables)
        self.tools = tools
        self.messages: list[Message] = []
        self.calls: list[Call] = []
        """The tool calls of the last reply, each with a `name` and `arguments`."""
        if tools:
            check_takes_tools(self.template)
        if system:
            check_takes_system_prompt(self.template)
            self.messages.append({"role": "system", "content": system})
        self._never_forgotten = len(self.messages)

    def reply(self, text: str, **sampling: Any) -> Iterator[str]:
        """The answer to a user's message, piece by piece. Takes max_tokens, temperature, top_p, seed and so on."""
        return self._answer([{"role": "user", "content": text}], sampling)

    def reply_to_results(self, results: Sequence[str], **sampling: Any) -> Iterator[str]:
        """The same, given what each of `calls` returned."""
        if not self.calls or len(results) != len(self.calls):
            raise InputError(f"The last reply has {len(self.calls)} tool calls. Give one result for each.")
        messages = []
        for call, result in zip(self.messages[-1]["tool_calls"], results, strict=True):
            name = call["function"]["name"]
            messages.append({"role": "tool", "content": result, "name": name, "tool_call_id": call["id"]})
        return self._answer(messages, sampling)

    def _answer(self, new: list[Message], sampling: dict[str, Any]) -> Iterator[str]:
        generator = self.loaded.generator(**sampling)
        max_tokens = generator.sampling.max_tokens
        messages, ids = self._within_context([*self.messages, *new], max_tokens)
        request = self.loaded.prompter.reply_request(self.template, ids, max_tokens)  # a refusal changes nothing
        if len(messages) < len(self.messages) + len(new):
            notice("The conversation has outgrown the model's context, so its oldest exchange is forgotten.")
        answer: Message = {"role": "assistant", "content": ""}
        self.messages[:] = [*messages, answer]
        self.calls = []
        if self.tools:  # only a whole reply shows what is a call
            [completion] = generator.complete([replace(request, keep_special=True)])
            answer["content"], self.calls = split_calls(completion.text, self.tools)
            for number, call in enumerate(self.calls):
                call_id = f"call{len(self.messages):03}{number:02}"  # Mistral's templates want nine characters
                answer.setdefault("tool_calls", []).append({"id": call_id, **call.as_stored()})
            yield "\n".join(filter(None, [answer["content"], *map(str, self.calls)]))
        else:
            completion = Completion(request)
            for completion in generator.stream(request):
                piece = completion.text[len(answer["content"]) :]
                answer["content"] = completion.text
                if piece:
                    yield piece
        if not completion.finished and len(completion.ids) < max_tokens:
            notice("The reply has reached the end of the model's context, and stops there.")

    def _within_context(self, messages: list[Message], max_tokens: int) -> tuple[list[Message], list[int]]:
        """Whole exchanges are forgotten, oldest first, until there is some room to reply. Also gives the prompt."""
        context_length = self.loaded.model.context_length
        oldest = self._never_forgotten
        while True:
            ids = self.template.ids(messages, self.tools, prompt=True)
            fits = context_length is None or len(ids) + min(max_tokens, context_length // 4) <= context_length
            questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
            if fits or len(questions) < 2:
                return messages, ids
            messages = messages[:oldest] + messages[questions[1] :]
