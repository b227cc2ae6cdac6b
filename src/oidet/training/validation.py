"""What a pass over the validation split collects, on each rank and then over all of them."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from oidet.annotations import Annotations, Detections
from oidet.detectors.detector import Detector
from oidet.errors import some
from oidet.scoring.frequency import Frequencies
from oidet.scoring.protocols import run_protocol, suited_protocols
from oidet.scoring.result import Result
from oidet.training.data import DetectionData
from oidet.training.distributed.ranks import connected, from_all_ranks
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

    @property
    def own(self) -> Result:
        return next(iter(self.results.values()))

    def figures(self, frequencies: Frequencies) -> dict[str, float]:
        """What is logged."""
        row = {f"val/mAP_{name}": result.mAP for name, result in self.results.items()}
        if self.results:
            row["val/mAP"] = self.own.mAP
            for band, mean in frequencies.band_means(self.own).items():
                row[f"val/mAP_{band}"] = mean
        if self.losses:
            row["val/loss"] = sum(self.losses.values())
        return row | {f"val/loss_{name}": value for name, value in self.losses.items()}


class _RunMAP(OpenImagesMAP):
    _expects_labels = False  # a dataset that needs them is refused without; VOC and COCO have none


class Validation:
    def __init__(self, data: DetectionData, detector: Detector) -> None:
        self.truth = truth = data.validation.truth
        self.to_dataset = detector.classes.paired_with(truth.classes)
        self.protocols = [
            run_protocol(name, predicts_ancestors=detector.predicts_ancestors)
            for name in suited_protocols(
                data.dataset.protocol, has_hierarchy=bool(truth.classes.edges)
            )
        ]
        self.metrics = [
            _RunMAP(truth, rules.name, rules.iou, rules.expand_predictions)
            for rules in self.protocols
            if not data.photos_only
        ]
        self.keep_detections = False
        self._reset()

    def add(self, images: list[int], found: Detections, unreadable: dict[str, str]) -> None:
        found = found.relabelled(self.to_dataset)
        predictions = by_image(self.truth, images, found)
        for metric in self.metrics:
            metric.update(predictions)
        self.unreadable |= unreadable
        if self.keep_detections:
            self.found.append(found)

    def add_losses(self, losses: dict[str, float]) -> None:
        self.losses.append(losses)

    def finish(self) -> Outcome:
        """Must be called on every rank."""
        results = {metric.protocol.name: metric.result() for metric in self.metrics}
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
        if connected():
            own, shares = shares[0], shares * dist.get_world_size()
            dist.gather_object(own, shares if dist.get_rank() == 0 else None)
            if dist.get_rank():
                return None
        joined = Detections.join(shares)
        return joined.take(np.argsort(joined.image, kind="stable"))

    def _reset(self) -> None:
        self.found: list[Detections] = []
        self.losses: list[dict[str, float]] = []
        self.unreadable: dict[str, str] = {}
        for metric in self.metrics:
            metric.reset()


def by_image(truth: Annotations, images: list[int], found: Detections) -> list[dict[str, Any]]:
    """Detections as `OpenImagesMAP` takes them."""
    each = [(truth.image_id(image), found.take(found.image == image)) for image in images]
    return [
        {"image_id": name, "boxes": own.corners, "scores": own.score, "labels": own.label}
        for name, own in each
    ]
