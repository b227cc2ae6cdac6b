"""A pyramid as one table with a row for each cell, so that sparse reads span all its levels."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class FeatureTable:
    def __init__(self, features: Sequence[Tensor]) -> None:
        levels = [feature.permute(0, 2, 3, 1).flatten(1, 2) for feature in features]
        starts = [0, *accumulate(level.shape[1] for level in levels)]
        self.features, self.cells = features, starts[-1]
        self.rows = torch.cat(levels, dim=1).flatten(0, 1)
        """(B × cells, channels), in the order image, level, row, column."""
        layout = [starts[:-1], *zip(*(feature.shape[-2:] for feature in features), strict=True)]
        if torch.jit.is_tracing():  # sizes are then tensors, which keep the graph's sizes open
            on_device = torch.stack([torch.stack([x + 0 * self.cells for x in r]) for r in layout])
        else:
            on_device = torch.tensor(layout).to(self.rows.device, non_blocking=True)
        self.starts, self.heights, self.widths = on_device

    def patches(self, cell: Tensor) -> Tensor:
        """The zero-padded 3 × 3 around each of (B, N) cells, as (B, N, 9 × channels)."""
        level = torch.bucketize(cell, self.starts, right=True)[..., None] - 1
        start, height, width = self.starts[level], self.heights[level], self.widths[level]
        around = torch.arange(9, device=cell.device)
        y = (cell[..., None] - start) // width + around // 3 - 1
        x = (cell[..., None] - start) % width + around % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        image = torch.arange(len(cell), device=cell.device)[:, None, None]
        index = image * self.cells + (start + y * width + x) * inside
        values = self.rows.index_select(0, index.flatten()) * inside.view(-1, 1)
        return values.view(*cell.shape, -1)
