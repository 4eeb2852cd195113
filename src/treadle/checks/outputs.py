"""What each token's output may depend on: not on other documents, nor on later tokens, nor on the KV cache."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from treadle.batch import Batch
from treadle.checks.checked_job import CheckedJob
from treadle.checks.documents import documents, longest_document
from treadle.checks.results import CheckResult, measured, skipped, worst_distance
from treadle.generate.generator import Generator, Request
from treadle.generate.rows import Prefix
from treadle.models.base import Model
from treadle.models.cache import Cache
from treadle.settings.sampling import Sampling

MOST_DOCUMENTS = 32
CUTS = 3
"""Places in each row after which the tokens are changed."""
NEW_TOKENS = 16


def check_outputs(checked: CheckedJob) -> Iterator[CheckResult]:
    model = checked.model()
    batch = checked.batches()[0]
    yield _packing(model, batch)
    yield _causality(model, batch)
    yield _cache(model, batch)


@torch.no_grad()
def _packing(model: Model, batch: Batch) -> CheckResult:
    all_documents = list(documents(batch))
    if len(all_documents) == 1 and batch.real.all():
        return skipped("packing", "there is one sequence, and it is one document")
    stride = math.ceil(len(all_documents) / MOST_DOCUMENTS)
    sample = all_documents[::stride]
    hidden = model(batch).hidden
    packed = torch.cat([hidden[document.row, document.slots] for document in sample])
    alone = torch.cat([model(document.alone).hidden[0] for document in sample])
    whole_rows = (batch.documents == batch.documents[:, :1]).all()
    what = "sequences (each is one document) together" if whole_rows else "documents packed"
    return measured("packing", worst_distance(packed, alone), f"{len(sample)} {what}, and one at a time")


@torch.no_grad()
def _causality(model: Model, batch: Batch) -> CheckResult:
    if not model.causal:
        return skipped("causality", "this model reads in both directions")
    hidden = model(batch).hidden  # [B, T, D]
    lengths = batch.real.sum(1, keepdim=True)  # [B, 1]
    slots = torch.arange(batch.tokens.shape[1], device=lengths.device)
    other_tokens = (batch.tokens + 1) % model.vocab_size
    before = []
    after = []
    for cut in range(1, CUTS + 1):
        earlier = slots <= (lengths - 1) * cut // (CUTS + 1)  # [B, T]
        edited = replace(batch, tokens=torch.where(earlier, batch.tokens, other_tokens))
        before.append(hidden[earlier & batch.real])
        after.append(model(edited).hidden[earlier & batch.real])
    difference = worst_distance(torch.cat(after), torch.cat(before))
    return measured("causality", difference, "outputs before and after the later tokens change")


@torch.no_grad()
def _cache(model: Model, batch: Batch) -> CheckResult:
    if not model.causal:
        return skipped("cache", "this model does not generate")
    device = batch.tokens.device
    document = longest_document(batch, batch.tokens.shape[1])
    context_length = model.context_length or document.tokens.shape[1] + NEW_TOKENS
    count = min(NEW_TOKENS, context_length // 2)
    prompt = document.tokens[0, : context_length - count].tolist()
    decoder: Any = model
    prefix = None
    if document.prefix is not None:
        if not hasattr(model, "read_context"):
            return skipped("cache", "this model cannot decode after a shared context")
        context = document.prefix[document.prefix_rows].trimmed()
        _, _, cache = decoder.read_context(context)
        prefix = Prefix(context.tokens[0].tolist(), cache)
        decoder = decoder.writer

    probe = Cache()
    decoder(Batch.of_documents([prompt[:2]]).to(device), probe)
    if not probe.state and not probe.recurrent:
        return skipped("cache", "this model keeps nothing in a cache")

    cached_hidden = []
    sampling = Sampling(max_tokens=count, temperature=1.0, loops=batch.loops)
    with decoder.register_forward_hook(lambda _module, _inputs, output: cached_hidden.append(output.hidden[0, -1])):
        [completion] = Generator(decoder, sampling, prefix=prefix).complete([Request(prompt)])
    new_tokens = completion.ids
    whole = Batch.of_documents([prompt + new_tokens[:-1]], start=int(document.positions[0, 0])).to(device)
    whole = replace(whole, loops=batch.loops, prefix=document.prefix, prefix_rows=document.prefix_rows)
    difference = worst_distance(torch.stack(cached_hidden[-count:]), model(whole).hidden[0, -count:])
    return measured("cache", difference, f"{count} tokens generated with the cache, and in one pass")
