"""The focal loss (Lin et al., 2017): RetinaNet's own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from oidet.detectors.inputs import Targets
from oidet.detectors.losses.base import Assigned, ClassLoss, Level, joined
from oidet.detectors.ops.assignment import BACKGROUND
from oidet.detectors.ops.focal import background_loss, sweep
from oidet.detectors.ops.sharing import weigh


class Focal(ClassLoss):
    name = "focal"
    extra_columns = 0
    bias = -math.log(99)
    monotonic = True
    shares_passes = True
    dense_parts = ("sweep",)
    sweep = staticmethod(sweep)

    def __init__(self, alpha: float = 0.25, gamma: float = 2) -> None:
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    @property
    def exponent(self) -> float | Tensor:
        return self.gamma

    def forward(self, logits: Tensor, assigned: Assigned) -> Tensor:
        labels = torch.arange(1, logits.shape[1] + 1, device=logits.device)
        return self._each(logits, assigned.labels[:, None] == labels).sum(dim=1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def dense(self, levels: Sequence[Level], targets: Targets) -> Tensor:
        background, logits, objects = self._split(levels, targets, None)
        return background + weigh(self(logits, objects), levels[0].weights, objects.image).sum()

    def _each(self, logits: Tensor, positive: Tensor) -> Tensor:
        # Where a right answer rounds to certainty, a gamma below 1 would give an infinite slope.
        logits = torch.where(positive, logits.clamp(max=15), logits.clamp(min=-15))
        return sigmoid_focal_loss(logits, positive.float(), self.alpha, self.gamma)

    def _split(
        self, levels: Sequence[Level], targets: Targets, negatives: Tensor | None
    ) -> tuple[Tensor, Tensor, Assigned]:
        """The background's summed loss, with the (B, columns) weights `negatives`;
        then the logits and assignment of the few anchors that have a box."""
        parts = []
        for x in levels:
            background = weigh(x.box == BACKGROUND, x.weights)
            parts.append(
                background_loss(
                    x.logits, background, negatives, x.foreground, self.exponent, self.sweep
                )
            )
        sums, logits = zip(*parts, strict=True)
        objects = joined([Assigned.of(x.box, targets, x.foreground) for x in levels])
        return (1 - self.alpha) * torch.stack(sums).sum(), torch.cat(logits), objects
