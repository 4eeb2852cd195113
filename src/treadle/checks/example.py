"""What the model is shown: one example with its targets marked, and whether the targets are aligned."""

import itertools

from treadle.batch import Batch
from treadle.checks.checked_job import CheckedJob
from treadle.checks.documents import documents
from treadle.checks.results import CheckResult, failed, measured
from treadle.job import Job

SHOWN_TOKENS = 160


def check_example(checked: CheckedJob) -> CheckResult:
    """The difference is the share of targets that lie in padding, or are not the next token where they should be."""
    job = checked.original
    batch = checked.batches()[0]
    trained = batch.weights > 0
    if not trained.any():
        return failed("example", "no token of these sequences is trained")
    wrong = (trained & ~batch.real).sum()
    if job.model.causal and job.objective.targets_are_tokens:
        same_document = batch.documents[:, 1:] == batch.documents[:, :-1]
        not_the_next_token = batch.targets[:, :-1] != batch.tokens[:, 1:]
        wrong += (trained[:, :-1] & same_document & not_the_next_token).sum()
    most_trained = max(documents(batch), key=lambda document: int(document.alone.weights.count_nonzero()))
    text = _with_targets_marked(job, most_trained.alone)
    return measured("example", float(wrong / trained.sum()), f"targets in [[ ]]: {text!r}", limit=0.0)


def _with_targets_marked(job: Job, document: Batch) -> str:
    first_target = int(document.weights[0].nonzero()[0])
    start = max(0, first_target - SHOWN_TOKENS // 2)
    shown = document.slots(start, start + SHOWN_TOKENS)
    tokens = shown.tokens[0].tolist()
    targets = shown.targets[0].tolist()
    trained = (shown.weights[0] > 0).tolist()

    if not job.objective.targets_are_tokens:  # the targets are labels
        labels = getattr(job.objective, "labels", None)
        text = _decoded(job, tokens)
        for target in itertools.compress(targets, trained):
            label = labels[target] if labels else target
            text += f" [[{label}]]"
        return text

    # A trained slot shows its target. In a causal model that stands where the next token does.
    offset = 1 if job.model.causal else 0
    by_position = {position: (token, False) for position, token in enumerate(tokens)}
    for slot, target in enumerate(targets):
        if trained[slot]:
            by_position[slot + offset] = (target, True)
    text = ""
    for is_target, neighbours in itertools.groupby(by_position.values(), key=lambda pair: pair[1]):
        span = _decoded(job, [token for token, _ in neighbours])
        text += f"[[{span}]]" if is_target else span
    return text


def _decoded(job: Job, ids: list[int]) -> str:
    if job.tokenizer is None:
        return "".join(f" {token}" for token in ids)
    return job.tokenizer.decode(ids, specials=True)
