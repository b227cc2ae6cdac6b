"""Datasets whose items are whole micro-batches, and the loader that serves them."""

import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from oidet.annotations import Annotations
from oidet.data.photo_source import PhotoSource
from oidet.detectors.inputs import Images, Targets, resize, stack_images
from oidet.detectors.settings import ModelSettings
from oidet.formats.photos import reason
from oidet.training.augmentation import flip, ssd_view
from oidet.training.targets import Objects, Supervision

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class TrainingBatch(NamedTuple):
    images: Images
    targets: Targets
    ids: list[str]
    """Of the photos that were read. If there is none, `images` is a blank that must not count."""
    seed: int
    unreadable: dict[str, str]
    cropped_away: int
    """Boxes that augmentation left without area."""


class ValidationBatch(NamedTuple):
    images: list[int]
    """Unreadable ones included, since they count as misses."""
    pictures: dict[int, np.ndarray]
    unreadable: dict[str, str]
    for_loss: TrainingBatch | None


@dataclass(frozen=True)
class Pipeline:
    """How a split's photos become a network's input."""

    split: Annotations
    photos: PhotoSource
    model: ModelSettings
    supervision: Supervision
    augmentation: str = "none"

    def load(self, images: Sequence[int]) -> tuple[list[tuple[int, np.ndarray]], dict[str, str]]:
        """The photos that can be read, and why each other one cannot."""
        loaded, unreadable = [], {}
        for image in images:
            try:
                loaded.append((image, self.photos.load(self.split.file(image))))
            except OSError as error:
                unreadable[self.split.file(image)] = reason(error)
        return loaded, unreadable

    def batch(
        self,
        loaded: list[tuple[int, np.ndarray]],
        unreadable: dict[str, str],
        rng: np.random.Generator,
    ) -> TrainingBatch:
        ids = [self.split.image_id(image) for image, _ in loaded]
        loaded = loaded or [(0, np.zeros((64, 64, 3), np.uint8))]
        pictures, objects = zip(*(self._view(*entry, rng) for entry in loaded), strict=True)
        kept = [entry.with_area() for entry in objects]
        return TrainingBatch(
            stack_images(pictures, self.model.pad_to),
            self.supervision.targets(self.split, [image for image, _ in loaded], kept, rng),
            ids,
            int(rng.integers(2**63)),
            unreadable,
            sum(len(a.labels) - len(b.labels) for a, b in zip(objects, kept, strict=True)),
        )

    def _view(
        self, image: int, photo: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Objects]:
        picture = photo if self.augmentation == "ssd" else resize(photo, self.model)
        boxes, labels = self.supervision.objects(self.split, image, picture.shape[1::-1])
        if self.augmentation == "ssd":
            picture, boxes = ssd_view(picture, boxes, labels >= 0, self.model.short_side, rng)
        if self.augmentation != "none" and rng.random() < 0.5:
            picture, boxes = flip(picture, boxes)
        return picture, Objects(boxes, labels)


@dataclass(frozen=True)
class TrainingBatches(Dataset[TrainingBatch]):
    """One device's share of the steps from `first_step` on.

    A micro-batch's randomness comes from the seed, its step and its place in that step, so it is
    the same in any worker, on any rank, and after a resume.
    """

    pipeline: Pipeline
    order: np.ndarray
    """(step, micro-batch, position), for all devices."""
    first_step: int
    seed: int
    rank: int = 0
    devices: int = 1

    def __len__(self) -> int:
        return self.order.shape[0] * self.order.shape[1] // self.devices

    def __getitem__(self, index: int) -> TrainingBatch:
        step, micro = divmod(index * self.devices + self.rank, self.order.shape[1])
        rng = np.random.default_rng([self.seed, self.first_step + step, micro, 1])
        return self.pipeline.batch(*self.pipeline.load(self.order[step, micro].tolist()), rng)


@dataclass(frozen=True)
class ValidationBatches(Dataset[ValidationBatch]):
    """One device's share of `images`. No image is repeated to even the shares out; a device that
    runs short gets an empty batch, because Lightning skips the hooks of one that has none."""

    pipeline: Pipeline
    images: np.ndarray
    size: int
    with_loss: bool = False
    rank: int = 0
    devices: int = 1

    def __len__(self) -> int:
        return -(-len(self.images) // (self.size * self.devices))

    def __getitem__(self, index: int) -> ValidationBatch:
        start = (index * self.devices + self.rank) * self.size
        images = self.images[start : start + self.size].tolist()
        loaded, unreadable = self.pipeline.load(images)
        for_loss = None
        if self.with_loss and loaded:
            for_loss = self.pipeline.batch(loaded, {}, np.random.default_rng(start))
        pictures = {image: resize(photo, self.pipeline.model) for image, photo in loaded}
        return ValidationBatch(images, pictures, unreadable, for_loss)


def loader(batches: Dataset[Any], workers: int, *, pin: bool = False) -> DataLoader[Any]:
    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_start_worker,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_worker: int) -> None:
    # Freeing one large block makes glibc keep freed memory up to that size (see mallopt(3)).
    # Otherwise every photo's arrays go back to the kernel, and the next photo faults them in again.
    np.empty(30 << 20, np.uint8)
    _outlive_signals()


def _outlive_signals() -> None:
    """A scheduler signals every process of a job. A worker that died of it would take its rank
    down before the checkpoint is written, so workers obey their parent alone."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def wait() -> None:
        while True:
            received = signal.sigwaitinfo(STOP_SIGNALS)
            if received.si_signo == signal.SIGTERM and received.si_pid == os.getppid():
                os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
