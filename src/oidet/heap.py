"""Reusing freed memory.

glibc returns large blocks to the kernel at once, and the kernel must clear every page again when
the next array touches it. mallopt(3) describes the settings. Other C libraries are left alone.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
"""What glibc arrives at by itself in a program that frees large blocks."""


def keep_freed_memory() -> None:
    """For arrays of up to 30 MB. Freeing one block makes glibc keep blocks up to that size."""
    np.empty(30 << 20, np.uint8)


@contextmanager
def keeping_all_freed_memory() -> Iterator[None]:
    """For training on a CPU, where every step frees gigabytes that the next one needs again."""
    _configure(_KEEPING)
    try:
        yield
    finally:
        _configure(_USUAL)
        release_freed_memory()


def release_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _configure(settings: dict[int, int]) -> None:
    if _GLIBC:
        for setting, value in settings.items():
            _GLIBC.mallopt(setting, value)
