"""What happens between optimiser steps: the ranks agree on how the step went, and on whether to
save or stop. Signal handlers only set a flag."""

import json
import logging
import math
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from oidet.atomic import replacing, write_text
from oidet.errors import some
from oidet.runs import RunDirectory
from oidet.training.batches import STOP_SIGNALS, TrainingBatch
from oidet.training.cluster import Halted, from_all_ranks
from oidet.training.journal import Journal
from oidet.training.module import DetectionModule, Plan

log = logging.getLogger(__name__)


class Stopped(SystemExit):
    """All ranks have stopped on a signal, with the checkpoint written."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


class Supervisor(pl.Callback):
    def __init__(
        self,
        run: RunDirectory,
        plan: Plan,
        journal: Journal,
        *,
        minutes: float,
        max_unreadable: int,
    ) -> None:
        self.run, self.plan, self.journal = run, plan, journal
        self.minutes, self.max_unreadable = minutes, max_unreadable
        self.unreadable: dict[str, str] = {}
        self.cropped_away = self.signalled = 0
        self.saved_step, self.saved_at = -1, time.monotonic()
        self.handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self.pending: list[tuple[dict[str, Tensor], TrainingBatch]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"unreadable": self.unreadable, "cropped_away": self.cropped_away}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.unreadable, self.cropped_away = state_dict["unreadable"], state_dict["cropped_away"]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Replace Lightning's handlers, which start collectives in the middle of a step."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: setattr(self, "signalled", received))
        if len(set(from_all_ranks(trainer.global_step))) > 1:
            raise Halted(f"The ranks see different checkpoints; {self.run.path} must be shared.")
        if trainer.is_global_zero:
            self.run.reopen()
        self.journal.start(trainer.global_step)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        assert isinstance(pl_module, DetectionModule)
        parts = {name: loss for name, loss in outputs.items() if name != "loss"}
        self.pending.append((parts, batch._replace(images=None, targets=None)))
        if len(self.pending) < trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        losses, overdue, number = self._agree(trainer, pl_module)
        self.pending.clear()
        self.journal.step(step, losses, self.plan.rate(step - 1), len(self.unreadable))
        finished = step >= self.plan.total_steps
        if finished or overdue or number or step % self.plan.epoch_steps == 0:
            self.save(trainer)
        if number:
            log.warning(
                "Stopped by %s at step %d. The same command resumes.",
                signal.Signals(number).name,
                step,
            )
            raise Stopped(number)
        if finished:
            trainer.limit_val_batches = 0  # the closing pass, which keeps its detections, follows

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit":
            self.save(trainer)

    def on_validation_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        """SLURM's signal reaches every rank, and all is saved, so do not wait for the pass."""
        if self.signalled == signal.SIGUSR1:
            self.hand_over(self.signalled)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, DetectionModule)
        outcome = pl_module.outcome
        self.journal.validated(trainer.global_step, outcome)
        if trainer.is_global_zero:
            self._keep_if_best(trainer.global_step, next(iter(outcome.results.values())).mAP)

    def save(self, trainer: pl.Trainer) -> None:
        if trainer.global_step != self.saved_step:
            trainer.save_checkpoint(self.run.last, weights_only=False)
            self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def hand_over(self, number: int) -> None:
        """After a stop, run the handler that training replaced: ours or submitit's, to requeue."""
        if callable(handler := self.handlers[signal.Signals(number)]) and number != signal.SIGTERM:
            handler(number, None)

    def _agree(
        self, trainer: pl.Trainer, module: DetectionModule
    ) -> tuple[dict[str, float], bool, int]:
        """The step's mean losses, whether a save is overdue, and any signal. This is the step's
        one collective beside the gradients', and its one wait for the device."""
        names = list(self.pending[0][0])
        own = torch.stack([torch.stack(list(parts.values())) for parts, _ in self.pending])
        fresh = {
            k: v
            for _, b in self.pending
            for k, v in b.unreadable.items()
            if k not in self.unreadable
        }
        flags = [
            time.monotonic() - self.saved_at >= 60 * self.minutes,
            bool(self.signalled),
            len(fresh),
            sum(batch.cropped_away for _, batch in self.pending),
        ]
        shared = torch.cat([own.mean(dim=0), module.gradient_norm[None], own.new_tensor(flags)])
        *sums, norm, overdue, signalled, unreadable, cropped = trainer.strategy.reduce(
            shared, reduce_op="sum"
        ).tolist()
        overflow_is_normal = trainer.precision == "16-mixed"  # its scaler skips such steps
        if not math.isfinite(sum(sums) + (0 if overflow_is_normal else norm)):
            self._refuse_non_finite(trainer.global_step, own)
        self.cropped_away += int(cropped)
        if unreadable:
            self._count_unreadable(fresh)
        losses = {name: total / trainer.world_size for name, total in zip(names, sums, strict=True)}
        return losses, bool(overdue), max(from_all_ranks(self.signalled)) if signalled else 0

    def _refuse_non_finite(self, step: int, losses: Tensor) -> None:
        finite = losses.isfinite().all(dim=1).tolist()
        own = [(ok, batch.ids) for ok, (_, batch) in zip(finite, self.pending, strict=True)]
        batches = [entry for share in from_all_ranks(own) for entry in share]
        culprits = [image for ok, ids in batches if not ok for image in ids]
        images = some(culprits or [image for _, ids in batches for image in ids], 256)
        kept = f"The last good checkpoint is {self.run.last}." if self.run.last.exists() else ""
        raise Halted(
            f"The {'loss' if culprits else 'gradient'} is not finite at step {step}, on the images "
            f"{images}. {kept or 'There is no checkpoint yet.'}"
        )

    def _count_unreadable(self, fresh: dict[str, str]) -> None:
        for file, why in dict(
            item for share in from_all_ranks(fresh) for item in share.items()
        ).items():
            log.warning("Skipping the training photo %s: %s.", file, why)
            self.unreadable[file] = why
        if len(self.unreadable) > self.max_unreadable:
            raise Halted(
                f"{len(self.unreadable)} training photos are unreadable, more than max_unreadable="
                f"{self.max_unreadable}: {some(self.unreadable)}. `oidet check` lists them all."
            )

    def _keep_if_best(self, step: int, mean_ap: float) -> None:
        """`last.ckpt` holds the weights that were just scored."""
        record: Path = self.run.best.with_suffix(".json")
        if not record.exists() or mean_ap > json.loads(record.read_text())["mAP"]:
            with replacing(self.run.best) as draft:
                shutil.copyfile(self.run.last, draft)
            write_text(record, json.dumps({"step": step, "mAP": mean_ap}))
