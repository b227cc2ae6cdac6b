"""Focal loss over anchors × classes, with no dense targets, in one sweep over the logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from oidet.detectors.ops.assignment import CHUNK_ELEMENTS


def sweep(
    logits: Tensor, background: Tensor, classes: Tensor | None, gamma: float | Tensor
) -> tuple[Tensor, Tensor]:
    """The background's summed loss and its gradient, which share most of their arithmetic.
    Compiled, this is one kernel. Otherwise it goes by chunks, to keep its temporaries small."""
    # Until the scaler has multiplied them, most slopes are too small for float16.
    kind = torch.float32 if logits.dtype == torch.float16 else logits.dtype
    if torch.compiler.is_compiling():
        losses, slopes = _terms(logits, classes, gamma)
        return (losses * background).sum(), (slopes * background[..., None]).to(kind)
    sums, gradient = [], logits.new_empty(logits.shape, dtype=kind)
    for rows in _chunks(logits):
        losses, slopes = _terms(logits[:, rows], classes, gamma)
        torch.mul(slopes, background[:, rows, None], out=gradient[:, rows])
        sums.append(losses)
    return torch.cat(sums, dim=1).mul_(background).sum(), gradient


def background_loss(
    logits: Tensor,
    background: Tensor,
    classes: Tensor | None,
    foreground: Tensor,
    gamma: float | Tensor,
    sweep: Callable[..., tuple[Tensor, Tensor]] = sweep,
) -> tuple[Tensor, Tensor]:
    """The summed loss of the `background` anchors, and the logits of the `foreground` ones.

    `logits` is (B, A, K), `background` (B, A) weights, `classes` (B, K) weights or None for 1,
    and `foreground` indexes B × A. Taking its rows here lets both gradients share one buffer.
    `gamma` is one exponent, or one for each class.
    """
    with torch.no_grad():
        loss, gradient = sweep(logits.detach(), background, classes, gamma)
    return _KnownGradient.apply(logits, loss, gradient, foreground)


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
    return _terms(logits, None, gamma)[1]


def _terms(logits: Tensor, classes: Tensor | None, gamma: float | Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's loss, and each logit's `slope`. With p = sigmoid(x), a negative costs
    p ** gamma × softplus(x), whose derivative is gamma × that × (1 - p) + p ** gamma × p."""
    x = logits.float()
    p = x.sigmoid()
    focus = p.pow(gamma) if classes is None else p.pow(gamma).mul_(classes[:, None])
    losses = F.softplus(x).mul_(focus)
    return losses.sum(dim=-1), losses.mul_(gamma).lerp_(focus, p)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        _, _, gradient, foreground = inputs
        ctx.save_for_backward(gradient, foreground)

    @staticmethod
    def forward(
        logits: Tensor, loss: Tensor, gradient: Tensor, foreground: Tensor
    ) -> tuple[Tensor, Tensor]:
        return loss.clone(), logits.flatten(0, 1)[foreground].float()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        gradient, foreground = ctx.saved_tensors
        gradient = gradient * gradients[0]
        gradient.flatten(0, 1).index_add_(0, foreground, gradients[1].to(gradient.dtype))
        return gradient, None, None, None


def _chunks(logits: Tensor) -> Iterator[slice]:
    images, anchors, classes = logits.shape
    step = max(1, CHUNK_ELEMENTS // (images * classes))
    return (slice(start, start + step) for start in range(0, anchors, step))
