"""Running text holds out its end."""

from collections.abc import Callable, Sequence

import numpy as np

from treadle.data import windows
from treadle.data.repeats import HeldOutText, cut_to
from treadle.data.tokens.store_writer import SCAN_TOKENS
from treadle.data.windows import Span
from treadle.recipes.splitting import HoldoutRule

Text = list[Span]


class TextHoldout(HoldoutRule[Text]):
    unit = "tokens"

    def __init__(self, byte_lengths: np.ndarray | None) -> None:
        self.byte_lengths = byte_lengths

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
        last = cut_to([span for span in part if len(span)][-1])
        _, end = self.cut(name, [last], share)
        if len(last) * share > windows.MAX_HELD_OUT:  # the end is a tiny share, and a pass over the text is slow
            return end
        lost = len(last) - len(HeldOutText(end).removed_from(last))
        if lost > 1.5 * self.size(end):
            _, end = self.cut(name, [last], share * self.size(end) / lost)
        return end

    def remover(self, evaluated: Sequence[Text]) -> Callable[[Text], Text]:
        held_out = HeldOutText([span for part in evaluated for span in part])
        return lambda part: [held_out.removed_from(span) for span in part]
