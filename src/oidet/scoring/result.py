"""From matches to precision, recall and AP."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from oidet.annotations import Annotations
from oidet.ragged import Ragged, offsets_of, stable_order
from oidet.scoring.matching import Matches, counted_boxes
from oidet.scoring.protocols import Protocol
from oidet.threads import THREADS

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
CURVE_RECALLS = np.arange(101) / 100


@dataclass(frozen=True, eq=False)
class ClassResult:
    """One class's figures. `ap` is its average precision, and `boxes` counts its true boxes."""

    id: str
    name: str
    ap: float
    boxes: int
    recall: float
    """Of all predictions, however low their score."""
    best_threshold: float | None
    """Keeping scores at or above this gives the best F1. None without a true positive."""
    best_f1: float
    best_precision: float
    best_recall: float
    curve_recall: np.ndarray = field(repr=False)
    """Recall at each true positive, in order of falling score."""
    curve_precision: np.ndarray = field(repr=False)
    """Precision there, before the envelope is taken."""
    ap_fixed: float | None = None
    """Under the `lvis` protocol, its AP-fixed."""
    frequency: str | None = None
    """Under the `lvis` protocol, `r`, `c` or `f` as its file says."""

    def envelope(self) -> np.ndarray:
        """The best precision at or beyond each recall of 0, 0.01, ... 1."""
        padded = np.append(upper_envelope(self.curve_precision), 0)
        return padded[np.searchsorted(self.curve_recall, CURVE_RECALLS)]

    def figures(self) -> dict[str, Any]:
        figures = {key: value for key, value in vars(self).items() if not key.startswith("curve")}
        if self.ap_fixed is None:
            del figures["ap_fixed"], figures["frequency"]
        return figures


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of scoring: the mAP, the rules that it was scored by, and each class's
    figures."""

    protocol: str
    iou: float
    expand_predictions: bool
    images: int
    mAP: float
    """The mean over `classes`, as a fraction; 0 if there is none."""
    classes: tuple[ClassResult, ...] = field(repr=False)
    """Those that have a true box."""
    coco: dict[str, float | None] | None = field(default=None, repr=False)
    """Under the `coco` protocol, its twelve figures. One is None if no box has that size."""
    lvis: dict[str, float | None] | None = field(default=None, repr=False)
    """Under the `lvis` protocol: AP, AP50, AP75, APs, APm, APl, APr, APc and APf. One is None if
    no box has that size, or no class of that frequency has a box."""
    lvis_fixed: dict[str, float | None] | None = field(default=None, repr=False)
    """The same nine under AP-fixed, which limits each class's predictions and not each image's."""

    def to_dict(self) -> dict[str, Any]:
        """The content of `metrics.json` and of `oidet score --json`."""
        classes = [
            entry.figures() | {"precision_envelope": entry.envelope().round(4).tolist()}
            for entry in self.classes
        ]
        figures = {key: value for key, value in vars(self).items() if value is not None}
        del figures["classes"]
        return {"format": FORMAT, **figures, "classes": classes}

    def to_frame(self) -> "pd.DataFrame":
        """A pandas DataFrame with one row for each class."""
        import pandas as pd

        return pd.DataFrame([{"protocol": self.protocol, **c.figures()} for c in self.classes])


def summarise(
    truth: Annotations, matches: Matches, protocol: Protocol, images: np.ndarray | None = None
) -> Result:
    """Score `matches` against the true boxes on `images`, by default all."""
    images = np.arange(len(truth)) if images is None else images
    classes = truth.classes
    by_class = rows_by_class(matches.label, len(classes))
    boxes = np.bincount(counted_boxes(truth, images, protocol)[1], minlength=len(classes))

    def score_class(label: int) -> ClassResult:
        rows = by_class.of(label)
        return class_result(
            classes.ids[label],
            classes.names[label],
            matches.score[rows],
            matches.hit[rows],
            int(boxes[label]),
            protocol.eleven_points,
        )

    with ThreadPoolExecutor(THREADS) as pool:
        results = tuple(pool.map(score_class, np.flatnonzero(boxes).tolist()))
    return Result(
        protocol.name,
        protocol.iou,
        protocol.expand_predictions,
        int(protocol.scores_images(truth, images).sum()),
        float(np.mean([entry.ap for entry in results])) if results else 0.0,
        results,
    )


def rows_by_class(label: np.ndarray, classes: int) -> Ragged:
    return Ragged(offsets_of(label, classes), np.argsort(label, kind="stable"))


def ranking(score: np.ndarray) -> np.ndarray:
    """The order of falling score. Equal scores keep their order."""
    order = np.argsort(-score)  # several times as fast as a stable sort
    falling = score[order]
    falls = falling[1:] != falling[:-1]
    if falls.all():
        return order
    level = np.zeros(len(score), np.int64)
    level[order[1:]] = falls.cumsum()
    return stable_order(level)


def average_precision(precision: np.ndarray, boxes: int, eleven_points: bool) -> float:
    """AP from the precision at each true positive, in order of falling score."""
    envelope = upper_envelope(precision)
    if eleven_points:
        recall = np.arange(1, len(precision) + 1) / boxes
        # k * 0.1, as in MMDetection and py-faster-rcnn: a recall of exactly 0.3 falls just short.
        return float(np.mean([envelope[recall >= k * 0.1].max(initial=0) for k in range(11)]))
    return float(envelope.sum() / boxes)


def upper_envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[::-1], axis=0)[::-1]


def class_result(
    class_id: str, name: str, score: np.ndarray, hit: np.ndarray, boxes: int, eleven_points: bool
) -> ClassResult:
    # Sorting values is many times faster than ranking them, and enough unless a hit is tied.
    falling, hits = np.sort(-score), np.sort(-score[hit])
    # A threshold cannot part equal scores, so it keeps every prediction tied with its own.
    kept = np.searchsorted(falling, hits, side="right")
    tied = (falling[kept[kept > 1] - 2] == hits[kept > 1]).any()
    at = np.flatnonzero(hit[ranking(score)]) if tied else kept - 1
    found = np.arange(1, len(at) + 1)
    precision, recall = found / (at + 1), found / boxes
    if not len(at):
        return ClassResult(class_id, name, 0.0, boxes, 0.0, None, 0.0, 0.0, 0.0, recall, precision)
    kept_hits = np.searchsorted(at, kept) if tied else found
    f1 = 2 * kept_hits / (kept + boxes)
    best = f1.argmax()
    return ClassResult(
        class_id,
        name,
        ap=average_precision(precision, boxes, eleven_points),
        boxes=boxes,
        recall=float(recall[-1]),
        best_threshold=float(-hits[best]),
        best_f1=float(f1[best]),
        best_precision=float(kept_hits[best] / kept[best]),
        best_recall=float(kept_hits[best] / boxes),
        curve_recall=recall,
        curve_precision=precision,
    )
