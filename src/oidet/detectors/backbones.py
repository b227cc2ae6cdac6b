"""Feature extractors. They are built here because torchvision's builders change which layers
train, and which BatchNorm they use, when given no weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18, resnet50, vgg16
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.ssd import SSDFeatureExtractorVGG
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from oidet.detectors.settings import ModelSettings

WIDTHS = {
    "resnet50": (256, 512, 1024, 2048),
    "resnet18": (64, 128, 256, 512),
    "tiny": (32, 64, 96, 128),
}


class FixedStatisticsNorm(nn.BatchNorm2d):
    """BatchNorm whose scale and shift train while its mean and variance stay."""

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class P6P7FromC5(LastLevelP6P7):
    """P6 from the backbone's last stage, and no ReLU before P7."""

    def forward(
        self, pyramid: list[Tensor], stages: list[Tensor], names: list[str]
    ) -> tuple[list[Tensor], list[str]]:
        p6 = self.p6(stages[-1])
        return [*pyramid, p6, self.p7(p6)], [*names, "p6", "p7"]


def pyramid(settings: ModelSettings) -> tuple[BackboneWithFPN, list[int]]:
    """A ResNet with a feature pyramid, and the strides of its levels."""
    first, widths = settings.first_level, WIDTHS[settings.backbone]
    two_more = settings.name == "retinanet"
    backbone = BackboneWithFPN(
        _resnet(settings),
        {f"layer{level - 1}": str(level - first) for level in range(first, 6)},
        list(widths[first - 2 :]),
        settings.channels,
        P6P7FromC5(widths[-1], settings.channels) if two_more else LastLevelMaxPool(),
    )
    xavier(backbone.fpn)
    return backbone, [2**level for level in range(first, 8 if two_more else 7)]


def ssd_vgg() -> SSDFeatureExtractorVGG:
    with torch.device("meta"):  # VGG's classifier is 120M weights that SSD throws away
        layers = vgg16().features
    for layer in layers.to_empty(device="cpu"):
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return SSDFeatureExtractorVGG(layers, highres=False)


def xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)


def _resnet(settings: ModelSettings) -> nn.Module:
    norm = FixedStatisticsNorm if settings.frozen else nn.BatchNorm2d
    if settings.backbone == "tiny":
        body = _tiny_resnet(norm)
    else:
        build = resnet50 if settings.backbone == "resnet50" else resnet18
        body = build(norm_layer=norm, zero_init_residual=True)
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(
            not (settings.frozen and name.startswith(("conv1", "bn1", "layer1")))
        )
    return body


def _tiny_resnet(norm: type[nn.BatchNorm2d]) -> nn.Module:
    """Half a million weights, to train from scratch on a CPU."""
    widths = (16, *WIDTHS["tiny"])
    body = nn.Sequential()
    body.add_module("conv1", Conv2dNormActivation(3, widths[0], stride=2, norm_layer=norm))
    for stage in range(1, 5):
        before, width = widths[stage - 1 : stage + 1]
        layers = [Conv2dNormActivation(before, width, stride=2, norm_layer=norm)]
        layers += [BasicBlock(width, width, norm_layer=norm)] * (stage in (2, 3))
        body.add_module(f"layer{stage}", nn.Sequential(*layers))
    return body
