"""How long a run takes to notice changed photos, against `find` listing the same files' sizes.

The files are empty, since only a sample of a large split is read."""

import subprocess
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import ratios, save, with_range

from oidet.annotations import Annotations, as_bytes
from oidet.classes import Classes
from oidet.console import print_table
from oidet.data.photo_digest import photo_digest
from oidet.data.photo_source import PhotoSource


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=1_743_042)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    ids = [f"{number:016x}" for number in range(args.photos)]
    split = Annotations.from_rows(Classes.named("a"), as_bytes(ids))
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "photos"), Path(scratch, "cache")
        folder.mkdir()
        for name in ids:
            (folder / f"{name}.jpg").touch()
        listing = ["find", str(folder), "-printf", "%s"]
        work = {
            "find": lambda: subprocess.run(listing, capture_output=True, check=True),
            "oidet": lambda: photo_digest(PhotoSource(folder), split, np.arange(len(ids)), cache),
        }
        rounds = [[seconds(one) for one in work.values()] for _ in range(args.repeats)]
    times = dict(zip(work, zip(*rounds, strict=True), strict=True))
    rows = [
        [name, with_range(own, 1), ratios(own, times["find"], 2)] for name, own in times.items()
    ]
    print_table(["", "Seconds", "Of find's"], rows, f"{args.photos:,} photos")
    save(args.json, times)


if __name__ == "__main__":
    main()
