"""From an image's annotations to what the losses take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from oidet.annotations import GROUP, Annotations
from oidet.boxes import has_area
from oidet.detectors.inputs import Federated, Targets, stack_rows
from oidet.errors import require_choice, require_count
from oidet.scoring.protocols import PROTOCOLS


class Objects(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    """-1 marks a region without loss."""

    def with_area(self) -> "Objects":
        boxes = self.boxes.astype(np.float32)
        return Objects(boxes[has_area(boxes)], self.labels[has_area(boxes)])


@dataclass(frozen=True)
class Supervision:
    group_of: str = "keep"
    sampled_classes: int | None = None
    """Under the federated loss: unverified classes taken as negatives on each image."""
    exhaustive: bool = False
    """Every class is verified on every image."""

    def __post_init__(self) -> None:
        require_choice("group_of", self.group_of, ("keep", "ignore", "drop"))
        if self.sampled_classes is not None:
            require_count("loss.sampled_classes", self.sampled_classes, 0)

    def objects(self, split: Annotations, image: int, size: Sequence[int]) -> Objects:
        """The image's boxes in pixels, for a picture of this width and height."""
        rows = split.box_rows(image)
        boxes = split.box_corners[rows].clip(0, 1) * np.tile(size, 2)
        labels, group = split.box_class[rows].astype(np.int64), split.box_flags[rows] & GROUP > 0
        if self.group_of == "ignore":
            labels[group] = -1
        keep = ~group if self.group_of == "drop" else slice(None)
        return Objects(boxes[keep], labels[keep]).with_area()

    def targets(
        self,
        split: Annotations,
        images: Sequence[int],
        objects: Sequence[Objects],
        rng: np.random.Generator,
    ) -> Targets:
        labels = stack_rows([o.labels[o.labels >= 0] for o in objects], -1, at_least=1)
        return Targets(
            stack_rows([o.boxes[o.labels >= 0] for o in objects], 0, at_least=1),
            labels,
            stack_rows([o.boxes[o.labels < 0] for o in objects], 0),
            None
            if self.sampled_classes is None
            else self._federated(split, images, labels.numpy(), rng),
        )

    def _federated(
        self,
        split: Annotations,
        images: Sequence[int],
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Federated:
        """One weighted shuffle of the classes serves the whole micro-batch, so its images share
        most of their sample and few class channels are needed."""
        classes = split.classes
        negative = PROTOCOLS["official"].verified(split, np.array(images)) | self.exhaustive
        weights = np.sqrt(np.maximum(split.box_counts, 1))
        shuffle = np.argsort(rng.exponential(size=len(classes)) / weights)
        for row in negative:
            row[shuffle[~row[shuffle]][: self.sampled_classes]] = True
        used = np.flatnonzero(negative.any(axis=0))
        above, below = np.zeros((2, labels.size, len(classes)), bool)
        above[classes.ancestors.expand(labels.ravel().clip(0))] = True
        below[classes.descendants.expand(labels.ravel().clip(0))] = True
        positive, silent = (x[:, used].reshape(*labels.shape, -1) for x in (above, below & ~above))
        known = positive | (negative[:, None, used] & ~silent)
        return Federated(*map(torch.from_numpy, (used, negative[:, used], positive, known)))
