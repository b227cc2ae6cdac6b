"""Choosing the photos that show a model's mistakes best, and what to draw on each."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oidet.boxes import iou
from oidet.ragged import Ragged, offsets_of
from oidet.reports.findings import Findings
from oidet.scoring.diagnosis import KINDS, MISSED, POORLY_LOCATED, RIGHT, WRONG_CLASS

BOXES_DRAWN = 30
"""Of each style on one photo."""


class Mark(NamedTuple):
    style: str
    """`true`, `unfound` or `false`."""
    corners: np.ndarray
    text: str = ""
    hue: int | None = None
    """In degrees, in place of the style's colour."""


class Scene(NamedTuple):
    photo: int
    """The key of its photo, which for a scored split is the image's index."""
    title: str
    detail: str
    marks: list[Mark]
    kind: int | None = None


class Tally(NamedTuple):
    """One photo's objects and false positives: indices into the diagnosis."""

    image: int
    found: np.ndarray
    unfound: np.ndarray
    false: np.ndarray


class Scenes:
    def __init__(self, findings: Findings) -> None:
        self.findings, self.diagnosis = findings, findings.diagnosis
        self.truth, self.matches = findings.truth, findings.matches
        self.fates = self.diagnosis.fates(findings.confident)
        self.mistaken = self.diagnosis.mistaken(findings.confident)
        self.false = np.flatnonzero(findings.confident & ~self.matches.hit)
        self.counted = np.flatnonzero(self.diagnosis.objects.counted)
        self.false_of = self._by_class(self.false, self.matches.label)
        self.objects_of = self._by_class(self.counted, self.diagnosis.objects.label)

    def worst(self, label: int | None, count: int) -> list[Tally]:
        """The photos with the most objects not found and false positives, of one class or of all,
        at each class's best-F1 score. Among equals, surer false positives come first."""
        objects, matches = self.diagnosis.objects, self.matches
        if label is None:  # without the copies for ancestors, which would count a mistake again
            true, false = self.counted, self.false
            true = true[objects.label[true] == self.truth.box_class[objects.row[true]]]
            false = false[np.unique(matches.row[false], return_index=True)[1]]
        else:
            true, false = self.objects_of.of(label), self.false_of.of(label)
        found, unfound = true[self.fates[true] == RIGHT], true[self.fates[true] != RIGHT]
        wrong = np.concatenate([matches.image[false], objects.image[unfound]])
        images, place, errors = np.unique(wrong, return_inverse=True, return_counts=True)
        sureness = np.bincount(place[: len(false)], matches.score[false], len(images))
        return [
            Tally(
                image,
                found[objects.image[found] == image],
                unfound[objects.image[unfound] == image],
                false[matches.image[false] == image],
            )
            for image in images[np.lexsort((-sureness, -errors))[:count]].tolist()
        ]

    def of_tally(self, tally: Tally, *, named: bool = False) -> Scene:
        """With `named`, each false positive says its class."""
        image, found, unfound, false = tally
        false = false[np.argsort(-self.matches.score[false], kind="stable")]
        marks = [self._true("true", i) for i in found[:BOXES_DRAWN]]
        marks += [self._true("unfound", i) for i in unfound[:BOXES_DRAWN]]
        marks += [self._false(i, named) for i in false[:BOXES_DRAWN]]
        objects, wrong = len(found) + len(unfound), len(false)
        counts = [f"Found {len(found):,} of {objects:,}"] * bool(objects)
        counts += [f"{wrong:,} false positive{'s' * (wrong > 1)}"] * bool(wrong)
        details = [
            _causes("Not found", map(self._why_unfound, unfound)),
            _causes("False", map(self._why_false, false)),
            self.truth.image_id(image),
        ]
        return Scene(image, " · ".join(counts), " ".join(filter(None, details)), marks)

    def surest(self, each: int) -> list[Scene]:
        """The surest false positives of each kind, and the largest objects that were missed."""
        diagnosis, scenes = self.diagnosis, list[Scene]()
        for kind in range(MISSED):
            rows = np.flatnonzero(diagnosis.kind == kind)
            rows = rows[_first_on_images(self.matches.image[rows], self.matches.score[rows], each)]
            scenes += map(self._false_positive, rows)
        missed = np.flatnonzero(diagnosis.fates() == MISSED)
        corners = self.truth.box_corners[diagnosis.objects.row[missed]]
        areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
        for i in missed[_first_on_images(diagnosis.objects.image[missed], areas, each)]:
            image, name = int(diagnosis.objects.image[i]), self._name(diagnosis.objects.label[i])
            marks = [self._true("unfound", i)]
            scenes.append(
                Scene(image, f"Missed: {name}", self.truth.image_id(image), marks, MISSED)
            )
        return scenes

    def _false_positive(self, match: int) -> Scene:
        truth, kind = self.truth, int(self.diagnosis.kind[match])
        image, label = int(self.matches.image[match]), self.matches.label[match]
        false, rows = self._false(match, False), truth.box_rows(image)
        boxes, labels = truth.box_corners[rows], truth.box_class[rows]
        overlap, own = iou(false.corners, boxes)[0], truth.classes.descendants.of(label)
        threshold = self.findings.protocol.iou
        shown = [i for i in np.argsort(-overlap) if labels[i] in own or overlap[i] >= threshold]
        near = [
            f"IoU {overlap[i]:.2f} with {self._name(labels[i])}" for i in shown[:1] if overlap[i]
        ]
        marks = [*(Mark("true", boxes[i]) for i in shown[:BOXES_DRAWN]), false._replace(text="")]
        title = f"{KINDS[kind].capitalize()}: {self._name(label)} at {false.text}"
        return Scene(image, title, " · ".join([*near, truth.image_id(image)]), marks, kind)

    def _why_unfound(self, index: int) -> str:
        if self.fates[index] == WRONG_CLASS:
            return f"taken for {self._predicted(self.mistaken[index])}"
        return "poorly located" if self.fates[index] == POORLY_LOCATED else "missed"

    def _why_false(self, match: int) -> str:
        if (kind := self.diagnosis.kind[match]) == WRONG_CLASS:
            return f"on {self._name(self.diagnosis.objects.label[self.diagnosis.target[match]])}"
        return "poorly located" if kind == POORLY_LOCATED else KINDS[kind]

    def _true(self, style: str, index: int) -> Mark:
        return Mark(style, self.truth.box_corners[self.diagnosis.objects.row[index]])

    def _false(self, match: int, named: bool) -> Mark:
        text = f"{self._predicted(match)} " * named + f"{self.matches.score[match]:.2f}"
        return Mark("false", self.findings.detections.corners[self.matches.row[match]], text)

    def _predicted(self, match: int) -> str:
        return self._name(self.findings.detections.label[self.matches.row[match]])

    def _name(self, label: int) -> str:
        return self.truth.classes.names[label]

    def _by_class(self, rows: np.ndarray, labels: np.ndarray) -> Ragged:
        offsets = offsets_of(labels[rows], len(self.truth.classes))
        return Ragged(offsets, rows[np.argsort(labels[rows], kind="stable")])


def _causes(heading: str, causes: Iterable[str]) -> str:
    counted = [f"{count:,} {cause}" for cause, count in Counter(causes).most_common()]
    return f"{heading}: {', '.join(counted[:3])}{', …' if len(counted) > 3 else '.'}" * bool(
        counted
    )


def _first_on_images(images: np.ndarray, merit: np.ndarray, count: int) -> np.ndarray:
    """The positions of the highest `merit`, with no image twice."""
    order = np.argsort(-merit, kind="stable")
    return order[np.sort(np.unique(images[order], return_index=True)[1])[:count]]
