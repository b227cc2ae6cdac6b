"""`oidet score` beside hotcoco at the size of LVIS validation. Needs the `bench` extra."""

import json
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from measuring import OIDET, in_turns, measure, ratios, save, with_range

from oidet.console import print_table

HOTCOCO = """
import json, sys
from hotcoco import LVIS, LVISEval, LVISResults
truth = LVIS(sys.argv[1])
evaluation = LVISEval(truth, LVISResults(truth, sys.argv[2]), "bbox")
evaluation.run()
open(sys.argv[3], "w").write(json.dumps(evaluation.get_results()))
"""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="has truth.json and predictions.json")
    parser.add_argument("--images", type=int, default=20_000, help="to generate without --data")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data, ours, theirs = args.data or Path(name), Path(name, "ours"), Path(name, "theirs")
        if not args.data:
            maker = Path(__file__).with_name("lvis_workload.py")
            measure([sys.executable, maker, data, f"--images={args.images}"])
        truth, found = data / "truth.json", data / "predictions.json"
        files = (f"--boxes={truth}", f"--predictions={found}", f"--json={ours}")
        commands = {
            "hotcoco": [sys.executable, "-c", HOTCOCO, truth, found, theirs],
            "oidet, with AP-fixed": [*OIDET, "score", "--protocol=lvis", *files],
        }
        runs = in_turns(commands, args.repeats)
        figures, peers = json.loads(ours.read_bytes())["lvis"], json.loads(theirs.read_bytes())
    rows = [
        [
            name,
            with_range(own.seconds),
            with_range(own.cpu_seconds),
            f"{max(own.gigabytes):.2f}",
            ratios(runs["hotcoco"].seconds, own.seconds, 2) if name != "hotcoco" else "",
        ]
        for name, own in runs.items()
    ]
    header = ["", "Seconds", "CPU seconds", "Peak GB", "Speed against hotcoco"]
    print_table(header, rows, f"Median and range of {args.repeats} runs")
    gap = max(abs(value - peers[key]) for key, value in figures.items() if value is not None)
    print(f"AP {100 * figures['AP']:.2f}. The two differ by at most {gap:.1g} in the nine figures.")
    save(args.json, {name: own.figures() for name, own in runs.items()})


if __name__ == "__main__":
    main()
