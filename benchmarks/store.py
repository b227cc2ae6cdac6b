"""Indexing a training split of Open Images' size, beside pyarrow reading the same files."""

import json
import shutil
import sys
import tempfile
import time
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

import numpy as np
from measuring import OIDET, PYARROW_READS, measure, save, with_range

from oidet.console import print_table
from oidet.data.dataset import Dataset
from oidet.data.layouts.open_images import google_files
from oidet.data.store import Stored
from oidet.sampling.class_aware import ClassAware
from oidet.sampling.order import Batching, epoch_order


def dataset_in(scratch: Path) -> Dataset:
    return Dataset("oi_v6", str(scratch / "root"), cache=str(scratch / "cache"))


class Annotating:
    """A loader's dataset that reads all annotations as training does, and reports the private
    memory of the worker that does so."""

    def __init__(self, split: Stored, order: np.ndarray) -> None:
        self.split = split
        self.parts = [order.ravel()[:0], *np.array_split(order.ravel(), 10)]  # none at the start

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> float:
        import psutil

        from oidet.training.targets import objects_of

        for image in self.parts[index]:
            self.split.file(image)
            objects_of(self.split, image, (1024, 768), "keep")
        # Mapped pages of the store are clean: the page cache shares them among all processes.
        return sum(part.private_dirty for part in psutil.Process().memory_maps()) / 1e6


def use(scratch: Path) -> dict[str, float]:
    from oidet.training.loaders import Loader

    dataset, start = dataset_in(scratch), time.perf_counter()
    split = dataset.training(labels=True)
    opened = time.perf_counter()
    images, sampler = dataset.training_images(split), ClassAware()
    aspects = np.random.default_rng(0).random(len(split), np.float32)
    order = epoch_order(
        sampler, Batching(64, 2), images, split.class_images, seed=0, epoch=0, aspects=aspects
    )
    ordered = time.perf_counter()
    memory = list(Loader(lambda: Annotating(split, order), 11, workers=1))
    return {
        "Opening the store, s": opened - start,
        "A class-aware epoch order, s": ordered - opened,
        "A worker's private MB, at its start": memory[0],
        "... after a tenth of the epoch": memory[1],
        "... at the epoch's end": memory[-1],
    }


def one_round(scratch: Path, tables: list[Path]) -> dict[str, float]:
    for cache in ("cache", "other"):
        shutil.rmtree(scratch / cache, ignore_errors=True)
    peer = measure([*PYARROW_READS, *tables])
    parse = measure([sys.executable, __file__, "--child", "parse", scratch])
    settings = [f"dataset.root={scratch / 'root'}", f"dataset.cache={scratch / 'other'}"]
    check = measure([*OIDET, "check", "dataset=oi_v6", "photos=false", f"out={scratch}", *settings])
    return {
        "pyarrow reads the files, s": peer.seconds,
        "First parse, s": parse.seconds,
        "... as a multiple of pyarrow's": parse.seconds / peer.seconds,
        "... peak GB": parse.gigabytes,
        "`oidet check` with its own first parse, s": check.seconds,
        "... its peak GB": check.gigabytes,
        "Store, MB": sum(f.stat().st_size for f in (scratch / "cache").rglob("*.npy")) / 1e6,
        **json.loads(measure([sys.executable, __file__, "--child", "use", scratch]).output),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder like workload.py's; default: make one")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=2, help=SUPPRESS)
    args = parser.parse_args()
    if args.child:
        scratch = Path(args.child[1])
        if args.child[0] == "parse":
            dataset_in(scratch).training(labels=True)
        else:
            print(json.dumps(use(scratch)))
        return
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = (args.data or scratch / "data").resolve()
        if not args.data:
            workload = Path(__file__).with_name("workload.py")
            measure([sys.executable, workload, data, "--images=1743042", "--predictions=0"])
        files = google_files("oi_v6", scratch / "root", "train")
        files.boxes.parent.mkdir(parents=True)
        for link, file in zip(
            files, ("boxes.csv", "labels.csv", "classes.csv", "hierarchy.json"), strict=True
        ):
            link.symlink_to(data / file)
        rounds = [one_round(scratch, [files.boxes, files.labels]) for _ in range(args.repeats)]
    figures = {name: [own[name] for own in rounds] for name in rounds[0]}
    rows = [[name, with_range(own, 3 if max(own) < 1 else 1)] for name, own in figures.items()]
    print_table(["", ""], rows, f"Median and range of {args.repeats} runs")
    save(args.json, figures)


if __name__ == "__main__":
    main()
