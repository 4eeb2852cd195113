"""The reference model's log-probability of each reply: computed once before training, and cached.

So the reference is freed before the policy takes its memory. Its weights are those of a folder, never a checkpoint's.
"""

import gc
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from treadle import collectives
from treadle.batch import Batch
from treadle.data.chat.judged_rows import ReplyRows, last_slots
from treadle.data.stream import ConcatRows
from treadle.errors import InputError, notice
from treadle.job import Job
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.parallel.layout import Layout
from treadle.recipes.preference.objective import reply_logprobs
from treadle.storage.cache import cached, find_cached
from treadle.storage.fingerprints import digest

CACHE = "reference"
VERSION = 1
BLOCK_ROWS = 512
"""The pairs in one entry of the cache. An interrupted pass goes on from its last whole block."""
ROWS_READ_AT_ONCE = 16


class Reference:
    """Holds a log-probability for each of the run's replies, and hands them to the batches."""

    def __init__(self, open_model: Callable[[], ModelFiles], parts: Sequence[ReplyRows]) -> None:
        """`parts` are all the run's rows, held-out ones too, in the order of their replies' numbers."""
        self.open_model = open_model
        self.rows = ConcatRows(parts)
        self.sides = parts[0].replies.sides
        self.hashes = np.concatenate([part.replies.columns["hash"] for part in parts])
        self.logprobs = torch.full((len(self.hashes),), torch.nan)

    def attach(self, batch: Batch, steps_done: int = 0) -> Batch:
        """With the extra `reference`. This also serves as `Evaluation.adjust`."""
        return replace(batch, extras={**batch.extras, "reference": self.logprobs[batch.extras["reply"]]})

    def compute(self, job: Job, layout: Layout) -> None:
        """For the rows that the job will read, each in the precision in which the policy will see it."""
        run = _ReferencePass(self.open_model(), job, layout)
        if layout.training:
            steps = (job.stream.rows(step, 0, job.stream.size(step)) for step in range(job.steps))
            self._fill(run, self._rows_in(steps), evaluating=False)
        for evaluation in job.evaluations:
            for rows in evaluation.sets.values():
                batches = map(rows.take, _pieces(np.arange(len(rows)), ROWS_READ_AT_ONCE))
                self._fill(run, self._rows_in(batches), evaluating=True)
        del run
        gc.collect()  # a sharded model's parts refer to each other

    def _rows_in(self, batches: Iterable[Batch]) -> np.ndarray:
        """The numbers of the rows that these batches hold, in the data's order."""
        is_read = np.zeros(len(self.rows), bool)
        for batch in batches:
            is_read[batch.extras["reply"][last_slots(batch)].numpy() // self.sides] = True
        return np.flatnonzero(is_read)

    def _fill(self, run: "_ReferencePass", rows: np.ndarray, evaluating: bool) -> None:
        # The blocks follow the data's order, so runs with other seeds or batch sizes share them.
        done = 0
        for block in _pieces(rows, BLOCK_ROWS):
            replies = (block[:, None] * self.sides + np.arange(self.sides)).flatten()
            key = run.key(self.hashes[replies], evaluating)
            logprobs = collectives.on_first_rank(partial(_load, key))
            if logprobs is None:
                part = "held-out" if evaluating else "training"
                notice(f"Running the reference model on the {part} data: {done:,} of {len(rows):,} done.")
                logprobs = self._logprobs(run, block, evaluating)
                collectives.on_first_rank(partial(_store, key, logprobs))
            self.logprobs[torch.from_numpy(replies)] = torch.from_numpy(logprobs)
            done += len(block)

    def _logprobs(self, run: "_ReferencePass", block: np.ndarray, evaluating: bool) -> np.ndarray:
        """Of the block's replies in their order, on every rank."""
        layout = run.layout
        model = run.model
        start, stop = layout.grid.rows(len(block), layout.rank)
        own = [self.rows.take(piece) for piece in _pieces(block[start:stop], ROWS_READ_AT_ONCE)]

        def numbered(batch: Batch) -> list[tuple[int, float]]:
            logprobs = reply_logprobs(model, batch, model(batch).hidden)
            return list(zip(batch.extras["reply"][last_slots(batch)].tolist(), logprobs.tolist(), strict=True))

        if not own:  # sharded ranks must all join in
            own = [self.rows.take(block[:1]).blank()]
        batches = layout.repack(own)
        found = list(itertools.chain(*layout.apply(numbered, batches, evaluating)))
        in_order = sorted(itertools.chain(*collectives.gather(found)))
        logprobs = np.array([logprob for _, logprob in in_order], np.float32)
        if not np.isfinite(logprobs).all():
            raise InputError("The reference's log-probabilities are not finite. Check it, or give --precision fp32.")
        return logprobs


class _ReferencePass:
    """One pass of the reference model, which takes its memory only if the cache lacks something."""

    def __init__(self, files: ModelFiles, job: Job, layout: Layout) -> None:
        self.files = files
        self.job = job
        self.layout = layout

    @cached_property
    def model(self) -> Model:
        self.layout.place_frozen(self.files.model, self.files.weights)
        return self.files.model

    def key(self, hashes: np.ndarray, evaluating: bool) -> str | None:
        """The key in the cache. None if the weights have no fingerprint: in a benchmark, or if they are random."""
        fingerprints = self.job.fingerprints
        weights = fingerprints.get("reference", fingerprints.get("init"))
        if weights is None or not self.files.weights:
            return None
        precision = (
            self.layout.device.type,
            self.layout.execution.dtype(evaluating),
            self.files.model.quantized_layers,
        )
        added_tokens = sorted(self.files.new_rows.items())  # their rows in the head change every probability
        return digest(VERSION, weights, added_tokens, precision, hashes.tolist())


def _pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _load(key: str | None) -> np.ndarray | None:
    folder = None if key is None else find_cached(CACHE, key)
    return None if folder is None else np.load(folder / "logprobs.npy")


def _store(key: str | None, logprobs: np.ndarray) -> None:
    if key is not None:
        cached(CACHE, key, lambda into: np.save(into / "logprobs.npy", logprobs))
