"""A training run: start or resume it, train, then score the last weights."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import LambdaCallback

from oidet.annotations import Annotations
from oidet.detectors.losses.base import ClassLoss
from oidet.detectors.pretrained import content_digest
from oidet.errors import InputError
from oidet.files import replacing
from oidet.heap import keeping_all_freed_memory
from oidet.parts import describe, label, targets_in
from oidet.runs.job import Job
from oidet.runs.results import LastValidation, conclude, print_result
from oidet.runs.resuming import PHOTOS, WEIGHTS, newest_checkpoint, photo_changes, rate_changes
from oidet.training.callbacks.checkpoints import Checkpoints
from oidet.training.callbacks.guards import SkippedData
from oidet.training.callbacks.preemption import Preemption
from oidet.training.callbacks.progress import ProgressLines
from oidet.training.data import DetectionData
from oidet.training.flags import refuse_wrong_flags
from oidet.training.loggers.history import History
from oidet.training.loss_log import Diverged
from oidet.training.module import DetectionModule
from oidet.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

MIN_STEPS_BETWEEN_VALIDATIONS = 200
DATA = ("training data", "validation data")


@dataclass(frozen=True)
class Training:
    module: DetectionModule
    data: DetectionData
    load_initial_weights: Callable[[], None]
    settings: dict[str, Any]
    """Those that must be the same for a resume."""
    weights: dict[str, str]
    """The settings that say where initial weights are. Those count by their content."""
    checkpoint_minutes: float
    resume_lr_scale: float | None = None

    def identity(self, *, contents: bool = True) -> dict[str, Any]:
        """Needs the data to be open. Looking at the `contents` of the photos and the initial
        weights is left to one rank, so as to spare the file system."""
        found = self.settings | _data_identity(self.data)
        if contents:
            found |= self.data.photo_digests()
            for key, source in self.weights.items():
                if digest := content_digest(source):
                    found[WEIGHTS[key]] = digest
        return found


def train(job: Job, training: Training) -> dict[str, Any]:
    """Returns the content of `metrics.json`."""
    run, module, data = job.run, training.module, training.data
    data.batching.accumulation(job.hardware.devices)
    data.open(module.detector, training=True)
    history = History(run.path / "history.jsonl")
    checkpoints = Checkpoints(run.last.parent, training.checkpoint_minutes, history)
    ours = [ProgressLines(), checkpoints, Preemption(checkpoints.save)]
    trainer = job.hardware.trainer(
        [LastValidation(), *job.callbacks, *ours],
        share_buffers=bool(targets_in(describe(module.detector.network))),
        logger=[*job.loggers, history],
        default_root_dir=run.path,
        **extent(job.hardware.arguments, module, data),
    )
    refuse_wrong_flags(trainer, clips=bool(module.clip_norm))
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return _trial(trainer, training)
    if fresh := not run.path.exists():  # so that what can be refused leaves no folder behind
        rate_changes(None, training.resume_lr_scale)
        training.load_initial_weights()
    with ExitStack() as lock:
        if not (ended := run.finished):  # printing a finished run's result needs no right to write
            lock.enter_context(job.held(trainer))
        identity = training.identity(contents=trainer.is_global_zero)
        saved = newest_checkpoint(job, identity)
        changes = rate_changes(saved, training.resume_lr_scale)
        done, start = (saved.step, saved.path) if saved else (0, None)
        if saved and _is_finished(job, data, saved, trainer.max_steps, changes):
            log.info("This run is finished. To train on, give run_dir=%s and more steps.", run.path)
            return print_result(job)
        if ended:
            lock.enter_context(job.held(trainer))
        if not saved and not fresh:
            training.load_initial_weights()
        record = {"lr_changes": changes, "photo_changes": photo_changes(saved, identity)}
        del saved
        checkpoints.record = {"identity": identity, "code": job.code, **record}
        module.lr_scale = changes[-1]["scale"] if changes else 1
        _announce(job, training, done, trainer.max_steps, changes)

        def reopen(*_: Any) -> None:
            """Not before the ranks have met, since the others may still be reading these files."""
            if trainer.is_global_zero:
                run.reopen()
                history.rewind(done)
                data.dataset.save_split(run.path / "split", data.train_split, data.truth)
                if start and start != run.last:
                    with replacing(run.last) as draft:
                        shutil.copyfile(start, draft)

        trainer.callbacks.insert(0, LambdaCallback(on_fit_start=reopen))  # type: ignore[attr-defined]
        with job.opened(trainer):
            _fit(trainer, training, start, run.last)
            skipped = next(x for x in trainer.callbacks if isinstance(x, SkippedData))  # type: ignore[attr-defined]
            about = skipped.state_dict() | {key: steps for key, steps in record.items() if steps}
            about |= {"empty_boxes": data.train_split.empty_boxes, "max_steps": trainer.max_steps}
            facts = {"step": trainer.global_step, "training": about, "code": job.code}
            facts["data"] = {key: identity.get(key) for key in (*DATA, *PHOTOS)}
            return conclude(job, trainer, module, data, facts)


def _fit(trainer: pl.Trainer, training: Training, start: Path | None, last: Path) -> None:
    on_cpu = trainer.strategy.root_device.type == "cpu"
    try:
        with keeping_all_freed_memory() if on_cpu else nullcontext():
            trainer.fit(training.module, training.data, ckpt_path=start, weights_only=True)
    except Diverged as error:
        advice = "There is no checkpoint yet. Start again with a lower recipe.lr."
        if last.exists():
            advice = (
                f"The last good checkpoint is {last}. To go on from it at a lower learning rate, "
                f"add resume_lr_scale={training.module.lr_scale / 2:g} to the same command."
            )
        raise Diverged(f"{error} {advice}") from None


def _is_finished(
    job: Job, data: DetectionData, saved: Checkpoint, total: int, changes: list[dict[str, float]]
) -> bool:
    """Whether the run has the result that is asked for now."""
    if total < saved.step:
        raise InputError(
            f"{job.run.path} has trained for {saved.step:,} steps, more than the {total:,} that "
            f"are asked for. Give trainer.max_steps={saved.step} or more, or another run_dir."
        )
    ended = job.run.metrics() if job.run.finished else {}
    aimed_at = ended.get("training", {}).get("max_steps", 0)  # a callback may have stopped it early
    finished = ended.get("step") == saved.step and total <= max(saved.step, aimed_at)
    if finished and changes != saved.about.get("lr_changes", []):
        raise InputError(f"{job.run.path} is finished, so resume_lr_scale would have no effect.")
    images = len(data.val_images)
    scored_alike = images in (0, ended.get("validation", {}).get("images"))
    lacks_losses = images and data.validation_loss and "losses" not in ended
    anew = job.accepts_changed_photos or lacks_losses or not scored_alike
    return finished and not anew and saved.path == job.run.last


def _announce(
    job: Job, training: Training, done: int, total: int, changes: list[dict[str, float]]
) -> None:
    detector, data = training.module.detector, training.data
    loss = getattr(detector.network, "loss", None)
    parts = f"sampler={label(data.sampler)}" + f", loss={label(loss)}" * isinstance(loss, ClassLoss)
    log.info(
        f"{f'Resuming at step {done:,}: ' if done else ''}{label(detector.network)} on "
        f"{len(data.train_images):,} images of {len(detector.classes)} classes, {total:,} steps "
        f"of {data.batching.global_batch}, {parts}, on {job.hardware}, in {job.run.path}"
    )
    for change in changes[-1:]:
        log.warning("The learning rate is scaled by %(scale)g from step %(step)d on.", change)


def extent(given: dict[str, Any], module: DetectionModule, data: DetectionData) -> dict[str, Any]:
    """The Trainer's arguments for how long to train, and when to validate."""
    limits = []
    for key, steps in (("max_steps", 1), ("max_epochs", data.epoch_steps)):
        if given[key] not in (None, -1):
            limits.append(given[key] * steps)
    spacing, interval = given["check_val_every_n_epoch"], given.get("val_check_interval")
    if spacing == "auto" and interval is not None:
        spacing = 1 if isinstance(interval, float) else None  # None counts steps across epochs
    elif spacing == "auto":
        spacing = -(-MIN_STEPS_BETWEEN_VALIDATIONS // data.epoch_steps)
    return {
        "max_steps": min(limits, default=module.planned_steps(data)),
        "max_epochs": -1,
        "check_val_every_n_epoch": spacing,
        "limit_val_batches": 1.0 if len(data.val_images) else 0,
    }


def _trial(trainer: pl.Trainer, training: Training) -> dict[str, Any]:
    """Lightning's `fast_dev_run`: a few batches, with nothing saved."""
    saving = (pl.callbacks.Checkpoint, LastValidation)
    trainer.callbacks = [x for x in trainer.callbacks if not isinstance(x, saving)]  # type: ignore[attr-defined]
    training.load_initial_weights()
    trainer.fit(training.module, training.data)
    log.info("The trial ran to its end, and saved nothing.")
    return {}


def _data_identity(data: DetectionData) -> dict[str, str]:
    def summary(split: Annotations) -> str:
        counts = f"{len(split):,} images with {len(split.box_class):,} boxes"
        return f"{counts} (digest {split.fingerprint})"

    return {
        "training data": summary(data.train_split),
        "validation data": summary(data.truth),
        "class order": hashlib.sha256("\n".join(data.classes.ids).encode()).hexdigest()[:8],
    }
