"""A comparison with 1,000 resamples, or the report, beside scoring at the size of v6 validation."""

import sys
import tempfile
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

import numpy as np
from measuring import OIDET, in_turns, measure, ratios, save, with_range
from score import oidet_score

from oidet.console import print_table
from oidet.predictions.score import read_inputs
from oidet.predictions.truth import open_truth
from oidet.reports.findings import Findings
from oidet.run_directory import RunDirectory
from oidet.scoring.evaluation import evaluate
from oidet.scoring.frequency import Frequencies
from oidet.scoring.protocols import choose_protocol


def write_runs(data: Path, folders: list[Path]) -> None:
    """Runs whose scores differ by noise."""
    files = ("boxes.csv", "labels.csv", "hierarchy.json", "classes.csv")
    protocol, rng = choose_protocol("mmdet"), np.random.default_rng(0)
    paths = [data / file for file in files]
    inputs = read_inputs(lambda: open_truth(*paths), data / "predictions.csv", protocol.name)
    truth, scores = inputs.truth, inputs.detections.score
    for run in map(RunDirectory, folders):
        found = inputs.detections._replace(score=scores + rng.normal(0, 0.05, len(scores)))
        results = {"mmdet": evaluate(truth, found, protocol)}
        frequencies = Frequencies.of(truth, "validation")
        findings = Findings(truth, found, protocol, results, frequencies, np.arange(len(truth)))
        run.write_evidence(findings.evidence())
        run.write_metrics(findings.metrics() | {"validation": {"digest": "", "images": len(truth)}})


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder like workload.py's; default: make one")
    parser.add_argument("--report", action="store_true", help="time the report instead")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--write-runs", type=Path, nargs=2, help=SUPPRESS)
    args = parser.parse_args()
    if args.write_runs:
        return write_runs(args.data, args.write_runs)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data, runs = args.data or scratch, [scratch / "one", scratch / "two"]
        if not args.data:
            measure([sys.executable, Path(__file__).with_name("workload.py"), data])
        commands = {"oidet score": oidet_score(data, "--protocol=mmdet")}
        if args.report:
            commands["... with --report"] = [*commands["oidet score"], f"--report={scratch}/a.html"]
        else:
            measure([sys.executable, __file__, "--data", data, "--write-runs", *runs])
            commands["oidet compare"] = [*OIDET, "compare", *runs, f"--out={scratch}/a.png"]
        timed = in_turns(commands, args.repeats)
    rows = [
        [
            name,
            with_range(own.seconds),
            with_range(own.cpu_seconds),
            f"{max(own.gigabytes):.2f}",
            ratios(own.seconds, timed["oidet score"].seconds),
        ]
        for name, own in timed.items()
    ]
    header = ["", "Seconds", "CPU seconds", "Peak GB", "Of scoring alone"]
    print_table(header, rows, f"Median and range of {args.repeats} runs")
    save(args.json, {name: own.figures() for name, own in timed.items()})


if __name__ == "__main__":
    main()
