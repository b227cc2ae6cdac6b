"""Repeat factor sampling (Gupta, Dollár and Girshick, 2019), with factors rounded up."""

from dataclasses import dataclass

import numpy as np

from oidet.errors import require_number
from oidet.sampling.base import ByClass, Sampler


@dataclass(frozen=True)
class RepeatFactor(Sampler):
    name = "repeat_factor"

    threshold: float = 0.001
    """A class in a smaller share of the images than this is repeated."""

    def __post_init__(self) -> None:
        require_number("sampler.threshold", self.threshold, 0, 1)

    def shares(self, images: np.ndarray, by_class: ByClass) -> np.ndarray:
        return np.maximum(by_class.lengths, 1) / len(images)

    def draw(self, images: np.ndarray, by_class: ByClass, rng: np.random.Generator) -> np.ndarray:
        sizes = by_class.lengths
        factors = np.ceil(np.sqrt(self.threshold / self.shares(images, by_class)))
        repeats = np.ones(images.max() + 1, np.int64)
        np.maximum.at(repeats, by_class.items, np.repeat(factors.astype(np.int64), sizes))
        return rng.permutation(np.repeat(images, repeats[images]))
