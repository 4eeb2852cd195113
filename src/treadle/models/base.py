"""What the loop asks of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import SettingsError
from treadle.models.cache import Cache
from treadle.models.parameters import Role, dense_shapes, specs
from treadle.models.weights import LazyStateDict, write_weights
from treadle.ops.loss import Head


class Output(NamedTuple):
    hidden: Tensor
    """[B, T, D], ready for the head. The objective applies that, so the full logits never exist."""
    statistics: Mapping[str, Tensor] = MappingProxyType({})
    """Sums without gradients, under keys that do not depend on the data. They are returned, never kept in buffers,
    because recomputation and pipelines run a block more than once."""
    penalty: Tensor | None = None
    """A sum with a gradient, such as the routers' z-loss, for the objective to weigh."""


class Flops(NamedTuple):
    """Of the forward pass, for one token. Training costs three times as much."""

    nominal: float
    """As if every token attended to the whole row in every layer."""
    attended: float
    """Only for the keys that causality and windows leave."""


class Model(nn.Module):
    """Subclasses write `forward` and `head`, and set `vocab_size`. The rest has defaults."""

    vocab_size: int
    context_length: int | None = None
    """The longest document that the model can take."""
    causal: bool = True
    task: str = "decoder"
    """What serves it in `sample`, `eval` and `score`: decoder, encoder, classifier, reward or writer."""
    looped: bool = False
    """It honours `Batch.loops`."""
    stateless: bool = False
    """Its forward pass changes nothing on it, so a CPU may run several microbatches through it at once."""
    generation_config: Mapping[str, Any] = {}
    """The stop ids and sampling defaults that came with its weights. Every folder that is written of it keeps them."""
    row_group: int | None = None
    """If statistics are taken over groups of whole rows, their size. A microbatch then never cuts one."""
    quantized_layers: tuple[str, ...] = ()
    """The layers that were in 4 bits when it was trained or published. `quantizing.quantize` converts them."""

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        raise NotImplementedError

    def head(self) -> Head:
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding, recomputation and compiling."""
        return ()

    def depth(self) -> int:
        """How many blocks a token passes through."""
        return len(self.blocks())

    def has_fixed_shapes(self) -> bool:
        """Whether batches of one shape give its blocks tensors of one shape. If not, it compiles only on request."""
        return True

    def attention_config(self) -> Any:
        """An object with `num_attention_heads` and `head_dim` or `hidden_size`, by which kernels are chosen."""
        return getattr(self, "config", None)

    def adopt(self, weights: LazyStateDict) -> None:
        """See a run's starting weights before it trains. A model may refuse them, or learn its specs from them."""

    def after_step(self, statistics: Mapping[str, Tensor]) -> dict[str, Any]:
        """Change the state that statistics drive, given their sums over the whole step. Returns figures to log."""
        return {}

    def parameter_count(self) -> int:
        return sum(shape.numel() for shape in dense_shapes(self).values())

    def active_parameter_count(self) -> int:
        """Those that take part in one token's forward pass."""
        return self.parameter_count()

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        matrices = sum(shape.numel() for shape in dense_shapes(self).values() if len(shape) == 2)
        return Flops(2 * matrices, 2 * matrices)

    def activation_size(self) -> int:
        """About how many values one token leaves behind for the backward pass. It sizes the microbatches."""
        parameter_specs = specs(self)
        size = 0
        for name, shape in dense_shapes(self).items():
            if parameter_specs[name].role in (Role.MATRIX, Role.EXPERT):
                size += sum(shape[-2:])  # a matrix's input and its output
        return max(1, size)

    def borrowed(self) -> set[str]:
        """Frozen tensors that belong to another model's folder, and so are left out of checkpoints."""
        return set()

    def merged(self, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        """For export: the model with its adapters folded in, where they can be."""
        return self, weights

    def bundled(self) -> Model:
        """For export: the model, set to write the files that it borrows from as well."""
        raise SettingsError("--bundle is for writer models, and this is not one. Leave it out.")

    def write_config(self, folder: Path) -> None:
        """Write what `models.registry.open_model` needs to build this architecture again, with the same names."""

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        """Write the architecture and the given weights, which are under this model's names, for others to load."""
        self.write_config(folder)
        write_weights(folder, weights)


class PipelineModel(Model):
    """A model that a pipeline can cut: `enter`, then each block once and in order, then `leave`."""

    def context(self, batch: Batch, cache: Cache | None) -> Any:
        """What all blocks share, such as masks and rotary angles. It depends on no parameter."""
        raise NotImplementedError

    def enter(self, batch: Batch) -> Tensor:
        """The first block's input [B, T, D]: the embeddings."""
        raise NotImplementedError

    def leave(self, x: Tensor) -> Tensor:
        """From the last block's output to the head's input: the final norm."""
        raise NotImplementedError

    def ends(self) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
        """The modules that `enter` uses, and those that `leave` and `head` use. A tied embedding is in both."""
        raise NotImplementedError

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        output = run_blocks(self.blocks(), Output(self.enter(batch)), self.context(batch, cache))
        return output._replace(hidden=self.leave(output.hidden))


def run_blocks(blocks: Sequence[nn.Module], start: Output, context: Any) -> Output:
    """A block maps (x, context) to the next x, or to an Output whose statistics have keys of its own."""
    x = start.hidden
    statistics = dict(start.statistics)
    penalty = start.penalty
    for block in blocks:
        x = block(x, context)
        if isinstance(x, Output):
            statistics |= x.statistics
            if x.penalty is not None:
                penalty = x.penalty if penalty is None else penalty + x.penalty
            x = x.hidden
    return Output(x, statistics, penalty)


def attention_flops(seq_len: int, heads: int, head_size: int, windows: Sequence[int | None]) -> Flops:
    """Scores, softmax and mixing for one token, over causal layers with the given windows."""
    per_key = heads * (4 * head_size + 3)
    attended = 0.0
    for window in windows:
        reach = min(window or seq_len, seq_len)
        attended += reach - reach * (reach - 1) / (2 * seq_len)  # the mean over a row, whose first tokens see fewer
    return Flops(per_key * seq_len * len(windows), per_key * attended)
