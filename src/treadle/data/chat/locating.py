"""Finding each reply in the text of a whole conversation, in time that grows with the turns and not with their square.

By definition a reply stands where the rendering of the messages before it ends. To render those for every reply is
quadratic. So most replies of a long conversation are rendered after the previous reply alone, and what that gives
must be the next stretch of the whole text. Where it is not, the definition decides.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.data.chat.replies import Reply, ReplyWriter
from treadle.data.chat.templates import Message
from treadle.errors import InputError

FEW_REPLIES = 8
"""Up to here the definition is as quick."""


class Located(NamedTuple):
    start: int
    stop: int
    thinks_nothing: bool


class Locator:
    def __init__(self, writer: ReplyWriter, messages: list[Message]) -> None:
        self.writer = writer
        self.messages = messages
        self._replies: dict[int, Reply] = {}

    def reply(self, n: int) -> Reply:
        """Message n, after all that precede it."""
        if n not in self._replies:
            self._replies[n] = self.writer.reply(self.messages[:n], self.messages[n])
        return self._replies[n]

    def locate(self, trained: Sequence[int], whole: str, reach: int) -> Iterator[Located | None]:
        """For each trained message, its place in `whole`, or None if the template has rewritten it there.

        The conversation is known to be too long from message `reach` on, so there it ends rather than be quadratic.
        """
        found = None
        for count, n in enumerate(trained):
            is_spot_check = count.bit_count() == 1
            by_shortcut = count > FEW_REPLIES and not is_spot_check and found is not None
            if by_shortcut:
                assert found is not None
                found = self._after_previous(trained[count - 1], n, whole, found.stop)
            if not by_shortcut or found is None:
                found = self._by_definition(n, whole)
                if by_shortcut and found is not None and n >= reach:
                    return
            yield found

    def _by_definition(self, n: int, whole: str) -> Located | None:
        reply = self.reply(n)
        if not whole.startswith(reply.prompt + reply.text):
            return None
        return Located(len(reply.prompt), len(reply.prompt) + len(reply.text), reply.thinks_nothing)

    def _after_previous(self, previous: int, n: int, whole: str, previous_stop: int) -> Located | None:
        first_reply = next(number for number, message in enumerate(self.messages) if message["role"] == "assistant")
        opening = self.messages[:first_reply]
        try:
            earlier = self.writer.reply(opening, self.messages[previous])
            reply = self.writer.reply(opening + self.messages[previous:n], self.messages[n])
        except InputError:  # the template may refuse a conversation that has a gap
            return None
        through_earlier = earlier.prompt + earlier.text
        between = reply.prompt[len(through_earlier) :]
        if not reply.prompt.startswith(through_earlier) or not whole.startswith(between + reply.text, previous_stop):
            return None
        start = previous_stop + len(between)
        return Located(start, start + len(reply.text), reply.thinks_nothing)
