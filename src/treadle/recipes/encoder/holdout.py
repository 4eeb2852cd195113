"""What encoders and classifiers hold out: evenly spaced documents, or a share of each class."""

from collections.abc import Callable, Sequence

import numpy as np

from treadle.data.documents import Extents, evenly_spaced
from treadle.data.windows import MAX_HELD_OUT
from treadle.errors import InputError, notice
from treadle.recipes.shared.splitting import HoldoutRule
from treadle.seeds import numpy_generator


def stratified(labels: np.ndarray, share: float) -> np.ndarray:
    """True for the examples to hold out: `share` of each class to within one, but never the last of a class."""
    by_class = np.lexsort((numpy_generator(0, "holdout").random(len(labels)), labels))  # shuffled within each
    held_out = np.zeros(len(labels), bool)
    held_out[by_class] = evenly_spaced(len(labels), share)
    # A class that would be held out whole gets its first example back.
    of_emptied_classes = np.flatnonzero(~np.isin(labels, labels[~held_out]))
    _, firsts = np.unique(labels[of_emptied_classes], return_index=True)
    held_out[of_emptied_classes[firsts]] = False
    return held_out


class ClassHoldout(HoldoutRule[Extents]):
    """Two examples are the same if their texts are, whatever their labels."""

    unit = "examples"

    def size(self, part: Extents) -> int:
        return len(part)

    def first(self, part: Extents, count: int) -> Extents:
        return part[:count]

    def cut(self, name: str, part: Extents, share: float) -> tuple[Extents, Extents | None]:
        held_out = stratified(part.label_numbers(), share)
        if not held_out.any():
            notice(f"{name} has too few examples to hold any out.")
            return part, None
        return part[~held_out], part[held_out]

    def choose(self, name: str, part: Extents, share: float) -> Extents | None:
        return self.cut(name, part.distinct(), share)[1]

    def remover(self, evaluated: Sequence[Extents]) -> Callable[[Extents], Extents]:
        keys = np.concatenate([part.content_keys() for part in evaluated])
        return lambda part: part[~np.isin(part.content_keys(), keys)]


class DocumentHoldout(HoldoutRule[Extents]):
    """Copies are found among the pieces of `seq_len` tokens into which training cuts the documents."""

    unit = "tokens"

    def __init__(self, seq_len: int) -> None:
        self.seq_len = seq_len

    def size(self, part: Extents) -> int:
        return int(part.lengths.sum())

    def first(self, part: Extents, count: int) -> Extents:
        return part[:count]

    def cut(self, name: str, part: Extents, share: float) -> tuple[Extents, Extents]:
        """Evenly spaced, as files often come sorted. A text is held out whole unless it is a large part of the data."""
        total = self.size(part)
        share = min(share, MAX_HELD_OUT / total)
        if part.lengths.max() > share * total / 4:
            part = part.cut(self.seq_len)
        held_out = evenly_spaced(len(part), max(share, 1 / len(part)))
        if held_out.all():
            raise InputError(
                f"{name}: too little text. Nothing is left of its {total} tokens once a part is held out. "
                "Add text, or give --holdout 0."
            )
        return part[~held_out], part[held_out]

    def choose(self, name: str, part: Extents, share: float) -> Extents:
        return self.cut(name, part.distinct(), share)[1]

    def remover(self, evaluated: Sequence[Extents]) -> Callable[[Extents], Extents]:
        keys = np.concatenate([part.cut(self.seq_len).content_keys() for part in evaluated])

        def remove(part: Extents) -> Extents:
            pieces = part.cut(self.seq_len)
            other_pieces = pieces[~np.isin(pieces.content_keys(), keys)]
            other_documents = part[~np.isin(part.content_keys(), keys)]  # a document's key is its first piece's
            only_whole_ones = np.array_equal(other_documents.cut(self.seq_len).starts, other_pieces.starts)
            return other_documents if only_whole_ones else other_pieces

        return remove
