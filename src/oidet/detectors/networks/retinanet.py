"""RetinaNet on torchvision's head, with MMDetection's anchors, assignment and normaliser."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torchvision.models.detection.retinanet import RetinaNetHead

from oidet.detectors.backbones.base import Backbone
from oidet.detectors.backbones.pyramid import Pyramid
from oidet.detectors.inputs import Images, InputSize, Normalise, Targets
from oidet.detectors.losses.base import ClassLoss, Level
from oidet.detectors.networks.base import Network, convolutional_loss, rows_by_class
from oidet.detectors.ops.anchors import GridAnchors
from oidet.detectors.ops.assignment import Rule, assign
from oidet.detectors.ops.geometry import UNIT, by_anchor, encode, true_rows
from oidet.detectors.ops.selection import Found, above_threshold, best_pairs
from oidet.detectors.ops.sharing import ALONE, Sharing, weigh
from oidet.schema.catalogue import require

RULE = Rule(pos_iou=0.5, neg_iou=0.4, min_pos_iou=0)


class RetinaNet(Network):
    """The defaults are the published run's. `head_convs` is the depth of each tower."""

    name = "retinanet"
    shares_passes = True
    dense_parts = ("_towers",)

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
        require("model.", anchor_scale=anchor_scale, head_convs=head_convs)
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

    def class_layers(self) -> list[Any]:
        return [self.head.classification_head.cls_logits]

    def class_rows(self, classes: int) -> dict[str, Tensor]:
        rows = torch.arange(self.shapes * (classes + self.loss.extra_columns)).view(self.shapes, -1)
        return {"head.classification_head.cls_logits": rows_by_class(rows.T, classes)}

    def losses(
        self, images: Images, targets: Targets, sharing: Sharing = ALONE
    ) -> dict[str, Tensor]:
        features = self.backbone(self.normalise(images))
        grids = self.anchor_generator(features)
        inside = self.anchor_generator.inside(features, images.sizes, self.input_size.pad_to)
        matched = assign(torch.cat(grids), inside, targets, RULE)
        by_level = matched.split([len(anchors) for anchors in grids], dim=1)
        foregrounds = true_rows([box >= 0 for box in by_level])
        counts = (matched >= 0).sum(dim=1).clamp(min=1)
        weights, positives = sharing.weights(counts), counts.sum()

        columns = self.loss.columns(targets)
        levels, parts = [], []
        for feature, anchors, box, rows in zip(features, grids, by_level, foregrounds, strict=True):
            logits, deltas = self._outputs(feature, columns)
            levels.append(Level(logits, box, rows, weights))
            deltas = deltas.flatten(0, 1).index_select(0, rows).float()
            image, anchor = rows // len(anchors), rows % len(anchors)
            parts.append((deltas, anchors[anchor], image, box[image, anchor]))
        deltas, anchors, image, box = map(torch.cat, zip(*parts, strict=True))
        error = (deltas - encode(targets.boxes[image, box], anchors, UNIT)).abs()
        return {
            "class": self.loss.dense(levels, targets) / positives,
            "box": weigh(error, weights, image).sum() / positives,
        }

    def candidates(self, images: Images, score_threshold: float) -> list[Found]:
        return self.selector(images)(score_threshold)

    def selector(self, images: Images) -> Callable[[float], list[Found]]:
        features = self.backbone(self.normalise(images))
        loss = self.loss
        outputs = [
            (*self._outputs(x), anchors)
            for x, anchors in zip(features, self.anchor_generator(features), strict=True)
        ]

        def select(score_threshold: float) -> list[Found]:
            by_logit = loss.monotonic and not loss.norcal
            levels = []
            for logits, deltas, anchors in outputs:
                ranked = logits if by_logit else loss.calibrated(logits.float())
                best = best_pairs(ranked, deltas, anchors, UNIT, images.sizes)
                levels.append(best._replace(scores=loss.scores(best.scores)) if by_logit else best)
            return above_threshold(levels, score_threshold)

        return select

    def _outputs(self, feature: Tensor, columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One level's logits and box deltas."""
        hidden, deltas = self._towers(feature)
        layer = self.head.classification_head.cls_logits
        return class_logits(layer, hidden, self.shapes, columns), by_anchor(deltas, 4)

    def _towers(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        """All of the head but its layer for the logits, whose width may change with each batch."""
        classes, boxes = self.head.classification_head, self.head.regression_head
        return classes.conv(feature), boxes.bbox_reg(boxes.conv(feature))


def class_logits(layer: Any, x: Tensor, shapes: int, columns: Tensor | None) -> Tensor:
    """(B, anchors, columns) from a convolution that has all columns for each of a cell's `shapes`
    of anchors. Only the chosen `columns` are computed. None is all."""
    width = layer.out_channels // shapes
    if columns is None:
        return by_anchor(layer(x), width)
    # cuDNN plans anew for each number of channels, and the choice changes with every batch.
    padded = F.pad(columns, (0, -len(columns) % 32))
    rows = torch.arange(shapes * width, device=x.device).view(shapes, width)[:, padded].flatten()
    chosen = {name: weight.index_select(0, rows) for name, weight in layer.named_parameters()}
    return by_anchor(functional_call(layer, chosen, x), len(padded))[..., : len(columns)]
