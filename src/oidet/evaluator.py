"""Scoring from files, DataFrames or arrays. Nothing here imports torch."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.formats import class_files, openimages
from oidet.formats.class_files import HierarchySource
from oidet.formats.predictions import detections_in, read_prediction_table
from oidet.formats.table import Source
from oidet.scoring.matching import match
from oidet.scoring.protocols import Protocol, choose_protocol
from oidet.scoring.result import Result, summarise

log = logging.getLogger(__name__)


def score(
    boxes: Source,
    predictions: Source,
    *,
    labels: "Source | None" = None,
    hierarchy: HierarchySource | None = None,
    classes: "Source | None" = None,
    protocol: str = "official",
    iou: float = 0.5,
    expand_predictions: bool | None = None,
) -> Result:
    """Score predictions against true boxes.

    Each table is a path, a DataFrame, or a mapping from Google's column names to arrays.
    `expand_predictions` overrides whether the protocol copies predictions to their ancestors.
    Raises `InputError` for what cannot be scored rightly; warnings go to the `oidet` logger.
    """
    rules = choose_protocol(protocol, iou, expand_predictions)
    inputs = read_inputs(boxes, predictions, labels, hierarchy, classes, rules)
    return summarise(inputs.truth, match(inputs.truth, inputs.detections, rules), rules)


def read_truth(
    boxes: Source,
    *,
    labels: "Source | None" = None,
    hierarchy: HierarchySource | None = None,
    classes: "Source | None" = None,
) -> Annotations:
    """A split's annotations, for `OpenImagesMAP`. Its `classes.ids` give the class order."""
    tree = None if hierarchy is None else class_files.read_tree(hierarchy)
    known = None if classes is None else class_files.read_classes(classes)
    box_table = openimages.read_box_table(boxes)
    label_table = None if labels is None else openimages.read_label_table(labels)
    if known is None:
        known = openimages.classes_seen([t for t in (box_table, label_table) if t], tree)
    elif tree is not None:
        known = class_files.with_hierarchy(known, tree)
    return openimages.with_labels(known, *openimages.box_rows(box_table, known), label_table)


@dataclass(frozen=True)
class Inputs:
    truth: Annotations
    detections: Detections


def read_inputs(
    boxes: Source,
    predictions: Source,
    labels: "Source | None",
    hierarchy: HierarchySource | None,
    classes: "Source | None",
    protocol: Protocol,
) -> Inputs:
    with ThreadPoolExecutor(1) as pool:
        table = pool.submit(read_prediction_table, predictions)
        truth = read_truth(boxes, labels=labels, hierarchy=hierarchy, classes=classes)
    detections = detections_in(table.result(), truth, all_classes_known=classes is not None)
    warn_without_labels(truth, protocol)
    if hierarchy is None and not protocol.exhaustive and truth.classes.ids[0].startswith("/m/"):
        log.warning("Scoring Open Images without --hierarchy, so no box counts for its ancestors.")
    unasked = protocol == choose_protocol("official", protocol.iou)
    if unasked and _lack_ancestors(truth, detections):
        log.warning(
            "These predictions lack their ancestor classes (Animal beside Dog), and `official` "
            "does not add them, so parent classes will score low. --expand-predictions adds them."
        )
    return Inputs(truth, detections)


def warn_without_labels(truth: Annotations, protocol: Protocol) -> None:
    if protocol.labels != "unused" and not len(truth.label_class):
        log.warning(
            "Scoring without image-level labels (--labels), which `%s` uses. False positives of "
            "classes verified as absent go unseen, so mAP comes out several points too high.",
            protocol.name,
        )


def _lack_ancestors(truth: Annotations, detections: Detections) -> bool:
    """Whether most ancestors of what is predicted on an image are never predicted there."""
    first = np.zeros(len(truth), bool)
    first[detections.image[:5000]] = True
    sample = detections.take(np.flatnonzero(first.take(detections.image)))
    rows, above = truth.classes.ancestors.expand(sample.label)
    cell = sample.image.astype(np.int64) * len(truth.classes)
    wanted = (cell[rows] + above)[above != sample.label[rows]]
    return bool(len(wanted) and np.isin(wanted, cell + sample.label).mean() < 0.5)
