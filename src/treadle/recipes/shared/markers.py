"""The added tokens that conversations use, such as a template's markers, and whether the model can learn them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from treadle.data.documents import Extents
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import notice
from treadle.models.folder import ModelFiles
from treadle.models.token_rows import untrained_tokens
from treadle.recipes.shared.init_model import check_ids_fit

BLOCK_TOKENS = 2**22
"""A store may be larger than memory, so it is read in blocks."""


class Examples(Protocol):
    @property
    def documents(self) -> Extents: ...

    @property
    def files(self) -> Sequence[str]: ...


class Markers(NamedTuple):
    used: dict[int, str]
    """The text of each, by its id."""
    targets: set[int]
    """Those that the model is to write."""


def find_markers(parts: Sequence[Examples], tokenizer: Tokenizer, vocab_size: int) -> Markers:
    """A token that the model has no row for is refused."""
    used: set[int] = set()
    targets: set[int] = set()
    for part in parts:
        documents = part.documents
        stop = int((documents.starts + documents.lengths).max(initial=0))
        for start in range(0, stop, BLOCK_TOKENS):
            block = slice(start, min(start + BLOCK_TOKENS, stop))
            ids = documents.ids[block]
            check_ids_fit(int(ids.max()), part.files[0], tokenizer, vocab_size)
            used |= _distinct(ids)
            targets |= _distinct(ids[documents.trained[block].astype(bool)])
    added = tokenizer.backend.get_added_tokens_decoder()
    return Markers({token: added[token].content for token in sorted(used & added.keys())}, targets & added.keys())


def markers_to_train(markers: Markers, base: ModelFiles) -> tuple[int, ...]:
    """Under LoRA: all that the base never learned, if it must write one of them."""
    untrained = untrained_tokens(base.model, base.weights, list(markers.used))
    if markers.targets.isdisjoint(untrained):
        return ()
    names = " ".join(markers.used[token] for token in untrained)
    notice(f"The model never learned {names}, so the adapter also trains their embeddings and output weights.")
    return tuple(untrained)


def _distinct(ids: np.ndarray) -> set[int]:
    return set(np.flatnonzero(np.bincount(ids)).tolist())
