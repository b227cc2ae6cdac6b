"""AP over resamples of the images, to tell a difference between runs from chance."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from oidet.ragged import Ragged, offsets_of
from oidet.scoring.coco import RECALLS
from oidet.scoring.matching import Matches
from oidet.scoring.result import average_precision, ranking, rows_by_class
from oidet.threads import prefetched

BLOCK = 64
"""Resamples that are worked out together."""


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
    counts = np.zeros((images.max() + 1, resamples), np.uint8)
    for column in counts.T:
        column[:] = np.bincount(rng.choice(images, len(images)), minlength=len(counts))
    return counts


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
    from scipy.sparse import csr_array

    matches, classes = evidence.matches, len(evidence.class_ids)
    by_class, width = rows_by_class(matches, classes), evidence.images.max() + 1
    by_label = np.argsort(evidence.box_label, kind="stable")
    boxes = Ragged(offsets_of(evidence.box_label, classes), evidence.box_image[by_label])

    def prepare(label: int) -> tuple[np.ndarray, list[tuple[np.ndarray, csr_array]]]:
        """The images of the boxes, and a curve for each threshold."""
        rows = by_class.of(label)[ranking(matches.score[by_class.of(label)])]
        grades = [matches.hit[rows]] if evidence.grades is None else evidence.grades[rows].T
        return boxes.of(label), [curve(matches.image[rows[g >= 0]], g[g >= 0]) for g in grades]

    def curve(images: np.ndarray, hit: np.ndarray) -> tuple[np.ndarray, csr_array]:
        """The images of the hits; and a matrix that sums the weights of the predictions from one
        hit to the next."""
        hits = np.flatnonzero(hit)
        parts = (np.ones(len(images), np.int32), images, np.append(0, hits + 1))
        return images[hits], csr_array(parts, (len(hits), width))

    def class_aps(
        block: np.ndarray, entry: tuple[np.ndarray, list[tuple[np.ndarray, csr_array]]]
    ) -> np.ndarray:
        total, aps = block[entry[0]].sum(axis=0, dtype=float), []
        total[total == 0] = np.nan
        for hit_images, sums in entry[1]:
            # NumPy accumulates quickly only along contiguous memory.
            found, seen = (
                np.asfortranarray(x).cumsum(axis=0) for x in (block[hit_images], sums @ block)
            )
            precision = found / np.maximum(seen, 1)
            if evidence.grades is None:
                return average_precision(found, precision, total, False)
            # The area under an envelope that is read at 101 recalls, with those as its steps.
            reached = RECALLS.searchsorted(found / total, side="right")
            aps.append(average_precision(reached, precision, len(RECALLS), False))
        return np.where(np.isnan(total), np.nan, np.mean(aps, axis=0))

    prepared = [prepare(evidence.class_ids.index(class_id)) for class_id in class_ids]
    blocks = (block[:width].astype(np.int32) for block in counts)
    return np.hstack([list(prefetched(partial(class_aps, block), prepared)) for block in blocks])
