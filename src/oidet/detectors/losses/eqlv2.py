"""Equalization loss v2 (Tan et al., 2021), which balances each class's two gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from oidet.detectors.losses.base import Assigned, ClassLoss


class EQLv2(ClassLoss):
    """Independent sigmoids for the background and the classes.

    A class whose ratio of positive to negative gradient so far is below `mu` has its negatives
    weighted down towards 0, and its positives up towards 1 + `alpha`. `gamma` is how abruptly.
    """

    name = "eqlv2"
    shares_passes = True
    bias = -math.log(999)
    gradients: Tensor
    ratio: Tensor

    def __init__(self, classes: int, gamma: float = 12, mu: float = 0.8, alpha: float = 4) -> None:
        super().__init__()
        self.gamma, self.mu, self.alpha = gamma, mu, alpha
        self.register_buffer("gradients", torch.zeros(2, classes))
        self.register_buffer("ratio", torch.full((classes,), 100.0))  # so step 1 is unweighted

    def forward(self, logits: Tensor, assigned: Assigned) -> Tensor:
        positive = assigned.labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
        kept = F.pad((self.gamma * (self.ratio - self.mu)).sigmoid(), (1, 0), value=1)
        weight = torch.where(positive, 1 + self.alpha * (1 - kept), kept)
        signed = torch.where(positive, -logits, logits)
        slope = signed.detach().sigmoid() * weight * assigned.used[:, None]
        self.count(torch.stack([(slope * side).sum(0)[1:] for side in (positive, ~positive)]))
        return (F.softplus(signed) * weight).sum(dim=1)

    def update(self, statistics: Tensor) -> None:
        self.gradients += statistics
        self.ratio.copy_(self.gradients[0] / (self.gradients[1] + 1e-10))

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., 1:].sigmoid() * (-logits[..., :1]).sigmoid()
