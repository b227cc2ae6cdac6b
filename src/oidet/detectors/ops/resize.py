"""OpenCV's bilinear resize of uint8 pixels, in operations that ONNX has.

OpenCV computes in fixed point. Resizing in floats makes about one value in eight differ by a grey
level, which is enough to change which of two close boxes survives NMS.
"""

import torch
from torch import Tensor

ONE = 2048
"""OpenCV's weights have eleven bits."""


def resize_as_opencv(photo: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """(H, W, 3) uint8 to (height, width, 3) int32. The sides are tensors, for the tracer."""
    old_height, old_width, _ = torch._shape_as_tensor(photo).unbind()
    columns = _taps(old_width, width, merge_at_edges=True)
    parts = []
    for row, row_weight in _taps(old_height, height, merge_at_edges=False):
        lines = photo.index_select(0, row)
        left, right = (lines.index_select(1, x).int() * weight[:, None] for x, weight in columns)
        parts.append(_shifted(_shifted(left + right, 4) * row_weight[:, None, None], 16))
    return _shifted(parts[0] + parts[1] + 2, 2)


def _taps(old: Tensor, new: Tensor, *, merge_at_edges: bool) -> list[tuple[Tensor, Tensor]]:
    """The two lines that each new line is made of, and their weights."""
    step = (new.double() / old.double()).reciprocal()
    at = ((torch.arange(new).double() + 0.5) * step - 0.5).float()  # type: ignore[call-overload]
    last = (old - 1).float()
    if merge_at_edges:
        at = torch.minimum(at.clamp(min=0), last)
    low = at.floor()
    return [
        (torch.minimum(line.clamp(min=0), last).long(), (share * ONE).round().int())
        for line, share in ((low, 1 - (at - low)), (low + 1, at - low))
    ]


def _shifted(values: Tensor, bits: int) -> Tensor:
    return values.div(values.new_tensor(1 << bits), rounding_mode="trunc")
