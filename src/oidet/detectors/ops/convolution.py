"""Convolutions by the route that is quickest on their device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oidet.detectors.ops.geometry import by_anchor
from oidet.detectors.ops.winograd import CHANNELS, winograd

SLOW_PRODUCTS = all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))
"""An AMD processor with AVX-512. There PyTorch's convolutions do twice as many multiplications a
second as its matrix products, which leaves Winograd's algorithm behind on the way forward."""


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
    """A 3 × 3 convolution with a padding of 1.

    On a CPU, PyTorch's kernel for channels-last tensors takes up to six times as long on the way
    back as on the way forward. So a layer that learns leaves it at a smaller size than others do.
    """
    if not is_plain_cpu_work(x):
        return F.conv2d(x, weight, bias, stride, padding=1)
    learns, cells = torch.is_grad_enabled() and weight.requires_grad, x.shape[2] * x.shape[3]
    least_channels, least_cells = (64, 512) if learns else (128, 1024)
    large = min(weight.shape[:2]) >= least_channels and cells >= least_cells
    if stride == 1 and large and (learns or not SLOW_PRODUCTS):
        return winograd(x, weight, bias)
    heavy = len(weight) > 4 * CHANNELS and len(x) * cells < weight[0].numel()
    if heavy and not learns and bias is not None:
        # The weights outweigh the result, and the kernel copies them. In parts they stay in cache.
        parts = zip(weight.split(CHANNELS), bias.split(CHANNELS), strict=True)
        return torch.cat([F.conv2d(x, *part, stride, padding=1) for part in parts], dim=1)
    return F.conv2d(x, weight, bias, stride, padding=1)


def class_logits(layer: Any, x: Tensor, shapes: int, columns: Tensor | None = None) -> Tensor:
    """(B, anchors, columns) from a convolution that has all columns for each of a cell's `shapes`
    of anchors. None is all columns."""
    width = len(layer.weight) // shapes
    count = width if columns is None else len(columns)
    # A GPU's fast kernels need a multiple of 8 channels. cuDNN also plans anew for each number of
    # them, so a choice of columns, which changes with every batch, is rounded up further.
    spare = 0 if x.is_cpu else -count % (8 if columns is None else 32)
    if columns is None and not spare:
        return by_anchor(layer(x), width)
    rows = torch.arange(shapes * width, device=x.device).view(shapes, width)
    rows = F.pad(rows if columns is None else rows[:, columns], (0, spare)).flatten()
    logits = convolve(x, layer.weight.index_select(0, rows), layer.bias.index_select(0, rows))
    return by_anchor(logits, count + spare)[..., :count]


class Convolution(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(input, weight, bias, self.stride[0])


def reroute(network: nn.Module) -> None:
    """Let every ordinary 3 × 3 layer use `convolve`. Its weights and their names stay."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.stride in ((1, 1), (2, 2)):
            form = (layer.kernel_size, layer.padding, layer.dilation, layer.groups)
            if form == ((3, 3), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros":
                layer.__class__ = Convolution


def is_plain_cpu_work(x: Tensor) -> bool:
    if not x.is_cpu or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return x.dtype == torch.float32 and x.ndim == 4 and not torch.is_autocast_enabled("cpu")
