"""The load-balancing loss of transformers' mixtures of experts. N tokens, E experts, K of which a token visits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.batch import PADDING


def configured_weight(inner: Any) -> float | None:
    """The loss's coefficient in the model's configuration. None for a model that has no such loss."""
    if not hasattr(inner, "num_experts_per_tok"):
        return None
    return getattr(inner, "router_aux_loss_coef", getattr(inner, "aux_loss_coef", None))


def balancing_loss(router_logits: Sequence[Tensor], documents: Tensor, experts_per_token: int) -> Tensor:
    """The sum over documents of a document's length times its loss. `documents` [N] numbers each token's from 0.

    transformers takes the loss over a whole batch. Over each document, it does not depend on how a step is split.
    """
    real = (documents != PADDING).nonzero()[:, 0]
    documents = documents[real]
    lengths = documents.bincount(minlength=1).clamp(min=1)
    layers = len(router_logits)
    experts = router_logits[0].shape[-1]
    prob_sums = torch.zeros(len(lengths), experts, device=documents.device)
    visits = torch.zeros_like(prob_sums)
    for logits in router_logits:
        probs = logits.reshape(-1, experts)[real].float().softmax(-1)  # [N, E]
        chosen = probs.topk(experts_per_token).indices  # [N, K]
        prob_sums = prob_sums.index_add(0, documents, probs)
        visits = visits.index_add(0, documents, torch.zeros_like(probs).scatter(1, chosen, 1.0))
    return experts * ((visits * prob_sums).sum(1) / lengths).sum() / layers**2
