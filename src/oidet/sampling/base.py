"""The interface of a sampler."""

from abc import ABC, abstractmethod

import numpy as np

from oidet.annotations import Annotations
from oidet.parts import Part
from oidet.ragged import Ragged

SAMPLERS = "oidet.sampling"


class ByClass(Ragged):
    """For each class, the images that have a box of it, and in `boxes` how many boxes it has."""

    boxes: np.ndarray

    @classmethod
    def in_split(cls, split: Annotations) -> "ByClass":
        by_class = cls(*split.class_images)
        by_class.boxes = np.bincount(split.box_class, minlength=len(split.classes))
        return by_class


class Sampler(Part, ABC):
    """Chooses an epoch's images.

    `images` holds the indices of all training images. `by_class.of(c)` holds those that have a
    box of class c, and `by_class.lengths` their number for each class, which may be 0.
    `by_class.boxes` counts each class's boxes.
    """

    @abstractmethod
    def draw(self, images: np.ndarray, by_class: ByClass, rng: np.random.Generator) -> np.ndarray:
        """One epoch's images, in order. Every epoch must have the same length."""

    def epoch_length(self, images: np.ndarray, by_class: ByClass) -> int:
        return len(self.draw(images, by_class, np.random.default_rng(0)))

    def expected_draws(self, images: np.ndarray, by_class: ByClass) -> np.ndarray:
        """How often an epoch shows each of `images`, on average. This default counts one epoch."""
        drawn = self.draw(images, by_class, np.random.default_rng(0))
        return np.bincount(drawn, minlength=images.max() + 1)[images].astype(float)

    def check(self, images: np.ndarray, by_class: ByClass) -> None:
        """Raise `oidet.InputError` if the sampler's settings do nothing on this data."""


class Rebalancing(Sampler):
    """Chooses among the images that have a box. The others belong to no class, but they teach what
    is background, so they are mixed in at the share that they have of all images."""

    @abstractmethod
    def choose(self, boxed: np.ndarray, by_class: ByClass, rng: np.random.Generator) -> np.ndarray:
        """`draw`, for the images that have a box."""

    @abstractmethod
    def expected_choices(self, boxed: np.ndarray, by_class: ByClass) -> np.ndarray:
        """How often `choose` gives each of them, on average."""

    def draw(self, images: np.ndarray, by_class: ByClass, rng: np.random.Generator) -> np.ndarray:
        boxed = has_box(images, by_class)
        chosen = self.choose(images[boxed], by_class, rng)
        count = round(len(chosen) * np.count_nonzero(~boxed) / np.count_nonzero(boxed))
        empty = np.resize(rng.permutation(images[~boxed]), count)
        return np.insert(chosen, rng.integers(len(chosen) + 1, size=count), empty)

    def expected_draws(self, images: np.ndarray, by_class: ByClass) -> np.ndarray:
        boxed = has_box(images, by_class)
        choices = self.expected_choices(images[boxed], by_class)
        draws = np.full(len(images), choices.mean())
        draws[boxed] = choices
        return draws


def has_box(images: np.ndarray, by_class: Ragged) -> np.ndarray:
    return np.bincount(by_class.items, minlength=images.max() + 1)[images] > 0


def balancing_weights(images: np.ndarray, by_class: Ragged) -> np.ndarray:
    """For each image, the sum over its classes of 1 ÷ the class's number of images."""
    sizes = by_class.lengths
    shares = np.repeat(1 / np.maximum(sizes, 1), sizes)
    return np.bincount(by_class.items, shares, images.max() + 1)[images]
