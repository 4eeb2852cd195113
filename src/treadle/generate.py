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
    """Yields new ids, up to and including a stop id, all below `vocab_size`.

    Once the text is longer than the model's context, the model sees its last tokens.
    """
    if not prompt:
        raise InputError("The prompt has no tokens. Give some text to continue.")
    device = next(model.parameters()).device
    generator = torch_generator(sampling.seed, "sample")
    ids = list(prompt)
    cache = Cache() if sampling.cache else None
    for _ in range(sampling.max_tokens):
        if model.context_length is not None and len(ids) > model.context_length:
            ids = ids[-model.context_length :]
            cache = None  # every position has moved, so nothing in it is valid
        cached = 0 if cache is None else cache.length
        batch = replace(Batch.of_documents([ids[cached:]], start=cached), loops=sampling.loops)
        hidden = model(batch.to(device), cache).hidden[0, -1]
        if cache is not None:
            cache.length = len(ids)

        logits = model.head().logits(hidden)[:vocab_size]
        token = _sample(logits.cpu(), sampling, generator)
        ids.append(token)
        yield token
        if token in stop_ids:
            return


def _sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    # With the largest logit at 0, and in float64, a tiny temperature cannot overflow.
    probs = ((logits - logits.max()).double() / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        # A token is dropped if the likelier ones reach top_p without it. The likeliest always stays.
        sorted_probs, order = probs.sort(descending=True, stable=True)
        mass_before = sorted_probs.cumsum(0)[:-1]
        dropped = order[1:][mass_before >= sampling.top_p]
        probs[dropped] = 0
    return int(torch.multinomial(probs, 1, generator=generator))
