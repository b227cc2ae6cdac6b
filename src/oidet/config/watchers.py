"""The loggers and callbacks that the settings ask for."""

from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import yaml
from pytorch_lightning.loggers import Logger

from oidet.config.factories import Maker, is_factory
from oidet.config.files import CONF
from oidet.config.settings import Settings
from oidet.errors import InputError
from oidet.training.loggers.wandb import SafeWandb


def callbacks_of(settings: Settings) -> list[pl.Callback]:
    keys = [f"callbacks.{name}" for name, node in settings["callbacks"].items() if node]
    made = [Maker.of(settings, key, pl.Callback)() for key in keys]
    return made + _listed(settings, "callbacks", pl.Callback)


def loggers_of(
    settings: Settings, folder: Path, dataset: str, model: str, kind: str
) -> list[Logger]:
    if settings.given("logger") is not None:
        return _listed(settings, "logger", Logger, save_dir=str(folder))
    if settings.replaced("logger"):
        try:
            return [Maker.of(settings, "logger", Logger, offered={"save_dir": str(folder)})()]
        except ImportError as error:
            raise InputError(f"The logger needs a package that is missing: {error}") from None
    if settings.part("logger") == "local":
        return []
    sweep, seed = settings.get("sweep") or {}, settings.get("seed")
    tags, entity = settings["logger.tags"], settings["logger.entity"]
    labels = {
        "project": str(settings["logger.project"]),
        "entity": None if entity is None else str(entity),
        "tags": [str(tag) for tag in (tags if isinstance(tags, list) else [tags])],
        "group": str(settings["logger.group"] or sweep.get("name") or f"{dataset}-{model}"),
        "name": sweep.get("job") or (kind if seed is None else f"{kind} seed={seed}"),
        "job_type": kind,
    }
    return [SafeWandb(str(folder), published_figures(model, dataset), **labels)]


def published_figures(model: str, dataset: str) -> dict[str, float]:
    """MMDetection's mAP by sampler, from the experiments' configs."""
    prefix = f"{model}_{dataset.removeprefix('oi_')}_"
    return {
        path.stem.removeprefix(prefix): yaml.safe_load(path.read_text())["published"]["mAP"]
        for path in sorted((CONF / "experiment").glob(f"{prefix}*.yaml"))
    }


def _listed(settings: Settings, key: str, base: type, **offered: Any) -> list[Any]:
    """The one or several objects, or classes, that were given in Python."""
    given = settings.given(key) or []
    each = given if isinstance(given, list | tuple) else [given]
    return [Maker(key, partial(x) if is_factory(x) else x, base, offered)() for x in each]
