"""Timing a whole process, and reporting figures."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from oidet.threads import CORES

OIDET = [sys.executable, "-m", "oidet"]
PYARROW_READS = [
    sys.executable,
    "-c",
    "import sys, pyarrow.csv; [pyarrow.csv.read_csv(path) for path in sys.argv[1:]]",
]


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: str
    cpu_seconds: float
    """Over all threads. Unlike the wall time, it hardly depends on what else is running."""


def measure(command: Sequence[object]) -> Cost:
    """Wall time and peak resident memory. A child's peak starts from its parent's, so the caller
    must stay small: generate data in another process."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    unit = 1 if sys.platform == "darwin" else 1024
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return Cost(wall, usage.ru_maxrss * unit / 1e9, output, cpu)


class Runs(NamedTuple):
    """One command's costs, round by round."""

    seconds: list[float]
    gigabytes: list[float]
    output: list[str]
    cpu_seconds: list[float]

    def figures(self) -> dict[str, list[float]]:
        return {key: values for key, values in self._asdict().items() if key != "output"}


def in_turns(commands: Mapping[str, Sequence[object]], repeats: int) -> dict[str, Runs]:
    """The commands take turns, so that a slow spell of the machine hits all alike."""
    rounds = [
        {name: measure(command) for name, command in commands.items()} for _ in range(repeats)
    ]
    return {
        name: Runs(*map(list, zip(*(costs[name] for costs in rounds), strict=True)))
        for name in commands
    }


def with_range(values: Sequence[float], digits: int = 1, unit: str = "") -> str:
    """The median, and the lowest and highest value."""
    return "{0:.{d}f}{u} ({1:.{d}f} to {2:.{d}f})".format(
        median(values), min(values), max(values), d=digits, u=unit
    )


def ratios(above: Sequence[float], below: Sequence[float], digits: int = 1) -> str:
    """Each is taken within one round."""
    return with_range([a / b for a, b in zip(above, below, strict=True)], digits, "×")


def save(path: Path | None, figures: dict[str, Any]) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        about = {"cores": CORES, "machine": platform.platform()}
        path.write_text(json.dumps(about | figures, indent=1))
