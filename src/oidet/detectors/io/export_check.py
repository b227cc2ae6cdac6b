"""Running an exported graph beside the detector that it was made from."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from oidet.boxes import paired_iou
from oidet.detectors.detector import Detector

SAME_IOU, SAME_SCORE = 0.99, 1e-3
"""Two detections of one class match if they overlap this much, and score this nearly the same."""


@dataclass
class Difference:
    photos: int = 0
    in_pytorch: int = 0
    in_onnx: int = 0
    matched: int = 0
    score: float = 0
    pixels: float = 0
    """The largest differences between two detections that match."""

    @property
    def share(self) -> float:
        """Of the detections on the side that has more, those that match."""
        return self.matched / most if (most := max(self.in_pytorch, self.in_onnx)) else 1

    def __str__(self) -> str:
        photos = f"{self.photos:,} picture{'s' * (self.photos != 1)}"
        return (
            f"In {photos} PyTorch has {self.in_pytorch:,} detections and ONNX "
            f"Runtime {self.in_onnx:,}. Of these {self.matched:,} match, within {self.score:.1g} "
            f"in score and {self.pixels:.1g} pixels."
        )


def compare(detector: Detector, graph: Path, photos: Iterable[np.ndarray]) -> Difference:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(graph), providers=["CPUExecutionProvider"])
    total = Difference()
    for photo in photos:
        sides = np.tile(photo.shape[1::-1], 2)
        boxes, scores, labels = session.run(None, {"photo": np.ascontiguousarray(photo)})
        own = detector.detect([detector.resize(photo)], [0])
        own_boxes, boxes = own.corners * sides, boxes.clip(0, sides)
        pixels = abs(own_boxes[:, None] - boxes).max(axis=2)
        score = abs(own.score[:, None] - scores)
        # A sliver overlaps nothing well, not even its own copy.
        near = (paired_iou(own_boxes.T[:, :, None], boxes.T[:, None]) >= SAME_IOU) | (pixels < 0.1)
        same = near & (score <= SAME_SCORE) & (own.label[:, None] == labels)
        total.photos += 1
        total.in_pytorch, total.in_onnx = total.in_pytorch + len(same), total.in_onnx + len(boxes)
        total.matched += min(same.any(axis=0).sum(), same.any(axis=1).sum())
        for row in np.flatnonzero(same.any(axis=1)):
            twin = np.where(same[row], pixels[row], np.inf).argmin()
            total.score = max(total.score, score[row, twin])
            total.pixels = max(total.pixels, pixels[row, twin])
    return total


def made_up_photos() -> list[np.ndarray]:
    """Coloured shapes on noise, in other sizes than the one that the graph is traced with."""
    rng, photos = np.random.default_rng(0), []
    for height, width in ((480, 640), (375, 250), (97, 331)):
        photo = np.full((height, width, 3), 110, np.uint8)
        for x, y, across, down in (
            rng.random((12, 4)) * (width, height, width / 4, height / 4)
        ).tolist():
            cv2.ellipse(
                photo, ((x, y), (2 * across, 2 * down), 0), rng.uniform(0, 220, 3).tolist(), -1
            )
        photos.append(photo + rng.integers(0, 32, photo.shape, np.uint8))
    return photos
