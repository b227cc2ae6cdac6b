"""Lists of unequal length, kept as one flat array and offsets into it."""

from typing import NamedTuple

import numpy as np


def offsets_of(owner: np.ndarray, lists: int) -> np.ndarray:
    """Offsets for items that are, or will be, sorted by the list that owns them."""
    return np.concatenate([[0], np.bincount(owner, minlength=lists).cumsum()])


def gather(offsets: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each item of the chosen lists: its list's position in `lists`, and its flat index."""
    start = offsets[lists]
    length = offsets[1:][lists] - start
    owner = np.repeat(np.arange(len(lists)), length)
    return owner, np.arange(len(owner)) + (start - length.cumsum() + length)[owner]


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=first[1:])
    return np.flatnonzero(first)


def sorting(values: np.ndarray) -> np.ndarray | slice:
    """An index that sorts stably. Sorted values, the usual case, cost no copy."""
    if (values[1:] >= values[:-1]).all():
        return slice(None)
    whole = values.dtype.kind == "i" and values.min() >= 0
    return stable_order(values) if whole else np.argsort(values, kind="stable")


def stable_order(keys: np.ndarray) -> np.ndarray:
    """An index that sorts whole numbers from 0 stably. NumPy sorts values many times faster than it
    ranks them, so each row's number rides in the low bits of its key."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    order = np.left_shift(keys, bits, dtype=np.int64)
    order |= np.arange(len(keys), dtype=np.min_scalar_type(len(keys)))
    order.sort()
    order &= (1 << bits) - 1
    return order


def best_of_each(owner: np.ndarray, score: np.ndarray, limit: int) -> np.ndarray:
    """Whether each item is among the `limit` best of its list. Of equals, the earlier wins."""
    kept, lengths = np.ones(len(owner), bool), np.bincount(owner)
    if not (lengths > limit).any():
        return kept
    order = stable_order(owner)
    for end, length in zip(
        lengths.cumsum()[lengths > limit], lengths[lengths > limit], strict=True
    ):
        scores = score[items := order[end - length : end]]
        least = np.partition(scores, -limit)[-limit]
        kept[items[scores < least]] = False
        kept[items[scores == least][limit - np.count_nonzero(scores > least) :]] = False
    return kept


class Ragged(NamedTuple):
    offsets: np.ndarray
    items: np.ndarray

    def of(self, index: int | np.integer) -> np.ndarray:
        return self.items[self.offsets[index] : self.offsets[index + 1]]

    def expand(self, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item of the chosen lists, preceded by its list's position in `lists`."""
        owner, index = gather(self.offsets, lists)
        return owner, self.items[index]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)
