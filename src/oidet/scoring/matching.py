"""Which predictions are true positives.

A prediction's best box does not depend on the other predictions, since it never falls back to a
second one. So there is no loop over predictions: find every best box, then give each box to its
highest-scoring claimant.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oidet.annotations import DIFFICULT, GROUP, NOT_EXHAUSTIVE, Annotations, Detections
from oidet.boxes import has_area, paired_ioa, paired_iou
from oidet.ragged import best_of_each, run_starts, sorting
from oidet.scoring.protocols import Protocol
from oidet.threads import prefetched

CHUNK_ROWS = 200_000
CHUNK_CELLS = 4_000_000


class Matches(NamedTuple):
    """The predictions that count, ordered by image and then by row. Ignored ones are absent."""

    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    hit: np.ndarray
    row: np.ndarray
    """The row among the detections; copies made for ancestors share it."""

    @classmethod
    def join(cls, parts: Sequence["Matches"]) -> "Matches":
        none = [np.zeros(0, t) for t in (np.int32, np.int16, np.float64, bool, np.int32)]
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def take(self, rows: np.ndarray | slice) -> "Matches":
        return Matches(*(column[rows] for column in self))


def match(truth: Annotations, detections: Detections, protocol: Protocol) -> Matches:
    """Match `detections`, whose images and classes index those of `truth`."""
    order = sorting(detections.image)
    if protocol.per_image:
        kept = best_of_each(detections.image, detections.score, protocol.per_image)
        order = np.arange(len(kept))[order][kept[order]]
    pieces: list[Any] = list(chunks(detections.image[order], len(truth.classes)))
    if not isinstance(order, slice):
        pieces = [order[rows] for rows in pieces]
    work = partial(_match_chunk, truth, detections, protocol)
    return Matches.join(list(prefetched(work, pieces) if len(pieces) > 1 else map(work, pieces)))


def counted_boxes(
    truth: Annotations, images: np.ndarray, protocol: Protocol
) -> tuple[np.ndarray, np.ndarray]:
    """The image and class of each true box on `images` that recall is measured against."""
    owner, label, rows = protocol.true_boxes(truth, images)
    counted = protocol.counts(truth.box_flags[rows])
    return images[owner[counted]], label[counted]


def best_overlaps(
    cell: np.ndarray,
    corners: np.ndarray,
    box_cell: np.ndarray,
    box_corners: np.ndarray,
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """For each prediction, the first box of its own cell that it overlaps most, and by how much.

    A prediction that overlaps none gets box -1 and overlap 0. Pass k compares every prediction
    with the k-th box of its cell, so memory never grows with the number of pairs.
    """
    best, overlap = np.full(len(cell), -1), np.zeros(len(cell))
    if not len(cell) or not len(box_cell):
        return best, overlap
    by_cell = np.argsort(box_cell, kind="stable")
    starts = run_starts(box_cell[by_cell])
    sizes = np.diff(starts, append=len(by_cell))
    slots = np.zeros(max(cell.max(), box_cell.max()) + 1, np.min_scalar_type(len(starts)))
    slots[box_cell[by_cell[starts]]] = np.arange(1, len(starts) + 1)
    slot = slots.take(cell)
    active = np.flatnonzero(slot > 0)
    slot = slot.take(active).astype(np.intp) - 1
    # Crowded cells first, so that those with a k-th box are a prefix. Narrow keys sort by radix.
    spare = (sizes.max() - sizes).astype(np.min_scalar_type(sizes.max()))
    crowded = np.argsort(spare.take(slot), kind="stable")
    active, slot = active.take(crowded), slot.take(crowded)
    ours = corners.T.take(active, axis=1)
    theirs = np.ascontiguousarray(box_corners.take(by_cell, axis=0).T, dtype=np.float64)
    first = starts[slot]
    most, at = np.zeros(len(active)), np.zeros(len(active), int)
    for k, n in enumerate(len(active) - np.bincount(sizes[slot]).cumsum()[:-1]):
        value = measure(ours[:, :n], theirs.take(first[:n] + k, axis=1))
        at[np.flatnonzero(value > most[:n])] = k
        np.maximum(most[:n], value, out=most[:n])
    best[active] = np.where(most > 0, by_cell[first + at], -1)
    overlap[active] = most
    return best, overlap


def chunks(image: np.ndarray, classes: int) -> Iterator[slice]:
    """Runs of whole images, small enough for the cache and for an images × classes table."""
    bounds = np.append(run_starts(image), len(image))
    most_images = max(1, CHUNK_CELLS // max(1, classes))
    at = 0
    while at < len(bounds) - 1:
        by_rows = int(np.searchsorted(bounds, bounds[at] + CHUNK_ROWS))
        end = min(by_rows, at + most_images, len(bounds) - 1)
        yield slice(bounds[at], bounds[end])
        at = end


def _match_chunk(
    truth: Annotations, detections: Detections, protocol: Protocol, chunk: np.ndarray | slice
) -> Matches:
    classes = len(truth.classes)
    found = detections.take(chunk)
    starts = run_starts(found.image)
    images = found.image[starts]
    owner, box_label, box_rows = protocol.true_boxes(truth, images)
    box_cell = owner * classes + box_label
    flags = truth.box_flags[box_rows]
    verified = protocol.verified_by_labels(truth, images).ravel()
    verified[box_cell] = True

    cell = np.repeat(np.arange(len(images)) * classes, np.diff(starts, append=len(found.image)))
    if protocol.expand_predictions:
        copy_of, label = truth.classes.ancestors.expand(found.label)
        cell = cell.take(copy_of)
    else:
        label = found.label
    cell += label
    keep = np.flatnonzero(verified.take(cell))
    rows = copy_of.take(keep) if protocol.expand_predictions else keep
    label, cell, score = label.take(keep), cell.take(keep), found.score.take(rows)
    corners = np.stack([side.take(rows) for side in found.corners.T]).T
    counts = has_area(corners) if protocol.drop_empty_predictions else np.ones(len(rows), bool)
    hit = np.zeros(len(rows), bool)

    for is_group, measure in ((False, paired_iou), (True, paired_ioa)):
        boxes = np.flatnonzero((flags & GROUP > 0) == is_group)
        box_corners = truth.box_corners.take(box_rows[boxes], axis=0)
        best, overlap = best_overlaps(cell, corners, box_cell[boxes], box_corners, measure)
        claims = np.flatnonzero((overlap >= protocol.iou) & ~hit & counts)
        box = boxes[best[claims]]
        neutral = (flags[box] & DIFFICULT > 0) | (is_group and protocol.exhaustive)
        counts[claims[neutral | is_group]] = False
        claims, box = claims[~neutral], box[~neutral]
        winners = claims[_first_by_score(box, score[claims], len(flags))]
        hit[winners] = counts[winners] = True
    if protocol.lvis:
        counts &= hit | ~truth.labelled(images, NOT_EXHAUSTIVE).ravel().take(cell)
    row = rows + chunk.start if isinstance(chunk, slice) else chunk.take(rows)
    matches = Matches(found.image.take(rows), label, score, hit, row.astype(np.int32))
    return matches.take(np.flatnonzero(counts))


def _first_by_score(box: np.ndarray, score: np.ndarray, boxes: int) -> np.ndarray:
    """For each claimed box, the position of its highest score; the earliest among equals."""
    top = np.full(boxes, -np.inf)
    np.maximum.at(top, box, score)
    tied = np.flatnonzero(score == top[box])
    first = np.full(boxes, len(box))
    np.minimum.at(first, box[tied], tied)
    return first[first < len(box)]
