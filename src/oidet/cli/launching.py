"""Running one job from its settings, on this process and on the further ranks that it starts."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from oidet import parts
from oidet.cli import sweeps
from oidet.cli.assembly import Assembly
from oidet.cli.config import compose
from oidet.cli.dataset_settings import dataset_of
from oidet.cli.main import JOB_CONFIG, LEADER
from oidet.cli.settings import Settings
from oidet.cli.watchers import callbacks_of, loggers_of
from oidet.detectors.detector import TEST_TIME
from oidet.detectors.io.checkpoint import Checkpoint, is_name
from oidet.detectors.io.published import RELEASES
from oidet.errors import InputError
from oidet.jobs import lifeline
from oidet.jobs.evaluate import evaluate
from oidet.jobs.identity import ADJUSTABLE, Config, folder_for, identity, leaves, within
from oidet.jobs.job import Job
from oidet.jobs.scope import job_scope
from oidet.jobs.train import Training, train
from oidet.reports.console import show_messages
from oidet.runs import RunDirectory
from oidet.training.data import DetectionData
from oidet.training.launch import Launch
from oidet.training.module import DetectionModule
from oidet.training.ranks import Halted, Stopped
from oidet.training.trainer import Hardware


def run(settings: Settings) -> Config:
    """Train or evaluate, and return the content of `metrics.json`."""
    drop_advice()
    launch = Launch.detect()
    leader = JOB_CONFIG not in os.environ and not (launch and launch.rank)
    show_messages(logging.INFO if leader else logging.ERROR)
    if leader and settings.values["sweep"]:
        sweeps.record_job(settings.values)
    with job_scope(launch):
        if "recipe" not in settings.values:
            return _evaluate(settings)
        job, training = training_job(settings)
        lifeline.hold(launch)
        return train(job, training())


def join(objects: Config | None = None) -> None:
    """Be one of the further ranks of the job that rank 0 has started, and then exit."""
    lifeline.follow_parent(int(os.environ[LEADER]))
    # Rank 0 reports what all ranks stop for. If this one failed, Lightning would kill it first.
    with suppress(Halted, Stopped):
        run(Settings(json.loads(os.environ[JOB_CONFIG]), objects))
    sys.stdout.flush()
    os._exit(0)  # before rank 0 ends, which would look like its death


def training_job(settings: Settings) -> tuple[Job, Callable[[], Training]]:
    """Reads and checks the settings. The function then indexes the data and builds the model."""
    hardware = Hardware.settle(settings["trainer"])
    assembly, minutes = Assembly(settings, hardware.spare_cores), settings["checkpoint_minutes"]
    scale = settings["resume_lr_scale"]
    model, data = assembly.model.network.kind, assembly.data
    names = (
        data.dataset.name,
        parts.short_name(model) or model.__name__,
        parts.label(data.sampler),
    )
    job = _job(settings, hardware, *names)
    own = identity(settings.used() | {"recipe": settings.used()["recipe"] | assembly.scaled})
    decisive = {
        key: value for key, value in leaves(own) if not within(key, ADJUSTABLE) and value != {}
    }
    if (weights := decisive.pop("model.backbone_weights", None)) and not assembly.init_from:
        decisive["model.backbone_weights"] = Path(str(weights)).name

    def build() -> Training:
        module, data = assembly.build()
        start = partial(assembly.load_initial_weights, module)
        return Training(module, data, start, decisive, minutes, scale)

    return job, build


def _evaluate(settings: Settings) -> Config:
    hardware, trust = Hardware.settle(settings["trainer"]), settings.flag("trust_code")
    checkpoint = Checkpoint.open(str(settings["checkpoint"]))
    if settings.composed is not None:  # rank 0 has done this for the ranks that it starts
        _adopt_dataset(settings, checkpoint, trust)
    dataset, changes = dataset_of(settings), {key: settings[f"model.{key}"] for key in TEST_TIME}
    for key in ("soft_nms", "flip"):
        changes[key] = None if changes[key] is None else settings.flag(f"model.{key}")
    photos_only, workers = settings.flag("submission") or dataset.lacks_boxes, settings["workers"]
    if dataset.lacks_boxes:
        logging.getLogger(__name__).info(
            "The split %s has no file of boxes, so it gets predictions only.", dataset.val_split
        )
    data = DetectionData(
        dataset,
        global_batch=settings["micro_batch"],
        micro_batch=settings["micro_batch"],
        group_of=checkpoint.about.get("supervision", {}).get("group_of", "keep"),
        workers=hardware.spare_cores if workers is None else workers,
        limit_val_batches=settings["trainer.limit_val_batches"],
        validation_loss=settings.flag("validation_loss") and not photos_only,
        photos_only=photos_only,
    )
    detector = checkpoint.detector(trust_code=trust, **changes)
    module = DetectionModule(detector, norcal=settings["model.norcal"])
    job = _job(settings, hardware, dataset.name, checkpoint.model_name, "eval", detector.network)
    lifeline.hold(hardware.launch)
    return evaluate(job, checkpoint, module, data)


def _adopt_dataset(settings: Settings, checkpoint: Checkpoint, trust_code: bool) -> None:
    """Unless told another, evaluate on the dataset that the checkpoint was trained on."""
    config, given = settings.values, settings.given
    dataset = config["dataset"]
    saved, name = checkpoint.about.get("dataset", {}), str(config["checkpoint"])
    experiment = name in RELEASES and is_name(name) and compose("train", [f"experiment={name}"])
    if "dataset" not in given and not settings.replaced("dataset"):
        saved = experiment["dataset"] if experiment else saved
        if not saved and not any(key.startswith("dataset.") for key in given):
            raise InputError(
                f"{name} does not say which dataset to score it on. Give one, as in dataset=auto "
                "dataset.root=FOLDER."
            )
        parts.require_trust(saved, checkpoint.path, trust_code)
        if any(parts.OPAQUE in key for key, _ in leaves(saved)):
            raise InputError(f"{checkpoint.path} could not save its dataset. Set dataset=...")
        dataset |= {key: value for key, value in saved.items() if f"dataset.{key}" not in given}
    config["split"] = dataset["val_split"] = settings["split"] or dataset["val_split"]
    config["weights"] = checkpoint.digest()  # a checkpoint that is overwritten gets a new run_dir
    settings.read.add("weights")
    same = ("name", "val_split", "classes")
    if experiment and all(dataset[key] == experiment["dataset"][key] for key in same):
        config["published"] = experiment["published"]
        settings.read.add("published")


def _job(
    settings: Settings, hardware: Hardware, dataset: str, model: str, kind: str, *loaded: Any
) -> Job:
    """Read the last settings, refuse those that are left, and settle the run directory."""
    config, callbacks = settings.values, callbacks_of(settings)
    loggers, folder = loggers_of(settings, dataset, model, kind), settings["run_dir"]
    settings.refuse_unread()
    if folder is None:
        folder = config["run_dir"] = str(folder_for(config, f"runs/{dataset}-{model}-{kind}"))
    run = RunDirectory(Path(str(folder)).expanduser())
    os.environ[JOB_CONFIG] = json.dumps(settings.used())
    os.environ[LEADER] = str(os.getpid())
    own = {"oidet": f"{version('oidet')} ({parts.package_digest('oidet')})"}
    code = own | parts.code_digest([identity(config, by_content=False), parts.describe(loaded)])
    published = config["published"] if "mAP" in (config.get("published") or {}) else None
    return Job(run, config, code, hardware, callbacks, loggers(run.path), published)


def drop_advice() -> None:
    """Silence Lightning on matters that oidet has settled."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", category=FutureWarning, module=name)
    # These say what a user has asked to measure, and which of the ranks has died.
    for name in ("pytorch_lightning.profilers", "lightning_fabric.strategies.launchers"):
        logging.getLogger(name).setLevel(logging.INFO)
    for advice in (
        "overridden `transfer_batch_to_device`",
        "is smaller than the logging interval",
        "exists and is not empty",
        "`broadcast_buffers` is deprecated",  # its successor is too new
        "GPU available but not used",
        "The `srun` command is available",
    ):
        warnings.filterwarnings("ignore", f".*{advice}")
