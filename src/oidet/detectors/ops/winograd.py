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
        padded, (height, width) = _padded(x, 1), x.shape[2:]
        shape = (len(x), len(weight), *(side - 2 for side in padded.shape[2:]))
        out = torch.empty(shape, memory_format=torch.channels_last)
        filters = [_filters(part).mT for part in weight.split(CHANNELS)]
        shifts = (x.new_zeros(len(weight)) if bias is None else bias).split(CHANNELS)
        for windows, tiles in zip(_bands(padded, 6), _bands(out, 4), strict=True):
            inputs = _mixed(INPUTS, windows)
            for own, shift, place in zip(filters, shifts, tiles.split(CHANNELS, -1), strict=True):
                torch.add(_mixed(OUTPUTS, inputs @ own).view_as(place), shift, out=place)
        return out if shape[2:] == x.shape[2:] else out[..., :height, :width].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), gradient = ctx.saved_tensors, _padded(gradients[0], 0)
        padded, (height, width) = _padded(x, 1), x.shape[2:]
        filters = [_filters(part) for part in weight.split(CHANNELS)]
        to_padded, to_filters = torch.zeros_like(padded), list(map(torch.zeros_like, filters))
        bands = zip(_bands(padded, 6), _bands(to_padded, 6), _bands(gradient, 4), strict=True)
        for windows, to_windows, tiles in bands:
            inputs = _mixed(INPUTS, windows)
            to_inputs = torch.zeros_like(inputs)
            for own, to_own, part in zip(
                filters, to_filters, tiles.split(CHANNELS, -1), strict=True
            ):
                to_products = _mixed(OUTPUTS.T, part)
                to_own.baddbmm_(to_products.mT, inputs)
                to_inputs.baddbmm_(to_products, own)
            spread = _mixed(INPUTS.T, to_inputs).view_as(to_windows)
            for piece in product([slice(4), slice(4, 6)], repeat=2):  # the windows overlap
                to_windows[piece].add_(spread[piece])
        to_weight = torch.cat([_mixed(WEIGHTS.T, x).transpose(0, 1) for x in to_filters])
        return (
            to_padded[..., 1 : height + 1, 1 : width + 1],
            to_weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2),
            gradient.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None,
        )


def _padded(x: Tensor, margin: int) -> Tensor:
    """With zeros up to whole tiles, and then around them."""
    sides = (margin, margin + -x.shape[3] % 4, margin, margin + -x.shape[2] % 4)
    x = x.contiguous(memory_format=torch.channels_last)
    return F.pad(x, sides) if any(sides) else x


def _bands(x: Tensor, side: int) -> list[Tensor]:
    """Squares that lie 4 apart, as views of (side, side, rows, columns, channels)."""
    squares = x.unfold(2, side, 4).unfold(3, side, 4).permute(0, 4, 5, 2, 3, 1)
    count = -(-squares.shape[3] * squares.shape[4] // TILES)
    return [band for image in squares for band in image.chunk(count, dim=2)]


def _filters(weight: Tensor) -> Tensor:
    return _mixed(WEIGHTS, weight.permute(2, 3, 0, 1))


def _mixed(transform: Tensor, squares: Tensor) -> Tensor:
    """From (cells of a square, ..., channels) to (the transform's rows, the rest, channels)."""
    mixed = transform @ squares.reshape(transform.shape[1], -1)
    return mixed.view(len(transform), -1, squares.shape[-1])
