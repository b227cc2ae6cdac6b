"""The time and memory of `oidet fuse` for two models, up to the size of v6 validation."""

import sys
import tempfile
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

from measuring import OIDET, in_turns, measure, save, with_range

from oidet.console import print_table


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
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--second-model", type=Path, help=SUPPRESS)
    args = parser.parse_args()
    if args.second_model:
        return second_model(args.second_model)
    commands, maker = {}, Path(__file__).with_name("workload.py")
    with tempfile.TemporaryDirectory() as scratch:
        for images in args.images:
            folder = Path(scratch, str(images))
            measure([sys.executable, maker, folder, f"--images={images}"])
            measure([sys.executable, __file__, "--second-model", folder])
            files = (folder / f"{model}.csv" for model in ("predictions", "second"))
            commands[f"{200 * images:,}"] = [*OIDET, "fuse", *files, "--out", folder / "fused.csv"]
        runs = in_turns(commands, args.repeats)
    rows = [
        [name, with_range(own.seconds), with_range(own.cpu_seconds), with_range(own.gigabytes, 2)]
        for name, own in runs.items()
    ]
    header = ["Predictions", "Seconds", "CPU seconds", "Peak GB"]
    print_table(header, rows, f"Median and range of {args.repeats} runs")
    save(args.json, {name: own.figures() for name, own in runs.items()})


if __name__ == "__main__":
    main()
