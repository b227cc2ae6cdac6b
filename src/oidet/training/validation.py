"""What a pass over the validation split collects, on each rank and then over all of them."""

import logging
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch import nn

from oidet.annotations import Annotations, Detections
from oidet.detectors.detector import Detector
from oidet.errors import some
from oidet.scoring.protocols import Protocol
from oidet.scoring.result import Result
from oidet.training.cluster import from_all_ranks
from oidet.training.metric import OpenImagesMAP

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Result]
    """By protocol, the run's own first. Empty for a split without boxes."""
    losses: dict[str, float]
    unreadable: dict[str, str]
    detections: Detections | None
    """On rank 0, if they were kept: sorted by image, in the dataset's classes."""


class _RunMAP(OpenImagesMAP):
    _expects_labels = False  # a dataset that needs them is refused without; VOC and COCO have none


class Validation(nn.Module):
    """`protocols` is empty for a split without boxes."""

    def __init__(self, truth: Annotations, detector: Detector, protocols: list[Protocol]) -> None:
        super().__init__()
        self.truth, self.keep_detections = truth, False
        self.to_dataset = detector.classes.indices_in(truth.classes)
        self.metrics = nn.ModuleList(
            _RunMAP(truth, rules.name, rules.iou, rules.expand_predictions) for rules in protocols
        )
        self._reset()

    def add(self, images: list[int], found: Detections, unreadable: dict[str, str]) -> None:
        found = found.relabelled(self.to_dataset)
        each = [(image, found.take(found.image == image)) for image in images]
        predictions = [
            {
                "image_id": self.truth.image_id(i),
                "boxes": d.corners,
                "scores": d.score,
                "labels": d.label,
            }
            for i, d in each
        ]
        for metric in self._each_metric():
            metric.update(predictions)
        self.unreadable |= unreadable
        if self.keep_detections:
            self.found.append(found)

    def add_losses(self, losses: dict[str, float]) -> None:
        self.losses.append(losses)

    def finish(self) -> Outcome:
        """Must be called on every rank."""
        results = {metric.protocol.name: metric.result() for metric in self._each_metric()}
        shares = from_all_ranks((self.unreadable, self.losses))
        unreadable = dict(sorted(item for share, _ in shares for item in share.items()))
        batches = [losses for _, share in shares for losses in share]
        losses = {key: float(np.mean([b[key] for b in batches])) for key in next(iter(batches), {})}
        if unreadable:
            listed = some(f"{file} ({why})" for file, why in unreadable.items())
            fate = "counted as misses" if results else "left without detections"
            log.warning("Unreadable photos, %s (%d): %s.", fate, len(unreadable), listed)
        outcome = Outcome(results, losses, unreadable, self._detections())
        self._reset()
        return outcome

    def _detections(self) -> Detections | None:
        if not self.keep_detections:
            return None
        shares = [Detections.join(self.found)]
        if dist.is_initialized():
            own, shares = shares[0], shares * dist.get_world_size()
            dist.gather_object(own, shares if dist.get_rank() == 0 else None)
            if dist.get_rank():
                return None
        joined = Detections.join(shares)
        return joined.take(np.argsort(joined.image, kind="stable"))

    def _each_metric(self) -> list[OpenImagesMAP]:
        return [metric for metric in self.metrics if isinstance(metric, OpenImagesMAP)]

    def _reset(self) -> None:
        self.found: list[Detections] = []
        self.losses: list[dict[str, float]] = []
        self.unreadable: dict[str, str] = {}
        for metric in self._each_metric():
            metric.reset()
