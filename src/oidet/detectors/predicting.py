"""Running a detector over photos."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.console import track
from oidet.detectors.sources import Photo
from oidet.errors import InputError, require_count
from oidet.photos.decoding import reason
from oidet.predictions.forms import as_table
from oidet.threads import prefetched

log = logging.getLogger(__name__)


class Detects(Protocol):
    """What is needed here of a `Detector`, which itself imports this module."""

    classes: Classes

    def resize(self, pixels: np.ndarray) -> np.ndarray: ...

    def detect(self, pictures: Sequence[np.ndarray], images: Sequence[int]) -> Detections: ...


@dataclass(frozen=True)
class Predictions:
    photos: Sequence[Photo]
    """Unreadable ones included."""
    sizes: np.ndarray
    detections: Detections
    classes: Classes
    unreadable: dict[str, str]
    exif: bool

    @property
    def ids(self) -> list[str]:
        return [photo.id for photo in self.photos]

    def table(self, *, paths: bool = False, pixels: bool = False) -> pa.Table:
        """`paths` adds each photo's path, and `pixels` gives corners in pixels beside its size."""
        found, sizes = self.detections, self.sizes[self.detections.image]
        if pixels:
            found = found._replace(corners=(found.corners * np.tile(sizes, 2)).round(7))
        table = as_table(found, self.ids, self.classes)
        if pixels:
            table = table.append_column("ImageWidth", pa.array(sizes[:, 0]))
            table = table.append_column("ImageHeight", pa.array(sizes[:, 1]))
        if paths:
            names = pa.array(
                [photo.name if photo.path else None for photo in self.photos], pa.string()
            )
            table = table.append_column("Path", names.take(found.image))
        return table


def predict(
    detector: Detects,
    photos: Sequence[Photo],
    *,
    batch: int = 1,
    exif: bool = True,
    on_photo: Callable[[Photo, np.ndarray, Detections], None] | None = None,
) -> Predictions:
    """`on_photo` is given each readable photo with its pixels and detections."""
    require_count("batch", batch)
    sizes = np.zeros((len(photos), 2), int)
    parts, faults = [], {}

    def load(images: Sequence[int]) -> dict[int, np.ndarray]:
        loaded = {}
        for image in images:
            try:
                loaded[image] = photos[image].load(exif)
            except OSError as error:
                faults[image] = reason(error)
                log.warning("Skipping %s: %s.", photos[image].name, faults[image])
        return loaded

    every = range(len(photos))
    batches = [every[start : start + batch] for start in every[::batch]]
    for loaded in track(prefetched(load, batches), "Detecting", len(batches)):
        found = detector.detect(list(map(detector.resize, loaded.values())), list(loaded))
        parts.append(found)
        for image, pixels in loaded.items():
            sizes[image] = pixels.shape[1::-1]
            if on_photo:
                on_photo(photos[image], pixels, found.take(found.image == image))
    if len(faults) == len(photos):
        raise InputError(f"No photo could be read; {photos[0].name} is {faults[0]}.")
    unreadable = {photos[image].name: faults[image] for image in sorted(faults)}
    return Predictions(photos, sizes, Detections.join(parts), detector.classes, unreadable, exif)
