"""Weighted boxes fusion (Solovyev, Wang and Gabruseva, 2021).

Each box joins the cluster whose fused box it overlaps most, and so moves that box. Boxes therefore
take turns, but each turn serves every image and class at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oidet.annotations import Detections
from oidet.boxes import paired_iou
from oidet.errors import InputError, require_choice, require_number
from oidet.ragged import Ragged, offsets_of, run_starts, stable_order
from oidet.threads import prefetched

CONF_TYPES = ("avg", "max", "box_and_model_avg", "absent_model_aware_avg")
ROWS = 1 << 16
"""About as many boxes are fused at a time, which keeps the working arrays small."""


@dataclass(frozen=True)
class Fusion:
    """The settings, under the names that the authors' code gives them."""

    weights: tuple[float, ...]
    """One for each model."""
    iou_thr: float = 0.55
    skip_box_thr: float = 0.0
    conf_type: str = "avg"
    allows_overflow: bool = False

    def __post_init__(self) -> None:
        if not all(0 < weight < math.inf for weight in self.weights):
            raise InputError("Each of --weights must be a number above 0.")
        require_number("--iou-thr", self.iou_thr, 0, 1)
        require_number("--skip-box-thr", self.skip_box_thr, 0)
        require_choice("--conf-type", self.conf_type, CONF_TYPES)
        if self.allows_overflow and self.conf_type != "avg":
            raise InputError("--allows-overflow has an effect only with --conf-type avg.")


def fuse(models: Sequence[Detections], rules: Fusion) -> Detections:
    """The fused boxes by image, and then by falling score. Each model's boxes must all have an
    area. The order of their rows makes no difference."""
    images = 1 + max(found.image.max(initial=0) for found in models)
    by_image = [Ragged(offsets_of(x.image, images), stable_order(x.image)) for x in models]

    def fuse_images(some: np.ndarray) -> Detections:
        parts = [x.take(rows.expand(some)[1]) for x, rows in zip(models, by_image, strict=True)]
        model = np.repeat(np.arange(len(parts)), [len(part.score) for part in parts])
        return _fused(Detections.join(parts), model, rules)

    runs = np.array_split(np.arange(images), 1 + sum(len(x.score) for x in models) // ROWS)
    return Detections.join(list(prefetched(fuse_images, runs)))


def _fused(found: Detections, model: np.ndarray, rules: Fusion) -> Detections:
    """`model` indexes the weights for each of `found`."""
    if not len(model):
        return found
    weights = np.array(rules.weights, float)
    confidence = found.score * weights[model]
    cell = found.image.astype(np.int64) << 32 | found.label
    order = _visiting_order(cell, confidence, model, found.corners)
    found, model, confidence = found.take(order), model[order], confidence[order]
    founder, corners = _clusters(cell[order], found.corners.T.copy(), confidence, rules.iou_thr)

    founders, cluster = np.unique(founder, return_inverse=True)
    boxes, total = np.bincount(cluster), np.bincount(cluster, confidence)
    box_weight = np.bincount(cluster, weights[model])
    present = np.zeros((len(founders), len(weights)), bool)
    present[cluster, model] = True
    model_weight, whole = (present * weights).sum(axis=1), weights.sum()
    if rules.conf_type == "max":
        score = confidence[founders] / weights.max()
    elif rules.conf_type == "box_and_model_avg":
        score = total / box_weight * model_weight / whole
    elif rules.conf_type == "absent_model_aware_avg":
        score = total / (box_weight + whole - model_weight)
    else:
        score = total / whole
        if not rules.allows_overflow:
            score *= np.minimum(boxes, len(weights)) / boxes
    fused = Detections(found.image[founders], found.label[founders], score, corners.T[founders])
    return fused.take(np.lexsort((-score, fused.image)))


def _visiting_order(
    cell: np.ndarray, confidence: np.ndarray, model: np.ndarray, corners: np.ndarray
) -> np.ndarray:
    """By cell and falling confidence. Equals go by the later model and then by their corners, which
    would be slow to sort all rows by."""
    order = np.lexsort((-confidence, cell))
    same = (np.diff(cell[order]) == 0) & (np.diff(confidence[order]) == 0)
    places = np.append(same, False) | np.append(False, same)
    tied = order[places]
    order[places] = tied[
        np.lexsort((*corners[tied].T, -model[tied], -confidence[tied], cell[tied]))
    ]
    return order


def _clusters(
    cell: np.ndarray, corners: np.ndarray, confidence: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the first box of its cluster; and (4, N) corners, in which such a first box has
    become the fused one."""
    starts = run_starts(cell)
    sizes = np.diff(starts, append=len(cell))
    founder = np.arange(len(cell))
    total = confidence.copy()
    # A cell's clusters are listed from its start on, in the place of its boxes.
    listed, clusters = founder.copy(), np.ones(len(starts), int)
    playing = np.arange(len(starts))
    for turn in range(1, sizes.max()):
        playing = playing[sizes[playing] > turn]
        box, count = starts[playing] + turn, clusters[playing]
        first = count.cumsum() - count
        rival = listed[np.arange(count.sum()) + np.repeat(starts[playing] - first, count)]
        overlap = paired_iou(np.repeat(corners[:, box], count, axis=1), corners[:, rival])
        most = np.maximum.reduceat(overlap, first)
        leaders = np.flatnonzero(overlap == np.repeat(most, count))
        joins = most > threshold

        alone = playing[~joins]
        listed[starts[alone] + clusters[alone]] = box[~joins]
        clusters[alone] += 1
        box, host = box[joins], rival[leaders[leaders.searchsorted(first[joins])]]
        founder[box] = host
        total[host] += confidence[box]
        # Where every score is 0, the first box stands for its cluster.
        share = confidence[box] / np.maximum(total[host], np.finfo(float).tiny)
        corners[:, host] += share * (corners[:, box] - corners[:, host])
    return founder, corners
