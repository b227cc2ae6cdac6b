"""A run's settings as typed values. The command line builds these from Hydra's config."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from oidet.data.dataset import Dataset
from oidet.detectors.settings import ModelSettings
from oidet.errors import InputError, require_count, require_number
from oidet.runs import RunDirectory
from oidet.training.cluster import Hardware
from oidet.training.data_module import Feeding
from oidet.training.schedule import Schedule
from oidet.training.targets import Supervision
from oidet.training.tracking import TrackingSettings


@dataclass(frozen=True)
class Job:
    """What training and evaluation share."""

    run: RunDirectory
    config: dict[str, Any]
    """The resolved settings, to be recorded."""
    dataset: Dataset
    hardware: Hardware
    workers: int
    limit_val_batches: float | None
    validation_loss: bool
    tracking: TrackingSettings | None
    published: float | None
    """MMDetection's mAP for this experiment, under `mmdet`."""

    def __post_init__(self) -> None:
        require_count("workers", self.workers, 0)
        if isinstance(self.limit_val_batches, float):
            require_number("trainer.limit_val_batches", self.limit_val_batches, 0, 1)
        elif self.limit_val_batches is not None:
            require_count("trainer.limit_val_batches", self.limit_val_batches, 0)


@dataclass(frozen=True)
class Training:
    model: ModelSettings
    backbone_weights: str
    init_from: Path | None
    feeding: Feeding
    supervision: Supervision
    schedule: Schedule
    ema: float | None
    max_steps: int | None
    max_epochs: int | None
    validate_every: int | None
    """In epochs; None keeps validations at least 200 steps apart."""
    log_every: int
    checkpoint_minutes: float
    max_unreadable: int

    def __post_init__(self) -> None:
        require_count("trainer.log_every_n_steps", self.log_every)
        require_count("max_unreadable", self.max_unreadable, 0)
        require_number("checkpoint_minutes", self.checkpoint_minutes, 0)
        for key, value in (
            ("max_steps", self.max_steps),
            ("max_epochs", self.max_epochs),
            ("check_val_every_n_epoch", self.validate_every),
        ):
            if value is not None:
                require_count(f"trainer.{key}", value)
        if self.ema is not None:
            require_number("ema", self.ema, 0, 1)
        if self.feeding.augmentation == "ssd" and self.model.name != "ssd":
            raise InputError("recipe.augmentation=ssd makes squares, so it needs model=ssd.")

    def total_steps(self, pass_steps: int, epoch_steps: int) -> int:
        limits = [self.max_steps, self.max_epochs and self.max_epochs * epoch_steps]
        return min(filter(None, limits), default=self.schedule.length(pass_steps))

    def identity(self) -> dict[str, Any]:
        """The settings that decide the weights, under the names that users know."""
        groups: dict[str, Any] = {
            "model": self.model,
            "sampler": self.feeding.sampler,
            "recipe": self.schedule,
        }
        return {
            **{f"{g}.{k}": v for g, values in groups.items() for k, v in asdict(values).items()},
            **asdict(self.feeding.batching),
            "recipe.augmentation": self.feeding.augmentation,
            "seed": self.feeding.seed,
            "group_of": self.supervision.group_of,
            "loss.sampled_classes": self.supervision.sampled_classes,
            "ema": self.ema,
            "init_from or model.backbone_weights": Path(
                self.init_from or self.backbone_weights
            ).name,
        }


def refuse_other_settings(run: RunDirectory, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Settings that were added after `saved` was written are not differences."""
    differences = [
        f"  {key}: {saved[key]} there, {value} now"
        for key, value in now.items()
        if saved.get(key, value) != value
    ]
    if differences:
        lines = [f"{run.path} holds a run with other settings or data:", *differences]
        raise InputError("\n".join([*lines, "Restore them, or choose another run_dir."]))
