"""Focal loss over anchors × classes, with no dense targets and no dense temporaries."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from oidet.detectors.ops.assignment import chunk_elements


def background_loss(
    logits: Tensor,
    background: Tensor,
    classes: Tensor | None,
    foreground: Tensor,
    gamma: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """The summed loss of the `background` anchors, and the logits of the `foreground` ones.

    `logits` is (B, A, K), `background` a (B, A) mask, `classes` (B, K) weights or None for 1,
    and `foreground` indexes B × A. Taking its rows here lets both gradients share one buffer.
    `gamma` is one exponent, or one for each class.
    """
    return _Background.apply(logits, background, classes, foreground, gamma)


@torch.no_grad()
def background_slopes(logits: Tensor, background: Tensor, gamma: Tensor) -> Tensor:
    """For each class, the gradient of the unweighted loss, summed over the background anchors."""
    sums = [
        slope(logits[:, rows].float(), gamma).mul_(background[:, rows, None]).sum(dim=(0, 1))
        for rows in _chunks(logits)
    ]
    return torch.stack(sums).sum(dim=0)


def slope(logits: Tensor, gamma: float | Tensor) -> Tensor:
    """The derivative of a negative's loss."""
    p = logits.sigmoid()
    return F.softplus(logits).mul_(gamma).lerp_(p.new_ones(()), p).mul_(p.pow_(gamma))


class _Background(torch.autograd.Function):
    """With p = sigmoid(x), a negative costs p ** gamma × softplus(x), before it is weighted."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        background: Tensor,
        classes: Tensor | None,
        foreground: Tensor,
        gamma: float | Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.gamma = gamma
        ctx.save_for_backward(logits, background, classes, foreground)
        sums = []
        for rows in _chunks(logits):
            x = logits[:, rows].float()
            loss = x.sigmoid().pow_(gamma).mul_(F.softplus(x))
            if classes is not None:
                loss.mul_(classes[:, None])
            sums.append(loss.sum(dim=2).mul_(background[:, rows]).sum())
        return torch.stack(sums).sum(), logits.flatten(0, 1)[foreground].float()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, background, classes, foreground = ctx.saved_tensors
        weight = (background * gradients[0])[..., None]
        gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
        for rows in _chunks(logits):
            slopes = slope(logits[:, rows].float(), ctx.gamma)
            if classes is not None:
                slopes.mul_(classes[:, None])
            torch.mul(slopes, weight[:, rows], out=gradient[:, rows])
        gradient.flatten(0, 1).index_add_(0, foreground, gradients[1].to(gradient.dtype))
        return gradient, None, None, None, None


def _chunks(logits: Tensor) -> Iterator[slice]:
    images, anchors, classes = logits.shape
    step = max(1, chunk_elements(logits.device) // (images * classes))
    return (slice(start, start + step) for start in range(0, anchors, step))
