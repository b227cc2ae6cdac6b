"""`oidet.mistakes`."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from oidet.cli.score_run import truth_of_run
from oidet.errors import InputError
from oidet.evaluator import read_inputs
from oidet.reports.findings import Findings
from oidet.reports.mistakes import Mistakes
from oidet.runs import RunDirectory
from oidet.scoring.evaluation import evaluate
from oidet.scoring.frequency import Frequencies

if TYPE_CHECKING:
    from oidet.cli.api import Run


def mistakes(
    run: "Run | str | PathLike[str]",
    *,
    root: str | PathLike[str] | None = None,
    trust_code: bool = False,
) -> Mistakes:
    """The mistakes of a finished run, from its saved predictions and its dataset.

    `run` is what `oidet.train` returned, or a run directory. Give the dataset's folder as `root`
    if it has moved. `trust_code` lets a run import the user's own data format.
    """
    path = Path(run if isinstance(run, str | PathLike) else run.path).expanduser()
    metrics = RunDirectory(path).metrics()
    if "mAP" not in metrics:
        raise InputError(f"{path} was not scored against true boxes, so it has no mistakes.")
    inputs = read_inputs(
        lambda: truth_of_run(path, Path(root) if root else None, trust_code),
        path / "predictions.csv",
        metrics["protocol"],
        metrics["iou"],
        metrics["expand_predictions"],
    )
    truth, found, protocol = inputs.truth, inputs.detections, inputs.protocol
    results, photos = {protocol.name: evaluate(truth, found, protocol)}, inputs.source.photos
    frequencies, images = Frequencies.recorded(metrics), np.arange(len(truth))
    load = photos().load if photos else None
    return Mistakes(Findings(truth, found, protocol, results, frequencies, images, load))
