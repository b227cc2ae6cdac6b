"""Stopping on Ctrl-C or a scheduler's signal without losing work."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from oidet.training.distributed.ranks import Stopped, from_all_ranks
from oidet.training.loaders import STOP_SIGNALS

log = logging.getLogger(__name__)


class Preemption(pl.callbacks.Checkpoint):
    """A signal only sets a flag. The ranks finish their step, `save`, and stop together.
    Validation stops within a few batches, since all was saved before it began."""

    def __init__(self, save: Callable[[pl.Trainer], None] = lambda trainer: None) -> None:
        self.save, self.signalled, self.noted = save, 0, 0.0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Replace Lightning's handlers, which start collectives in the middle of a step. It puts
        the original ones back at the end."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    on_validation_start = on_train_start

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: Any, optimizer: Any) -> None:
        pl_module.loss_log.votes.signalled = bool(self.signalled)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if pl_module.loss_log.tally.signalled:
            number = max(from_all_ranks(self.signalled))
            trainer._logger_connector.update_train_step_metrics()  # which would come after this
            self.save(trainer)
            self._stop(trainer, number)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """All ranks have the same number of batches. Asking after each would slow them down."""
        due = batch_idx % 10 == 0 or batch_idx + 1 == sum(trainer.num_val_batches)
        if due and (number := max(from_all_ranks(self.signalled))):
            self._stop(trainer, number)

    def _note(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT:
            if self.signalled == number and time.monotonic() - self.noted > 1:  # not an echo
                raise KeyboardInterrupt
            if not self.signalled:
                log.info("Finishing this step and saving it. Press Ctrl-C again to quit at once.")
        if not self.signalled:  # SLURM follows its warning with SIGTERM
            self.signalled, self.noted = number, time.monotonic()

    def _stop(self, trainer: pl.Trainer, number: int) -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        step = trainer.global_step
        log.warning("Stopped by %s at step %d. The same command resumes.", name, step)
        raise Stopped(number)
