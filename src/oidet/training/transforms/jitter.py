"""Scale jitter: a photo is zoomed in or out, and then cropped or padded to its usual size."""

from dataclasses import dataclass

import numpy as np

from oidet.detectors.inputs import InputSize
from oidet.parts import Part
from oidet.training.targets import Objects
from oidet.training.transforms.multi_scale import rescaled, window


@dataclass(frozen=True)
class ScaleJitter(Part):
    """Zooms by a factor from `low` to `high`, which is even on a logarithmic scale.

    A crop keeps the centre of one box, so that a photo drawn for its objects shows at least one.
    A box of which less than the share `visible` is left becomes a region without loss, since it
    is neither a fair example of its class nor background.
    """

    name = "jitter"
    resizes = needs_size = True

    low: float = 0.5
    high: float = 2.0
    visible: float = 0.25

    def __call__(
        self, picture: np.ndarray, objects: Objects, rng: np.random.Generator, size: InputSize
    ) -> tuple[np.ndarray, Objects]:
        sides = np.array(size.of(picture.shape[1], picture.shape[0]))
        zoom = np.exp(rng.uniform(np.log(self.low), np.log(self.high)))
        picture, (boxes, labels) = rescaled(picture, objects, sides * zoom)
        spare = picture.shape[1::-1] - sides
        first, last = np.minimum(spare, 0), np.maximum(spare, 0)
        kept = rng.permutation(np.flatnonzero(labels >= 0))[:1]
        for box in boxes[kept]:
            centre = ((box[:2] + box[2:]) / 2).astype(int)
            first, last = (centre - sides + 1).clip(first, last), centre.clip(first, last)
        origin = rng.integers(first, last, endpoint=True)

        boxes = boxes - np.tile(origin, 2)
        enough = _area(boxes.clip(0, np.tile(sides, 2))) >= self.visible * _area(boxes)
        enough[kept] = True
        return window(picture, origin, sides), Objects(boxes, np.where(enough, labels, -1))


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
