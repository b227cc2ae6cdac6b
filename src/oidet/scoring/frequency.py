"""Rare, common and frequent classes.

They are thirds of the scored classes by number of boxes. Fixed limits such as LVIS's would call
nearly every Open Images class frequent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from oidet.annotations import Annotations
from oidet.scoring.result import Result

BANDS = ("rare", "common", "frequent")
STEP = 1.5
"""A band deserves its name if its median class has this many times the boxes of the one below."""


@dataclass(frozen=True)
class Frequencies:
    boxes: dict[str, int]
    """By class id, with the boxes of descendants."""
    source: str = "training"
    """Or `validation`, where the training data is not known."""

    @classmethod
    def of(cls, split: Annotations, source: str) -> "Frequencies":
        return cls(dict(zip(split.classes.ids, split.box_counts.tolist(), strict=True)), source)

    @classmethod
    def recorded(cls, metrics: dict[str, Any]) -> "Frequencies":
        """Those in the content of a `metrics.json`."""
        boxes = {entry["id"]: entry["training_boxes"] for entry in metrics["classes"]}
        return cls(boxes, metrics["frequencies_from"])

    def bands(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The positions in `ids` of each band. With fewer than three classes, there are none."""
        order = sorted(range(len(ids)), key=lambda i: (self.boxes.get(ids[i], 0), ids[i]))
        return dict(zip(BANDS, np.array_split(order, 3), strict=True)) if len(ids) >= 3 else {}

    def distinct_bands(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The bands that are worth showing: none, unless they really differ in frequency."""
        bands = self.bands(ids)
        medians = [np.median([self.boxes.get(ids[i], 0) for i in band]) for band in bands.values()]
        return bands if all(b > 0 and b >= STEP * a for a, b in pairwise(medians)) else {}

    def band_means(self, result: Result) -> dict[str, float]:
        aps = np.array([entry.ap for entry in result.classes])
        bands = self.bands([entry.id for entry in result.classes])
        return {band: float(aps[members].mean()) for band, members in bands.items()}
