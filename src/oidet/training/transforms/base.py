"""The interface of an augmentation."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from oidet.training.targets import Objects

TRANSFORMS = "oidet.training.transforms"


class Transform(Protocol):
    """Any function or object that can be called like this.

    The picture is (H, W, 3) RGB from 0 to 255, already at the network's size. If the first
    transform has the attribute `resizes = True`, it gets the photo at its own size instead.
    One with `needs_size = True` is also given the network's `InputSize`, as `size`.
    Afterwards boxes are clipped to the picture, and those without area are dropped and counted.
    """

    def __call__(
        self, picture: np.ndarray, objects: Objects, rng: np.random.Generator
    ) -> tuple[np.ndarray, Objects]: ...


def resizes(transforms: Sequence[Transform]) -> bool:
    return any(getattr(transform, "resizes", False) for transform in transforms[:1])
