"""The seesaw loss (Wang et al., 2021), which spares rare classes the frequent ones' negatives."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oidet.detectors.losses.base import Assigned, ClassLoss

LEAST_PROBABILITY = 0.01


class Seesaw(ClassLoss):
    """One softmax over columns 0 and 1, the background and any object, and one over the classes.

    In an object's softmax, a class that was seen less often than the true one counts for less, by
    the ratio to the power `p`. One that outscores it counts for more, by the power `q`.
    """

    name = "seesaw"
    extra_columns = 2
    seen: Tensor

    def __init__(self, classes: int, p: float = 0.8, q: float = 2, temperature: float = 20) -> None:
        super().__init__()
        self.p, self.q, self.temperature = p, q, temperature
        self.register_buffer("seen", torch.zeros(classes))

    def layer(self, features: int, columns: int) -> nn.Linear:
        return CosineLinear(features, columns, self.temperature)

    def forward(self, logits: Tensor, assigned: Assigned) -> Tensor:
        is_object, label = assigned.labels > 0, (assigned.labels - 1).clamp(min=0)
        new = torch.zeros_like(self.seen).index_add_(0, label, (is_object & assigned.used).float())
        self.count(new)
        # The authors count a batch before its loss. A micro-batch is the same on any device.
        seen = (self.seen + new).clamp(min=1).log()
        rarer = (seen - seen[label, None]).clamp(max=0)
        likely = logits[:, 2:].detach().log_softmax(dim=1)
        own = likely.gather(1, label[:, None]).clamp(min=math.log(LEAST_PROBABILITY))
        shifted = logits[:, 2:] + self.p * rarer + self.q * (likely - own).clamp(min=0)
        which = F.cross_entropy(shifted, label, reduction="none")
        whether = F.cross_entropy(logits[:, :2], is_object.long(), reduction="none")
        return whether + which * is_object

    def update(self, statistics: Tensor) -> None:
        self.seen += statistics

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., 2:].softmax(dim=-1) * logits[..., :2].softmax(dim=-1)[..., 1:]

    def divided(self, logits: Tensor, log_divisors: Tensor) -> Tensor:
        classes = logits[..., 1:2] + logits[..., 2:].log_softmax(dim=-1) - log_divisors
        return torch.cat([logits[..., :1], classes], dim=-1).softmax(dim=-1)[..., 1:]


class CosineLinear(nn.Linear):
    """Weights and features have unit length, so a frequent class cannot win by its norm."""

    def __init__(self, features: int, columns: int, temperature: float) -> None:
        super().__init__(features, columns)
        self.temperature = temperature

    def forward(self, features: Tensor) -> Tensor:
        both = (features.float(), self.weight)
        unit, weight = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in both)
        return F.linear(self.temperature * unit, weight, self.bias)
