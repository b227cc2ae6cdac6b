"""Resuming from one number, the step. Only this file sets Lightning's private counters."""

from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from oidet.training.distributed.ranks import Halted, from_all_ranks
from oidet.training.optimization import StepSchedule


class ExactResume(pl.Callback):
    """Puts Lightning's loops where they were just after the checkpoint's step.

    The counters in the checkpoint will not do. They depend on the hook that saved it, and in
    format 1 they count micro-batches, whose number depends on the devices.
    """

    def __init__(self) -> None:
        self.validated_step = -1
        self.had_schedule = self.epoch_is_over = False

    def state_dict(self) -> dict[str, Any]:
        return {"validated_step": self.validated_step}

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.validated_step = trainer.global_step

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        step, length = checkpoint["global_step"], pl_module.data.training.epoch_steps
        own = checkpoint["callbacks"].get(self.state_key, {"validated_step": step})
        self.validated_step = own["validated_step"]
        epoch, done = divmod(step, length)
        self.epoch_is_over = not done and checkpoint["epoch"] < epoch  # but its hooks are to come
        if self.epoch_is_over:
            epoch, done = epoch - 1, length
        loops = trainer.fit_loop.state_dict()
        begun = epoch + bool(done)
        epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
        loops["epoch_progress"] = {"total": epochs, "current": epochs}
        loops["epoch_loop.batch_progress"] = {
            "total": dict.fromkeys(epochs, step),
            "current": dict.fromkeys(epochs, done),
            "is_last_batch": self.epoch_is_over,
        }
        optimizer = loops["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
        optimizer["step"]["total"] = {"ready": step, "completed": step}
        if self.validated_step != step:  # Lightning then validates first, if that is due
            loops["epoch_loop.val_loop.batch_progress"]["total"] |= {"ready": 1, "started": 1}
        checkpoint["loops"] = {"fit_loop": loops}
        self.had_schedule = bool(checkpoint.get("lr_schedulers"))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.optimizers[0].register_load_state_dict_pre_hook(_with_present_settings)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if len(set(from_all_ranks(trainer.global_step))) > 1:
            raise Halted("The ranks see different checkpoints; their folder must be shared.")
        if self.had_schedule and not trainer.lr_scheduler_configs:
            raise Halted(
                "The checkpoint's run had a learning-rate schedule, and this module has none. To "
                "resume, build the module as it was built then, such as with `oidet.build`."
            )
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, StepSchedule):
                config.scheduler.catch_up()
        if self.epoch_is_over and (fetcher := trainer.fit_loop._data_fetcher):
            fetcher.done = True

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        """Loggers go by this count, which Lightning raises once too often on some restarts."""
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def _with_present_settings(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Each group's own rate comes from the settings, and fusing depends on the device."""
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        old |= {key: group[key] for key in ("initial_lr", "fused") if key in group}
