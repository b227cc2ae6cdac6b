"""What makes two runs the same run. Folder names, sweeps and resuming all go by this file."""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oidet.errors import InputError

log = logging.getLogger(__name__)

Config = dict[str, Any]

CIRCUMSTANCES = (
    *("run_dir", "workers", "sweep", "hydra", "logger", "objects.logger", "trust_code"),
    *("checkpoint_minutes", "resume_lr_scale", "max_unreadable", "dataset.cache", "dataset.shards"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.log_every_n_steps"),
    *("feature_cache_gb", "compile"),
)
"""Settings that change nothing about a run, and so are no part of its identity."""
ADJUSTABLE = (
    *("trainer", "validation_loss", "published", "recipe.name", "recipe.global_batch"),
    *("recipe.micro_batch", "dataset.name", "dataset.root", "dataset.classes"),
    *("dataset.train_split", "dataset.val_split", "dataset.train_photos", "dataset.val_photos"),
    *("dataset.exact_names", "dataset.hierarchy"),
    *("dataset.val_fraction", "dataset.split_seed", "dataset.val_list", "micro_batches_per_pass"),
)
"""Settings that lead to another default folder, but may change in a `run_dir` that is named.
They say how far a run goes and how it is scored, or where the data is, whose content counts."""
NEWER: Config = {
    "callbacks": {},
    "model.head": None,
    "model.norcal": None,
    "retrain_classifier": 0,
    "backbone_lr_scale": 1,
    "layer_decay": 1,
    "micro_batches_per_pass": "auto",
    "optimizer": None,
    "parameter_groups": None,
    "schedule": None,
    "augmentation": None,
    "model.max_detections": None,
    "dataset.check_sizes": True,
    "dataset.exact_names": False,
    "dataset.hierarchy": None,
    "dataset.val_fraction": 0.2,
    "dataset.split_seed": 0,
    "dataset.val_list": None,
}
"""Settings added since the first release, with their defaults. At its default a setting is left
out, so that adding it moves no run directory."""


def identity(config: Config, *, by_content: bool = True) -> Config:
    """The settings that make a run what it is. `init_from` stands for its weights, not its path."""
    kept = _essential(config, "")
    if by_content and (start := kept.get("init_from")):
        from oidet.detectors.io.checkpoint import Checkpoint, is_name  # torch, as only this needs

        if Path(str(start).removeprefix("hf:")).expanduser().exists():
            kept["init_from"] = f"weights {Checkpoint.open(str(start)).digest()}"
        elif is_name(str(start)):
            kept["init_from"] = f"weights of {start}"
    return kept


def folder_for(config: Config, prefix: str) -> Path:
    """The default run directory. Unlike a timestamp, it is the same on every rank and after a
    requeue. The first release went by the path in `init_from`, and its folders are still found."""
    old, new = (
        Path(f"{prefix}-{digest(json.dumps(identity(config, by_content=x), sort_keys=True))}")
        for x in (False, True)
    )
    return old if old.exists() and not new.exists() else new


def sweep_folder(given: dict[str, str]) -> Path:
    """The default folder of a sweep with these overrides. The first release left out fewer."""

    def folder(settings: dict[str, str]) -> Path:
        essence = sorted(f"{key}={value}" for key, value in settings.items())
        return Path(f"runs/sweep-{digest(' '.join(essence))}")

    released = ("hydra", "trainer.devices", "trainer.num_nodes", "workers", "logger")
    old = folder({key: value for key, value in given.items() if not key.startswith(released)})
    new = folder(identity({k: v for k, v in given.items() if not within(k, CIRCUMSTANCES)}))
    return old if old.exists() and not new.exists() else new


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def within(key: str, groups: tuple[str, ...] | set[str]) -> bool:
    """Whether `key` is one of these settings, or lies below one."""
    parts = key.replace("/", ".").split(".")
    return any(".".join(parts[:depth]) in groups for depth in range(1, len(parts) + 1))


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting under its dotted name."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def from_format_1(saved: Config, now: Config, config: Config) -> Config:
    """A format 1 checkpoint's identity in today's terms. It listed every setting that decides
    the weights, but knew initial weights by file name only, and knew no parts of a user's."""
    saved = saved | {
        "loss.name": "federated" if saved["model.federated"] else "standard",
        "recipe.repeats": saved["repeats"],
    }
    start = "init_from" if config["init_from"] else "model.backbone_weights"
    name = Path(str(config["init_from"] or config["model"].get("backbone_weights"))).name
    if name != (was := saved["init_from or model.backbone_weights"]):
        saved[start] = was
    newer = {*NEWER, "objects"}
    return {
        k: saved.get(k, v) for k, v in now.items() if not within(k, newer) and "_target_" not in k
    }


def refuse_differences(folder: Path, saved: Config, now: Config) -> None:
    differences = [
        f"  {key}: {saved.get(key, 'not set')} there, {now.get(key, 'not set')} now"
        for key in now | saved
        if saved.get(key) != now.get(key)
    ]
    if differences:
        lines = [f"{folder} holds a run with other settings or data:", *differences]
        lines.append("Restore them, or choose another run_dir.")
        if saved.get("recipe.lr") != now.get("recipe.lr"):
            lines.append("To go on at half the learning rate, add resume_lr_scale=0.5 instead.")
        raise InputError("\n".join(lines))


def warn_of_other_code(folder: Path, saved: dict[str, str] | None, now: dict[str, str]) -> None:
    saved = saved or {"oidet": "0.1.0"}  # the first release recorded none
    if changes := [
        f"{k} was {saved[k]} and is {v}" for k, v in now.items() if saved.get(k, v) != v
    ]:
        log.warning("%s was made by other code: %s.", folder, "; ".join(changes))


def _essential(values: Config, prefix: str) -> Config:
    kept = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if name not in CIRCUMSTANCES and (name not in NEWER or NEWER[name] != value):
            kept[key] = _essential(value, f"{name}.") if isinstance(value, dict) else value
    return {key: value for key, value in kept.items() if (key, value) != ("objects", {})}
