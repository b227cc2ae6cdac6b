"""Which true box each anchor or proposal learns from. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from oidet.detectors.inputs import Targets
from oidet.detectors.ops.geometry import area, intersections, overlaps

BACKGROUND, IGNORED = -1, -2
CHUNK_ELEMENTS = 1 << 25
"""The size of temporaries: bounded, but worth a kernel launch."""


class Rule(NamedTuple):
    pos_iou: float
    neg_iou: float
    min_pos_iou: float | None = None
    """A box whose best IoU reaches this also takes its best anchors; later boxes win."""
    assign_all_ties: bool = True
    """All anchors tied at that IoU, or only the first."""


class Sample(NamedTuple):
    chosen: Tensor
    """(B, samples) anchors or proposals."""
    box: Tensor
    """Their box, `BACKGROUND`, or `IGNORED` where there were too few to choose from."""


@torch.no_grad()
def assign(anchors: Tensor, usable: Tensor | None, targets: Targets, rule: Rule) -> Tensor:
    """(B, A): each anchor's box, `BACKGROUND` or `IGNORED`, by MMDetection's rules.

    `anchors` is (A, 4) or (B, A, 4). Those not `usable` are ignored and never matched. Boxes are
    taken a few at a time, so memory does not grow with their number.
    """
    images, count = len(targets.boxes), anchors.shape[-2]
    best = anchors.new_zeros(images, count)
    nearest = torch.zeros_like(best, dtype=torch.long)
    low_quality = torch.zeros_like(best)
    step = max(1, CHUNK_ELEMENTS // (images * count))
    for start in range(0, targets.boxes.shape[1], step):
        iou = overlaps(targets.boxes[:, start : start + step], anchors)
        if usable is not None:
            iou.mul_(usable[:, None])
        value, box = iou.max(dim=1)
        nearest = torch.where(value > best, box + start, nearest)
        best = torch.maximum(best, value)
        if rule.min_pos_iou is not None:
            top, first = iou.max(dim=2, keepdim=True)
            number = torch.arange(start + 1, start + 1 + iou.shape[1], device=iou.device)[:, None]
            claim = (number * ((top >= rule.min_pos_iou) & (top > 0))).float()
            if rule.assign_all_ties:
                low_quality = torch.maximum(low_quality, iou.eq_(top).mul_(claim).amax(dim=1))
            else:
                low_quality.scatter_reduce_(1, first[..., 0], claim[..., 0], "amax")
    background = best < rule.neg_iou
    for start in range(0, targets.regions.shape[1], step):
        regions = targets.regions[:, start : start + step]
        background &= intersections(regions, anchors).amax(dim=1) < 0.5 * area(anchors)
    if usable is not None:
        background &= usable
    box = torch.where(best >= rule.pos_iou, nearest, torch.where(background, BACKGROUND, IGNORED))
    return torch.where(low_quality > 0, low_quality.long() - 1, box)


def sample(box: Tensor, count: int, positive_share: float, draw: Tensor | None = None) -> Sample:
    """`count` of each row of an assignment at random, at most `positive_share` of them positive.
    `draw` has a uniform number for each entry, if they have been drawn already."""
    count, positives = (min(n, box.shape[1]) for n in (count, int(count * positive_share)))
    draw = torch.rand(box.shape, device=box.device) if draw is None else draw
    priority = torch.where(box == BACKGROUND, draw, -1)
    value, chosen = torch.where(box >= 0, draw, -1).topk(positives, dim=1)
    priority.scatter_reduce_(1, chosen, torch.where(value >= 0, 2.0, -1.0), "amax")
    value, index = priority.topk(count, dim=1)
    return Sample(index, torch.where(value >= 0, box.gather(1, index), IGNORED))
