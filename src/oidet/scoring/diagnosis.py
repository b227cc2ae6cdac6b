"""What kind of mistake each false positive is, what became of each true object, and what each kind
of mistake costs in mAP.

The costs follow TIDE (Bolya, Foley, Hays and Hoffman, 2020): mend the mistakes of one kind, leave
all others as they are, and score again. So the costs do not add up to what the mAP lacks of 100.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oidet.annotations import GROUP, Annotations, Detections
from oidet.boxes import paired_ioa, paired_iou
from oidet.scoring.matching import Matches, best_overlaps, chunks
from oidet.scoring.protocols import Protocol
from oidet.scoring.result import average_precision, ranking, rows_by_class
from oidet.threads import prefetched

KINDS = ("duplicate", "poor localisation", "wrong class", "background", "missed")
DUPLICATE, POORLY_LOCATED, WRONG_CLASS, BACKGROUND, MISSED, RIGHT = range(6)
"""Indices into `KINDS`, and then what is no mistake."""
NEAR = 0.1
SIDES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""The limits between sizes. A box's size is the square root of its share of the photo's area,
which unlike a count of pixels stays the same when the photo is scaled for the network."""
SIZES = ("under 1/16", "1/16 to 1/8", "1/8 to 1/4", "1/4 to 1/2", "1/2 or more")


class TrueObjects(NamedTuple):
    """The true boxes, ordered by image. Under a hierarchy each is followed by a copy for every
    ancestor of its class."""

    image: np.ndarray
    label: np.ndarray
    row: np.ndarray
    """The row among the annotations; copies share it."""
    counted: np.ndarray
    """Whether recall is measured against it."""


@dataclass(frozen=True)
class Diagnosis:
    truth: Annotations
    detections: Detections
    matches: Matches
    objects: TrueObjects
    kind: np.ndarray
    """For each match, `RIGHT` or else the first of these that holds:

    - `DUPLICATE`: it reaches the IoU threshold with a box of its class;
    - `WRONG_CLASS`: it does so with a box of another class;
    - `POORLY_LOCATED`: it has an IoU of 0.1 or more with a box of its class;
    - `BACKGROUND`.
    """
    target: np.ndarray
    """For each match, the index in `objects` of that box, or -1 for the background."""

    def surest(self, chosen: np.ndarray) -> np.ndarray:
        """For each object, the best-scoring of the `chosen` matches on it, or -1."""
        return _surest(self.target, self.matches.score, chosen, len(self.objects.row))

    def mistaken(self, kept: np.ndarray | bool = True) -> np.ndarray:
        """For each object, the surest match that gives its box a wrong class, or -1."""
        original = np.searchsorted(self.objects.row, self.objects.row)
        return self.surest((self.kind == WRONG_CLASS) & kept)[original]

    def fates(self, kept: np.ndarray | bool = True) -> np.ndarray:
        """What the `kept` matches make of each object: `RIGHT`, or else `WRONG_CLASS`, or else
        `POORLY_LOCATED`, or else `MISSED`. It is -1 for an object that does not count."""
        found, near = (self.surest((self.kind == k) & kept) >= 0 for k in (RIGHT, POORLY_LOCATED))
        conditions = [~self.objects.counted, found, self.mistaken(kept) >= 0, near]
        return np.select(conditions, [-1, RIGHT, WRONG_CLASS, POORLY_LOCATED], MISSED)

    def confusions(self) -> list[tuple[int, int, int, int]]:
        """The true class, another class, the number of objects whose surest prediction names that
        other class, and the number of all objects of the true class. The largest comes first."""
        objects = self.objects
        scores = np.append(self.matches.score, -np.inf)  # the last is for -1, which is no match
        own = objects.counted & (objects.label == self.truth.box_class[objects.row])
        wrong, right = self.mistaken(), self.surest(self.kind == RIGHT)
        lost = own & (scores[wrong] > scores[right])
        named = self.detections.label[self.matches.row[wrong[lost]]]
        pairs = Counter(zip(objects.label[lost].tolist(), named.tolist(), strict=True))
        totals = np.bincount(objects.label[own])
        rows = [(true, other, count, int(totals[true])) for (true, other), count in pairs.items()]
        return sorted(rows, key=lambda row: (-row[2], row[3], row))


def diagnose(
    truth: Annotations,
    detections: Detections,
    matches: Matches,
    protocol: Protocol,
    images: np.ndarray,
) -> Diagnosis:
    """`matches` are those of `detections` under `protocol`, and `images` ascend."""
    owner, label, row = protocol.true_boxes(truth, images)
    objects = TrueObjects(images[owner], label, row, protocol.counts(truth.box_flags[row]))
    classes = len(truth.classes)

    def diagnose_chunk(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        part = matches.take(rows)
        present, place = np.unique(part.image, return_inverse=True)
        span = np.arange(*np.searchsorted(objects.image, [present[0], present[-1] + 1]))
        span = span[np.isin(objects.image[span], present)]
        box_place = np.searchsorted(present, objects.image[span])
        corners, boxes = detections.corners[part.row], truth.box_corners[row[span]]

        def best(
            chosen: np.ndarray, among: np.ndarray, by_class: bool, measure: Callable = paired_iou
        ) -> tuple[np.ndarray, np.ndarray]:
            """The object that each chosen match overlaps most, and by how much."""
            cell, box_cell = place[chosen], box_place[among]
            if by_class:
                cell = cell * classes + part.label[chosen]
                box_cell = box_cell * classes + label[span[among]]
            box, overlap = best_overlaps(cell, corners[chosen], box_cell, boxes[among], measure)
            return np.append(span[among], -1)[box], overlap

        kind, target = np.full(len(place), RIGHT, np.int8), np.full(len(place), -1, np.int32)
        false = ~part.hit
        group = truth.box_flags[row[span]] & GROUP > 0
        own, near = best(false, np.ones(len(span), bool), True)
        other, overlap = best(false, label[span] == truth.box_class[row[span]], False)
        holds = [near >= protocol.iou, overlap >= protocol.iou, near >= min(NEAR, protocol.iou)]
        kind[false] = np.select(holds, [DUPLICATE, WRONG_CLASS, POORLY_LOCATED], BACKGROUND)
        target[false] = np.select(holds, [own, other, own], -1)

        # As in matching, a single box goes to its surest claimant, and other hits are on groups.
        single, overlap = best(part.hit, ~group, True)
        target[part.hit] = np.where(overlap >= protocol.iou, single, -1)
        winners = _surest(target, part.score, part.hit, len(row))
        on_group = part.hit.copy()
        on_group[winners[winners >= 0]] = False
        target[on_group] = best(on_group, group, True, paired_ioa)[0]
        return kind, target

    parts = prefetched(diagnose_chunk, chunks(matches.image, classes))
    none = (np.zeros(0, np.int8), np.zeros(0, np.int32))
    kind, target = map(np.concatenate, zip(none, *parts, strict=True))
    return Diagnosis(truth, detections, matches, objects, kind, target)


def _surest(target: np.ndarray, score: np.ndarray, chosen: np.ndarray, objects: int) -> np.ndarray:
    rows = np.flatnonzero(chosen & (target >= 0))
    rows = rows[np.argsort(-score[rows], kind="stable")]
    targets, first = np.unique(target[rows], return_index=True)
    surest = np.full(objects, -1)
    surest[targets] = rows[first]
    return surest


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
    scored = np.unique(objects.label[objects.counted])
    unfound = objects.counted & (fates != RIGHT)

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
        scored = np.unique(labels)
        mean = _mean_ap(matches.take(predicted == size), labels, scored, diagnosis, eleven_points)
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
    by_class = rows_by_class(matches.label, classes)
    boxes = np.bincount(labels, minlength=classes)

    def ap(label: int) -> float:
        rows = by_class.of(label)
        seen = np.flatnonzero(matches.hit[rows][ranking(matches.score[rows])]) + 1
        precision = np.arange(1, len(seen) + 1) / seen
        return average_precision(precision, max(boxes[label], 1), eleven_points)

    return float(np.mean([ap(label) for label in scored])) if len(scored) else 0.0
