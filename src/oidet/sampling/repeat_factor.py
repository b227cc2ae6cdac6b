"""Repeat factor sampling (Gupta, Dollár and Girshick, 2019), with factors rounded up."""

from dataclasses import dataclass

import numpy as np

from oidet.errors import InputError
from oidet.sampling.base import ByClass, Rebalancing, has_box


@dataclass(frozen=True)
class RepeatFactor(Rebalancing):
    name = "repeat_factor"

    threshold: float = 0.001
    """A class in a smaller share of the images than this is repeated."""

    def shares(self, boxed: np.ndarray, by_class: ByClass) -> np.ndarray:
        return np.maximum(by_class.lengths, 1) / len(boxed)

    def choose(self, boxed: np.ndarray, by_class: ByClass, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(np.repeat(boxed, self.expected_choices(boxed, by_class)))

    def expected_choices(self, boxed: np.ndarray, by_class: ByClass) -> np.ndarray:
        factors = np.ceil(np.sqrt(self.threshold / self.shares(boxed, by_class))).astype(np.int64)
        repeats = np.ones(boxed.max() + 1, np.int64)
        np.maximum.at(repeats, by_class.items, np.repeat(factors, by_class.lengths))
        return repeats[boxed]

    def check(self, images: np.ndarray, by_class: ByClass) -> None:
        boxed = images[has_box(images, by_class)]
        rarest = self.shares(boxed, by_class)[by_class.lengths > 0].min()
        if self.threshold <= rarest:
            raise InputError(
                f"sampler={self.name} would repeat no photo, and so equal sampler=group: the "
                f"rarest class has a share of {rarest:.3g}, and sampler.threshold is "
                f"{self.threshold:g}. Raise the threshold above that share."
            )
