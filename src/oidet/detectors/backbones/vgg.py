"""VGG-16 with SSD300's extra layers, which needs no pyramid on top."""

import logging
import re

import torch
from torch import Tensor, nn
from torchvision.models import vgg16
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG

from oidet.detectors.backbones.base import Backbone
from oidet.detectors.pretrained import load_exactly

log = logging.getLogger(__name__)


class VGG16(SSDFeatureExtractorVGG, Backbone):
    name = "vgg16"
    shares_passes = True
    dense_parts = ("forward",)
    channels, strides = (512, 1024, 512, 256, 256, 256), (8, 16, 32, 64, 100, 300)
    std = (1.0, 1.0, 1.0)  # Caffe's VGG expects unscaled pixels
    fixes = ("channels", "first_level", "anchor_scale")
    """SSD's settings that have no effect with this backbone."""

    def __init__(self) -> None:
        with torch.device("meta"):  # VGG's classifier is 120M weights that SSD throws away
            layers = vgg16().features
        for layer in layers.to_empty(device="cpu"):
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                nn.init.zeros_(layer.bias)
        super().__init__(layers, highres=False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(SSDFeatureExtractorVGG.forward(self, pixels).values())

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        weights = {
            vgg_key(k): v for k, v in weights.items() if re.fullmatch(r"features\.\d+\.\w+", k)
        }
        own = self.state_dict()
        fresh = [key for key in own if not key.startswith(("features.", "extra.0."))]
        if not any(key.startswith("extra.0.7.") for key in weights):
            fresh += [key for key in own if key.startswith("extra.0.7.")]
            log.warning("These weights have no conv6 and conv7, unlike the published Caffe VGG.")
        load_exactly(self, {key: own[key] for key in fresh} | weights)


def vgg_key(key: str) -> str:
    """`features.N.*` of MMDetection's VGG, as torchvision's SSD backbone names it."""
    _, layer, kind = key.split(".")
    if int(layer) < 23:
        return key
    if int(layer) < 30:
        return f"extra.0.{int(layer) - 23}.{kind}"
    return f"extra.0.7.{int(layer) - 30}.{kind}"
