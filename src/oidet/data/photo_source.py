"""A split's photos, from a folder or from shards."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from oidet.annotations import Annotations
from oidet.console import track
from oidet.data.folders import files_below
from oidet.data.image_names import SUFFIXES
from oidet.data.store import Stored, cached
from oidet.errors import InputError
from oidet.photos import decoding
from oidet.photos.shards import Shards

log = logging.getLogger(__name__)

ELSEWHERE = "If they are in another folder, set dataset.train_photos and dataset.val_photos."


class WrongSize(decoding.UnreadablePhoto):
    """A photo has another shape than the one that its boxes were drawn on."""


@dataclass(frozen=True)
class PhotoSource:
    folder: Path
    prefix: str = ""
    """What precedes a file's name inside shards."""
    shards: Shards | None = None
    exif: bool = True
    check_sizes: bool = True

    def open(self, file: str) -> BinaryIO:
        if self.shards:
            return io.BytesIO(self.shards.read(self.prefix + file))
        return (self.folder / file).open("rb")

    def read(self, file: str) -> bytes:
        with self.open(file) as stream:
            return stream.read()

    def load(self, file: str) -> np.ndarray:
        """RGB pixels. Raises `OSError` for a photo that is missing or damaged."""
        return decoding.decode(self.read(file), exif=self.exif)

    def photo(self, split: Annotations, image: int) -> np.ndarray:
        """Like `load`, but a photo that its boxes do not fit raises `WrongSize`."""
        pixels = self.load(split.file(image))
        self.require_shape(split, image, (pixels.shape[1], pixels.shape[0]))
        return pixels

    def has(self, file: str) -> bool:
        try:
            self.open(file).close()
        except OSError:
            return False
        return True

    def size(self, file: str) -> tuple[int, int]:
        """Width and height as `load` gives them, from the header alone."""
        with self.open(file) as stream:
            return decoding.size(stream, exif=self.exif)

    def is_turned(self, file: str) -> bool:
        """Whether `load` turns or mirrors the photo, as its EXIF data says."""
        with self.open(file) as stream:
            return self.exif and decoding.is_turned(stream)

    def files(self) -> list[str]:
        if self.shards:
            return self.shards.names(self.prefix)
        return sorted(files_below(self.folder, SUFFIXES))

    def require_shape(self, split: Annotations, image: int, size: tuple[int, int]) -> None:
        """Boxes are kept as fractions, so they still fit a photo that was only scaled."""
        if not self.check_sizes or not len(split.sizes) or _alike(split.sizes[image], size):
            return
        stated = split.sizes[image]
        remedy = "if it was only stretched after labelling, set dataset.check_sizes=false"
        if _alike(stated, size[::-1]):
            remedy = "it was turned after labelling, or its width and height are swapped"
            if replace(self, exif=not self.exif).size(split.file(image)) != size:
                when, setting = ("before", "false") if self.exif else ("after", "true")
                remedy = f"its boxes were drawn {when} its EXIF turn, so set dataset.exif={setting}"
        raise WrongSize(f"{both_sizes(stated, size)}: {remedy}")

    def require_some(self, split: Annotations, images: np.ndarray) -> None:
        """Refuse a source that has none of a spread of the images, or whose photos mostly have
        another shape than their annotations state."""
        sample = images[:: max(1, len(images) // 50)].tolist()
        if not any(self.has(split.file(image)) for image in sample):
            file = split.file(images[0])
            where = str(self.folder / file)
            if self.shards:
                where = f"{self.prefix}{file} in {self.shards.folder}"
            raise InputError(f"The photos are missing: expected, for example, {where}. {ELSEWHERE}")
        if not self.check_sizes or not len(split.sizes):
            return
        wrong, scaled = [], []
        for image in sample:
            file = split.file(image)
            try:
                size = self.size(file)
                self.require_shape(split, image, size)
                if is_scaled(split, image, size):
                    scaled.append(f"{file} is {both_sizes(split.sizes[image], size)}")
            except WrongSize as error:
                wrong.append(f"{file} is {error}")
            except OSError:
                continue  # counted and named when the photo is wanted
        tried = f"of {len(sample)} photos tried"
        if 2 * len(wrong) > len(sample):
            raise InputError(f"The boxes do not fit {len(wrong)} {tried}. {wrong[0]}.")
        if wrong:
            fault = f"The boxes do not fit {len(wrong)} {tried}"
            log.warning("%s; such photos are skipped. %s.", fault, wrong[0])
        if scaled:
            log.warning("Boxes are scaled to fit %d %s. %s.", len(scaled), tried, scaled[0])

    def aspects(self, split: Stored) -> np.ndarray:
        """Each image's width over height, 1 if unreadable. Read once from the photos' headers."""

        def aspect(image: int) -> float:
            try:
                width, height = self.size(split.file(image))
                return width / height
            except OSError:
                return 1.0

        def build(folder: Path) -> None:
            blocks = np.array_split(np.arange(len(split)), -(-len(split) // 500))
            with ThreadPoolExecutor(16) as pool:  # the wait is for the file system
                done = pool.map(lambda block: [aspect(image) for image in block], blocks)
                values = list(track(done, "Reading photo sizes", len(blocks)))
            np.save(folder / "aspects.npy", np.concatenate(values).astype(np.float32))

        key = [split.fingerprint, (self.shards or self).folder.resolve(), self.exif]
        return np.load(cached(split.path.parent, "aspects", key, build) / "aspects.npy", "r")


def is_scaled(split: Annotations, image: int, size: tuple[int, int]) -> bool:
    return bool(len(split.sizes) and (np.abs(split.sizes[image] - size) > 1).any())


def both_sizes(stated: np.ndarray, size: tuple[int, int]) -> str:
    return f"stated {stated[0]:g} x {stated[1]:g}, decoded {size[0]} x {size[1]}"


def _alike(stated: np.ndarray, size: tuple[int, int]) -> bool:
    """Whether one is the other at some scale, give or take rounding. NaN is like anything."""
    if size[0] != size[1] and tuple(stated) == size[::-1]:
        return False
    small, large = sorted([np.array(size), stated], key=sum)
    return not np.abs(large * small.sum() / large.sum() - small).max() > 1 + small.min() / 200
