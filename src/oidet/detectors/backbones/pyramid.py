"""A feature pyramid (FPN) over any backbone."""

from typing import NamedTuple

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from oidet.detectors.backbones.base import BACKBONES, Backbone
from oidet.detectors.backbones.simple_pyramid import SimplePyramid
from oidet.errors import InputError
from oidet.parts import label, named
from oidet.schema.catalogue import require


class Deepest(NamedTuple):
    """The backbone's own last output, before the pyramid has narrowed it."""

    features: Tensor
    """(B, channels, H ÷ stride, W ÷ stride)"""
    stride: int
    summary: Tensor | None
    """(B, channels, 1, 1), if the backbone gives one."""


class Pyramid(nn.Module):
    """The backbone's maps from stride 2 ** `first_level` on, each with `channels` channels, and
    one coarser level above them. With `p6_p7` there are two, as in RetinaNet."""

    dense_parts = ("levels_and_deepest",)

    def __init__(
        self, backbone: Backbone | str, channels: int, first_level: int, *, p6_p7: bool = False
    ) -> None:
        super().__init__()
        require("model.", channels=channels, first_level=first_level)
        self.body: Backbone = named(BACKBONES, "model.backbone", backbone)
        if self.body.plain:
            self.simple = SimplePyramid(self.body.channels, channels, 2**first_level)
            self.above = P6P7FromC5(channels, channels) if p6_p7 else LastLevelMaxPool()
            strides = self.simple.strides
        else:
            strides = self._doubling_strides(first_level)
            self.used = slice(-len(strides), None)
            widths = list(self.body.channels[self.used])
            above = P6P7FromC5(widths[-1], channels) if p6_p7 else LastLevelMaxPool()
            self.fpn = FeaturePyramidNetwork(widths, channels, above)
            xavier(self.fpn)
        self.strides = [*strides, 2 * strides[-1], *[4 * strides[-1]] * p6_p7]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.levels_and_deepest(pixels)[0]

    def levels_and_deepest(self, pixels: Tensor) -> tuple[list[Tensor], Deepest]:
        maps = list(self.body(pixels))
        summary = maps.pop() if self.body.summarises else None
        if self.body.plain:
            levels = self.simple(pixels, maps)
            levels = self.above(levels, levels, [])[0]
        else:
            levels = list(self.fpn({str(i): x for i, x in enumerate(maps[self.used])}).values())
        return levels, Deepest(maps[-1], self.body.strides[-1], summary)

    def _doubling_strides(self, first_level: int) -> list[int]:
        strides = [stride for stride in self.body.strides if stride >= 2**first_level]
        if not strides or strides != [2 ** (first_level + i) for i in range(len(strides))]:
            raise InputError(
                f"With model.first_level={first_level}, the backbone's strides must double from "
                f"{2**first_level} on, but {label(self.body)} has {list(self.body.strides)}."
            )
        return strides


class P6P7FromC5(LastLevelP6P7):
    """P6 from the backbone's last stage, and no ReLU before P7."""

    def forward(
        self, pyramid: list[Tensor], stages: list[Tensor], names: list[str]
    ) -> tuple[list[Tensor], list[str]]:
        p6 = self.p6(stages[-1])
        return [*pyramid, p6, self.p7(p6)], [*names, "p6", "p7"]


def xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
