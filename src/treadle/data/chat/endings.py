"""Where a chat template ends a reply, found by rendering a few small conversations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.errors import InputError

Message = dict[str, Any]

QUESTION = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": "Goodbye"}
_NEXT_QUESTION = {"role": "user", "content": "Wait"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "Goodbye", "arguments": {"key": "value"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Wait", "name": "Goodbye", "tool_call_id": "call00001"}


class Marker(NamedTuple):
    """An added token, and the characters of a rendered text that it covers."""

    id: int
    start: int
    stop: int
    special: bool


@dataclass(frozen=True)
class Ending:
    stop_id: int
    """The token at which generation stops."""
    first_id: int
    """The first marker after a reply's text. It differs only if the template closes a reply with several."""
    surplus: str = ""
    """What the template writes after the stop token of a last turn, such as Phi's end-of-text token."""
    missing: str = ""
    """The stop token, if the template writes it only when another turn follows, as GLM's does."""
    missing_after_calls: str = ""
    call_stop_id: int | None = None
    """The token at which generation stops after a tool call."""


class EndingFinder:
    def __init__(self, render: Callable[..., str], markers: Callable[[str], list[Marker]], eos_id: int | None) -> None:
        self.render = render
        self.markers = markers
        self.eos_id = eos_id

    def find(self) -> Ending | None:
        """None if the template writes no reply, or no marker after one."""
        text = self.render([QUESTION, _REPLY])
        if "Goodbye" not in text:
            return None
        as_last = _after("Goodbye", text).rstrip()
        before_next = _after("Goodbye", self._try([QUESTION, _REPLY, _NEXT_QUESTION])).partition("Wait")[0]
        closing = self.markers(as_last)
        following = self.markers(before_next)
        specials = [marker for marker in closing if marker.special]

        # Some end markers are not flagged as special. Such a one counts only at the very end.
        if specials or (closing and closing[-1].stop == len(as_last)):
            first = specials[0] if specials else closing[-1]
            stop = self._stop_among(closing, following, first)
            surplus = as_last[stop.stop :]
            return Ending(stop.id, first.id, surplus, call_stop_id=self._last_special(self._calling(), surplus))

        missing = self._opening_marker(before_next)
        if as_last or not missing:
            return None
        calling = self._calling()
        answered = _after("Goodbye", self._try([QUESTION, _CALLING, _RESULT]))
        after_calls = self._opening_marker(answered.removeprefix(calling))
        stop_id = self.markers(missing)[0].id
        return Ending(stop_id, stop_id, "", missing, after_calls, self._last_special(calling + after_calls))

    def _stop_among(self, closing: list[Marker], following: list[Marker], first: Marker) -> Marker:
        """A reply's own markers are those that close it both as the last turn and before another."""
        own = []
        for marker, other in zip(closing, following, strict=False):
            if marker.id != other.id:
                break
            own.append(marker)
        for marker in own:
            if marker.id == self.eos_id:
                return marker
        prompt_markers = self.markers(self.render([QUESTION], prompt=True))
        always_prompts = bool(prompt_markers) and prompt_markers[-1].id == closing[-1].id
        if always_prompts or first not in own:
            return first
        return own[-1]

    def _calling(self) -> str:
        return _after("Goodbye", self._try([QUESTION, _CALLING])).rstrip()

    def _opening_marker(self, text: str) -> str:
        """The text through its first token, if that is special."""
        markers = self.markers(text)
        if markers and markers[0].special and not text[: markers[0].start].strip():
            return text[: markers[0].stop].rstrip()
        return ""

    def _last_special(self, text: str, surplus: str = "") -> int | None:
        text = text.removesuffix(surplus).rstrip()
        markers = self.markers(text)
        if markers and markers[-1].special and markers[-1].stop == len(text):
            return markers[-1].id
        return None

    def _try(self, messages: Sequence[Message]) -> str:
        """Many templates take no tools, and a few only one exchange."""
        try:
            return self.render(messages)
        except InputError:
            return ""


def _after(word: str, text: str) -> str:
    return text.partition(word)[2]
