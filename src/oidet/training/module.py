"""The LightningModule: a training step, a validation step, and what a checkpoint holds."""

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from oidet.detectors.detector import Detector
from oidet.detectors.networks.base import Network
from oidet.errors import InputError
from oidet.schema.catalogue import require
from oidet.scoring.frequency import Frequencies
from oidet.training.batches import TrainingBatch, ValidationBatch
from oidet.training.calibrating import Calibrating
from oidet.training.callbacks.guards import SkippedData
from oidet.training.callbacks.resume import ExactResume
from oidet.training.callbacks.retraining import Retraining
from oidet.training.compiling import Compiled
from oidet.training.data import DetectionData
from oidet.training.flags import refuse_wrong_flags
from oidet.training.loss_log import Entry, LossLog
from oidet.training.optimization import Schedule, StepSchedule, optimizer_for, update_average
from oidet.training.seeding import seed_globals
from oidet.training.validation import Outcome, Validation, by_image
from oidet.weights.checkpoint import Checkpoint, describe
from oidet.weights.migration import upgraded

log = logging.getLogger(__name__)

ADAMW = partial(torch.optim.AdamW, lr=1e-3)


class DetectionModule(pl.LightningModule):
    """A Lightning module that trains and validates a detector on a `DetectionData`.

    `optimizer` is called with the trainable weights, or with the groups that `parameter_groups`
    makes from the network. A group's `lr_scale` multiplies its learning rate, and `schedule` gives
    a further factor at each step. The schedule spans `epochs` passes over the data, but at least
    `min_steps` steps. A Trainer that runs for longer stretches it, and one that stops sooner cuts
    it off.

    `clip_norm` limits the gradient's norm. `ema` is the decay of a running average of the weights,
    which is then what is scored and saved. `retrain_classifier` is the last share of the steps, in
    which only a new classifier trains. `norcal` is NorCal's exponent, or "auto" to choose it on
    training photos after the last step. `compile` runs `torch.compile` on the dense parts.
    """

    outcome: Outcome | None = None
    """The latest validation's."""
    frequencies: Frequencies | None = None
    lr_scale = 1.0
    """A further factor on the schedule, to go on after a divergence."""

    def __init__(
        self,
        detector: Detector,
        optimizer: Callable[[Any], Optimizer] = ADAMW,
        *,
        parameter_groups: Callable[[Network], Iterable[Any]] | None = None,
        schedule: Schedule | None = None,
        epochs: int = 0,
        min_steps: int = 0,
        clip_norm: float | None = None,
        ema: float | None = None,
        retrain_classifier: float = 0,
        norcal: float | str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require("recipe.", epochs=epochs, min_steps=min_steps, clip_norm=clip_norm)
        require(ema=ema, retrain_classifier=retrain_classifier)
        self.detector, self.clip_norm, self.ema = detector, clip_norm, ema
        self.make_optimizer, self.parameter_groups = optimizer, parameter_groups
        self.schedule, self.epochs, self.min_steps = schedule, epochs, min_steps
        self.average = copy.deepcopy(detector).requires_grad_(False) if ema else None
        self.retraining = Retraining(detector, retrain_classifier) if retrain_classifier else None
        self.calibrating = Calibrating([detector, *filter(None, [self.average])], norcal)
        self.loss_log = LossLog()
        self.compiled = Compiled(detector.network) if compile else None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: Any = None,
        *,
        trust_code: bool = False,
        **arguments: Any,
    ) -> Self:
        """A module with the checkpoint's detector. `arguments` go to the constructor; a `detector`
        among them gets the checkpoint's weights. `trust_code` is as in `oidet.load`."""
        saved = Checkpoint.read(Path(checkpoint_path))
        detector = arguments.pop("detector", None) or saved.detector(trust_code=trust_code)
        detector.load_state_dict(saved.weights)
        module = cls(detector, **arguments)
        module.frequencies = saved.frequencies
        return module.to(map_location or "cpu")

    def forward(self, *inputs: Any) -> Any:
        return self.detector(*inputs)

    def setup(self, stage: str) -> None:
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, DetectionData):
            raise InputError("Give the Trainer a DetectionData as its datamodule.")
        self.data, self.class_losses = data, self.detector.class_losses
        if stage == "fit":
            refuse_wrong_flags(trainer, clips=bool(self.clip_norm))
            self.frequencies = Frequencies.of(data.train_split, "training")
            epochs = (trainer.max_epochs or 0) * data.epoch_steps
            limits = [limit for limit in (trainer.max_steps, epochs) if limit > 0]
            self.last_step = min(limits, default=0)
            self.schedule_steps = max(self.planned_steps(data), self.last_step)
            if self.retraining:
                self.retraining.plan(self.schedule_steps)
        self.calibrating.prepare(data, training=stage == "fit")
        counted = self.frequencies or Frequencies.of(data.truth, "validation")
        self.frequencies = counted.as_stated_in(data.truth)
        if self.average:
            self.average.limit_detections(self.detector.max_detections)
        self.validation = Validation(data, self.detector)

    def planned_steps(self, data: DetectionData) -> int:
        """Epochs are counted in passes, so that every sampler gets the same number of steps."""
        return max(1, self.epochs * data.pass_steps, self.min_steps)

    def configure_callbacks(self) -> list[pl.Callback]:
        fitting = self.trainer.state.fn == "fit"
        own = [ExactResume(), SkippedData(), *filter(None, [self.retraining])]
        return own if fitting else []

    def configure_optimizers(self) -> Any:
        network, schedule = self.detector.network, self.schedule
        optimizer = optimizer_for(network, self.make_optimizer, self.parameter_groups)
        if schedule is None:
            return optimizer
        lengths = (self.schedule_steps, self.data.pass_steps)
        scheduler = StepSchedule(
            optimizer, lambda _: float(self.lr_scale * schedule(self._schedule_step(), *lengths))
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def training_step(self, batches: list[TrainingBatch]) -> Tensor:
        """One optimiser step. Gradients accumulate over its passes, and Lightning makes the last
        backward pass, which is the one that DDP averages."""
        self.zero_grad()
        parts, micro_batches = [], self.data.batching.accumulation(self.trainer.world_size)
        for batch in batches:
            with self.compiled.in_use() if self.compiled else nullcontext():
                losses = self._losses(self.detector, batch)
            parts.append(torch.stack(list(losses.values())) / micro_batches)
            if batch is not batches[-1]:
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(parts[-1].sum(), self.trainer.optimizers[0])
        own, ids = torch.stack(parts).detach(), [batch.ids for batch in batches]
        self.entry = partial(Entry, self.global_step + 1, list(losses), own, ids)
        return parts[-1].sum() + own[:-1].sum()

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """`training_step` has done it. Now it would erase all but the last micro-batch."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in weights if p.grad is not None]
        self.gradient_norm = torch.nn.utils.get_total_norm(gradients)
        if self.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.clip_norm, self.gradient_norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step  # which Lightning raises only after this hook
        super().optimizer_step(*args, **kwargs)
        for loss in self.class_losses:
            if (counted := loss.counted) is not None:
                loss.update(self.trainer.strategy.reduce(counted.contiguous(), reduce_op="sum"))
                loss.counted = None
        if self.ema and self.average:
            age = self.retraining.stage_step(step) if self.retraining else step
            update_average(self.average, self.detector, self.ema, age)
        entry = self.entry(self.gradient_norm)
        if figures := self.loss_log.enter(entry, self.trainer, self.data.batching):
            self._log(step + 1, figures)
        if step + 1 == self.last_step:  # before any callback can save this step
            self.calibrating.choose(self.global_rank, self.trainer.world_size)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, ValidationBatch):  # the detector moves its pictures itself
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_train_start(self) -> None:
        self.loss_log = LossLog()

    def on_train_end(self) -> None:
        self.loss_log.read(self.trainer)
        self.calibrating.give_up()

    def on_predict_start(self) -> None:
        self.calibrating.choose(self.global_rank, self.trainer.world_size)

    def on_validation_start(self) -> None:
        """Live BatchNorm statistics differ among ranks. Checkpoints hold rank 0's, so use those."""
        self.loss_log.read(self.trainer)
        if self.trainer.world_size > 1:
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, 0)
        if self.trainer.state.fn != "fit":
            self.calibrating.choose(self.global_rank, self.trainer.world_size)

    def validation_step(self, batch: ValidationBatch) -> None:
        detector = self.average or self.detector
        # After training, validation runs in float32, so `oidet eval` gives the same figure again.
        with torch.autocast(self.device.type, enabled=False) if self.global_step else nullcontext():
            found = detector.detect(list(batch.pictures.values()), list(batch.pictures))
            self.validation.add(batch.images, found, batch.unreadable)
            if batch.for_loss:
                moved = self.transfer_batch_to_device(batch.for_loss, self.device, 0)
                losses = self._losses(detector, moved)
                self.validation.add_losses({name: loss.item() for name, loss in losses.items()})

    def on_validation_epoch_end(self) -> None:
        assert self.frequencies
        self.outcome = self.validation.finish()
        # The ranks have the same figures already, and "max" leaves them as they are.
        figures = self.outcome.figures(self.frequencies)
        self._log(self.global_step, figures, sync_dist=True, reduce_fx="max")
        self.loss_log.begin_row()

    def predict_step(self, batch: ValidationBatch) -> list[dict[str, Any]]:
        """For each photo, its `image_id`, `boxes` as fractions, `scores` and `labels`."""
        detector = self.average or self.detector
        found = detector.detect(list(batch.pictures.values()), list(batch.pictures))
        for file, why in batch.unreadable.items():
            log.warning("Skipping %s: %s.", file, why)
        return by_image(self.data.truth, list(batch.pictures), found)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.loss_log.read(self.trainer)  # so that a step that is not finite is never saved
        assert self.frequencies
        checkpoint["oidet"] = (
            checkpoint.get("oidet", {})
            | describe(self.detector)
            | {
                "dataset": self.data.dataset.describe(),
                "supervision": {"group_of": self.data.group_of},
            }
        )
        if self.frequencies.source == "training":
            checkpoint["oidet"]["training_boxes"] = self.frequencies.boxes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= upgraded(checkpoint)
        if self.trainer.state.fn == "fit" and checkpoint["global_step"] >= self.last_step:
            self.calibrating.settle(checkpoint["oidet"].get("norcal", 0))

    def _schedule_step(self) -> int:
        step, retraining = self.global_step, self.retraining
        return retraining.schedule_step(step, self.schedule_steps) if retraining else step

    def _losses(self, detector: Detector, batch: TrainingBatch) -> dict[str, Tensor]:
        seed_globals(batch.seed)
        before = {} if batch.ids else {loss: loss.counted for loss in detector.class_losses}
        sharing = [batch.sharing] if batch.sharing else []
        losses = detector.network.losses(batch.images, batch.targets, *sharing)
        if batch.ids:
            return losses
        # No photo could be read. Nothing counts, but all ranks must sum statistics of one shape.
        for loss, counted in before.items():
            if loss.counted is not None:
                loss.counted = 0 * loss.counted if counted is None else counted
        return {name: 0 * loss for name, loss in losses.items()}

    def _log(self, step: int, figures: dict[str, float], **options: Any) -> None:
        exact = torch.float32 if self.device.type == "mps" else torch.float64
        device = self.device if options else "cpu"  # only a collective needs them on the device
        for name, value in (figures | {"step": step}).items():
            tensor = torch.tensor(value, dtype=exact, device=device)
            shown = name in ("train/loss", "val/mAP")
            self.log(name, tensor, prog_bar=shown, batch_size=1, **options)
