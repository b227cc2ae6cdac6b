"""The memory and time of TSD's head beside the standard one, at the published run's size.

That is 2 photos of 1024 × 800, 512 regions in each, and 500 classes. Each figure is of one pass
forward and back, in a process of its own. Memory is the peak, less what was held before the inputs
and weights were made.
"""

import multiprocessing
import resource
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import torch
from measuring import ratios, save, with_range
from torch import Tensor

from oidet.console import print_table
from oidet.detectors.heads.base import HeadTargets, Regions
from oidet.detectors.inputs import Images, Targets
from oidet.detectors.losses.base import Assigned
from oidet.detectors.networks.faster_rcnn import FasterRCNN
from oidet.detectors.ops.deformable_pool import deformable_pool
from oidet.detectors.ops.roi_align import FeatureTable

PHOTOS, REGIONS, CLASSES, HEIGHT, WIDTH = 2, 512, 500, 800, 1024
STRIDES = [4, 8, 16, 32]
SCOPES = {"pooling": "One pooling", "head": "The whole head", "step": "A training step"}


def boxes(count: int) -> Tensor:
    """From 16 pixels to most of the photo, so that every level of the pyramid is used."""
    sides = 16 * 48 ** torch.rand(PHOTOS, count, 1) * (0.7 + 0.3 * torch.rand(PHOTOS, count, 2))
    corner = torch.rand(PHOTOS, count, 2) * (torch.tensor([WIDTH, HEIGHT]) - sides)
    return torch.cat([corner, corner + sides], dim=2)


def work(scope: str, head: str, device: str) -> Callable[[], object]:
    if scope == "step":
        network = FasterRCNN(CLASSES, head=head).to(device, memory_format=torch.channels_last)
        optimiser = torch.optim.SGD([x for x in network.parameters() if x.requires_grad], 0, 0.9)
        for weight in optimiser.param_groups[0]["params"]:  # as in every step but the first
            optimiser.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        with torch.device(device):
            pixels = torch.randint(256, (PHOTOS, HEIGHT, WIDTH, 3), dtype=torch.uint8)
            images = Images(pixels, torch.tensor([[WIDTH, HEIGHT]] * PHOTOS))
            labels = torch.randint(CLASSES, (PHOTOS, 8))
            targets = Targets(boxes(8), labels, torch.zeros(PHOTOS, 0, 4))
        return lambda: (sum(network.losses(images, targets).values()).backward(), optimiser.step())

    with torch.device(device):
        shapes = [(PHOTOS, HEIGHT // x, WIDTH // x, 256) for x in STRIDES]
        features = [torch.randn(x).permute(0, 3, 1, 2).requires_grad_() for x in shapes]
        regions = Regions(features, STRIDES, boxes(REGIONS), FeatureTable(features))
        offsets = (0.05 * torch.randn(PHOTOS * REGIONS, 2, 7, 7)).requires_grad_()
        rows = torch.arange(PHOTOS * REGIONS)
    if scope == "pooling" and head == "tsd":
        arguments = (regions.table, STRIDES, regions.boxes, offsets)
        return lambda: deformable_pool(*arguments).flatten(1).square().sum().backward()
    if scope == "pooling":
        return lambda: regions.pooled().flatten(1).square().sum().backward()
    network = FasterRCNN(CLASSES, "tiny", head=head).to(device)
    assigned = Assigned(
        (rows % 4 == 0) * (1 + rows % CLASSES), rows >= 0, rows // REGIONS, rows, None
    )
    wanted = HeadTargets(network.loss, None, assigned, regions.boxes.flatten(0, 1) + 3)
    return lambda: sum(network.roi_heads.losses(regions, wanted).values()).backward()


def cost(scope: str, head: str, device: str) -> dict[str, float]:
    def peak() -> float:
        if device == "cuda":
            return torch.cuda.max_memory_allocated() / 1e9
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9

    torch.manual_seed(0)
    before, run = peak(), work(scope, head, device)
    start = time.process_time()
    run()
    return {"gigabytes": peak() - before, "cpu_seconds": time.process_time() - start}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args, figures, rows = parser.parse_args(), {}, []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for scope, title in SCOPES.items():
            both: dict[str, list[dict[str, float]]] = {"standard": [], "tsd": []}
            for head in [*both] * args.repeats:
                both[head].append(pool.apply(cost, (scope, head, args.device)))
            memory, seconds = (
                [[run[key] for run in runs] for runs in both.values()] for key in both["tsd"][0]
            )
            cells = [with_range(values, 2) for values in (*memory, *seconds)]
            rows.append([title, *cells[:2], ratios(memory[1], memory[0], 2), *cells[2:]])
            figures[scope] = both
    header = ["", "Standard, GB", "TSD, GB", "Ratio", "Standard, CPU s", "TSD, CPU s"]
    print_table(header, rows, f"On {args.device}. Median and range of {args.repeats} runs")
    save(args.json, figures)


if __name__ == "__main__":
    main()
