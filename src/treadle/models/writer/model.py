"""A frozen reader, and a writer that shares all of its tensors but the MLPs. B rows, T slots, D width.

They are two trees of modules, so a token's role is which of them runs it. There is no switch that could have moved
by the time a block is recomputed, and nothing that is done to the writer can reach the reader.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError
from treadle.models.base import Flops, Model, Output
from treadle.models.cache import Cache
from treadle.models.low_rank import attach_lora
from treadle.models.weights import LazyStateDict, model_tensors, write_file
from treadle.models.writer.origin import Origin
from treadle.models.writer.state import State, follow, read
from treadle.ops.divergence import divergence
from treadle.ops.loss import Head
from treadle.ops.twins import slow
from treadle.storage.files import write_json

AnyModule = TypeVar("AnyModule", bound=nn.Module)

FORMAT_VERSION = 1
DESCRIPTION_FILE = "writer.json"
WEIGHTS_FILE = "writer.safetensors"
BUNDLED_READER = "reader"
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj")
"""The layers to which the writer adds a LoRA."""
LORA_CHILD = "change"
"""The name of a layer's LoRA, and so a part of the tensors' names in checkpoints and in writer.safetensors."""


class Writer(Model):
    task = "writer"

    def __init__(self, origin: Origin, hold_base: bool = False) -> None:
        """With `hold_base`, a training pass also returns the KL divergence from the base, as its penalty."""
        super().__init__()
        self.origin = origin
        self.hold_base = hold_base
        reader = origin.reader.model
        self.vocab_size = reader.vocab_size
        self.context_length = reader.context_length
        self.reader = reader.requires_grad_(False)  # first, so that the shared tensors go by its names
        self.base: Model | None = None
        if hold_base and origin.base is not None:
            self.base = origin.base.model.requires_grad_(False)

        own_modules = {}
        for path, module in self._replaced_modules():
            if path.endswith(".mlp"):
                own_modules[module] = copy.deepcopy(module).requires_grad_(True)
            else:
                own_modules[module] = _copy_sharing_tensors(module, {})
                attach_lora(own_modules[module], LORA_CHILD, origin.rank, origin.alpha)
        self.writer = _copy_sharing_tensors(self.reader, own_modules)
        self.written_share = 1.0
        """The share of the training tokens that the writer runs. The reader's cost no backward pass."""
        self.train(False)

    def train(self, mode: bool = True) -> Writer:
        super().train(False)  # no dropout: the reader's outputs must not vary
        self.training = mode
        return self

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        if batch.prefix is None:
            raise InputError("A writer needs contexts and their fields, and this data has none. Use its reader.")
        if slow():
            state = None
            hidden = self.whole(batch)
        else:
            state = read(self.reader, batch.prefix)[1]  # the contexts' hidden states are freed at once
            hidden = follow(self.writer, batch, state)
        if not (self.hold_base and self.training):
            return Output(hidden)
        base = self.base or self.reader
        with torch.no_grad():
            base_hidden = self._base_hidden(base, batch, state)
        kl = divergence(base_hidden, base.head(), hidden, self.head(), batch.weights)
        return Output(hidden, {"kl": kl.detach(), "targets": batch.weights.sum()}, kl)

    def _base_hidden(self, base: Model, batch: Batch, reader_state: State | None) -> Tensor:
        """[B, T, D] of the base, which reads the contexts for itself unless it is the reader."""
        assert batch.prefix is not None
        if reader_state is None:  # the slow twin
            return _as_one_text(lambda items, _: base(items).hidden, batch)
        if base is self.reader:
            return follow(base, batch, reader_state)
        base_state = read(base, batch.prefix)[1]
        return follow(base, batch, base_state)

    def whole(self, batch: Batch) -> Tensor:
        """The definition: one ordinary causal pass over each item, each token with the weights of its role."""

        def run(items: Batch, writes: Tensor) -> Tensor:
            by_role: dict[nn.Module, nn.Module] = {}
            for path, module in self._replaced_modules():
                by_role[module] = _ByRole(module, self.writer.get_submodule(path), writes)
            return _copy_sharing_tensors(self.reader, by_role)(items).hidden

        return _as_one_text(run, batch)

    @torch.no_grad()
    def read_context(self, context: Batch) -> tuple[Tensor, Cache, Cache]:
        """The reader's hidden states [T, D] for one context, and its KV cache, for the reader and for the writer."""
        cache = Cache()
        hidden = self.reader(context, cache).hidden[0]
        counterparts = {}
        for path, module in self.reader.named_modules():
            counterparts[module] = self.writer.get_submodule(path)
        return hidden, cache, cache.renamed(counterparts)

    def head(self) -> Head:
        return self.reader.head()

    def attention_config(self) -> Any:
        return self.reader.attention_config()

    def has_fixed_shapes(self) -> bool:
        return False

    def blocks(self) -> Sequence[nn.Module]:
        return self.writer.blocks()

    def after_step(self, statistics: Mapping[str, Tensor]) -> dict[str, Any]:
        if not statistics:
            return {}
        return {"kl": float(statistics["kl"] / statistics["targets"])}

    def parameter_counts(self) -> dict[str, int]:
        sizes = {name: p.numel() for name, p in self.named_parameters() if p.requires_grad}
        trained = sum(sizes.values())
        mlps = sum(size for name, size in sizes.items() if ".mlp." in name)
        return {"frozen": self.parameter_count() - trained, "writer_mlp": mlps, "writer_lora": trained - mlps}

    def active_parameter_count(self) -> int:
        return self.writer.parameter_count()

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        # Training is taken to cost three forward passes, and here only written tokens have the two of backward.
        passes = 1 + 2 * self.written_share
        nominal, attended = self.reader.flops(seq_len)
        return Flops(nominal * passes / 3, attended * passes / 3)

    def activation_size(self) -> int:
        return self.reader.activation_size()

    def borrowed(self) -> set[str]:
        return {name for name in model_tensors(self) if not name.startswith("writer.")}

    def starting_weights(self) -> LazyStateDict:
        """The frozen tensors, and the base's MLPs as the writer's. The LoRA is left to the seed."""
        reader = self.origin.reader.weights
        base = (self.origin.base or self.origin.reader).weights
        offered: LazyStateDict = {}
        for part, weights in (("reader", reader), ("base", base), ("writer", base)):
            offered |= {f"{part}.{name}": load for name, load in weights.items()}
        return {name: offered[name] for name in model_tensors(self) if name in offered}

    def bundled(self) -> Model:
        return Writer(replace(self.origin, bundled=True))

    def write_config(self, folder: Path) -> None:
        origin = self.origin
        replaced = {path.rpartition(".")[2] for path, _ in self._replaced_modules()}
        description = {
            "format_version": FORMAT_VERSION,
            "rank": origin.rank,
            "alpha": origin.alpha,
            "targets": sorted(replaced - {"mlp"}),
            "layout": origin.prompt_format,
            "reader": {"name": origin.reader.name, "sha256": origin.reader.sha256},
            **origin.notes,
        }
        write_json(folder / DESCRIPTION_FILE, description)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        self.write_config(folder)
        own = {name: load().contiguous() for name, load in weights.items() if name.startswith("writer.")}
        write_file(folder / WEIGHTS_FILE, own)
        if self.origin.bundled:
            self.origin.reader.copy_files(folder / BUNDLED_READER)

    def _replaced_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """The reader's modules for which the writer has its own."""
        for path, module in self.reader.named_modules():
            name = path.rpartition(".")[2]
            if name == "mlp" or (name in PROJECTIONS and self.origin.rank):
                yield path, module


def _copy_sharing_tensors(module: AnyModule, replacements: Mapping[nn.Module, nn.Module]) -> AnyModule:
    """A copy of the tree of modules around the very same tensors, with some of its modules replaced."""
    # deepcopy takes whatever its memo holds for an object as that object's copy.
    memo: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    memo |= {id(old): new for old, new in replacements.items()}
    return copy.deepcopy(module, memo)


class _ByRole(nn.Module):
    """Runs the writer's module on the slots that `writes` [B, T] marks, and the reader's on the others."""

    def __init__(self, reader: nn.Module, writer: nn.Module, writes: Tensor) -> None:
        super().__init__()
        self.reader = reader
        self.writer = writer
        self.writes = writes

    def forward(self, x: Tensor) -> Tensor:
        written = self.writer(x[self.writes])
        y = written.new_empty(*self.writes.shape, written.shape[-1])
        y[self.writes] = written
        y[~self.writes] = self.reader(x[~self.writes])
        return y


def _as_one_text(run: Callable[[Batch, Tensor], Tensor], batch: Batch) -> Tensor:
    """Gives `run` each row behind its own copy of its context, and which slots write. Returns the rows' [B, T, D]."""
    assert batch.prefix is not None
    contexts = batch.prefix[batch.prefix_rows]
    device = batch.tokens.device
    texts = []
    for row in range(len(batch)):
        context_ids = contexts.tokens[row, contexts.real[row]].tolist()
        row_ids = batch.tokens[row, batch.real[row]].tolist()
        texts.append(context_ids + row_ids)
    items = Batch.of_documents(texts).to(device)
    starts = contexts.real.sum(1, keepdim=True)  # [B, 1] where each row begins in its text
    writes = items.positions >= starts
    # Padding passes for text, which causality hides, so the batch reaches each module in this very shape.
    hidden = run(replace(items, documents=torch.zeros_like(items.documents)), writes)

    rows = torch.arange(len(batch), device=device)[:, None]
    slots = starts + torch.arange(batch.tokens.shape[1], device=device)
    return hidden[rows, slots.clamp(max=hidden.shape[1] - 1)]
