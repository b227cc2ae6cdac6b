"""Several micro-batches in one pass, each with the loss that it would have had alone.

A micro-batch's images meet in two places only: its losses are divided by a count over all of them,
and its samples of anchors and regions are drawn from one seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class MicroBatch(NamedTuple):
    images: int
    boxes: int
    """The number that its own targets were padded to."""
    seed: int


class Sharing(NamedTuple):
    """The micro-batches of a pass, in the order of its B images. There are none in `ALONE`."""

    micro_batches: Sequence[MicroBatch] = ()
    together: Tensor | None = None
    """(B, B): whether two images belong to one micro-batch."""

    def weights(self, counts: Tensor) -> Tensor | None:
        """(B,) factors that turn a division by the sum of all images' `counts` into a division by
        the sum over each image's own micro-batch. None stands for 1."""
        if self.together is None:
            return None
        return counts.sum().clamp(min=1) / (self.together * counts).sum(dim=1).clamp(min=1)


ALONE = Sharing()


def weigh(losses: Tensor, weights: Tensor | None, image: Tensor | None = None) -> Tensor:
    """`losses` has a row for each image, or else `image` says whose each row is."""
    if weights is None:
        return losses
    if image is not None:
        weights = weights[image]
    return losses * weights.view(-1, *[1] * (losses.ndim - 1))


class Draws:
    """For each image, the uniform numbers that its micro-batch would have drawn alone."""

    def __init__(self, sharing: Sharing, device: torch.device) -> None:
        self.device = device
        self.sources = [
            (own, torch.Generator(device).manual_seed(own.seed)) for own in sharing.micro_batches
        ]

    def like(self, box: Tensor, true_boxes: int = 0) -> Tensor:
        """One for each entry of an assignment, whose first columns may be the padded true boxes."""
        if not self.sources:
            return torch.rand(box.shape, device=self.device)
        parts = []
        for own, generator in self.sources:
            extra = true_boxes - own.boxes if true_boxes else 0
            part = torch.rand(
                own.images, box.shape[1] - extra, generator=generator, device=self.device
            )
            if extra:  # these columns are padding, which is never sampled
                part = torch.cat(
                    [part[:, : own.boxes], part.new_zeros(own.images, extra), part[:, own.boxes :]],
                    dim=1,
                )
            parts.append(part)
        return torch.cat(parts)
