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
from torch.optim.swa_utils import get_ema_multi_avg_fn

from oidet.detectors.detector import Detector
from oidet.detectors.io.checkpoint import Checkpoint, describe
from oidet.detectors.io.format_1 import upgraded
from oidet.detectors.networks.base import Network
from oidet.errors import InputError, require_count, require_number, some
from oidet.scoring.frequency import Frequencies
from oidet.training.batches import TrainingBatch, ValidationBatch
from oidet.training.calibrating import Calibrating
from oidet.training.callbacks.guards import FiniteLoss, SkippedData
from oidet.training.callbacks.resume import ExactResume
from oidet.training.callbacks.retraining import Retraining
from oidet.training.data import DetectionData
from oidet.training.flags import refuse_wrong_flags
from oidet.training.running_means import RunningMeans
from oidet.training.schedule import Schedule, StepSchedule
from oidet.training.seeding import seed_globals
from oidet.training.validation import Outcome, Validation, by_image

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
    training photos after the last step.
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
    ) -> None:
        super().__init__()
        require_count("recipe.epochs", epochs, 0)
        require_count("recipe.min_steps", min_steps, 0)
        require_number("recipe.clip_norm", clip_norm or 0, 0)
        require_number("ema", ema or 0, 0, 1)
        self.detector, self.clip_norm, self.ema = detector, clip_norm, ema
        self.make_optimizer, self.parameter_groups = optimizer, parameter_groups
        self.schedule, self.epochs, self.min_steps = schedule, epochs, min_steps
        self.average = copy.deepcopy(detector).requires_grad_(False) if ema else None
        self.retraining = Retraining(detector, retrain_classifier) if retrain_classifier else None
        self.calibrating = Calibrating([detector, *filter(None, [self.average])], norcal)
        self.means = RunningMeans()
        self.votes: dict[str, float] = {}
        self.tally: dict[str, float] = {}
        """What callbacks put in `votes` before an optimiser step, summed over the ranks."""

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
        self.data = data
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
        own = [ExactResume(), FiniteLoss(), SkippedData(), *filter(None, [self.retraining])]
        return own if fitting else []

    def configure_optimizers(self) -> Any:
        network, schedule = self.detector.network, self.schedule
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups = self.parameter_groups(network) if self.parameter_groups else trained.values()
        try:
            optimizer = self.make_optimizer(list(groups))
        except ValueError as error:  # PyTorch's answer to a wrong argument
            raise InputError(f"optimizer: {error}") from None
        for group in optimizer.param_groups:
            if "lr_scale" in group:
                group["lr"] = group["lr"] * group.pop("lr_scale")
        held = {p for group in optimizer.param_groups for p in group["params"]}
        if left := [name for name, p in trained.items() if p not in held]:
            raise InputError(
                f"No parameter group holds {some(left, 3)}. To freeze weights, set their "
                "requires_grad to False."
            )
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
        """One optimiser step. Gradients accumulate over its micro-batches, and Lightning makes
        the last backward pass, which is the one that DDP averages."""
        self.zero_grad()
        parts = []
        for batch in batches:
            losses = self._losses(self.detector, batch)
            parts.append(torch.stack(list(losses.values())))
            loss = parts[-1].sum() / len(batches)
            if batch is not batches[-1]:
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(loss, self.trainer.optimizers[0])
        self.loss_names, self.micro_losses = list(losses), torch.stack(parts).detach()
        return loss + self.micro_losses[:-1].sum() / len(batches)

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
        losses = self._share()
        if self.ema and self.average:
            # Early on the decay is lower, so that the average soon forgets the initial weights.
            age = self.retraining.stage_step(step) if self.retraining else step
            update = get_ema_multi_avg_fn(min(self.ema, (1 + age) / (10 + age)))
            update(_floats(self.average), _floats(self.detector), step)
            for kept, live in zip(*map(_statistics, (self.average, self.detector)), strict=True):
                kept.copy_(live)
        rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        means = self.means.add(losses, self.data.batching.global_batch)
        self._log(step + 1, means | {"train/lr": rate})
        if (step + 1) % (self.trainer.log_every_n_steps or 50) == 0:  # type: ignore[attr-defined]
            self.means.clear()
        if step + 1 == self.last_step:  # before any callback can save this step
            self.calibrating.choose(self.global_rank, self.trainer.world_size)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, ValidationBatch):  # the detector moves its pictures itself
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_train_start(self) -> None:
        self.means.clear()

    def on_train_end(self) -> None:
        self.calibrating.give_up()

    def on_predict_start(self) -> None:
        self.calibrating.choose(self.global_rank, self.trainer.world_size)

    def on_validation_start(self) -> None:
        """Live BatchNorm statistics differ among ranks. Checkpoints hold rank 0's, so use those."""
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
        self.means.clear()

    def predict_step(self, batch: ValidationBatch) -> list[dict[str, Any]]:
        """For each photo, its `image_id`, `boxes` as fractions, `scores` and `labels`."""
        detector = self.average or self.detector
        found = detector.detect(list(batch.pictures.values()), list(batch.pictures))
        for file, why in batch.unreadable.items():
            log.warning("Skipping %s: %s.", file, why)
        return by_image(self.data.truth, list(batch.pictures), found)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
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
        before = {loss: loss.counted for loss in detector.class_losses}
        losses = detector.network.losses(batch.images, batch.targets)
        if batch.ids:
            return losses
        # No photo could be read. Nothing counts, but all ranks must sum statistics of one shape.
        for loss, counted in before.items():
            if loss.counted is not None:
                loss.counted = 0 * loss.counted if counted is None else counted
        return {name: 0 * loss for name, loss in losses.items()}

    def _share(self) -> dict[str, float]:
        """Sum the step's losses, the callbacks' votes and the class loss's statistics over the
        ranks. This is the step's one collective beside the gradients'. Gives the mean losses."""
        means = self.micro_losses.mean(dim=0)
        votes = means.new_tensor(list(self.votes.values()))
        own = [means, self.gradient_norm.view(1), votes]
        counted = {x: x.counted for x in self.detector.class_losses if x.counted is not None}
        own += [statistics.flatten() for statistics in counted.values()]
        summed = self.trainer.strategy.reduce(torch.cat(own), reduce_op="sum")
        names = [*(f"loss_{name}" for name in self.loss_names), "gradient_norm", *self.votes]
        self.tally = dict(zip(names, summed[: len(names)].tolist(), strict=True))
        totals = summed.split([part.numel() for part in own])[3:]
        for (loss, statistics), total in zip(counted.items(), totals, strict=True):
            loss.update(total.view_as(statistics))
            loss.counted = None
        return {n: self.tally[f"loss_{n}"] / self.trainer.world_size for n in self.loss_names}

    def _log(self, step: int, figures: dict[str, float], **options: Any) -> None:
        exact = torch.float32 if self.device.type == "mps" else torch.float64
        device = self.device if options else "cpu"  # only a collective needs them on the device
        for name, value in (figures | {"step": step}).items():
            tensor = torch.tensor(value, dtype=exact, device=device)
            shown = name in ("train/loss", "val/mAP")
            self.log(name, tensor, prog_bar=shown, batch_size=1, **options)


def _statistics(detector: Detector) -> list[Tensor]:
    """The class losses' state. It sums over the whole run, so an average would only lag."""
    return [buffer for loss in detector.class_losses for buffer in loss.buffers()]


def _floats(detector: Detector) -> list[Tensor]:
    return [tensor for tensor in detector.state_dict().values() if tensor.is_floating_point()]
