"""One self-contained HTML page about a set of predictions."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from oidet.atomic import write_text
from oidet.boxes import iou
from oidet.reports.console import percent
from oidet.reports.findings import Findings
from oidet.scoring.matching import Matches
from oidet.scoring.mistakes import KINDS, classify

MISTAKES_OF_EACH_KIND = 4
TRUE_BOXES_DRAWN = 30
THUMBNAIL = 480


def write_report(path: Path, findings: Findings, metrics: dict[str, Any], title: str) -> None:
    false = findings.matches.take(np.flatnonzero(~findings.matches.hit))
    kind = classify(findings.truth, findings.detections, false, findings.protocol)
    index = {class_id: i for i, class_id in enumerate(findings.truth.classes.ids)}
    thresholds = np.full(len(index), np.inf)
    for entry in findings.result.classes:
        if entry.best_threshold is not None:
            thresholds[index[entry.id]] = entry.best_threshold
    cell = false.label.astype(int) * len(KINDS) + kind
    everything, confident = (
        np.bincount(cells, minlength=len(index) * len(KINDS)).reshape(-1, len(KINDS))
        for cells in (cell, cell[false.score >= thresholds[false.label]])
    )
    bands = findings.frequencies.bands([entry["id"] for entry in metrics["classes"]])
    band_of = {int(place): band for band, places in bands.items() for place in places}
    decades = math.ceil(math.log10(max([10, *(c["training_boxes"] for c in metrics["classes"])])))
    classes = [
        entry
        | {
            "band": band_of.get(place, "common"),
            "false": everything[index[entry["id"]]].tolist(),
            "x": math.log10(max(entry["training_boxes"], 1)) / decades,
            "curve": _curve(entry["precision_envelope"]),
        }
        for place, entry in enumerate(metrics["classes"])
    ]
    environment = Environment(
        loader=PackageLoader("oidet.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "count": "{:,}".format}
    page = environment.get_template("report.html").render(
        title=title,
        metrics=metrics,
        results=findings.results,
        classes=sorted(classes, key=lambda entry: -entry["training_boxes"]),
        decades=decades,
        kinds=KINDS,
        splits={
            "At or above each class's best-F1 score": confident.sum(axis=0).tolist(),
            "At any score": everything.sum(axis=0).tolist(),
        },
        mistakes=[_mistake(findings, false, row, kind[row]) for row in _worst(false, kind)],
    )
    write_text(path, page)


def _curve(precision: list[float]) -> str:
    """Points of an SVG polyline in a 100 × 100 box, without those inside flat stretches."""
    y = [round(100 - 100 * value) for value in precision]
    return " ".join(
        f"{x},{y[x]}" for x in range(101) if x in (0, 100) or len({*y[x - 1 : x + 2]}) > 1
    )


def _worst(false: Matches, kind: np.ndarray) -> list[int]:
    """The surest of each kind, one for each image."""
    chosen: list[int] = []
    for number in range(len(KINDS)):
        rows = np.flatnonzero(kind == number)
        rows = rows[np.argsort(-false.score[rows], kind="stable")[:1000]]
        first = np.sort(np.unique(false.image[rows], return_index=True)[1])
        chosen += rows[first[:MISTAKES_OF_EACH_KIND]].tolist()
    return chosen


def _mistake(findings: Findings, false: Matches, row: int, kind: int) -> dict[str, Any]:
    truth, image, label = findings.truth, false.image[row], false.label[row]
    corners, rows = findings.detections.corners[false.row[row]], truth.box_rows(image)
    boxes, labels = truth.box_corners[rows], truth.box_class[rows]
    overlap = iou(corners, boxes)[0]
    own = np.isin(labels, truth.classes.descendants.of(label))
    shown = [i for i in np.argsort(-overlap) if own[i] or overlap[i] >= findings.protocol.iou]
    photo, size = None, (4, 3)
    if (pixels := findings.photo(image)) is not None:
        picture, encoded = Image.fromarray(pixels), io.BytesIO()
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.save(encoded, "JPEG", quality=80)
        photo, size = base64.b64encode(encoded.getvalue()).decode(), picture.size

    def rectangle(box: np.ndarray) -> list[float]:
        return (np.r_[box[:2], box[2:] - box[:2]] * np.tile(size, 2)).round(3).tolist()

    return {
        "kind": int(kind),
        "image": truth.image_id(image),
        "name": truth.classes.names[label],
        "score": float(false.score[row]),
        "photo": photo,
        "size": size,
        "box": rectangle(corners),
        "truth": [rectangle(boxes[i]) for i in shown[:TRUE_BOXES_DRAWN]],
        "nearest": [(truth.classes.names[labels[i]], overlap[i]) for i in shown[:1] if overlap[i]],
    }
