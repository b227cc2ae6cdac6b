"""Cutting an epoch into optimiser steps, and those into micro-batches."""

from dataclasses import dataclass

import numpy as np

from oidet.errors import InputError
from oidet.sampling.base import ByClass, Sampler


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut up. Devices only share out micro-batches; they never change them."""

    global_batch: int
    micro_batch: int
    repeats: int = 1
    """Passes over the data in one epoch."""

    def __post_init__(self) -> None:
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
    by_class: ByClass,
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
