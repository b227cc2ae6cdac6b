"""The optimiser and its learning rate, as a pure function of the step."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from oidet.errors import require_choice, require_count, require_number

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """Its epochs are passes over the dataset, so that every sampler gets the same steps."""

    optimizer: str
    lr: float
    weight_decay: float
    warmup_steps: int
    warmup_start: float
    epochs: int
    min_steps: int
    decay_epochs: Sequence[int] | None
    """After each of these the rate falls tenfold. Without them it follows a cosine."""
    clip_norm: float | None

    def __post_init__(self) -> None:
        require_choice("recipe.optimizer", self.optimizer, ("sgd", "adamw"))
        for key in ("lr", "weight_decay", "warmup_start"):
            require_number(f"recipe.{key}", getattr(self, key), 0)
        for key in ("warmup_steps", "epochs", "min_steps"):
            require_count(f"recipe.{key}", getattr(self, key), 0)
        if self.clip_norm is not None:
            require_number("recipe.clip_norm", self.clip_norm, 0)

    def for_batch(self, global_batch: int, recipe_batch: int) -> "Schedule":
        """SGD's rate follows the batch, AdamW's its square root; warm-up covers as many images."""
        if global_batch == recipe_batch:
            return self
        ratio = global_batch / recipe_batch
        scaled = replace(
            self,
            lr=self.lr * (ratio if self.optimizer == "sgd" else math.sqrt(ratio)),
            warmup_steps=round(self.warmup_steps / ratio),
            min_steps=round(self.min_steps / ratio),
        )
        log.info(
            f"global_batch is {global_batch}, not the recipe's {recipe_batch}: the learning rate "
            f"is scaled from {self.lr:g} to {scaled.lr:g}, and warm-up from "
            f"{self.warmup_steps:,} to {scaled.warmup_steps:,} steps."
        )
        return scaled

    def length(self, pass_steps: int) -> int:
        return max(1, self.epochs * pass_steps, self.min_steps)

    def rate(self, step: int, pass_steps: int, total_steps: int) -> float:
        """For 0-based `step`. A run longer than the schedule stretches the cosine; a shorter one
        cuts it off."""
        warmed = min(step / self.warmup_steps, 1) if self.warmup_steps else 1
        if self.decay_epochs is None:
            progress = step / max(total_steps, self.length(pass_steps))
            decay = 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
        else:
            decay = 0.1 ** sum(step // pass_steps >= epoch for epoch in self.decay_epochs)
        return self.lr * decay * (self.warmup_start + (1 - self.warmup_start) * warmed)

    def build(
        self, parameters: Iterable[torch.Tensor], fused: bool = False
    ) -> torch.optim.Optimizer:
        """Weight decay applies to every tensor that trains, biases and BatchNorm included."""
        trained, fuse = [p for p in parameters if p.requires_grad], fused or None
        if self.optimizer == "sgd":
            return torch.optim.SGD(
                trained, self.lr, 0.9, weight_decay=self.weight_decay, fused=fuse
            )
        return torch.optim.AdamW(trained, self.lr, weight_decay=self.weight_decay, fused=fuse)
