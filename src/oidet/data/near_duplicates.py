"""Photos that are in both splits, even under another name, at another size or saved anew.

A coarse sketch of every photo finds the candidates, and a finer one then decides.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from oidet.annotations import Annotations
from oidet.data.photo_source import PhotoSource

COARSE, FINE = 4, 32
"""The sides of the two sketches."""
COARSE_LEVELS, FINE_LEVELS = 6, 24
"""By how many of the 255 levels the sketches of one photo may differ, in any cell."""
_BLOCK = 100_000


@dataclass(frozen=True)
class Sketches:
    """One split's coarse sketches, which are made while its photos are decoded anyway."""

    split: Annotations
    photos: PhotoSource
    cells: np.ndarray
    made: np.ndarray

    @classmethod
    def of(cls, split: Annotations, photos: PhotoSource) -> "Sketches":
        cells = np.zeros((len(split), 3 * COARSE**2), np.uint8)
        return cls(split, photos, cells, np.zeros(len(split), bool))

    def add(self, image: int, pixels: np.ndarray) -> None:
        self.cells[image] = _sketch(pixels, COARSE)
        self.made[image] = True

    def fine(self, image: int) -> np.ndarray:
        return _sketch(self.photos.load(self.split.file(image)), FINE).astype(int)


def near_duplicates(train: Sketches, validation: Sketches) -> dict[int, int]:
    """For each validation image whose photo is trained on, a training image with that photo."""
    found: dict[int, int] = {}
    if train.photos == validation.photos:  # one folder, so one name is one photo
        at = train.split.locate(validation.split.ids)
        same = np.flatnonzero(at >= 0).tolist()
        found = {i: int(at[i]) for i in same if validation.split.file(i) == train.split.file(at[i])}
    for image, other in _candidates(train, validation):
        if image in found:
            continue
        if np.abs(validation.fine(image) - train.fine(other)).max() <= FINE_LEVELS:
            found[image] = other
    return dict(sorted(found.items()))


def _candidates(train: Sketches, validation: Sketches) -> list[tuple[int, int]]:
    from scipy.spatial import KDTree

    ours, theirs = np.flatnonzero(validation.made), np.flatnonzero(train.made)
    if not len(ours):
        return []
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(theirs), _BLOCK):
        block = theirs[start : start + _BLOCK]
        distance, nearest = KDTree(train.cells[block]).query(
            validation.cells[ours], p=np.inf, distance_upper_bound=COARSE_LEVELS + 0.5
        )
        near = np.isfinite(distance)
        pairs += zip(ours[near].tolist(), block[nearest[near]].tolist(), strict=True)
    return pairs


def _sketch(pixels: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA).ravel()
