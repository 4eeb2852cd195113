"""Turning tokens into text as they are drawn."""

from collections.abc import Sequence

from treadle.data.tokens.tokenizer import Tokenizer

BROKEN = "\ufffd"
"""What a tokenizer writes for bytes that are not a whole character."""


class TextStream:
    """A character that spans tokens comes once it is whole, and text that may begin a stop string once it does not."""

    def __init__(
        self, tokenizer: Tokenizer, after: Sequence[int] = (), stop: Sequence[str] = (), keep_special: bool = False
    ) -> None:
        """`after` are the tokens that the text continues. They decide whether it begins with a space."""
        self.stopped = False
        """A stop string has come. Neither it nor anything after it is given out."""
        self._backend = tokenizer.backend
        self._stop = stop
        self._keep_special = keep_special
        self._undecoded: list[int] = []
        self._held_back = ""
        for count in range(4, 8):  # a character has at most four bytes, so one of these begins at a whole one
            self._context = list(after[-count:])
            if not self._decode(self._context).startswith(BROKEN):
                break

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._undecoded.append(token)
        text = self._new_text()
        if not text or text.endswith(BROKEN):
            return ""
        self._context = self._undecoded
        self._undecoded = []
        return self._release(text)

    def finish(self) -> str:
        """Whatever is left, with U+FFFD for half a character."""
        if self.stopped:
            return ""
        text = self._release(self._new_text())
        return text + self._held_back

    def _new_text(self) -> str:
        before = self._decode(self._context)
        text = self._decode(self._context + self._undecoded)
        if text.startswith(before):
            return text[len(before) :]
        # With byte fallback, one stray byte spoils the whole characters before it, which were given out already.
        return self._decode(self._undecoded)

    def _release(self, new: str) -> str:
        text = self._held_back + new
        self._held_back = ""
        found = [text.index(stop) for stop in self._stop if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                self._held_back = text[start:]
                return text[:start]
        return text

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=not self._keep_special)
