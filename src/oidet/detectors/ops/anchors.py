"""Anchors that are not rounded and have a fixed stride, unlike torchvision's."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn


class GridAnchors(nn.Module):
    """Anchors in the order level, row, column, shape."""

    cells: Tensor

    def __init__(self, strides: Sequence[int], sides: Sequence[Tensor], offset: float) -> None:
        """`sides` has each level's (shapes, 2) widths and heights; `offset` is in cells."""
        super().__init__()
        self.strides, self.counts = list(strides), [len(level) for level in sides]
        cells = [
            offset * stride + 0.5 * torch.cat([-level, level], dim=1)
            for stride, level in zip(strides, sides, strict=True)
        ]
        self.register_buffer("cells", torch.cat(cells), persistent=False)

    @classmethod
    def pyramid(cls, strides: Sequence[int], scales: Sequence[float]) -> Self:
        """Wide, square and tall anchors at each of `scales` times the stride."""
        stretch = torch.tensor([0.5, 1, 2]).sqrt()
        shapes = torch.stack([1 / stretch, stretch], dim=1)[:, None]
        sizes = torch.tensor(scales, dtype=torch.float32)[:, None]
        return cls(strides, [(s * shapes * sizes).reshape(-1, 2) for s in strides], 0)

    @classmethod
    def default_boxes(
        cls, strides: Sequence[int], sizes: Sequence[float], ratios: Sequence[Sequence[int]]
    ) -> Self:
        """SSD's: a square, a larger one, then a wide and a tall box for each ratio."""
        sides = []
        for size, larger, level in zip(sizes, sizes[1:], ratios, strict=False):
            stretch = torch.tensor([1.0, 1.0, *(x for r in level for x in (1 / r, r))]).sqrt()
            scale = torch.ones_like(stretch)
            scale[1] = math.sqrt(larger / size)
            sides.append(size * torch.stack([1 / stretch, stretch], dim=1) * scale[:, None])
        return cls(strides, sides, 0.5)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Each level's (anchors, 4) corners, always in float32."""
        return list(self._grid(features).levels)

    def inside(self, features: Sequence[Tensor], sizes: Tensor, multiple: int) -> Tensor:
        """(B, anchors): false over the padding that only other images of the batch made needed."""
        grid, own = self._grid(features), (sizes + multiple - 1) // multiple * multiple
        return (grid.x < own[:, :1]) & (grid.y < own[:, 1:])

    def _grid(self, features: Sequence[Tensor]) -> "_Grid":
        shapes = tuple(feature.shape[-2:] for feature in features)
        make = _grid if torch.jit.is_tracing() else _cached_grid
        return make(self.cells, tuple(self.counts), tuple(self.strides), shapes)


class _Grid(NamedTuple):
    levels: list[Tensor]
    x: Tensor
    y: Tensor
    """(anchors,): where each anchor's cell begins."""


def _grid(
    cells: Tensor, counts: Sequence[int], strides: Sequence[int], shapes: Sequence[Sequence[int]]
) -> _Grid:
    levels, places = [], []
    for cell, stride, shape in zip(cells.split(list(counts)), strides, shapes, strict=True):
        rows, columns = (torch.arange(n, device=cells.device) * stride for n in shape)
        y, x = (axis.flatten().float() for axis in torch.meshgrid(rows, columns, indexing="ij"))
        levels.append((torch.stack([x, y, x, y], dim=1)[:, None] + cell).reshape(-1, 4))
        places.append(torch.stack([x, y])[..., None].expand(-1, -1, cell.shape[0]).flatten(1))
    return _Grid(levels, *torch.cat(places, dim=1).unbind())


# Batches are padded to few shapes. What validation has made must also serve training.
_cached_grid = lru_cache(maxsize=16)(torch.inference_mode(False)(_grid))
