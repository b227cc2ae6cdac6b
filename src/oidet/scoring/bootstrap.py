"""AP over resamples of the images, to tell a difference between runs from chance.

Two things are left to chance: which photos are in the validation split, and which seeds were
trained. Resampling the photos measures the first well. The second rests on a handful of runs, and
resampling those would make the interval far too narrow, so it gets Student's t instead.
"""

from collections.abc import Iterable
from itertools import pairwise
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from oidet.ragged import run_starts
from oidet.scoring.matching import Matches
from oidet.scoring.result import ranking, rows_by_class
from oidet.threads import prefetched

RECALLS = np.linspace(0, 1, 101)
"""Those at which COCO reads a curve."""
LEVEL = 0.95
BLOCK = 128
"""Resamples that are worked out together."""
LONGEST_STEP = 256
"""The weights of this many predictions, each below 256, add up within 16 bits."""


class Evidence(NamedTuple):
    """All that a run's AP depends on."""

    class_ids: tuple[str, ...]
    images: np.ndarray
    """The scored images."""
    box_image: np.ndarray
    box_label: np.ndarray
    matches: Matches
    grades: np.ndarray | None = None
    """Where AP is COCO's mean over thresholds, (match, threshold): 1 for a hit, 0 for a false
    positive, and -1 where it is ignored."""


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

    value = float(after.measured.mean() - before.measured.mean())
    quantile = (1 + LEVEL) / 2
    differences = after.resampled.mean(axis=0) - before.resampled.mean(axis=0)
    by_photos = differences.var(ddof=1)
    squared = ndtri(quantile) ** 2 * by_photos
    seeds = np.array([len(before.measured), len(after.measured)])
    covers_seeds = bool(seeds.min() > 1)
    if covers_seeds:
        variances = np.array([side.measured.var(ddof=1) for side in (before, after)]) / seeds
        # Two sides with the same weights have the same luck, which cancels in the resamples.
        counted = min(_luck_with_photos(before) + _luck_with_photos(after), by_photos)
        excess = variances.sum() - counted
        if excess > 0:
            freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()  # Welch's
            squared += stdtrit(freedom, quantile) ** 2 * excess
    half = float(np.sqrt(squared))
    return Change(value, value - half, value + half, covers_seeds)


def _luck_with_photos(scores: Scores) -> float:
    """Equally good seeds still score differently, because each is wrong on other photos. This is
    what that adds to the variance of their mean. The resamples count it too."""
    apart = scores.resampled - scores.resampled.mean(axis=0)
    return float(apart.var(axis=1, ddof=1).sum() / (len(apart) * (len(apart) - 1)))


def resample_counts(images: np.ndarray, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """(image index, resample): how often each of `images` is drawn."""
    counts = np.zeros((resamples, images.max() + 1), np.uint8)
    for row in counts:
        row[:] = np.bincount(rng.choice(images, len(images)), minlength=len(row))
    return counts.T


def resampled_aps(
    evidence: Evidence, class_ids: list[str], resamples: int, seed: int = 0
) -> np.ndarray:
    """(class, resample), NaN where a resample has no box of the class.

    Runs on the same images get the same resamples from the same seed, which pairs them.
    """
    rng = np.random.default_rng(seed)
    blocks = (min(BLOCK, resamples - start) for start in range(0, resamples, BLOCK))
    counts = (resample_counts(evidence.images, size, rng) for size in blocks)
    return weighted_aps(evidence, class_ids, counts)


def weighted_aps(
    evidence: Evidence, class_ids: list[str], counts: Iterable[np.ndarray]
) -> np.ndarray:
    """AP with each image repeated as the columns of `counts` say. No resample is sorted: the
    ranking stays, and only the weights along it change."""
    matches = evidence.matches
    classes = len(evidence.class_ids)
    width = evidence.images.max() + 1
    by_class = rows_by_class(matches.label, classes)
    boxes = rows_by_class(evidence.box_label, classes)

    def prepare(label: int) -> tuple[Any, list[_Curve]]:
        """What counts the class's boxes, and a curve for each threshold."""
        rows = by_class.of(label)[ranking(matches.score[by_class.of(label)])]
        grades = [matches.hit[rows]] if evidence.grades is None else evidence.grades[rows].T
        curves = [_Curve(matches.image[rows[g >= 0]], g[g >= 0] > 0, width) for g in grades]
        own = evidence.box_image[boxes.of(label)]
        return _summing(own, np.r_[: len(own) : LONGEST_STEP, len(own)], width), curves

    def block_aps(block: np.ndarray) -> np.ndarray:
        weights = np.ascontiguousarray(block[:width], np.uint16)
        aps = np.zeros((len(prepared), weights.shape[1]))
        for own, (counter, curves) in zip(aps, prepared, strict=True):
            total = (counter @ weights).sum(axis=0, dtype=float)
            total[total == 0] = np.nan
            for curve in curves:
                own += curve.ap(weights, total, evidence.grades is not None) / len(curves)
            own[np.isnan(total)] = np.nan
        return aps

    prepared = list(prefetched(prepare, map(evidence.class_ids.index, class_ids)))
    return np.hstack(list(prefetched(block_aps, counts)))


class _Curve:
    """A class's ranked predictions, in steps that are some false positives and then some hits.
    Precision only rises along those hits, so the envelope is the same at all of them."""

    def __init__(self, images: np.ndarray, hit: np.ndarray, width: int) -> None:
        hits = np.flatnonzero(hit)
        length = hits[-1] + 1 if len(hits) else 0  # what follows the last hit changes nothing
        run_ends = hits[:-1][np.diff(hits) > 1] + 1
        edges = np.sort(np.r_[:length:LONGEST_STEP, run_ends, length])
        edges = edges[run_starts(edges)]
        # Empty steps fill up the layout of `_accumulate`.
        steps = max(1, len(edges) - 1)
        self.depth = min(16, isqrt(steps))
        edges = np.append(edges, np.full(steps + -steps % self.depth + 1 - len(edges), length))
        first_hits = edges[1:] - np.diff(hits.searchsorted(edges))
        bounds = np.append(np.stack([edges[:-1], first_hits], axis=1), length)
        folded = np.arange(len(bounds) - 1).reshape(-1, self.depth, 2).T.ravel()
        self.sums = _summing(images[:length], bounds, width)[folded]
        """Adds up the weights of each step's false positives, and then those of its hits."""

    def ap(self, weights: np.ndarray, boxes: np.ndarray, at_recalls: bool) -> np.ndarray:
        """For (image, resample) weights. `at_recalls` reads the envelope at COCO's 101 recalls."""
        counts = (self.sums @ weights).reshape(2, self.depth, -1, weights.shape[1])
        seen, found = counts.astype(np.float32)
        seen += found
        seen[0, 0] += 1e-9  # lost in rounding, unless precision would be 0 / 0
        _accumulate(np.add, seen)
        _accumulate(np.add, found)
        envelope = np.divide(found, seen, out=seen)
        _accumulate(np.maximum, envelope[::-1, ::-1])
        if not at_recalls:
            envelope *= counts[1]
            return envelope.sum(axis=0).sum(axis=0, dtype=float) / boxes
        passed = RECALLS.searchsorted(found / boxes, "right")
        passed -= RECALLS.searchsorted((found - counts[1]) / boxes, "right")
        return (envelope[0, 0] + (envelope * passed).sum(axis=(0, 1))) / len(RECALLS)


def _summing(images: np.ndarray, bounds: np.ndarray, width: int) -> Any:
    """A sparse matrix, whose row i adds up the weights of `images[bounds[i] : bounds[i + 1]]`."""
    from scipy.sparse import csr_array

    parts = (np.ones(len(images), np.uint16), images.astype(np.int32), bounds.astype(np.int32))
    return csr_array(parts, (len(bounds) - 1, width))


def _accumulate(operation: np.ufunc, folded: np.ndarray) -> None:
    """`operation.accumulate` in place, along a sequence whose item n is `folded[n % depth,
    n // depth]`. NumPy accumulates one value at a time, and this is several times as fast."""
    for previous, layer in pairwise(folded):
        operation(previous, layer, out=layer)
    operation(folded[:, 1:], operation.accumulate(folded[-1, :-1]), out=folded[:, 1:])
