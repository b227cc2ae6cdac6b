"""NorCal (Pan et al., 2021), which lowers a trained model's scores for its frequent classes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class NorCal:
    """Divides each class's share by its number of training images, to the power `exponent`.

    That shrinks all scores, on Open Images by hundreds of times. So their odds are then multiplied
    by the divisor of a typical image's class. This changes no ranking, and lets thresholds keep
    their meaning.
    """

    def __init__(self, exponent: float, images: Sequence[int]) -> None:
        counts = torch.tensor(images).clamp(min=1).float()
        self.exponent, self.log_divisors = exponent, exponent * counts.log()
        self.typical = float((self.log_divisors @ counts / counts.sum()).exp())

    def __call__(self, divided: Callable[[Tensor, Tensor], Tensor], logits: Tensor) -> Tensor:
        """`divided` is the method of that name of the loss that gave the logits."""
        return with_odds(divided(logits, self.log_divisors.to(logits.device)), self.typical)


def with_odds(scores: Tensor, factor: Tensor | float) -> Tensor:
    """Probabilities whose odds are `factor` times as high."""
    return factor * scores / (factor * scores + (1 - scores))
