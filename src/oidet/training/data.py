"""The LightningDataModule: from a dataset's files to each device's share of every step."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pytorch_lightning as pl
import torch

from oidet.annotations import Annotations
from oidet.classes import Classes
from oidet.data.dataset import Dataset
from oidet.data.store import Stored
from oidet.detectors.detector import Detector
from oidet.errors import InputError, require_count
from oidet.parts import label, named
from oidet.sampling.base import SAMPLERS, ByClass, Sampler
from oidet.sampling.class_aware import ClassAware
from oidet.sampling.order import Batching, epoch_order
from oidet.schema.catalogue import require
from oidet.scoring.protocols import PROTOCOLS
from oidet.training.batches import Pipeline, TrainingBatches, ValidationBatches
from oidet.training.loaders import Loader
from oidet.training.passes import micro_batches_per_pass, require_shareable
from oidet.training.seeding import seed_for, seed_globals
from oidet.training.transforms.base import TRANSFORMS, Transform

log = logging.getLogger(__name__)


class DetectionData(pl.LightningDataModule):
    """A Lightning data module with a dataset's training and validation splits.

    `global_batch` is the number of images in one optimiser step over all devices, and `micro_batch`
    the number whose losses are normalised together. Each batch that Lightning sees is a list of
    this device's passes for one step, so the Trainer counts steps on any number of devices.

    `limit_val_batches` counts batches over all devices. With `photos_only`, the validation split is
    every photo of its folder, and needs no annotations. The other arguments mean what the settings
    of the same names mean.
    """

    pipeline: Pipeline | None = None
    val_pipeline: Pipeline | None = None
    per_pass = 1
    """The micro-batches that may share a pass, given the model and the devices."""
    balanced_from: int | None = None
    """The step from which class-aware sampling replaces the sampler, for classifier retraining."""

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler | str = "class_aware",
        augmentation: Transform | str | Sequence[Transform | str] = "flip",
        *,
        global_batch: int = 16,
        micro_batch: int | None = None,
        micro_batches_per_pass: int | str = "auto",
        repeats: int = 1,
        seed: int = 0,
        group_of: str = "keep",
        workers: int = 0,
        max_unreadable: int = 100,
        limit_val_batches: float | None = None,
        validation_loss: bool = False,
        photos_only: bool = False,
    ) -> None:
        super().__init__()
        require(global_batch=global_batch, micro_batch=micro_batch, seed=seed, group_of=group_of)
        require(micro_batches_per_pass=micro_batches_per_pass, max_unreadable=max_unreadable)
        require(workers=workers)
        require("recipe.", repeats=repeats)
        require("trainer.", limit_val_batches=limit_val_batches)
        self.micro_batches_per_pass = micro_batches_per_pass
        steps: Any = augmentation if isinstance(augmentation, list | tuple) else [augmentation]
        self.transforms = [named(TRANSFORMS, "augmentation", x) for x in steps if x != "none"]
        self.dataset, self.sampler = dataset, named(SAMPLERS, "sampler", sampler)
        micro_batch = math.gcd(global_batch, 2) if micro_batch is None else micro_batch
        self.batching = Batching(global_batch, micro_batch, repeats)
        self.seed, self.group_of, self.workers = seed, group_of, workers
        self.max_unreadable, self.limit_val_batches = max_unreadable, limit_val_batches
        self.validation_loss, self.photos_only = validation_loss, photos_only
        self._photo_digests: dict[str, str] = {}

    @cached_property
    def train_split(self) -> Stored:
        dataset = self.dataset
        files = dataset.files(dataset.train_split, labels=False)
        dataset.require_files(files + dataset.files(dataset.val_split))
        return dataset.training()

    @property
    def classes(self) -> Classes:
        return self.train_split.classes

    @property
    def class_counts(self) -> list[int]:
        """The training boxes of each class, without those of its descendants."""
        return np.bincount(self.train_split.box_class, minlength=len(self.classes)).tolist()

    @property
    def pass_steps(self) -> int:
        """The steps of one pass over the training split."""
        return self.batching.steps(len(self.dataset.training_images(self.train_split)))

    def photo_digests(self) -> dict[str, str]:
        """Of the splits that are open. Refuses shards that are out of date."""
        for name, pipeline in (("training", self.pipeline), ("validation", self.val_pipeline)):
            if pipeline and f"{name} photos" not in self._photo_digests:
                digest = self.dataset.photo_digest(pipeline.split, training=name == "training")
                self._photo_digests[f"{name} photos"] = digest
        return self._photo_digests

    def setup(self, stage: str) -> None:
        assert self.trainer
        self.balanced_from = None
        self.open(self.trainer.lightning_module.detector, training=stage == "fit")  # type: ignore[arg-type]
        if self.dataset.shards and self.trainer.is_global_zero:
            self.photo_digests()

    def open(self, detector: Detector, *, training: bool) -> None:
        """Index and check the splits. The command calls this before its ranks connect, so that
        one builds the store while the others wait on a lock, where nothing times out."""
        if training:
            self.pipeline = self._open_training(detector)
        dataset = self.dataset
        detector.limit_detections(PROTOCOLS[dataset.protocol].per_image or None)
        self.truth: Annotations = (
            dataset.unannotated(detector.classes) if self.photos_only else dataset.validation()
        )
        if self.validation_loss and self.truth.classes.ids != detector.classes.ids:
            raise InputError(
                "validation_loss needs a split with the model's classes, in its order."
            )
        self.val_pipeline = self._pipeline(self.truth, detector, training=False)
        self.val_images = np.arange(len(self.truth))
        self.val_pipeline.photos.require_some(self.truth, self.val_images)
        if (limit := self.limit_val_batches) is not None:
            size = self.batching.micro_batch
            batches = -(-len(self.truth) // size)
            kept = limit if isinstance(limit, int) else max(1, int(limit * batches))
            self.val_images = self.val_images[: kept * size]

    def train_dataloader(self) -> Loader:
        trainer = self._trainer()
        device, detector = trainer.strategy.root_device, trainer.lightning_module.detector
        self.per_pass = self.in_one_pass(cast(Detector, detector), trainer.world_size, device)
        group = self.batching.accumulation(trainer.world_size) // self.per_pass
        pin = device.type == "cuda"
        return Loader(self._rest_of_epoch, self.epoch_steps, self.workers, group, pin)

    def in_one_pass(self, detector: Detector, devices: int, device: torch.device) -> int:
        """How many micro-batches would share a pass on so many devices of this kind."""
        sizes = self.batching.micro_batch, self.batching.accumulation(devices)
        return micro_batches_per_pass(self.micro_batches_per_pass, detector.network, *sizes, device)

    def val_dataloader(self) -> Loader | list[Loader]:
        trainer, size = self._trainer(), self.batching.micro_batch
        assert self.val_pipeline
        share = (trainer.global_rank, trainer.world_size)
        batches = ValidationBatches(
            self.val_pipeline, self.val_images, size, self.validation_loss, *share
        )
        return Loader(lambda: batches, len(batches), self.workers) if len(batches) else []

    def predict_dataloader(self) -> Loader | list[Loader]:
        return self.val_dataloader()

    def _rest_of_epoch(self) -> TrainingBatches:
        """The trainer's step alone says which epoch this is, and how much of it is done."""
        trainer = self._trainer()
        assert self.pipeline
        step = trainer.global_step
        epoch, done = divmod(step, self.epoch_steps)
        seed_globals(seed_for(self.seed, epoch))
        data = (self.batching, self.train_images, self.by_class)
        draw = partial(epoch_order, seed=self.seed, epoch=epoch, aspects=self.aspects)
        order = draw(self.sampler, *data)
        if len(order) != self.epoch_steps:
            raise InputError(
                f"{label(self.sampler)} drew {len(order):,} steps for epoch {epoch}, not "
                f"{self.epoch_steps:,}. Every epoch of a sampler must have the same length."
            )
        if self.balanced_from is not None:
            later = order[max(0, self.balanced_from - epoch * self.epoch_steps) :]
            later[:] = np.resize(draw(ClassAware(), *data), later.shape)
        share = (trainer.global_rank, trainer.world_size)
        return TrainingBatches(self.pipeline, order[done:], step, self.seed, *share, self.per_pass)

    def _open_training(self, detector: Detector) -> Pipeline:
        if self.micro_batches_per_pass not in ("auto", 1):
            require_shareable(detector.network)
        if detector.loss and detector.loss.needs_labels:
            self.train_split = self.dataset.training(labels=True)
        split, batching = self.train_split, self.batching
        if split.classes.ids != detector.classes.ids:
            raise InputError(
                "The detector has other classes than the data; give it `data.classes`."
            )
        if split.empty_boxes == len(split.box_class):
            raise InputError(f"The split {self.dataset.train_split} has no boxes to train on.")
        if split.empty_boxes and not self.pipeline:
            log.warning("Boxes without area, dropped from training: %d.", split.empty_boxes)
        self.train_images = self.dataset.training_images(split)
        self.by_class = ByClass.in_split(split)
        pipeline = self._pipeline(split, detector, training=True)
        pipeline.photos.require_some(split, self.train_images)
        shapes_vary = pipeline.input_size.long_side is not None
        shapes_matter = shapes_vary and 1 < batching.micro_batch < batching.global_batch
        self.aspects = pipeline.photos.aspects(split) if shapes_matter else None
        seed_globals(seed_for(self.seed, 0))
        self.sampler.check(self.train_images, self.by_class)
        length = self.sampler.epoch_length(self.train_images, self.by_class)
        require_count(f"The epoch length of {label(self.sampler)}", length)
        self.epoch_steps = batching.steps(length)
        return replace(pipeline, transforms=self.transforms)

    def _pipeline(self, split: Annotations, detector: Detector, *, training: bool) -> Pipeline:
        return Pipeline(
            split,
            self.dataset.photos(training=training),
            detector.network.input_size,
            self.group_of,
            extra_targets=detector.loss.extra_targets if detector.loss else None,
            exhaustive=self.dataset.exhaustive,
        )

    def _trainer(self) -> pl.Trainer:
        if self.trainer is None:
            raise InputError("Give the DetectionData itself to the Trainer, not its loaders.")
        return self.trainer
