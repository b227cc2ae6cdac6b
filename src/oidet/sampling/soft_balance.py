"""Draws with replacement, anywhere between uniform and class-balanced."""

from dataclasses import dataclass

import numpy as np

from oidet.ragged import Ragged
from oidet.sampling.base import Rebalancing, balancing_weights


@dataclass(frozen=True)
class SoftBalance(Rebalancing):
    name = "soft_balance"

    exponent: float = 0.7
    """0 is uniform, and 1 is fully class-balanced."""

    def choose(self, boxed: np.ndarray, by_class: Ragged, rng: np.random.Generator) -> np.ndarray:
        counts = rng.multinomial(len(boxed), self.expected_choices(boxed, by_class) / len(boxed))
        return rng.permutation(np.repeat(boxed, counts))

    def expected_choices(self, boxed: np.ndarray, by_class: Ragged) -> np.ndarray:
        weight = balancing_weights(boxed, by_class) ** self.exponent
        return weight * (len(boxed) / weight.sum())
