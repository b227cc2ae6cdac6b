"""AP over resamples of the images, to tell a difference between runs from chance."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from oidet.ragged import Ragged, offsets_of
from oidet.scoring.matching import Matches
from oidet.scoring.result import average_precision, ranked, rows_by_class
from oidet.threads import THREADS

BLOCK = 128
"""Resamples that are worked out together."""


class Evidence(NamedTuple):
    """All that a run's AP depends on."""

    class_ids: tuple[str, ...]
    images: np.ndarray
    """The scored images."""
    box_image: np.ndarray
    box_label: np.ndarray
    matches: Matches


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
    counts = [resample_counts(evidence.images, size, rng) for size in blocks]
    return weighted_aps(evidence, class_ids, counts)


def weighted_aps(evidence: Evidence, class_ids: list[str], counts: list[np.ndarray]) -> np.ndarray:
    """AP with each image repeated as the columns of `counts` say. No resample is sorted: the
    ranking stays, and only the weights along it change."""
    matches, classes = evidence.matches, len(evidence.class_ids)
    by_class = rows_by_class(matches, classes)
    by_label = np.argsort(evidence.box_label, kind="stable")
    boxes = Ragged(offsets_of(evidence.box_label, classes), evidence.box_image[by_label])

    def class_aps(label: int) -> np.ndarray:
        rows = ranked(matches, by_class.of(label))
        hits, images = np.flatnonzero(matches.hit[rows]), matches.image[rows]
        aps = []
        for block in counts:
            total = block[boxes.of(label)].sum(axis=0, dtype=float)
            found = block[images[hits]].cumsum(axis=0, dtype=np.int32)
            seen = block[images[: hits.max(initial=-1) + 1]].cumsum(axis=0, dtype=np.int32)[hits]
            precision = found / np.maximum(seen, 1)
            aps.append(average_precision(found, precision, np.where(total, total, np.nan), False))
        return np.concatenate(aps)

    with ThreadPoolExecutor(THREADS) as pool:
        return np.array(list(pool.map(class_aps, map(evidence.class_ids.index, class_ids))))
