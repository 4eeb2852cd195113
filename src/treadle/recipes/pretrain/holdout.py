"""What pretraining holds out: the end of each source's text."""

from collections.abc import Callable, Sequence

import numpy as np

from treadle.data import windows
from treadle.data.masked_copies import HeldOutDocuments
from treadle.data.repeats import HeldOutText, cut_to
from treadle.data.tokens.store_writer import SCAN_TOKENS
from treadle.data.windows import Span
from treadle.recipes.shared.splitting import HoldoutRule

Text = list[Span]

MOST_SEARCHED_TOKENS = 2**18
"""Flat files with more in all are not searched ahead, which in a bucket would download them. Nor are they on a disk, so
that a run is the same wherever its files lie."""


class TextHoldout(HoldoutRule[Text]):
    unit = "tokens"

    def __init__(self, byte_lengths: np.ndarray | None, spans: Sequence[Span]) -> None:
        """`spans` are all the run's text."""
        self.byte_lengths = byte_lengths
        self.flat_tokens = sum(len(span) for span in spans if span.tokens.is_flat)

    def _is_masked(self, span: Span) -> bool:
        """Whether copies in it are masked as they are read, rather than found and removed ahead."""
        return span.tokens.is_flat and self.flat_tokens > MOST_SEARCHED_TOKENS

    def size(self, part: Text) -> int:
        return sum(map(len, part))

    def first(self, part: Text, count: int) -> Text:
        spans: Text = []
        for span in part:
            for start in range(span.start, span.stop, SCAN_TOKENS):
                ends = span.tokens.ends_within(start, min(start + SCAN_TOKENS, span.stop))
                if len(ends) >= count:
                    return [*spans, Span(span.tokens, span.start, int(ends[count - 1]))]
                count -= len(ends)
            spans.append(span)
        return spans

    def cut(self, name: str, part: Text, share: float) -> tuple[Text, Text]:
        rest, end = windows.hold_out(part[-1].tokens, share, self.byte_lengths)
        return [*part[:-1], rest], [end]

    def choose(self, name: str, part: Text, share: float) -> Text:
        """If much of the end occurs again, a shorter end is held out, so that with its copies it is about `share`."""
        last = [span for span in part if len(span)][-1]
        if self._is_masked(last):
            return [windows.estimated_end(last, share, self.byte_lengths)]
        last = cut_to(last)
        _, end = self.cut(name, [last], share)
        if len(last) * share > windows.MAX_HELD_OUT:  # the end is a tiny share, and a pass over the text is slow
            return end
        lost = len(last) - len(HeldOutText(end).removed_from(last))
        if lost > 1.5 * self.size(end):
            _, end = self.cut(name, [last], share * self.size(end) / lost)
        return end

    def remover(self, evaluated: Sequence[Text]) -> Callable[[Text], Text]:
        held_out = [span for part in evaluated for span in part]
        searched = HeldOutText(held_out)
        masked = HeldOutDocuments(held_out)

        def without_copies(span: Span) -> Span:
            return masked.masked_in(span) if self._is_masked(span) else searched.removed_from(span)

        return lambda part: [without_copies(span) for span in part]
