"""RetinaNet on torchvision's head, with MMDetection's anchors, assignment and normaliser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead

from oidet.detectors.backbones.base import Backbone
from oidet.detectors.backbones.pyramid import Pyramid
from oidet.detectors.inputs import Images, InputSize, Normalise, Targets
from oidet.detectors.losses.base import ClassLoss, Level
from oidet.detectors.networks.base import Network, convolutional_loss, rows_by_class
from oidet.detectors.ops.anchors import GridAnchors
from oidet.detectors.ops.assignment import Rule, assign
from oidet.detectors.ops.convolution import convolve, reroute
from oidet.detectors.ops.geometry import UNIT, by_anchor, encode
from oidet.detectors.ops.selection import Found, above_threshold, best_pairs
from oidet.errors import require_number

RULE = Rule(pos_iou=0.5, neg_iou=0.4, min_pos_iou=0)


class RetinaNet(Network):
    """The defaults are the published run's. `head_convs` is the depth of each tower."""

    name = "retinanet"
    calibrates = True

    def __init__(
        self,
        classes: int,
        backbone: Backbone | str = "resnet50",
        loss: ClassLoss | str | None = None,
        *,
        short_side: int = 800,
        long_side: int | None = 1024,
        channels: int = 256,
        first_level: int = 3,
        anchor_scale: float = 4,
        head_convs: int = 4,
    ) -> None:
        super().__init__()
        require_number("model.anchor_scale", anchor_scale, 0.1)
        require_number("model.head_convs", head_convs, 0, 4)
        self.input_size = InputSize(short_side, long_side)
        self.backbone = Pyramid(backbone, channels, first_level, p6_p7=True)
        self.normalise = Normalise(self.backbone.body.mean, self.backbone.body.std)
        self.loss = convolutional_loss(loss or "focal")
        scales = [anchor_scale * 2 ** (octave / 3) for octave in range(3)]
        self.anchor_generator = GridAnchors.pyramid(self.backbone.strides, scales)
        self.shapes, self.columns = 3 * len(scales), classes + self.loss.extra_columns
        self.head = RetinaNetHead(channels, self.shapes, self.columns)
        nn.init.constant_(self.head.classification_head.cls_logits.bias, self.loss.bias)
        for head in self.head.children():
            head.conv = head.conv[:head_convs]
        reroute(self)

    def class_layers(self) -> list[Any]:
        return [self.head.classification_head.cls_logits]

    def class_rows(self, classes: int) -> dict[str, Tensor]:
        rows = torch.arange(self.shapes * (classes + self.loss.extra_columns)).view(self.shapes, -1)
        return {"head.classification_head.cls_logits": rows_by_class(rows.T, classes)}

    def features(self, images: Images) -> list[Tensor]:
        return self.backbone(self.normalise(images))

    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        features = self.features(images)
        grids = self.anchor_generator(features)
        inside = self.anchor_generator.inside(features, images.sizes, self.input_size.pad_to)
        matched = assign(torch.cat(grids), inside, targets, RULE)
        by_level = matched.split([len(anchors) for anchors in grids], dim=1)
        foregrounds = [(box >= 0).flatten().nonzero()[:, 0] for box in by_level]

        head = self.head.classification_head
        weight, bias = head.cls_logits.weight, head.cls_logits.bias
        if (columns := self.loss.columns(targets)) is not None:
            shapes = torch.arange(self.shapes, device=weight.device)[:, None]
            used = (shapes * self.columns + columns).flatten()
            weight, bias = weight.index_select(0, used), bias.index_select(0, used)

        levels, parts = [], []
        for feature, anchors, box, rows in zip(features, grids, by_level, foregrounds, strict=True):
            logits = convolve(head.conv(feature), weight, bias)
            levels.append(Level(by_anchor(logits, len(bias) // self.shapes), box, rows))
            deltas = self._deltas(feature).flatten(0, 1).index_select(0, rows).float()
            image, anchor = rows // len(anchors), rows % len(anchors)
            parts.append((deltas, anchors[anchor], targets.boxes[image, box[image, anchor]]))
        deltas, anchors, boxes = map(torch.cat, zip(*parts, strict=True))
        positives = (matched >= 0).sum(dim=1).clamp(min=1).sum()
        return {
            "class": self.loss.dense(levels, targets) / positives,
            "box": (deltas - encode(boxes, anchors, UNIT)).abs().sum() / positives,
        }

    def candidates(self, images: Images, score_threshold: float) -> list[Found]:
        return self.selector(images)(score_threshold)

    def selector(self, images: Images) -> Callable[[float], list[Found]]:
        features, head, loss = self.features(images), self.head.classification_head, self.loss
        outputs = [
            (by_anchor(head.cls_logits(head.conv(x)), self.columns), self._deltas(x), anchors)
            for x, anchors in zip(features, self.anchor_generator(features), strict=True)
        ]

        def select(score_threshold: float) -> list[Found]:
            levels, by_logit = [], loss.monotonic and not loss.norcal
            for logits, deltas, anchors in outputs:
                ranked = logits if by_logit else loss.calibrated(logits.float())
                best = best_pairs(ranked, deltas, anchors, UNIT, images.sizes)
                levels.append(best._replace(scores=loss.scores(best.scores)) if by_logit else best)
            return above_threshold(levels, score_threshold)

        return select

    def _deltas(self, feature: Tensor) -> Tensor:
        head = self.head.regression_head
        return by_anchor(head.bbox_reg(head.conv(feature)), 4)
