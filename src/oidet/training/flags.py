"""Trainer flags under which our module would train wrongly."""

from typing import Any

from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from oidet.errors import InputError
from oidet.schema.catalogue import NOT_FOR_THE_TRAINER

REMEDIES = NOT_FOR_THE_TRAINER | {
    "gradient_clip_val": "gradients are clipped already; set recipe.clip_norm",
    "precision": "boxes need float32; choose 32, bf16-mixed or 16-mixed",
    "strategy": "choose auto or ddp",
}


def refuse_wrong_flags(trainer: Any, *, clips: bool) -> None:
    """`clips` says that the module clips gradients itself."""
    whole_epochs = (
        isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    )
    wrong = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        "overfit_batches": trainer.overfit_batches,
        "limit_train_batches": not whole_epochs and not trainer.fast_dev_run,
        "sync_batchnorm": getattr(trainer.strategy, "_layer_sync", None),
        "gradient_clip_val": clips and trainer.gradient_clip_val,
        "precision": trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"),
        "strategy": not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy),
    }
    for flag, is_set in wrong.items():
        if is_set:
            raise InputError(f"The Trainer's {flag} cannot be used as given: {REMEDIES[flag]}.")
