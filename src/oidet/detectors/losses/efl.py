"""The equalized focal loss (Li et al., 2022): a focal loss with an exponent for each class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from oidet.detectors.inputs import Targets
from oidet.detectors.losses.base import Assigned, Level
from oidet.detectors.losses.focal import Focal
from oidet.detectors.ops.assignment import BACKGROUND
from oidet.detectors.ops.focal import background_slopes, slope
from oidet.detectors.ops.sharing import weigh


class EqualizedFocal(Focal):
    """As a class's ratio of positive to negative gradient so far falls from 1 to 0, its exponent
    rises from `gamma` by up to `scale`, and its loss is weighted up in proportion."""

    name = "efl"
    shares_passes = True
    bias = -math.log(999)
    gradients: Tensor
    ratio: Tensor

    def __init__(
        self, classes: int, alpha: float = 0.25, gamma: float = 2, scale: float = 8
    ) -> None:
        super().__init__(alpha, gamma)
        self.scale = scale
        self.register_buffer("gradients", torch.zeros(2, classes))
        self.register_buffer("ratio", torch.ones(classes))

    @property
    def exponent(self) -> Tensor:
        return self.gamma + self.scale * (1 - self.ratio)

    def forward(self, logits: Tensor, assigned: Assigned) -> Tensor:
        labels = torch.arange(1, logits.shape[1] + 1, device=logits.device)
        positive, exponent = assigned.labels[:, None] == labels, self.exponent
        weight = torch.where(positive, self.alpha, 1 - self.alpha) * exponent / self.gamma
        signed = torch.where(positive, -logits, logits)
        slopes = slope(signed.detach(), exponent) * weight
        rows = torch.stack([slopes * positive, slopes * ~positive, positive])
        self.count((rows * assigned.used[:, None]).sum(dim=1))
        return (weight * (exponent * F.logsigmoid(signed)).exp() * F.softplus(signed)).sum(dim=1)

    def dense(self, levels: Sequence[Level], targets: Targets) -> Tensor:
        weight = self.exponent / self.gamma
        slopes = [background_slopes(x.logits, x.box == BACKGROUND, self.exponent) for x in levels]
        negative = (1 - self.alpha) * weight * torch.stack(slopes).sum(dim=0)
        self.count(F.pad(negative[None], (0, 0, 1, 1)))
        background, logits, objects = self._split(levels, targets, weight[None])
        return background + weigh(self(logits, objects), levels[0].weights, objects.image).sum()

    def update(self, statistics: Tensor) -> None:
        """Its rows are the positive gradient, the negative one, and the positives. The gradients
        are those of the loss after it is divided by the whole step's positives."""
        self.gradients += statistics[:2] / statistics[2].sum().clamp(min=1)
        self.ratio.copy_((self.gradients[0] / (self.gradients[1] + 1e-10)).clamp(max=1))
