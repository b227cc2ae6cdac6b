"""Multi-scale training: every photo is shown whole, at a size of its own."""

from dataclasses import dataclass

import cv2
import numpy as np

from oidet.detectors.inputs import MEAN, InputSize
from oidet.parts import Part
from oidet.training.targets import Objects


@dataclass(frozen=True)
class MultiScale(Part):
    """Scales a photo to between `low` and `high` times the size at which the network sees it."""

    name = "multi_scale"
    resizes = needs_size = True

    low: float = 0.6
    high: float = 1.0

    def __call__(
        self, picture: np.ndarray, objects: Objects, rng: np.random.Generator, size: InputSize
    ) -> tuple[np.ndarray, Objects]:
        usual = np.array(size.of(picture.shape[1], picture.shape[0]))
        picture, objects = rescaled(picture, objects, usual * rng.uniform(self.low, self.high))
        if size.long_side is None and size.pad_to == 1:  # SSD's last layers need their whole square
            picture = window(picture, np.zeros(2, int), np.maximum(usual, picture.shape[1::-1]))
        return picture, objects


def rescaled(
    picture: np.ndarray, objects: Objects, sides: np.ndarray
) -> tuple[np.ndarray, Objects]:
    """The picture and its boxes at this width and height, rounded to whole pixels."""
    sides = np.maximum(sides.round().astype(int), 1)
    boxes = objects.boxes * np.tile(sides / picture.shape[1::-1], 2)
    return cv2.resize(picture, sides.tolist()), objects._replace(boxes=boxes)


def window(picture: np.ndarray, origin: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The part of the picture that starts at `origin` (x, y), with grey where it has no pixels."""
    canvas = np.full((sides[1], sides[0], 3), np.round(MEAN), picture.dtype)
    (left, top), (x, y) = origin.clip(min=0), (-origin).clip(min=0)
    seen = picture[top : origin[1] + sides[1], left : origin[0] + sides[0]]
    canvas[y : y + seen.shape[0], x : x + seen.shape[1]] = seen
    return canvas
