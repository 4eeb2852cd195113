"""Training a few tokens' rows of a frozen embedding and head, as PEFT's `trainable_token_indices` does.

N such tokens, V vocabulary, D width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.base import Model
from treadle.models.parameters import Embedding, Role, Spec, constant, declare
from treadle.models.weights import LazyStateDict

CHILD = "token_rows"
"""The name of a layer's `TokenRows`, and so a part of the tensors' names in checkpoints."""
ALIKE = 0.1
"""Two rows are alike if their distance is below this share of the median row's distance from the mean row.

The share for <|im_end|> and its nearest row is 0.02 in SmolLM2-135M, and 0.2 once that model is tuned to chat.
"""


class TokenRows(nn.Module):
    """What is added to some rows of a [V, D] matrix. It starts at zero."""

    change: Tensor

    def __init__(self, ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.ids = list(ids)
        declare(self, "change", (len(ids), width), Spec(Role.EMBEDDING, constant(0)))

    def added_to(self, matrix: Tensor) -> Tensor:
        if hasattr(matrix, "device_mesh"):  # sharded, so outside a forward pass, where only its shape is of use
            return matrix
        return add_to_rows(self.ids, matrix, self.change)

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [...] -> [..., D], which is zero for any other token."""
        matches = tokens[..., None] == torch.tensor(self.ids, device=tokens.device)  # [..., N]
        return matches.to(self.change.dtype) @ self.change


def add_to_rows(ids: Sequence[int], matrix: Tensor, change: Tensor) -> Tensor:
    return matrix.index_add(0, torch.tensor(ids, device=matrix.device), change.to(matrix.dtype))


def attach_rows(layer: Any, ids: Sequence[int]) -> None:
    """An embedding adds them by a hook. A head is never called, so the model's `head` must add them."""
    layer.add_module(CHILD, TokenRows(ids, layer.weight.shape[1]))
    if isinstance(layer, (Embedding, nn.Embedding)):
        layer.register_forward_hook(_add_to_embeddings)


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    scale = getattr(layer, "embed_scale", 1.0)  # Gemma's embedding multiplies what it looks up
    return output + (scale * getattr(layer, CHILD)(inputs[0])).to(output.dtype)


def vocabulary_layers(model: Model) -> list[str]:
    """The names of the embedding and of the head, or only the first if they are tied.

    There are none if the model computes its head, as a looped one does.
    """
    head_weight = model.head().weight
    embeddings = []
    heads = []
    for name, layer in model.named_modules():
        if isinstance(layer, (Embedding, nn.Embedding)) and len(layer.weight) == model.vocab_size:
            embeddings.append(name)
        if getattr(layer, "weight", None) is head_weight:
            heads.append(name)
    if not embeddings or not heads:
        return []
    if embeddings[0] in heads:
        return [embeddings[0]]
    return [embeddings[0], heads[0]]


def untrained_tokens(model: Model, weights: LazyStateDict, candidates: Sequence[int]) -> list[int]:
    """The candidates that no hidden state can single out, so that LoRA alone cannot teach the model to write them.

    Tokens that pretraining never saw have rows of the head that are all alike, and a new one's is the mean or zero.
    """
    layers = vocabulary_layers(model)
    if not layers or not weights or not candidates:
        return []
    head = weights[f"{layers[-1]}.weight"]().float()  # [V, D]
    mean = head.mean(0, keepdim=True)
    near = ALIKE * torch.cdist(mean, head).median()
    rows = head[list(candidates)]
    alike_rows = (torch.cdist(rows, head) < near).sum(1) - 1  # less the row itself
    is_blank = (torch.cdist(rows, torch.cat([mean, torch.zeros_like(mean)])) < near).any(1)
    untrained = (alike_rows > 0) | is_blank
    return [token for token, is_untrained in zip(candidates, untrained.tolist(), strict=True) if is_untrained]
