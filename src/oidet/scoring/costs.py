"""What each kind of mistake costs in mAP, and mAP by the size of the objects.

The costs follow TIDE (Bolya, Foley, Hays and Hoffman, 2020): mend the mistakes of one kind, leave
all others as they are, and score again. So the costs do not add up to what the mAP lacks of 100.
"""

from typing import NamedTuple

import numpy as np

from oidet.scoring.diagnosis import KINDS, MISSED, POORLY_LOCATED, RIGHT, WRONG_CLASS, Diagnosis
from oidet.scoring.matching import Matches
from oidet.scoring.result import average_precision, ranking, rows_by_class

SIDES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""The limits between sizes. A box's size is the square root of its share of the photo's area,
which unlike a count of pixels stays the same when the photo is scaled for the network."""
SIZES = ("under 1/16", "1/16 to 1/8", "1/8 to 1/4", "1/4 to 1/2", "1/2 or more")


class SizeResult(NamedTuple):
    size: str
    boxes: int
    classes: int
    mAP: float


def costs(diagnosis: Diagnosis, eleven_points: bool = False) -> dict[str, float]:
    """For each of `KINDS`, the gain in mAP from mending it.

    The surest misnamed or misplaced prediction on an object that was not found becomes a hit on
    it. Every other false positive of the kind is removed, and so are missed objects.
    """
    matches, objects, fates = diagnosis.matches, diagnosis.objects, diagnosis.fates()
    scored, unfound = np.unique(objects.label[objects.counted]), objects.counted & (fates != RIGHT)

    def mean_ap(kept: Matches, counted: np.ndarray) -> float:
        return _mean_ap(kept, objects.label[counted], scored, diagnosis, eleven_points)

    def mended(kind: int) -> float:
        if kind == MISSED:
            return mean_ap(matches, objects.counted & (fates != MISSED))
        kept = [matches.take(diagnosis.kind != kind)]
        if kind in (WRONG_CLASS, POORLY_LOCATED):
            misnamed = kind == WRONG_CLASS
            best = diagnosis.mistaken() if misnamed else diagnosis.surest(diagnosis.kind == kind)
            gained = unfound & (best >= 0)
            hits = np.ones(gained.sum(), bool)
            kept.append(matches.take(best[gained])._replace(label=objects.label[gained], hit=hits))
        return mean_ap(Matches.join(kept), objects.counted)

    before = mean_ap(matches, objects.counted)
    return {name: mended(kind) - before for kind, name in enumerate(KINDS)}


def by_size(diagnosis: Diagnosis, eleven_points: bool = False) -> list[SizeResult]:
    """The mAP on the objects of each size that occurs. As in COCO, a hit has the size of its
    object and a false positive its own, and a class without an object of a size is left out."""
    matches, objects = diagnosis.matches, diagnosis.objects
    true = _size(diagnosis.truth.box_corners[objects.row])
    predicted = _size(diagnosis.detections.corners[matches.row])
    predicted[matches.hit] = true[diagnosis.target[matches.hit]]
    results = []
    for size in np.unique(true[objects.counted]):
        labels = objects.label[objects.counted & (true == size)]
        scored, kept = np.unique(labels), matches.take(predicted == size)
        mean = _mean_ap(kept, labels, scored, diagnosis, eleven_points)
        results.append(SizeResult(SIZES[size], len(labels), len(scored), mean))
    return results


def _size(corners: np.ndarray) -> np.ndarray:
    return np.digitize((corners[:, 2:] - corners[:, :2]).prod(axis=1), np.square(SIDES))


def _mean_ap(
    matches: Matches,
    labels: np.ndarray,
    scored: np.ndarray,
    diagnosis: Diagnosis,
    eleven_points: bool,
) -> float:
    """The mean over the `scored` classes. `labels` has the class of each object."""
    classes = len(diagnosis.truth.classes)
    by_class, boxes = rows_by_class(matches, classes), np.bincount(labels, minlength=classes)

    def ap(label: int) -> float:
        rows = by_class.of(label)
        seen = np.flatnonzero(matches.hit[rows][ranking(matches.score[rows])]) + 1
        precision = np.arange(1, len(seen) + 1) / seen
        return average_precision(precision, max(boxes[label], 1), eleven_points)

    return float(np.mean([ap(label) for label in scored])) if len(scored) else 0.0
