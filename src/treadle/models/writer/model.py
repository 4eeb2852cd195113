"""A frozen reader, and a writer that shares all of its tensors but the MLPs. B rows, T slots, D width.

They are two trees of modules, so a token's role is which of them runs it. There is no switch that could have moved
by the time a block is recomputed, and nothing that is done to the writer can reach the reader.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError
from treadle.models.base import Flops, Model, Output
from treadle.models.cache import Cache
from treadle.models.low_rank import LowRank
from treadle.models.weights import LazyStateDict, model_tensors, write_file
from treadle.models.writer.origin import Origin
from treadle.models.writer.state import Continuation, follow, read
from treadle.ops.divergence import divergence
from treadle.ops.loss import Head
from treadle.ops.twins import slow
from treadle.storage.files import write_json

FORMAT_VERSION = 1
DESCRIPTION_FILE, WEIGHTS_FILE, BUNDLED_READER = "writer.json", "writer.safetensors", "reader"
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj")


class Writer(Model):
    task = "writer"

    def __init__(self, origin: Origin, hold_base: bool = False) -> None:
        """With `hold_base`, a training pass also returns the KL divergence from the base, as its penalty."""
        super().__init__()
        self.origin, self.hold_base = origin, hold_base
        reader, base = origin.reader.model, origin.base
        self.vocab_size, self.context_length = reader.vocab_size, reader.context_length
        self.reader = reader.requires_grad_(False)  # first, so that the shared tensors go by its names
        self.base = base.model.requires_grad_(False) if hold_base and base is not None else None

        def own(path: str, module: Any) -> nn.Module:
            if path.endswith(".mlp"):
                return copy.deepcopy(module).requires_grad_(True)
            return _Adapted(module, origin.rank, origin.alpha)

        self.writer = self._reader_with(own)
        self.written_share = 1.0
        """Of the tokens in training. The others cost no backward pass."""
        self.train(False)

    def train(self, mode: bool = True) -> Writer:
        super().train(False)  # no dropout: the reader's outputs must not vary
        self.training = mode
        return self

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        if batch.prefix is None:
            raise InputError("A writer needs contexts and their fields, and this data has none. Use its reader.")
        if slow():
            hidden, state = self.whole(batch), None
        else:
            state = read(self.reader, batch.prefix)[1]
            hidden = follow(self.writer, batch, state)
        if not (self.hold_base and self.training):
            return Output(hidden)
        base = self.base or self.reader
        with torch.no_grad():
            if state is None:
                wanted = _as_one_text(lambda items, _: base(items).hidden, batch)
            else:
                wanted = follow(base, batch, state if base is self.reader else read(base, batch.prefix)[1])
        kl = divergence(wanted, base.head(), hidden, self.head(), batch.weights)
        return Output(hidden, {"kl": kl.detach(), "targets": batch.weights.sum()}, kl)

    def whole(self, batch: Batch) -> Tensor:
        """The definition: one ordinary causal pass over each item, each token with the weights of its role."""

        def run(items: Batch, writes: Tensor) -> Tensor:
            mixed = self._reader_with(lambda path, module: _ByRole(module, self.writer.get_submodule(path), writes))
            return mixed(items).hidden

        return _as_one_text(run, batch)

    def after(self, context: Batch) -> Model:
        """The writer as a plain decoder that has read one context."""
        return Continuation(self.writer, read(self.reader, context)[1])

    def head(self) -> Head:
        return self.reader.head()

    def blocks(self) -> Sequence[nn.Module]:
        return self.writer.blocks()

    def after_step(self, statistics: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"kl": float(statistics["kl"] / statistics["targets"])} if statistics else {}

    def parameter_counts(self) -> dict[str, int]:
        own = {name: p.numel() for name, p in self.named_parameters() if p.requires_grad}
        mlps, trained = sum(count for name, count in own.items() if ".mlp." in name), sum(own.values())
        return {"frozen": self.parameter_count() - trained, "writer_mlp": mlps, "writer_lora": trained - mlps}

    def active_parameter_count(self) -> int:
        return self.writer.parameter_count()

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        return Flops(*(count * (1 + 2 * self.written_share) / 3 for count in self.reader.flops(seq_len)))

    def activation_size(self) -> int:
        return self.reader.activation_size()

    def borrowed(self) -> set[str]:
        return {name for name in model_tensors(self) if not name.startswith("writer.")}

    def starting_weights(self) -> LazyStateDict:
        """The frozen tensors, and the base's MLPs as the writer's. The LoRA is left to the seed."""
        reader = self.origin.reader.weights
        base = (self.origin.base or self.origin.reader).weights
        parts = {"reader": reader, "base": base, "writer": base}
        offered = {f"{part}.{name}": load for part, weights in parts.items() for name, load in weights.items()}
        return {name: offered[name] for name in model_tensors(self) if name in offered}

    def bundled(self) -> Model:
        return Writer(replace(self.origin, bundled=True))

    def write_config(self, folder: Path) -> None:
        origin, targets = self.origin, sorted({path.rpartition(".")[2] for path, _ in self._doubled()} - {"mlp"})
        reader = {"name": origin.reader.name, "sha256": origin.reader.sha256}
        shape = {"rank": origin.rank, "alpha": origin.alpha, "targets": targets, "layout": origin.layout}
        write_json(
            folder / DESCRIPTION_FILE, {"format_version": FORMAT_VERSION, **shape, "reader": reader, **origin.notes}
        )

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        self.write_config(folder)
        own = {name: load().contiguous() for name, load in weights.items() if name.startswith("writer.")}
        write_file(folder / WEIGHTS_FILE, own)
        if self.origin.bundled:
            self.origin.reader.copy_files(folder / BUNDLED_READER)

    def _doubled(self) -> Iterator[tuple[str, nn.Module]]:
        """The reader's modules for which the writer has its own."""
        for path, module in self.reader.named_modules():
            name = path.rpartition(".")[2]
            if name == "mlp" or (name in PROJECTIONS and self.origin.rank):
                yield path, module

    def _reader_with(self, substitute: Callable[[str, nn.Module], nn.Module]) -> Model:
        """A copy of the reader's modules around the very same tensors, with others in place of the doubled ones."""
        memo: dict[int, Any] = {id(t): t for t in (*self.reader.parameters(), *self.reader.buffers())}
        memo |= {id(module): substitute(path, module) for path, module in self._doubled()}
        return copy.deepcopy(self.reader, memo)


class _Adapted(nn.Module):
    def __init__(self, frozen: Any, rank: int, alpha: float) -> None:
        super().__init__()
        outputs, inputs = frozen.weight.shape
        self.frozen, self.change = frozen, LowRank(inputs, outputs, rank, alpha / rank, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.change(x)


class _ByRole(nn.Module):
    def __init__(self, reader: nn.Module, writer: nn.Module, writes: Tensor) -> None:
        super().__init__()
        self.reader, self.writer, self.writes = reader, writer, writes

    def forward(self, x: Tensor) -> Tensor:
        written = self.writer(x[self.writes])
        y = written.new_empty(*self.writes.shape, written.shape[-1])
        y[self.writes], y[~self.writes] = written, self.reader(x[~self.writes])
        return y


def _as_one_text(run: Callable[[Batch, Tensor], Tensor], batch: Batch) -> Tensor:
    """Gives `run` each row behind its own copy of its context, and which slots write. Returns the rows' [B, T, D]."""
    assert batch.prefix is not None
    contexts, device = batch.prefix[batch.prefix_rows], batch.tokens.device
    texts = [
        contexts.tokens[n, contexts.real[n]].tolist() + batch.tokens[n, batch.real[n]].tolist()
        for n in range(len(batch))
    ]
    items, starts = Batch.of_documents(texts).to(device), contexts.real.sum(1, keepdim=True)
    # Padding passes for text, which causality hides, so the batch reaches each module in this very shape.
    hidden = run(replace(items, documents=torch.zeros_like(items.documents)), items.positions >= starts)
    slots = (starts + torch.arange(batch.tokens.shape[1], device=device)).clamp(max=hidden.shape[1] - 1)
    return hidden[torch.arange(len(batch), device=device)[:, None], slots]
