"""Completing many prompts. One that cannot be used keeps its place in the results, with the reason."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from treadle.data.read.records import Kind, Row
from treadle.errors import InputError, SettingsError, notice
from treadle.generate.generator import Completion, Generator, Request
from treadle.inference.progress import Failures
from treadle.inference.prompts import Chat, Prompt, Tools, prompt_of
from treadle.inference.tools import split_calls
from treadle.settings.tasks import check_samples

PROMPT_KINDS: tuple[Kind, ...] = ("problems", "text", "ids")


class Asked(NamedTuple):
    """One prompt as the user gave it, or the reason why a record is none."""

    place: str
    prompt: Prompt | None
    reason: str | None = None
    """Why there is no prompt."""
    fields: dict[str, Any] | None = None
    """The record's own."""

    @staticmethod
    def of_row(row: Row) -> "Asked":
        if row.record is None:
            return Asked(row.place, None, row.reason, row.raw)
        return Asked(row.place, prompt_of(row.record), None, row.raw)

    @staticmethod
    def of_value(number: int, value: Any) -> "Asked":
        """Of a text, a list of ids or a list of messages."""
        place = f"prompt {number + 1}"
        if isinstance(value, str):
            return Asked(place, value)
        if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            return Asked(place, value)
        if not isinstance(value, list) or not all(isinstance(item, dict) and "role" in item for item in value):
            return Asked(place, None, "it is neither a text nor a list of messages, each with a role and a content")
        if value and value[-1]["role"] == "assistant":
            value = value[:-1]
        return Asked(place, Chat(value)) if value else Asked(place, None, "the conversation is empty")


@dataclass
class Completer:
    generator: Generator
    request_of: Callable[[Prompt, int], Request]
    """Given a prompt and the most new tokens. Raises `InputError` for a prompt that the model cannot take."""
    samples: int = 1
    tools: Tools = ()
    """For the conversations that have none of their own."""

    def __post_init__(self) -> None:
        check_samples(self.samples, self.generator.sampling.temperature)

    def results(self, asked: Iterable[Asked]) -> Iterator[dict[str, Any]]:
        """One for each sample of each prompt, in order, as soon as it and those before it are ready."""
        waiting: deque[tuple[Asked, int]] = deque()  # with the number of the sample

        def unusable_at_front() -> Iterator[dict[str, Any]]:
            while waiting and waiting[0][0].prompt is None:
                yield self._result(*waiting.popleft(), None)

        failures = Failures()
        for completion in self.generator.complete(self._requests(asked, waiting, failures)):
            yield from unusable_at_front()
            yield self._result(*waiting.popleft(), completion)
        yield from unusable_at_front()
        failures.report("could not be completed, and have the reason as `error`")

    def _requests(
        self, asked: Iterable[Asked], waiting: deque[tuple[Asked, int]], failures: Failures
    ) -> Iterator[Request]:
        """Every prompt joins `waiting` as the generator reads on, but only a usable one gives requests."""
        context_length = self.generator.model.context_length
        cut = Failures()
        for number, one in enumerate(asked):
            if isinstance(one.prompt, Chat) and not one.prompt.tools:
                one = one._replace(prompt=one.prompt._replace(tools=self.tools))
            request = None
            try:
                if one.prompt is not None:
                    if self.tools and not isinstance(one.prompt, Chat):
                        raise InputError("Tools need a question or a conversation, and this is text to continue.")
                    request = self.request_of(one.prompt, self.generator.sampling.max_tokens)
            except SettingsError:
                raise
            except InputError as error:
                one = one._replace(prompt=None, reason=str(error))
            failures.note(one.place, one.reason)
            waiting.extend((one, sample) for sample in range(self.samples))
            if request is None:
                continue
            is_cut = context_length is not None and len(request.prompt) > context_length
            cut.note(one.place, f"it has {len(request.prompt):,} tokens" if is_cut else None)
            has_tools = isinstance(one.prompt, Chat) and bool(one.prompt.tools)
            for sample in range(self.samples):
                yield replace(request, key=(number, sample), keep_special=has_tools)
        if cut.count:
            notice(cut.described(f"are longer than the context, so the model saw their last {context_length:,} tokens"))

    def _result(self, asked: Asked, sample: int, completion: Completion | None) -> dict[str, Any]:
        result: dict[str, Any] = {"sample": sample} if self.samples > 1 else {}
        if completion is None:
            result |= {"completion": None, "finished": False, "error": asked.reason}
        else:
            result |= {"completion": completion.text, "finished": completion.finished}
            if self.generator.tokenizer is None:
                result["completion"] = " ".join(map(str, completion.ids))
            if isinstance(asked.prompt, Chat) and asked.prompt.tools:
                result["completion"], calls = split_calls(completion.text, asked.prompt.tools)
                result["tool_calls"] = [call.as_stored() for call in calls]
        return _beside_own_fields(result, asked.fields or {})


def _beside_own_fields(result: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A record's field that has the name of a result is kept under another: `completion` as `original_completion`."""
    kept = {}
    for name, value in own.items():
        new_name = name
        while new_name in result or (new_name != name and new_name in own):
            new_name = f"original_{new_name}"
        kept[new_name] = value
    return kept | result
