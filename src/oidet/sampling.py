"""The order in which training sees its images: a pure function of data, seed and epoch."""

from dataclasses import dataclass

import numpy as np

from oidet.errors import InputError, require_choice, require_count, require_number
from oidet.ragged import Ragged

SAMPLERS = (
    "group",
    "class_aware",
    "class_aware_tsd",
    "class_aware_oltr",
    "repeat_factor",
    "soft_balance",
)


@dataclass(frozen=True)
class Sampler:
    """Each method takes the training `images` and, for each class, those that have a box of it."""

    name: str
    images_per_visit: int = 1
    """`class_aware`, `class_aware_oltr`: images drawn from a class before the next class."""
    reduce: float = 4
    """`class_aware_oltr`: an epoch is classes × the largest class's images ÷ this."""
    threshold: float = 0.001
    """`repeat_factor`: a class in a smaller share of the images than this is repeated."""
    exponent: float = 0.7
    """`soft_balance`: 0 is uniform, 1 is fully class-balanced."""

    def __post_init__(self) -> None:
        require_choice("sampler", self.name, SAMPLERS)
        require_count("sampler.images_per_visit", self.images_per_visit)
        require_number("sampler.reduce", self.reduce, 0.01)
        require_number("sampler.threshold", self.threshold, 0, 1)
        require_number("sampler.exponent", self.exponent, 0, 1)

    def epoch_length(self, images: np.ndarray, by_class: Ragged) -> int:
        if self.name == "class_aware_oltr":
            sizes = by_class.lengths
            return max(1, int(np.count_nonzero(sizes) * sizes.max() / self.reduce))
        if self.name == "repeat_factor":
            return int(self._repeats(images, by_class).sum())
        return len(images)

    def draw(self, images: np.ndarray, by_class: Ragged, rng: np.random.Generator) -> np.ndarray:
        """One epoch's images, in order."""
        length = self.epoch_length(images, by_class)
        match self.name:
            case "group":
                return rng.permutation(images)
            case "repeat_factor":
                return rng.permutation(np.repeat(images, self._repeats(images, by_class)))
            case "soft_balance":
                counts = rng.multinomial(length, self.expected_draws(images, by_class) / length)
                return rng.permutation(np.repeat(images, counts))
            case "class_aware_tsd":
                return _rounds_with_replacement(by_class, length, rng)
            case _:
                return _rounds_over_cycles(by_class, length, self.images_per_visit, rng)

    def expected_draws(self, images: np.ndarray, by_class: Ragged) -> np.ndarray:
        """How often an epoch shows each of `images`, on average."""
        if self.name == "group":
            return np.ones(len(images))
        if self.name == "repeat_factor":
            return self._repeats(images, by_class).astype(float)
        sizes = by_class.lengths
        shares = np.repeat(1 / np.maximum(sizes, 1), sizes)
        weight = np.bincount(by_class.items, shares, images.max() + 1)[images]
        if self.name == "soft_balance":
            weight **= self.exponent
        return weight * (self.epoch_length(images, by_class) / weight.sum())

    def _repeats(self, images: np.ndarray, by_class: Ragged) -> np.ndarray:
        sizes = by_class.lengths
        factors = np.ceil(np.sqrt(self.threshold / (np.maximum(sizes, 1) / len(images))))
        repeats = np.ones(images.max() + 1, np.int64)
        np.maximum.at(repeats, by_class.items, np.repeat(factors.astype(np.int64), sizes))
        return repeats[images]


def _rounds_over_cycles(
    by_class: Ragged, length: int, per_visit: int, rng: np.random.Generator
) -> np.ndarray:
    """MMDetection's: classes in shuffled rounds, each going through shuffles of its images."""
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


def _rounds_with_replacement(by_class: Ragged, length: int, rng: np.random.Generator) -> np.ndarray:
    """TSD's: any one image for each class visit. Empty classes shorten the rounds, and the
    shortfall is copied from the start."""
    sizes = by_class.lengths
    present = np.flatnonzero(sizes)
    visits = present[_shuffled_rounds(len(present), max(1, length // len(sizes)), rng).ravel()]
    return np.resize(by_class.items[by_class.offsets[visits] + rng.integers(sizes[visits])], length)


def _shuffled_rounds(classes: int, rounds: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(np.tile(np.arange(classes), (rounds, 1)), axis=1)


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut up. Devices only share out micro-batches; they never change them."""

    global_batch: int
    micro_batch: int
    repeats: int = 1
    """Passes over the data in one epoch."""

    def __post_init__(self) -> None:
        require_count("global_batch", self.global_batch)
        require_count("micro_batch", self.micro_batch)
        require_count("recipe.repeats", self.repeats)
        if self.global_batch % self.micro_batch:
            raise InputError(
                f"micro_batch={self.micro_batch} does not divide global_batch="
                f"{self.global_batch}. These do: {_divisors(self.global_batch)}."
            )

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    def accumulation(self, devices: int) -> int:
        """Micro-batches that each device runs for one optimiser step."""
        if self.micro_batches % devices:
            unit = self.micro_batch * devices
            raise InputError(
                f"{devices} devices cannot share global_batch={self.global_batch} in micro-batches "
                f"of {self.micro_batch}. Device counts that can: {_divisors(self.micro_batches)}. "
                f"For {devices} devices, set global_batch={-(-self.global_batch // unit) * unit}."
            )
        return self.micro_batches // devices

    def steps(self, epoch_length: int) -> int:
        return -(-epoch_length * self.repeats // self.global_batch)


def epoch_order(
    sampler: Sampler,
    batching: Batching,
    images: np.ndarray,
    by_class: Ragged,
    *,
    seed: int,
    epoch: int,
    aspects: np.ndarray | None = None,
) -> np.ndarray:
    """Image indices as (step, micro-batch, position). The last step fills up from the start.

    With `aspects`, the width over height of every image, each step's images are sorted so that
    like shapes share a micro-batch.
    """
    rng = np.random.default_rng([seed, epoch])
    order = np.concatenate([sampler.draw(images, by_class, rng) for _ in range(batching.repeats)])
    steps = np.resize(order, (-(-len(order) // batching.global_batch), batching.global_batch))
    if aspects is not None:
        steps = np.take_along_axis(steps, aspects[steps].argsort(axis=1, kind="stable"), axis=1)
    return steps.reshape(len(steps), batching.micro_batches, batching.micro_batch)


def _divisors(number: int) -> str:
    return ", ".join(str(d) for d in range(1, min(number, 65_536) + 1) if number % d == 0)
