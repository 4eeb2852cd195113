"""Drawing tokens from a decoder, one at a time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.errors import InputError
from treadle.models.base import Model
from treadle.models.cache import Cache
from treadle.seeds import torch_generator
from treadle.settings.sampling import Sampling


@torch.inference_mode()
def generate(
    model: Model,
    prompt: Sequence[int],
    sampling: Sampling,
    *,
    stop_ids: Collection[int] = (),
    vocab_size: int | None = None,
) -> Iterator[int]:
    """New ids, up to and including a stop id, all below `vocab_size`. The model sees as many last tokens as it can."""
    if not prompt:
        raise InputError("The prompt has no tokens. Give some text to continue.")
    device = next(model.parameters()).device
    generator = torch_generator(sampling.seed, "sample")
    ids, cache = list(prompt), Cache() if sampling.cache else None
    for _ in range(sampling.max_tokens):
        if model.context_length is not None and len(ids) > model.context_length:
            ids, cache = ids[-model.context_length :], None  # every position moves, so nothing cached holds
        seen = 0 if cache is None else cache.length
        batch = replace(Batch.of_documents([ids[seen:]], start=seen), loops=sampling.loops)
        hidden = model(batch.to(device), cache).hidden[0, -1]
        if cache is not None:
            cache.length = len(ids)
        ids.append(_draw(model.head().logits(hidden)[:vocab_size].cpu(), sampling, generator))
        yield ids[-1]
        if ids[-1] in stop_ids:
            return


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    chances = ((logits - logits.max()).double() / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = chances.sort(descending=True, stable=True)
        chances[order[1:][ranked.cumsum(0)[:-1] >= sampling.top_p]] = 0
    return int(torch.multinomial(chances, 1, generator=generator))
