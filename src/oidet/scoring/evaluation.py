"""From detections to a result, under any protocol."""

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.scoring.coco import coco_result
from oidet.scoring.lvis import lvis_result
from oidet.scoring.matching import match
from oidet.scoring.protocols import Protocol
from oidet.scoring.result import Result, summarise


def evaluate(
    truth: Annotations, detections: Detections, protocol: Protocol, images: np.ndarray | None = None
) -> Result:
    """Score `detections` against the true boxes on `images`, by default all."""
    if protocol.lvis:
        return lvis_result(truth, detections, images)
    if protocol.coco:
        return coco_result(truth, detections, images)
    return summarise(truth, match(truth, detections, protocol), protocol, images)
