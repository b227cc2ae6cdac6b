"""How many threads reading and scoring use."""

import os

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

THREADS = min(CORES, 8)
"""Each holds a block of a file or a chunk of matches, so the cap also bounds memory."""
