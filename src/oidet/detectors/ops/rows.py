"""Finding the rows of several masks, for which the host must wait until the device has counted."""

from collections.abc import Sequence

import torch
from torch import Tensor


def true_rows(masks: Sequence[Tensor]) -> list[Tensor]:
    """Where each flattened mask is true. On a GPU, one wait serves them all."""
    if masks[0].is_cpu or masks[0].is_mps or torch.jit.is_tracing():
        return [mask.flatten().nonzero()[:, 0] for mask in masks]
    counts = torch.stack([mask.sum() for mask in masks]).tolist()
    return [
        mask.flatten().nonzero_static(size=count)[:, 0]
        for mask, count in zip(masks, counts, strict=True)
    ]
