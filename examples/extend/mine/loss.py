"""Softmax whose logits are shifted by how often training has shown each class so far."""

import torch
from torch import Tensor
from torch.nn import functional as F

import oidet


class Adjusted(oidet.ClassLoss):
    def __init__(self, classes: int, strength: float = 0.5) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("seen", torch.ones(classes))  # a buffer is saved with the weights

    def forward(self, logits: Tensor, assigned: oidet.Assigned) -> Tensor:
        rows = F.one_hot(assigned.labels, logits.shape[1]) * assigned.used[:, None]
        self.count(rows.sum(dim=0)[1:])
        shift = F.pad(self.strength * (self.seen / self.seen.mean()).log(), (1, 0))
        return F.cross_entropy(logits + shift, assigned.labels, reduction="none")

    def update(self, statistics: Tensor) -> None:
        self.seen += statistics  # once for each step, summed over all devices

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)[..., 1:]
