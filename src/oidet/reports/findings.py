"""Everything known about one set of predictions, for the reports to draw on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.scoring.bootstrap import Evidence
from oidet.scoring.frequency import Frequencies
from oidet.scoring.matching import Matches, counted_boxes, match
from oidet.scoring.protocols import Protocol
from oidet.scoring.result import Result


@dataclass(frozen=True)
class Findings:
    truth: Annotations
    detections: Detections
    protocol: Protocol
    results: dict[str, Result]
    frequencies: Frequencies
    images: np.ndarray
    """Those that the predictions cover."""
    load: Callable[[str], np.ndarray] | None = None
    """Gives a photo's pixels from its file name."""

    @property
    def result(self) -> Result:
        return self.results[self.protocol.name]

    @cached_property
    def matches(self) -> Matches:
        return match(self.truth, self.detections, self.protocol)

    def photo(self, image: int) -> np.ndarray | None:
        try:
            return self.load(self.truth.file(image)) if self.load else None
        except OSError:
            return None

    def evidence(self) -> Evidence:
        scored = self.images[self.protocol.scores_images(self.truth, self.images)]
        boxes = counted_boxes(self.truth, scored, self.protocol)
        return Evidence(self.truth.classes.ids, scored, *boxes, self.matches)

    def metrics(self) -> dict[str, Any]:
        metrics = self.result.to_dict()
        classes = metrics.pop("classes")
        for entry in classes:
            entry["training_boxes"] = self.frequencies.boxes.get(entry["id"], 0)
        return metrics | {
            "protocols": {name: result.mAP for name, result in self.results.items()},
            "bands": self.frequencies.band_means(self.result),
            "frequencies_from": self.frequencies.source,
            "classes": classes,
        }
