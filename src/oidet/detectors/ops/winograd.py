"""A 3 × 3 convolution by Winograd's F(4 × 4, 3 × 3), as in Lavin and Gray (2016).

A 4 × 4 tile of the output takes 36 multiplications for each pair of channels, instead of 144.
cuDNN has this algorithm, but PyTorch's CPU kernels do not.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

TILES, CHANNELS = 256, 256
"""So many are worked on at a time, which keeps the temporaries within the processor's cache."""


def _transforms() -> list[Tensor]:
    """Those of a tile's 36 inputs, its 9 weights and its 16 outputs. They come from evaluating
    polynomials at infinity and at five points, which round less than the usual 0, ±1 and ±2."""
    powers = torch.tensor([0, 1, -1, 0.5, -2]).double()[:, None] ** torch.arange(6)
    at = [torch.cat([powers[:, :terms], torch.eye(terms)[-1:]]) for terms in (6, 3, 4)]
    along_one_axis = (x.contiguous() for x in (at[0].inverse().T, at[1], at[2].T))
    return [torch.kron(x, x).float() for x in along_one_axis]


INPUTS, WEIGHTS, OUTPUTS = _transforms()


def winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` in float32, with channels last in memory."""
    return _Winograd.apply(x, weight, bias)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        (height, width), bands = x.shape[2:], _bands(x)
        shape = (len(x), len(weight), height + -height % 4, width + -width % 4)
        out = torch.empty(shape, memory_format=torch.channels_last)
        lazily = (_filters(part).mT for part in weight.split(CHANNELS))
        filters = list(lazily) if len(bands) > 1 else lazily  # they are four times the weights
        shifts = (x.new_zeros(len(weight)) if bias is None else bias).split(CHANNELS)
        for band in bands:
            inputs = _mixed(INPUTS, _squares(x, band, 1))
            for own, shift, part in zip(filters, shifts, out.split(CHANNELS, 1), strict=True):
                place = _squares(part, band, 0)
                torch.add(_mixed(OUTPUTS, inputs @ own).view_as(place), shift, out=place)
        return out if shape[2:] == x.shape[2:] else out[..., :height, :width].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), parts = ctx.saved_tensors, gradients[0].split(CHANNELS, 1)
        height, width = x.shape[2:]
        filters = [_filters(part) for part in weight.split(CHANNELS)]
        to_filters = list(map(torch.zeros_like, filters))
        to_padded = x.new_zeros(len(x), height + -height % 4 + 2, width + -width % 4 + 2, len(x[0]))
        for image, top, bottom in _bands(x):
            inputs = _mixed(INPUTS, _squares(x, (image, top, bottom), 1))
            to_inputs = torch.zeros_like(inputs)
            for own, to_own, part in zip(filters, to_filters, parts, strict=True):
                to_products = _mixed(OUTPUTS.T, _squares(part, (image, top, bottom), 0))
                to_own.baddbmm_(to_products.mT, inputs)
                to_inputs.baddbmm_(to_products, own)
            to_windows = _unfolded(to_padded[image, top : bottom + 2], 6)
            spread = _mixed(INPUTS.T, to_inputs).view_as(to_windows)
            for piece in product([slice(4), slice(4, 6)], repeat=2):  # the windows overlap
                to_windows[piece].add_(spread[piece])
        to_weight = torch.cat([_mixed(WEIGHTS.T, x).transpose(0, 1) for x in to_filters])
        return (
            to_padded[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2),
            to_weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2),
            gradients[0].sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None,
        )


def _bands(x: Tensor) -> list[tuple[int, int, int]]:
    """Each is an image, and the first row and the end of some of its rows of tiles."""
    rows, columns = (-(-side // 4) for side in x.shape[2:])
    tops = torch.arange(0, 4 * rows, 4).chunk(-(-rows * columns // TILES))
    return [(image, int(own[0]), int(own[-1]) + 4) for image in range(len(x)) for own in tops]


def _squares(x: Tensor, band: tuple[int, int, int], margin: int) -> Tensor:
    """A band's tiles with a margin, and zeros beyond the map. Without zeros, they are a view."""
    (height, width), (image, top, bottom) = x.shape[2:], band
    rows = x[image, :, max(0, top - margin) : bottom + margin].permute(1, 2, 0)
    zeros = (margin, margin + -width % 4, max(0, margin - top), max(0, bottom + margin - height))
    return _unfolded(F.pad(rows, (0, 0, *zeros)) if any(zeros) else rows, 4 + 2 * margin)


def _unfolded(rows: Tensor, side: int) -> Tensor:
    """Squares that lie 4 apart, as a view of (side, side, rows, columns, channels)."""
    return rows.unfold(0, side, 4).unfold(1, side, 4).permute(3, 4, 0, 1, 2)


def _filters(weight: Tensor) -> Tensor:
    return _mixed(WEIGHTS, weight.permute(2, 3, 0, 1))


def _mixed(transform: Tensor, squares: Tensor) -> Tensor:
    """From (cells of a square, ..., channels) to (the transform's rows, the rest, channels)."""
    mixed = transform @ squares.reshape(transform.shape[1], -1)
    return mixed.view(len(transform), -1, squares.shape[-1])
