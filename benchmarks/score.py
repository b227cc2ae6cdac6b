"""`oidet score` beside hotcoco, each as a whole process. Needs the `bench` extra."""

import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from measuring import OIDET, PYARROW_READS, in_turns, measure, ratios, save, with_range

from oidet.console import print_table

HERE = Path(__file__).parent


def oidet_score(folder: Path, *more: object) -> list[object]:
    files = ("boxes.csv", "predictions.csv", "labels.csv", "classes.csv", "hierarchy.json")
    return [*OIDET, "score", *(f"--{Path(f).stem}={folder / f}" for f in files), *more]


def crowded(folder: Path) -> list[object]:
    """One image with 10,000 boxes and 10,000 predictions of one class."""
    cells = [(x / 100, y / 100) for x in range(100) for y in range(100)]
    rows = [f"a,b,{n},{x},{x + 0.02},{y},{y + 0.02}\n" for n, (x, y) in enumerate(cells)]
    (path := folder / "crowded.csv").write_text(
        "ImageID,LabelName,Score,XMin,XMax,YMin,YMax\n" + "".join(rows)
    )
    return [*OIDET, "score", f"--boxes={path}", f"--predictions={path}", "--protocol=tsd"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder like workload.py's; default: make one")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scaling", action="store_true", help="also time ten times the work")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.scaling or not args.data:
            measure([sys.executable, HERE / "workload.py", scratch / "one"])
        data = args.data or scratch / "one"
        peer = [sys.executable, HERE / "hotcoco_peer.py", data, scratch / "for-hotcoco.csv"]
        measure([*peer, "--prepare"])
        tables = [data / f"{table}.csv" for table in ("boxes", "labels", "predictions")]
        commands = {
            "hotcoco": peer,
            "oidet, official": oidet_score(data),
            "oidet, mmdet": oidet_score(data, "--protocol=mmdet"),
            "pyarrow, only reading": [*PYARROW_READS, *tables],
            "oidet, one crowded image": crowded(scratch),
        }
        runs = in_turns(commands, args.repeats)
        if args.scaling:
            measure([sys.executable, HERE / "workload.py", scratch / "ten", "--images=416200"])
            sizes = {
                f"oidet, generated ×{n}": oidet_score(scratch / f)
                for n, f in ((1, "one"), (10, "ten"))
            }
            runs |= in_turns(sizes, args.repeats)
    rows = [
        [
            name,
            with_range(own.seconds, 2),
            f"{max(own.gigabytes):.2f}",
            ratios(runs["hotcoco"].seconds, own.seconds) if name in list(runs)[1:4] else "",
        ]
        for name, own in runs.items()
    ]
    header = ["", "Seconds", "Peak GB", "Speed against hotcoco"]
    print_table(header, rows, f"Median and range of {args.repeats} runs")
    print(*(runs[name].output[0].splitlines()[-1] for name in list(runs)[:3]), sep="\n")
    save(args.json, {name: own.figures() for name, own in runs.items()})


if __name__ == "__main__":
    main()
