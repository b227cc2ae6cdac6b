"""Rows that say the same thing twice."""

import numpy as np

from oidet.ragged import sorting
from oidet.threads import prefetched

_BLOCK = 1 << 15
"""About as many rows are compared at a time, so that they stay in the cache."""


def repeated_rows(image: np.ndarray, *more: np.ndarray) -> np.ndarray:
    """The rows that equal an earlier one in every column.

    Equal rows have equal weighted sums, and sorting sums is many times faster than sorting rows,
    so only rows that share a sum are compared in full. The sum takes the first three of `more`.
    """
    order = sorting(image)
    ordered = image[order]
    starts = np.unique(np.searchsorted(ordered, ordered[::_BLOCK])).tolist()

    def within(block: slice) -> np.ndarray:
        rows = block if isinstance(order, slice) else order[block]
        sums = ordered[block].astype(np.float64)
        for column, weight in zip(more, (2**0.5, 3**0.5, 5**0.5), strict=False):
            sums += column[rows] * weight
        rising = np.sort(sums[_crowded(sums)])
        if not len(shared := rising[1:][rising[1:] == rising[:-1]]):
            return np.zeros(0, int)
        suspects = np.r_[rows][np.isin(sums, shared)]
        values = np.array([column[suspects] for column in (image, *more)])
        by_value = np.lexsort(values)
        same = (values[:, by_value[1:]] == values[:, by_value[:-1]]).all(axis=0)
        return suspects[by_value[1:][same]]

    blocks = map(slice, starts, [*starts[1:], len(image)])
    return np.sort(np.concatenate([np.zeros(0, int), *prefetched(within, blocks)]))


def _crowded(values: np.ndarray) -> np.ndarray:
    """Which values share their slot in a hash table. Equal ones do, and about a fifth of the
    others, so that little is left to sort."""
    bits, place = len(values).bit_length() + 2, np.arange(len(values), dtype=np.int32)
    slot = (values.view(np.uint64) * 0x9E3779B97F4A7C15 >> 64 - bits).view(np.int64)
    table = np.empty(1 << bits, np.int32)
    table[slot] = place
    holder = table.take(slot)
    crowded = holder != place
    crowded[holder[crowded]] = True
    return crowded
