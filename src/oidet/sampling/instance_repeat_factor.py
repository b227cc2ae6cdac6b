"""Instance-aware repeat factor sampling (Yaman, Mahmud and Liu, 2023)."""

from dataclasses import dataclass

import numpy as np

from oidet.sampling.base import ByClass
from oidet.sampling.repeat_factor import RepeatFactor


@dataclass(frozen=True)
class InstanceRepeatFactor(RepeatFactor):
    """A class's share is the geometric mean of its share of the images and of the boxes."""

    name = "instance_repeat_factor"

    def shares(self, boxed: np.ndarray, by_class: ByClass) -> np.ndarray:
        of_boxes = np.maximum(by_class.boxes, 1) / by_class.boxes.sum()
        return np.sqrt(super().shares(boxed, by_class) * of_boxes)
