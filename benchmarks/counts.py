"""What a GPU would be asked to do in a training step, counted without one.

The published models at 601 classes and full resolution, for one device's share of a step on 8 GPUs.
The tensors have shapes but no values, so the counts take seconds.
"""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from measuring import save
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oidet.classes import Classes
from oidet.config.assembly import Assembly
from oidet.config.compose import settings_of
from oidet.console import print_table
from oidet.detectors.inputs import Images, Targets
from oidet.training.passes import merged

MODELS = ("faster_rcnn", "retinanet", "ssd")
WAITING = ("nonzero", "nms", "_local_scalar_dense", "masked_select", "bincount", "_unique2")


class Count(TorchDispatchMode):
    """`operations` leaves out views. A wait is anything that the host needs the device's values
    for, or a blocking copy. With `pretend`, results whose size depends on values are made up."""

    def __init__(self, pretend: bool = False) -> None:
        super().__init__()
        self.pretend, self.operations, self.waits, self.last_mask = pretend, 0, Counter[str](), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.operations += not (func.is_view or name == "_unsafe_view" or func.namespace == "prim")
        indices = args[1] if name.startswith("index") and isinstance(args[1], list | tuple) else ()
        by_mask = any(x is not None and x.dtype == torch.bool for x in indices)
        if name in WAITING or by_mask:
            self.waits[name] += 1
        if self.pretend and by_mask and name == "index":
            args = args[0], [x.long() for x in indices]
        if name == "sum" and args[0].dtype == torch.bool:
            self.last_mask = args[0].numel()
        if self.pretend and name == "_local_scalar_dense":
            return 1
        if self.pretend and name in ("nms", "nonzero"):
            shape = args[1].shape if name == "nms" else (-(-args[0].numel() // 4), args[0].ndim)
            return args[0].new_empty(shape, dtype=torch.long)
        return func(*args, **kwargs or {})


class _Copies(TorchFunctionMode):
    """The waits that do not reach the dispatcher on a CPU."""

    def __init__(self, count: Count) -> None:
        super().__init__()
        self.count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, count = getattr(func, "__name__", ""), self.count
        to_device = name == "tensor" and isinstance((kwargs or {}).get("device"), torch.device)
        if to_device or name in ("tolist", "cpu", "numpy", "new_tensor"):
            count.waits[name] += 1
        if count.pretend and name == "tolist":  # the rows of some masks, which must add up
            return [len(range(i, count.last_mask, len(args[0]))) for i in range(len(args[0]))]
        return func(*args, **kwargs or {})


@contextmanager
def counted(*, pretend: bool = False) -> Iterator[Count]:
    with Count(pretend) as count, _Copies(count):
        yield count


def step_counts(model: str, per_pass: int) -> dict[str, float]:
    run = Assembly(settings_of("train", ["dataset=oi_v6", f"model={model}"]))
    with torch.device("meta"):
        network = run.model(Classes.named(map(str, range(601))), []).network.to("meta")
        size, passes = run.data.batching.micro_batch, run.data.batching.accumulation(8) // per_pass
        width, height = network.input_size.of(1024, 768)
        images = Images(torch.empty(size, height, width, 3).byte(), torch.empty(size, 2).long())
        boxes, labels = torch.empty(size, 16, 4), torch.empty(size, 16).long()
        batch: Any = images, Targets(boxes, labels, boxes[:, :0])
        if per_pass > 1:
            batch = merged(*([x] * per_pass for x in (*batch, 0)))
    with torch.no_grad():  # this fills the cache of anchors
        network.anchor_generator(network.backbone(network.normalise(images)))
    generators = patch("torch.Generator", return_value=torch.Generator())  # "meta" has none
    with generators, counted(pretend=True) as count:
        for _ in range(passes):
            torch.stack(list(network.losses(*batch).values())).sum().backward()
    return {
        "operations_per_image": count.operations / (passes * per_pass * size),
        "waits_per_pass": count.waits.total() / passes,
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    figures = {model: {n: step_counts(model, n) for n in (1, 4)} for model in MODELS}
    rows = [
        [model, str(per_pass), *(f"{value:.0f}" for value in own.values())]
        for model, entries in figures.items()
        for per_pass, own in entries.items()
    ]
    header = ["Model", "Micro-batches in a pass", "Operations for each image", "Waits in a pass"]
    print_table(header, rows, "Counts, forward and backward")
    save(args.json, figures)


if __name__ == "__main__":
    main()
