"""NorCal within a run or an evaluation."""

import logging
from typing import Any

from oidet.detectors.calibration import AUTO, TrainingSample, images_by_class
from oidet.detectors.detector import Detector
from oidet.schema.catalogue import require
from oidet.training.data import DetectionData
from oidet.training.distributed.ranks import from_all_ranks

log = logging.getLogger(__name__)


class Calibrating:
    """Gives the `detectors`, a model and its running average if it has one, their exponent.
    `wanted` is a number, "auto", or None to leave them as they are."""

    def __init__(self, detectors: list[Detector], wanted: Any) -> None:
        require("model.", norcal=wanted)
        if wanted:
            detectors[0].require_calibration()
        self.detectors, self.wanted, self.prepared = detectors, wanted, False
        self.sample: TrainingSample | None = None
        """While the exponent has yet to be chosen."""

    def prepare(self, data: DetectionData, *, training: bool) -> None:
        """Opens what is needed, so that a missing file is found before a run and not after it."""
        if self.prepared and not training:
            return
        self.prepared = True
        for detector in self.detectors:
            if training or (self.wanted and not detector.training_images):
                split = data.train_split if training else data.dataset.training()
                detector.calibrate(detector.norcal, images_by_class(split, detector))
        if self.wanted == AUTO:
            self.sample = TrainingSample(data.dataset, self.detectors[0])
        if self.wanted is not None:
            self._set(0 if self.sample else self.wanted)

    def choose(self, rank: int, ranks: int) -> None:
        """Must be called on every rank."""
        if self.sample:
            share = slice(rank, None, ranks)
            self.settle(self.sample.best_exponent(self.detectors[-1], share, from_all_ranks))

    def settle(self, exponent: float) -> None:
        if self.sample:
            self.sample = None
            self._set(exponent)

    def give_up(self) -> None:
        if self.sample:
            log.warning(
                "The run ended before its last step, so NorCal is off. `oidet eval` with "
                "model.norcal=auto chooses its exponent."
            )
            self.settle(0)

    def _set(self, exponent: float) -> None:
        for detector in self.detectors:
            detector.calibrate(exponent)
