"""Stopping a run that cannot read its photos, on all ranks together."""

import logging
from typing import Any

import pytorch_lightning as pl
import torch

from oidet.errors import some
from oidet.training.distributed.ranks import Halted, from_all_ranks

log = logging.getLogger(__name__)


class SkippedData(pl.Callback):
    """Counts unreadable photos, and the boxes that augmentation has cropped away."""

    def __init__(self) -> None:
        self.unreadable: dict[str, str] = {}
        self.fresh: dict[str, str] = {}
        self.cropped_away = 0

    def state_dict(self) -> dict[str, Any]:
        return {"unreadable": self.unreadable, "cropped_away": self.cropped_away}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.unreadable, self.cropped_away = state_dict["unreadable"], state_dict["cropped_away"]

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        found = {file: why for micro in batch for file, why in micro.unreadable.items()}
        self.fresh |= {file: why for file, why in found.items() if file not in self.unreadable}
        pl_module.loss_log.votes.unreadable = len(self.fresh)
        pl_module.loss_log.votes.cropped_away += sum(micro.cropped_away for micro in batch)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self.cropped_away += int(pl_module.loss_log.tally.cropped_away)
        if pl_module.loss_log.tally.unreadable:
            shares, self.fresh = from_all_ranks(self.fresh), {}
            for file, why in dict(item for share in shares for item in share.items()).items():
                log.warning("Skipping the training photo %s: %s.", file, why)
                self.unreadable[file] = why
        # Lightning would copy a plain number to the device, and wait for that.
        pl_module.log("train/unreadable", torch.tensor(float(len(self.unreadable))))
        if len(self.unreadable) > (limit := pl_module.data.max_unreadable):
            raise Halted(
                f"{len(self.unreadable)} training photos are unreadable, more than max_unreadable="
                f"{limit}: {some(self.unreadable)}. `oidet check` lists them all."
            )
