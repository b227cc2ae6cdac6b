"""What kind of mistake each false positive is."""

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.boxes import paired_iou
from oidet.scoring.matching import Matches, best_overlaps, chunks
from oidet.scoring.protocols import Protocol
from oidet.threads import prefetched

KINDS = ("duplicate", "poor localisation", "wrong class", "background")
NEAR = 0.1


def classify(
    truth: Annotations, detections: Detections, false: Matches, protocol: Protocol
) -> np.ndarray:
    """For each of the `false` matches, an index into `KINDS`. The first of these that holds:

    - duplicate: it reaches the IoU threshold with a box of its class;
    - wrong class: it does so with a box of another class;
    - poor localisation: it has an IoU of 0.1 or more with a box of its class;
    - background.
    """
    classes = len(truth.classes)

    def classify_chunk(rows: slice) -> np.ndarray:
        part = false.take(rows)
        images, place = np.unique(part.image, return_inverse=True)
        corners, cell = detections.corners[part.row], place * classes + part.label
        owner, label, box = protocol.true_boxes(truth, images)
        box_cell = owner * classes + label
        own = best_overlaps(cell, corners, box_cell, truth.box_corners[box], paired_iou)[1]
        box, first = np.unique(box, return_index=True)
        anything = best_overlaps(place, corners, owner[first], truth.box_corners[box], paired_iou)[
            1
        ]
        reached = own >= protocol.iou
        conditions = [reached, anything >= protocol.iou, own >= min(NEAR, protocol.iou)]
        return np.select(conditions, [0, 2, 1], 3).astype(np.int8)

    return np.concatenate(
        [np.zeros(0, np.int8), *prefetched(classify_chunk, chunks(false.image, classes))]
    )
