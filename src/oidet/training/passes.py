"""Letting micro-batches share a forward and backward pass. With two images in a pass, a large GPU
spends most of its time waiting for its next kernel to be launched.

Only micro-batches of one shape share a pass. Padding one to another's shape would change its
features, and with that the result would depend on the kind and number of GPUs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oidet.detectors.backbones.resnet import FixedStatisticsNorm
from oidet.detectors.base import ModelPart
from oidet.detectors.inputs import Images, Targets
from oidet.detectors.networks.base import Network
from oidet.detectors.ops.sharing import MicroBatch, Sharing
from oidet.errors import InputError
from oidet.parts import describe, label, targets_in

LARGE_GPU_BYTES = 36e9
AUTO_MICRO_BATCHES, AUTO_PIXELS = 4, 8 * 1024**2
"""On a large GPU, `auto` stays within both. The published recipes fit."""


def micro_batches_per_pass(
    wanted: int | str, network: Network, micro_batch: int, accumulation: int, device: torch.device
) -> int:
    """The largest number up to `wanted` that divides a device's micro-batches of a step."""
    if isinstance(wanted, str):
        size = network.input_size
        fitting = AUTO_PIXELS // (micro_batch * (size.long_side or size.short_side) ** 2)
        suits = _gpu_bytes(device) >= LARGE_GPU_BYTES and not _obstacle(network)
        wanted = min(AUTO_MICRO_BATCHES, fitting) if suits else 1
    return next((n for n in range(min(wanted, accumulation), 1, -1) if accumulation % n == 0), 1)


def require_shareable(network: Network) -> None:
    if obstacle := _obstacle(network):
        raise InputError(
            f"Micro-batches cannot share a pass with {obstacle}. Leave out micro_batches_per_pass, "
            "or raise micro_batch instead."
        )


def merged(
    images: Sequence[Images], targets: Sequence[Targets], seeds: Sequence[int]
) -> tuple[Images, Targets, Sharing]:
    """Micro-batches of one shape as one batch."""
    own = [
        MicroBatch(len(x.labels), x.labels.shape[1], seed)
        for x, seed in zip(targets, seeds, strict=True)
    ]
    owner = torch.tensor([number for number, x in enumerate(own) for _ in range(x.images)])
    boxes, labels, regions, _ = zip(*targets, strict=True)
    return (
        Images(*map(torch.cat, zip(*images, strict=True))),
        Targets(_joined(boxes), _joined(labels, -1), _joined(regions)),
        Sharing(own, owner[:, None] == owner),
    )


def _joined(parts: Sequence[Tensor], fill: int = 0) -> Tensor:
    padded = []
    for part in parts:
        lacking = [max(x.shape[i] for x in parts) - part.shape[i] for i in range(1, part.ndim)]
        padded.append(F.pad(part, [n for end in lacking[::-1] for n in (0, end)], value=fill))
    return torch.cat(padded)


def _obstacle(network: Network) -> str | None:
    """What would let one micro-batch's images change another's loss."""
    for part in network.modules():
        if isinstance(part, ModelPart) and not part.shares_passes:
            return label(part)
        if isinstance(part, nn.BatchNorm2d) and not isinstance(part, FixedStatisticsNorm):
            return "live BatchNorm statistics (model.frozen=false)"
    return next(iter(targets_in(describe(network))), None)


def _gpu_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
