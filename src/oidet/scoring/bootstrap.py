"""AP over resamples of the images, to tell a difference between runs from chance."""

from collections.abc import Iterable
from itertools import pairwise
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from oidet.heap import keep_freed_memory
from oidet.ragged import Ragged, offsets_of, run_starts
from oidet.scoring.coco import RECALLS
from oidet.scoring.matching import Matches
from oidet.scoring.result import ranking, rows_by_class
from oidet.threads import prefetched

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
    keep_freed_memory()
    rng = np.random.default_rng(seed)
    blocks = (min(BLOCK, resamples - start) for start in range(0, resamples, BLOCK))
    counts = (resample_counts(evidence.images, size, rng) for size in blocks)
    return weighted_aps(evidence, class_ids, counts)


def weighted_aps(
    evidence: Evidence, class_ids: list[str], counts: Iterable[np.ndarray]
) -> np.ndarray:
    """AP with each image repeated as the columns of `counts` say. No resample is sorted: the
    ranking stays, and only the weights along it change."""
    matches, classes = evidence.matches, len(evidence.class_ids)
    by_class, width = rows_by_class(matches, classes), evidence.images.max() + 1
    by_label = np.argsort(evidence.box_label, kind="stable")
    boxes = Ragged(offsets_of(evidence.box_label, classes), evidence.box_image[by_label])

    def prepare(label: int) -> tuple[Any, list[_Curve]]:
        """What counts the class's boxes, and a curve for each threshold."""
        rows = by_class.of(label)[ranking(matches.score[by_class.of(label)])]
        grades = [matches.hit[rows]] if evidence.grades is None else evidence.grades[rows].T
        curves = [_Curve(matches.image[rows[g >= 0]], g[g >= 0] > 0, width) for g in grades]
        own = boxes.of(label)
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
