"""Cross-entropy over the background and the classes: Faster R-CNN's and SSD's own loss."""

from torch import Tensor
from torch.nn import functional as F

from oidet.detectors.losses.base import Assigned, ClassLoss


class Softmax(ClassLoss):
    """Cross-entropy over the background and the classes. Subclass it to keep its `scores`."""

    name = "softmax"
    shares_passes = True

    def forward(self, logits: Tensor, assigned: Assigned) -> Tensor:
        return F.cross_entropy(logits, assigned.labels, reduction="none")

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)[..., 1:]

    def divided(self, logits: Tensor, log_divisors: Tensor) -> Tensor:
        return self.scores(logits - F.pad(log_divisors, (1, 0)))
