"""What the model is shown, and what each token's output may depend on."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from treadle.batch import Batch
from treadle.checks.lines import CheckResult, measured, skipped, worst_slot
from treadle.checks.subject import CheckedJob, documents, longest_document
from treadle.generate import generate
from treadle.models.base import Model
from treadle.models.cache import Cache
from treadle.objectives.tokens import TokenObjective
from treadle.settings.sampling import Sampling

SHOWN_TOKENS, MOST_DOCUMENTS, CUTS, NEW_TOKENS = 160, 32, 3, 16


def example(subject: CheckedJob) -> CheckResult:
    """The difference is the share of targets that are not the next token, where they should be."""
    job, batch = subject.original, subject.batches()[0]
    trained = batch.weights > 0
    if not trained.any():
        return CheckResult("example", None, 0.0, "fail", "no token of these rows is trained")
    shown = max((alone for _, _, alone in documents(batch)), key=lambda alone: int(alone.weights.count_nonzero()))
    wrong = (trained & ~batch.real).sum()
    if job.model.causal and isinstance(job.objective, TokenObjective):
        follows = batch.documents[:, 1:] == batch.documents[:, :-1]
        wrong += (trained[:, :-1] & follows & (batch.targets[:, :-1] != batch.tokens[:, 1:])).sum()
    return measured("example", float(wrong / trained.sum()), f"targets in [[ ]]: {_marked(subject, shown)!r}", 0.0)


def _marked(subject: CheckedJob, document: Batch) -> str:
    job, tokenizer = subject.original, subject.original.tokenizer
    start = max(0, int(document.weights[0].nonzero()[0]) - SHOWN_TOKENS // 2)
    piece = document.slots(start, start + SHOWN_TOKENS)
    tokens, targets, trained = (values[0].tolist() for values in (piece.tokens, piece.targets, piece.weights > 0))

    def text(ids: list[int]) -> str:
        return tokenizer.decode(ids, specials=True) if tokenizer else "".join(f" {token}" for token in ids)

    if not isinstance(job.objective, TokenObjective):
        names = getattr(job.objective, "labels", None)
        return text(tokens) + "".join(f" [[{names[n] if names else n}]]" for n in itertools.compress(targets, trained))
    slots = [(target if on else token, on) for token, target, on in zip(tokens, targets, trained, strict=True)]
    if job.model.causal:  # a slot's target stands where the next token does
        after = zip([*tokens[1:], None], targets, trained, strict=True)
        slots = [(tokens[0], False), *((b if on else a, on) for a, b, on in after if on or a is not None)]
    parts = ((text([token for token, _ in run]), on) for on, run in itertools.groupby(slots, lambda slot: slot[1]))
    return "".join(f"[[{part}]]" if on else part for part, on in parts)


def of_model(subject: CheckedJob) -> Iterator[CheckResult]:
    model, batch = subject.model(), subject.batches()[0]
    yield packing(model, batch)
    yield causality(model, batch)
    yield cache(model, batch)


@torch.no_grad()
def packing(model: Model, batch: Batch) -> CheckResult:
    pieces = list(documents(batch))
    if len(pieces) == 1 and batch.real.all():
        return skipped("packing", "there is one row, and it is one document")
    pieces = pieces[:: -(-len(pieces) // MOST_DOCUMENTS)]
    hidden = model(batch).hidden
    packed = torch.cat([hidden[row, slots] for row, slots, _ in pieces])
    alone = torch.cat([model(document).hidden[0] for _, _, document in pieces])
    whole_rows = (batch.documents == batch.documents[:, :1]).all()
    what = "rows (each is one document) together" if whole_rows else "documents packed"
    return measured("packing", worst_slot(packed, alone), f"{len(pieces)} {what}, and one at a time")


@torch.no_grad()
def causality(model: Model, batch: Batch) -> CheckResult:
    if not model.causal:
        return skipped("causality", "this model reads in both directions")
    hidden, lengths = model(batch).hidden, batch.real.sum(1, keepdim=True)
    slots = torch.arange(batch.tokens.shape[1], device=lengths.device)
    before, after = [], []
    for cut in range(1, CUTS + 1):
        earlier = slots <= (lengths - 1) * cut // (CUTS + 1)
        edited = replace(batch, tokens=batch.tokens.where(earlier, (batch.tokens + 1) % model.vocab_size))
        before.append(hidden[earlier & batch.real])
        after.append(model(edited).hidden[earlier & batch.real])
    what = "outputs before and after the later tokens change"
    return measured("causality", worst_slot(torch.cat(after), torch.cat(before)), what)


@torch.no_grad()
def cache(model: Model, batch: Batch) -> CheckResult:
    if not model.causal:
        return skipped("cache", "this model does not generate")
    document = longest_document(batch, batch.tokens.shape[1])
    reach = model.context_length or document.tokens.shape[1] + NEW_TOKENS
    count = min(NEW_TOKENS, reach // 2)
    prompt, decoder = document.tokens[0, : reach - count].tolist(), model
    if document.prefix is not None:
        if not hasattr(model, "after"):
            return skipped("cache", "this model cannot decode after a shared context")
        decoder = model.after(document.prefix[document.prefix_rows].trimmed())  # type: ignore[operator]
    decoder(Batch.of_documents([prompt[:2]]).to(batch.tokens.device), probe := Cache())
    if not probe.state:
        return skipped("cache", "this model keeps nothing in a cache")
    cached = []
    with decoder.register_forward_hook(lambda _, __, output: cached.append(output.hidden[0, -1])):
        new = list(generate(decoder, prompt, Sampling(max_tokens=count, temperature=1.0, loops=batch.loops)))
    whole = Batch.of_documents([prompt + new[:-1]], start=int(document.positions[0, 0])).to(batch.tokens.device)
    whole = replace(whole, loops=batch.loops, prefix=document.prefix, prefix_rows=document.prefix_rows)
    difference = worst_slot(torch.stack(cached), model(whole).hidden[0, -count:])
    return measured("cache", difference, f"{count} tokens generated with the cache, and in one pass")
