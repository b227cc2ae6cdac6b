"""From detections to a result, under any protocol."""

from functools import partial

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.scoring.coco import coco_result
from oidet.scoring.lvis import lvis_result
from oidet.scoring.matching import match_in_parts
from oidet.scoring.protocols import Protocol
from oidet.scoring.result import Result, SortedMatches, summarise_parts


def evaluate(
    truth: Annotations, detections: Detections, protocol: Protocol, images: np.ndarray | None = None
) -> Result:
    """Score `detections` against the true boxes on `images`, by default all."""
    if protocol.lvis:
        return lvis_result(truth, detections, images)
    if protocol.coco:
        return coco_result(truth, detections, images)
    by_class = partial(SortedMatches.of, classes=len(truth.classes))
    parts = match_in_parts(truth, detections, protocol, by_class)
    return summarise_parts(truth, parts, protocol, images)
