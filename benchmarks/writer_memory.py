"""The GiB of tensors that a writer needs on a GPU and on its host, with a Qwen3.5 reader of 2B parameters and its base.

python benchmarks/writer_memory.py

The real passes run in bf16 on the meta device, where tensors have sizes and no memory, and the live ones are added
up. Attention and the delta rule take their plain PyTorch paths. The allocator and the CUDA context are not counted.
"""

import tempfile
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import show, write_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from treadle.models.writer.state import follow, read
from treadle.ops.divergence import divergence
from treadle.ops.loss import cross_entropy
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings
from treadle.recipes.writer.data import Field, Passage, as_batch

GIB = 2**30
QWEN = {"model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN |= {"vocab_size": 248320, "tie_word_embeddings": True}
# Contexts, their length, fields of each, and their length. Each group costs the default --seq-len of 4,096.
GROUPS = [(16, 128, 4, 32), (1, 2048, 128, 16), (1, 2048, 1, 2048)]


def storages(values: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Peak(TorchDispatchMode):
    """The most bytes alive at once in the tensors that are made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs = {id(storage) for storage in storages((args, kwargs))}
        for storage in storages(result):
            if id(storage) not in inputs and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def peak_gib(model: Any, passages: list[Passage]) -> float:
    """Of one group's passes and gradients."""
    batch = as_batch(passages).to(torch.device("meta"))
    assert batch.prefix is not None
    model.zero_grad()
    with Peak() as peak:
        state = read(model.reader, batch.prefix)[1]
        hidden = follow(model.writer, batch, state)
        with torch.no_grad():
            # The base's state gets no name, so that it is freed before the backward pass, as in training.
            base_hidden = follow(model.base, batch, read(model.base, batch.prefix)[1])
        kl = divergence(base_hidden, model.base.head(), hidden, model.head(), batch.weights)
        (kl + cross_entropy(hidden, model.head(), batch.targets, batch.weights)[0]).backward()
    return peak.bytes / GIB


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        reader = str(write_config(Path(scratch) / "reader", QWEN))
        base = str(write_config(Path(scratch) / "base", QWEN))
        model: Any = building.build(load_settings("writer", {"init": reader, "base": base, "kl_base": 0.5})).model
    model.to("meta", torch.bfloat16)
    counts = model.parameter_counts()
    weights = sum(p.nbytes for p in model.parameters()) / GIB
    trained = counts["writer_mlp"] + counts["writer_lora"]
    # In fp32, the host holds the master weights, the gradients and AdamW's two moments.
    show(**counts, device_weights=weights, host=16 * trained / GIB)
    for recompute in (False, True):
        if recompute:
            for block in model.blocks():
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        for contexts, length, fields, row in GROUPS:
            group = [Passage((n,) * length, (Field((0,), (0,) * row),) * fields) for n in range(contexts)]
            assert contexts * (length + fields * row) == 4096
            shape = f"{contexts} x ({length} + {fields} x {row})"
            show(group=shape, recompute=recompute, device_peak=weights + peak_gib(model, group))


if __name__ == "__main__":
    main()
