"""Conversations are held out whole, and together with those that they begin with or that go on from them."""

from collections.abc import Callable, Sequence

import numpy as np

from treadle.data.chat.conversations import ChatExamples
from treadle.recipes.shared.splitting import HoldoutRule


class ConversationHoldout(HoldoutRule[ChatExamples]):
    unit = "records"

    def size(self, part: ChatExamples) -> int:
        return part.records

    def first(self, part: ChatExamples, count: int) -> ChatExamples:
        records = part.columns["record"]
        return part[np.isin(records, np.unique(records)[:count])]

    def cut(self, name: str, part: ChatExamples, share: float) -> tuple[ChatExamples, ChatExamples]:
        return part.hold_out(share)

    def choose(self, name: str, part: ChatExamples, share: float) -> ChatExamples:
        """Among the first copies of the conversations that no other record goes on from."""
        conversations = part.columns["conversation"]
        _, firsts = np.unique(conversations, return_index=True)
        is_first_copy = np.isin(part.columns["record"], part.columns["record"][firsts])
        prefixes, wholes = part.prefixes.T
        is_continued = np.isin(conversations, prefixes[prefixes != wholes])
        return self.cut(name, part[is_first_copy & ~is_continued], share)[1]

    def remover(self, evaluated: Sequence[ChatExamples]) -> Callable[[ChatExamples], ChatExamples]:
        held_out_prefixes, held_out = np.concatenate([part.prefixes for part in evaluated]).T

        def remove(part: ChatExamples) -> ChatExamples:
            prefixes, wholes = part.prefixes.T
            continuations = wholes[np.isin(prefixes, held_out)]
            return part[~np.isin(part.columns["conversation"], np.append(held_out_prefixes, continuations))]

        return remove
