"""Finding each reply in the text of a whole conversation, in time that grows with the turns and not with their square.

By definition a reply stands where the rendering of the messages before it ends. To render those for every reply is
quadratic. So most replies of a long conversation are rendered after the previous reply alone, and what that gives
must be the next stretch of the whole text. Where it is not, the definition decides.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.data.chat.endings import Message
from treadle.data.chat.replies import Reply, ReplyWriter
from treadle.errors import InputError

FEW_REPLIES = 8
"""Up to here the definition is as quick."""


class Located(NamedTuple):
    """The characters of a reply within the whole text."""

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

        The conversation is too long from message `reach` on, and will be dropped. If the shortcut fails there, the
        search ends early.
        """
        found = None
        for count, n in enumerate(trained):
            is_spot_check = count.bit_count() == 1  # the 16th, the 32nd and so on
            if found is None or count <= FEW_REPLIES or is_spot_check:
                found = self._by_definition(n, whole)
            else:
                found = self._after_previous(trained[count - 1], n, whole, found.stop)
                if found is None:
                    found = self._by_definition(n, whole)
                    if found is not None and n >= reach:
                        return
            yield found

    def _by_definition(self, n: int, whole: str) -> Located | None:
        reply = self.reply(n)
        if not whole.startswith(reply.prompt + reply.text):
            return None
        return Located(len(reply.prompt), len(reply.prompt) + len(reply.text), reply.thinks_nothing)

    def _after_previous(self, previous: int, n: int, whole: str, previous_stop: int) -> Located | None:
        """The shortcut: render message n after only the conversation's opening and the previous reply."""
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
