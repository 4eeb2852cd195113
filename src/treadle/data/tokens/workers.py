"""Tokenizing in several processes. The library's threads alone leave cores idle, waiting for Python to read."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from treadle.data.threads import usable_cores
from treadle.errors import InputError, TreadleError

_function: Callable[[Any], None]
"""In a worker. It is sent once, as it holds a tokenizer."""


@contextmanager
def map_on_cores(
    function: Callable[[Any], None], jobs: Sequence[Any], sizes: Sequence[int]
) -> Iterator[Iterator[None]]:
    """Yields an iterator that moves on as each job ends, in order. The workers end with the block, or this process."""
    cores = usable_cores()
    workers = min(cores, len(jobs))
    if workers <= 1:
        yield map(function, jobs)
        return
    threads = math.ceil(cores * max(sizes) / sum(sizes))  # so that the largest job does not end last, alone
    context = multiprocessing.get_context("spawn")  # a tokenizer's threads do not survive a fork
    lifeline, held_end = context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _start_worker, (function, threads, lifeline)) as pool, held_end:
        try:
            futures = [pool.submit(_run_job, job) for job in jobs]
            yield (future.result() for future in futures)
        except BrokenProcessPool as error:
            raise TreadleError(
                "A process that was tokenizing has died, perhaps for lack of memory. The same command goes on from "
                "where it was. To use fewer cores, start it with taskset."
            ) from error


def _start_worker(function: Callable[[Any], None], threads: int, lifeline: Connection) -> None:
    global _function
    _function = function
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command reports it

    def end_with_command() -> None:
        try:
            lifeline.recv()  # nothing is sent, so it ends when the other end is closed
        finally:
            os._exit(0)

    threading.Thread(target=end_with_command, daemon=True).start()


def _run_job(job: Any) -> None:
    try:
        _function(job)
    except InputError as error:  # some of its subclasses cannot be sent back
        raise InputError(str(error)) from None
