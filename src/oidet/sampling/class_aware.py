"""Class-aware sampling, which visits all classes equally often, in three published forms."""

from dataclasses import dataclass

import numpy as np

from oidet.ragged import Ragged
from oidet.sampling.base import Rebalancing, balancing_weights


@dataclass(frozen=True)
class ClassAware(Rebalancing):
    """MMDetection's. Each round visits the classes in a new order, and each class hands out all
    its images, shuffled, before it repeats one."""

    name = "class_aware"

    images_per_visit: int = 1

    def choose(self, boxed: np.ndarray, by_class: Ragged, rng: np.random.Generator) -> np.ndarray:
        length, per_visit = self._length(boxed, by_class), self.images_per_visit
        present = np.flatnonzero(by_class.lengths)
        rounds = -(-length // (len(present) * per_visit))
        draws = rounds * per_visit
        streams = np.empty((len(present), draws), by_class.items.dtype)
        for stream, label in zip(streams, present, strict=True):
            members = by_class.of(label)
            if len(members) >= draws:
                stream[:] = rng.choice(members, draws, replace=False)
            else:
                cycles = np.tile(members, (-(-draws // len(members)), 1))
                stream[:] = rng.permuted(cycles, axis=1).ravel()[:draws]
        visits = _shuffled_rounds(len(present), rounds, rng)
        by_round = streams.reshape(len(present), rounds, per_visit)
        return by_round[visits, np.arange(rounds)[:, None]].ravel()[:length]

    def _length(self, boxed: np.ndarray, by_class: Ragged) -> int:
        return len(boxed)

    def expected_choices(self, boxed: np.ndarray, by_class: Ragged) -> np.ndarray:
        weight = balancing_weights(boxed, by_class)
        return weight * (self._length(boxed, by_class) / weight.sum())


@dataclass(frozen=True)
class ClassAwareOLTR(ClassAware):
    """An epoch has as many draws as classes × the largest class's images ÷ `reduce`."""

    name = "class_aware_oltr"

    reduce: float = 4

    def _length(self, boxed: np.ndarray, by_class: Ragged) -> int:
        sizes = by_class.lengths
        return max(1, int(np.count_nonzero(sizes) * sizes.max() / self.reduce))


class ClassAwareTSD(Rebalancing):
    """Each visit takes any one image of the class. Empty classes shorten the rounds, and the
    shortfall is copied from the start."""

    name = "class_aware_tsd"

    def choose(self, boxed: np.ndarray, by_class: Ragged, rng: np.random.Generator) -> np.ndarray:
        sizes, length = by_class.lengths, len(boxed)
        present = np.flatnonzero(sizes)
        visits = present[_shuffled_rounds(len(present), max(1, length // len(sizes)), rng).ravel()]
        drawn = by_class.items[by_class.offsets[visits] + rng.integers(sizes[visits])]
        return np.resize(drawn, length)

    def expected_choices(self, boxed: np.ndarray, by_class: Ragged) -> np.ndarray:
        return ClassAware().expected_choices(boxed, by_class)


def _shuffled_rounds(classes: int, rounds: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(np.tile(np.arange(classes), (rounds, 1)), axis=1)
