"""The FLOPs of a model that has no formula, counted on a copy that has no memory."""

import copy
import itertools
from dataclasses import replace

import torch
from torch import nn

from treadle.batch import Batch
from treadle.errors import notice
from treadle.models.base import Flops, Model
from treadle.models.parameters import Role, specs
from treadle.ops.twins import slow_twins


class CountedFlops:
    """The formula of the model that this one was made from, plus the difference in the products that they run.

    So a change that costs nothing gets exactly its baseline's figure.
    """

    def __init__(self, model: Model, original: Model) -> None:
        """`model` is not yet placed or sharded."""
        self.model = _without_memory(model)
        self.original = _without_memory(original)
        self._known: dict[tuple[int, int | None], Flops] = {}

    def __call__(self, seq_len: int, loops: int | None) -> Flops:
        if (seq_len, loops) not in self._known:
            before = self.original.flops(seq_len, loops)
            extra = self._difference(seq_len, loops)
            nominal = before.nominal + extra
            # With fewer layers, `extra` takes away whole rows of attention, of which half were never attended to.
            least_attended = min(before.attended, nominal / 2)
            self._known[seq_len, loops] = Flops(nominal, max(before.attended + extra, least_attended))
        return self._known[seq_len, loops]

    def _difference(self, seq_len: int, loops: int | None) -> float:
        try:
            return _products(self.model, seq_len, loops) - _products(self.original, seq_len, loops)
        except Exception:  # the user's code, or a router, needs real values
            notice("This model cannot run without weights, so its FLOPs are estimated from the sizes of its matrices.")
            return 2 * (_matrix_size(self.model) - _matrix_size(self.original))


def _without_memory(model: Model) -> Model:
    stand_ins: dict[int, object] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        empty = torch.empty_like(tensor, device="meta")
        stand_ins[id(tensor)] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    return copy.deepcopy(model, stand_ins)


def _products(model: Model, seq_len: int, loops: int | None) -> float:
    """For one token of a row that holds one document, with the head."""
    from torch.utils.flop_counter import FlopCounterMode

    batch = replace(Batch.of_documents([[0] * seq_len]), loops=loops).to(torch.device("meta"))
    with torch.no_grad(), slow_twins(), FlopCounterMode(display=False) as counter:
        model.eval()(batch)
    return counter.get_total_flops() / seq_len + 2 * model.head().weight.numel()


def _matrix_size(model: Model) -> int:
    by_name = specs(model)
    size = 0
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and by_name[name].role is not Role.EMBEDDING:
            size += parameter.numel()
    return size
