"""Threads for reading and scoring, and the memory that workers reuse."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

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


def keep_freed_memory() -> None:
    """Freeing one large block makes glibc keep freed memory up to that size (see mallopt(3)).
    Otherwise each item's arrays go back to the kernel, and the next item faults them in again."""
    np.empty(30 << 20, np.uint8)
