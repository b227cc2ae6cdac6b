"""Checking what `OpenImagesMAP.update` is given, and the records that it keeps of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from oidet.annotations import (
    ABSENT,
    DIFFICULT,
    GROUP,
    NOT_EXHAUSTIVE,
    PRESENT,
    Annotations,
    Boxes,
    Detections,
    Labels,
)
from oidet.boxes import to_corners
from oidet.classes import Classes
from oidet.errors import InputError

Entry = Mapping[str, Any]
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")

MATCH = np.dtype([("image", "i4"), ("label", "i2"), ("score", "f8"), ("hit", "?")])
"""A prediction that is matched already."""
ROW = np.dtype(
    [("image", "i4"), ("label", "i2"), ("kind", "u1"), ("value", "f8"), ("corners", "f8", 4)]
)
"""A prediction with its score, a true box with its area, or an image-level label. The `kind` of a
true box is its flags."""
FOUND, LABEL = 255, 254
VISIT = -1
"""The label of the record that opens an image's records."""
_LABEL_KEYS = {
    "positive_labels": PRESENT,
    "negative_labels": ABSENT,
    "not_exhaustive_labels": NOT_EXHAUSTIVE,
}


def detections_of(entry: Entry, classes: int, box_format: str) -> Detections:
    """One image's predictions, as those of image 0."""
    corners, labels = _boxes(entry, classes, box_format)
    scores = _column(entry, "scores", len(labels))
    if not np.isfinite(scores).all():
        raise InputError("a score is not finite")
    return Detections(np.zeros(len(labels), np.int32), labels, scores, corners)


def prediction_rows(found: Detections) -> np.ndarray:
    return _rows(found.label, FOUND, found.score, found.corners, found.image)


def target_rows(entry: Entry, classes: int, box_format: str) -> np.ndarray:
    corners, labels = _boxes(entry, classes, box_format)
    flags = sum(
        bit * (_column(entry, key, len(labels)) > 0)
        for key, bit in (("iscrowd", GROUP), ("difficult", DIFFICULT))
        if key in entry
    )
    area = _column(entry, "area", len(labels)) if "area" in entry else np.zeros(len(labels))
    rows = [_rows(labels, flags, np.where(area > 0, area, np.nan), corners)]
    for key, value in _LABEL_KEYS.items():
        if key in entry:
            rows.append(_rows(_labels(entry, key, classes), LABEL, value))
    return np.concatenate(rows)


def detections_in(rows: np.ndarray) -> Detections:
    found = rows[rows["kind"] == FOUND]
    return Detections(*(found[name].copy() for name in ("image", "label", "value", "corners")))


def truth_in(rows: np.ndarray, images: int, classes: Classes | None) -> Annotations:
    """The targets among `rows`, in their own unit. Without `classes`, labels are the names."""
    if classes is None:
        names = tuple(map(str, range(rows["label"].max(initial=0) + 1)))
        classes = Classes(names, names)
    boxes, labels = rows[rows["kind"] < LABEL], rows[rows["kind"] == LABEL]
    return Annotations.from_rows(
        classes,
        np.array([b"%010d" % image for image in range(images)], "S10"),
        Boxes(boxes["image"], boxes["label"], boxes["corners"].copy(), boxes["kind"]),
        Labels(labels["image"], labels["label"], labels["value"]),
        sizes=np.ones((images, 2)),
        box_areas=boxes["value"],
    )


def _rows(label: np.ndarray, kind: Any, value: Any, corners: Any = 0, image: Any = 0) -> np.ndarray:
    rows = np.zeros(len(label), ROW)
    for name, column in zip(ROW.names or (), (image, label, kind, value, corners), strict=True):
        rows[name] = column
    return rows


def _array(entry: Entry, key: str) -> np.ndarray:
    if not isinstance(entry, Mapping) or key not in entry:
        raise InputError(f"it must be a dict with `{key}`")
    try:
        if isinstance(values := entry[key], torch.Tensor):
            values = values.detach().cpu().double().numpy()
        return np.array(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"`{key}` must hold numbers") from None


def _column(entry: Entry, key: str, boxes: int) -> np.ndarray:
    if (values := _array(entry, key)).shape != (boxes,):
        raise InputError(f"N boxes need N {key}, but {boxes} have {key} of shape {values.shape}")
    return values


def _labels(entry: Entry, key: str, classes: int) -> np.ndarray:
    labels = _array(entry, key).ravel()
    if not ((labels >= 0) & (labels < classes) & (labels % 1 == 0)).all():
        raise InputError(f"{key} must be whole numbers from 0 to {classes - 1}")
    return labels.astype(np.int16)


def _boxes(entry: Entry, classes: int, box_format: str) -> tuple[np.ndarray, np.ndarray]:
    boxes = _array(entry, "boxes")
    if boxes.size and boxes.shape[1:] != (4,):
        raise InputError(f"boxes must be (N, 4), not {boxes.shape}")
    if not np.isfinite(boxes := boxes.reshape(-1, 4)).all():
        raise InputError("a box is not finite")
    if box_format == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    corners = to_corners(boxes) if box_format == "cxcywh" else boxes
    if (corners[:, :2] > corners[:, 2:]).any():
        raise InputError(f"a box is inside out; is its order that of box_format={box_format!r}")
    _column(entry, "labels", len(boxes))
    return corners, _labels(entry, "labels", classes)
