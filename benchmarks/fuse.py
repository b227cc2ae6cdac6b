"""The time and memory of `oidet fuse` for two models, up to the size of v6 validation."""

import sys
import tempfile
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

from measuring import OIDET, measure, save

from oidet.reports.console import print_table


def second_model(folder: Path) -> None:
    """The first model's boxes, moved a little and scored anew, in shuffled rows."""
    import numpy as np
    import pyarrow.csv

    table, rng = pyarrow.csv.read_csv(folder / "predictions.csv"), np.random.default_rng(1)
    changed = {"Score": rng.random(len(table)) * table["Score"].to_numpy()}
    for axis in "XY":
        low, high = (table[axis + end].to_numpy() for end in ("Min", "Max"))
        shift = rng.normal(0, 0.1, len(table)) * (high - low)
        changed |= {f"{axis}Min": low + shift, f"{axis}Max": high + shift}
    for name, values in changed.items():
        table = table.set_column(table.column_names.index(name), name, [values.round(6)])
    pyarrow.csv.write_csv(table.take(rng.permutation(len(table))), folder / "second.csv")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[4_162, 41_620])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--second-model", type=Path, help=SUPPRESS)
    args = parser.parse_args()
    if args.second_model:
        return second_model(args.second_model)
    costs = {}
    for images in args.images:
        with tempfile.TemporaryDirectory() as name:
            measure(
                [
                    sys.executable,
                    Path(__file__).with_name("workload.py"),
                    name,
                    f"--images={images}",
                ]
            )
            measure([sys.executable, __file__, "--second-model", name])
            files = (Path(name, f"{model}.csv") for model in ("predictions", "second"))
            costs[images] = measure([*OIDET, "fuse", *files, "--out", Path(name, "fused.csv")])
    rows = [
        [f"{n:,}", f"{200 * n:,}", f"{c.seconds:.1f}", f"{c.cpu_seconds:.1f}", f"{c.gigabytes:.2f}"]
        for n, c in costs.items()
    ]
    print_table(["Images", "Predictions", "Seconds", "CPU seconds", "Peak GB"], rows)
    save(args.json, {str(n): (*cost[:2], cost.cpu_seconds) for n, cost in costs.items()})


if __name__ == "__main__":
    main()
