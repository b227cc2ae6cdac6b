"""A pyramid for a backbone whose maps all have one stride, as a plain vision transformer's do.

Its levels are made from that one map, as in ViTDet (Li, Mao, Girshick and He, 2022). A patch is too
coarse to place a small object, so the finer levels also get two convolutions of the picture itself,
after ViT-Adapter's spatial prior (Chen et al., 2023).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEM = 24


class SimplePyramid(nn.Module):
    """From maps of stride 16 to levels from stride `finest` to 32."""

    def __init__(self, widths: Sequence[int], channels: int, finest: int) -> None:
        super().__init__()
        self.strides = [stride for stride in (4, 8, 16, 32) if stride >= finest]
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.mixer = _block(channels, channels, 1)
        self.stem = nn.Sequential(nn.Conv2d(3, STEM, 4, 4), nn.ReLU()) if finest < 16 else None
        self.details = nn.ModuleList(_block(STEM, channels, s // 4) for s in self.strides[:-2])
        self.outputs = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1) for _ in self.strides
        )

    def forward(self, pixels: Tensor, maps: list[Tensor]) -> list[Tensor]:
        x = torch.stack([conv(x) for conv, x in zip(self.laterals, maps, strict=True)]).mean(dim=0)
        x = x.contiguous(memory_format=torch.channels_last)
        x = x + self.mixer(x)
        stem = self.stem and self.stem(pixels)
        details = [detail(stem) for detail in self.details]
        levels = [y + F.interpolate(x, y.shape[-2:], mode="bilinear") for y in details]
        levels += [x, F.avg_pool2d(x, 2, ceil_mode=True)]
        return [conv(level) for conv, level in zip(self.outputs, levels, strict=True)]


def _block(before: int, after: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(before, after, 3, stride, padding=1)
    return nn.Sequential(conv, nn.GroupNorm(math.gcd(after, 8), after), nn.ReLU())
