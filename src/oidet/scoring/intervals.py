"""How far a difference between two methods could lie from the one that was measured.

Two things are left to chance: which photos are in the validation split, and which seeds were
trained. Resampling the photos measures the first well. The second rests on a handful of runs, and
resampling those would make the interval far too narrow, so it gets Student's t instead.
"""

from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Scores(NamedTuple):
    """One method's mAP."""

    measured: np.ndarray
    """(seed,)"""
    resampled: np.ndarray
    """(seed, resample). Every run has the same resamples of the photos."""


class Change(NamedTuple):
    value: float
    low: float
    high: float
    covers_seeds: bool
    """False if either side has one seed, which tells nothing of the spread between seeds."""


def change(before: Scores, after: Scores) -> Change:
    """The difference of the means over seeds, with its 95% interval."""
    from scipy.special import ndtri, stdtrit

    value, quantile = float(after.measured.mean() - before.measured.mean()), (1 + LEVEL) / 2
    differences = after.resampled.mean(axis=0) - before.resampled.mean(axis=0)
    squared = ndtri(quantile) ** 2 * differences.var(ddof=1)
    seeds = np.array([len(before.measured), len(after.measured)])
    if covers_seeds := bool(seeds.min() > 1):
        variances = np.array([side.measured.var(ddof=1) for side in (before, after)]) / seeds
        excess = variances.sum() - _luck_with_photos(before) - _luck_with_photos(after)
        if excess > 0:
            freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()  # Welch's
            squared += stdtrit(freedom, quantile) ** 2 * excess
    half = float(np.sqrt(squared))
    return Change(value, value - half, value + half, covers_seeds)


def _luck_with_photos(scores: Scores) -> float:
    """Equally good seeds still score differently, because each is wrong on other photos. This is
    what that adds to the variance of their mean. The resamples have counted it already."""
    apart = scores.resampled - scores.resampled.mean(axis=0)
    return float(apart.var(axis=1, ddof=1).sum() / (len(apart) * (len(apart) - 1)))
