"""Rare, common and frequent classes.

They are thirds of the scored classes by number of boxes. Fixed limits such as LVIS's would call
nearly every Open Images class frequent. Only on LVIS itself are they the ones that its files state.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from oidet.annotations import Annotations
from oidet.classes import Classes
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
    stated: dict[str, str] = field(default_factory=dict)
    """By class id, LVIS's `r`, `c` or `f`."""

    @classmethod
    def of(cls, split: Annotations, source: str) -> "Frequencies":
        boxes = dict(zip(split.classes.ids, split.box_counts.tolist(), strict=True))
        return cls(boxes, source).as_stated_in(split)

    def as_stated_in(self, split: Annotations) -> "Frequencies":
        pairs = zip(split.classes.ids, split.classes.frequencies, strict=False)
        return replace(self, stated={class_id: band for class_id, band in pairs if band})

    def under_ids_of(self, own: Classes, other: Classes) -> "Frequencies":
        """The counts of a model's `own` classes, for a dataset that may give them other ids."""
        pairs = zip(own.ids, own.paired_with(other).tolist(), strict=True)
        boxes = {other.ids[i]: self.boxes.get(class_id, 0) for class_id, i in pairs if i >= 0}
        return replace(self, boxes=boxes)

    @classmethod
    def recorded(cls, metrics: dict[str, Any]) -> "Frequencies":
        """Those in the content of a `metrics.json`."""
        boxes = {entry["id"]: entry["training_boxes"] for entry in metrics["classes"]}
        stated = {c["id"]: c["frequency"] for c in metrics["classes"] if c.get("frequency")}
        return cls(boxes, metrics["frequencies_from"], stated)

    def bands(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The positions in `ids` of each band. With fewer than three classes, there are none."""
        if self.stated:
            members = {b: np.flatnonzero([self.stated.get(i) == b[0] for i in ids]) for b in BANDS}
            return {band: places for band, places in members.items() if len(places)}
        order = sorted(range(len(ids)), key=lambda i: (self.boxes.get(ids[i], 0), ids[i]))
        return dict(zip(BANDS, np.array_split(order, 3), strict=True)) if len(ids) >= 3 else {}

    def distinct_bands(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """The bands that are worth showing: none, unless they really differ in frequency."""
        bands = self.bands(ids)
        medians = [np.median([self.boxes.get(ids[i], 0) for i in band]) for band in bands.values()]
        differ = all(b > 0 and b >= STEP * a for a, b in pairwise(medians))
        return bands if differ or self.stated else {}

    def band_means(self, result: Result) -> dict[str, float]:
        aps = np.array([entry.ap for entry in result.classes])
        bands = self.bands([entry.id for entry in result.classes])
        return {band: float(aps[members].mean()) for band, members in bands.items()}
