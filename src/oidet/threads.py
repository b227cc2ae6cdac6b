"""Threads for reading and scoring."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

THREADS = min(CORES, 8)
"""Each holds a block of a file or a chunk of matches, so the cap also bounds memory."""


def prefetched(work: Callable[[A], B], items: Iterable[A], threads: int = THREADS) -> Iterator[B]:
    """`map` on threads that, unlike an executor's, runs only a few items ahead of its reader."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
