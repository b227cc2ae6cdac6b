"""BatchNorm with fixed statistics, and folding it into the convolution before it.

Such a norm only scales and shifts each channel, which the convolution's weights can do as well.
That saves a pass over every feature map, and in training the copy that the norm would keep of it.
"""

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

from oidet.detectors.ops.convolution import is_plain_cpu_work


class FixedStatisticsNorm(nn.BatchNorm2d):
    """BatchNorm whose scale and shift train while its mean and variance stay."""

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class FoldingBottleneck(Bottleneck):
    """It folds only on a CPU. On a GPU, scaling the weights would launch more kernels than the
    norm does, and launches are what a step waits for there."""

    def forward(self, x: Tensor) -> Tensor:
        if not (isinstance(self.bn1, FixedStatisticsNorm) and is_plain_cpu_work(x)):
            return super().forward(x)
        out = _folded(x, self.conv1, self.bn1).relu_()
        out = _folded(out, self.conv2, self.bn2).relu_()
        shortcut = x if self.downsample is None else _folded(x, *self.downsample)
        return _folded(out, self.conv3, self.bn3).add_(shortcut).relu_()


def _folded(x: Tensor, layer: nn.Conv2d, norm: FixedStatisticsNorm) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = layer.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return layer._conv_forward(x, weight, bias)
