"""`oidet retrain`: a finished run's settings as an `oidet train` command for its classifier."""

import logging
import shlex
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from oidet.cli.config import CONF
from oidet.cli.jobs import train_command
from oidet.cli.models import add_trust
from oidet.cli.settings import Settings
from oidet.cli.sweeps import parse
from oidet.errors import InputError
from oidet.jobs.identity import Config, within
from oidet.parts import require_trust
from oidet.runs import RunDirectory

log = logging.getLogger(__name__)

GROUPS = ("recipe", "dataset", "model", "loss")
INHERITED = (
    *("dataset", "trainer", "max_unreadable", "validation_loss", "recipe.global_batch"),
    "feature_cache_gb",
)
"""Beside the settings that decided the run's weights."""
NOT_INHERITED = (
    *("sampler", "init_from", "retrain_classifier", "model.backbone_weights", "model.weights"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes"),
)


def retrain_command(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "oidet retrain",
        description="Train a finished run's classifier anew on class-aware samples, with all other "
        "weights frozen. The result is a new run, with the old one's settings and length.",
        epilog="Settings of `oidet train` may follow, such as recipe.epochs=1 or run_dir=FOLDER.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, help="the run directory")
    add_trust(parser)
    args, given = parser.parse_known_args(arguments)
    run = RunDirectory(args.run.expanduser())
    if not (run.finished and run.config.is_file() and run.last.is_file()):
        raise InputError(f"{args.run} is not the directory of a finished training run.")
    own = ["sampler=class_aware", "retrain_classifier=1", f"init_from={_text(str(run.last))}"]
    replaced = {override.key_or_group for override in parse(given)}
    kept = [
        setting
        for setting in (*_settings_of(run, args.trust_code), *own)
        if not within(setting.partition("=")[0].lstrip("+"), replaced)
    ]
    log.info("This is: oidet train %s", shlex.join([*kept, *given]))
    train_command([*kept, *given])


def _settings_of(run: RunDirectory, trust_code: bool) -> list[str]:
    """The run's groups, and each setting that it used and that differs from theirs."""
    from oidet.detectors.io.checkpoint import Checkpoint

    config, about = {}, Checkpoint.read(run.last).about
    with suppress(yaml.YAMLError):
        config = yaml.safe_load(run.config.read_bytes())
    whole = isinstance(config, dict) and all(isinstance(config.get(x), dict) for x in GROUPS)
    if not whole or "objects" in config or about["format"] < 2:
        raise InputError(
            f"{run.config} does not hold all of the run's settings, as when parts were given in "
            f"Python. Train again as before, with sampler=class_aware retrain_classifier=1 "
            f"init_from={run.path}."
        )
    config["dataset"] |= {k: v for k, v in about["dataset"].items() if k in config["dataset"]}
    names = {group: config[group].get("name") for group in GROUPS}
    groups = [f"{k}={name}" for k, name in names.items() if (CONF / k / f"{name}.yaml").is_file()]
    groups.append(f"dataset.root={_text(config['dataset']['root'])}")
    used = {*about["identity"], *INHERITED}
    changed = {
        key: value
        for key, value in _differences(config, Settings.compose("train", groups).values)
        if (within(key, used) or any(within(x, (key,)) for x in used))
        and not within(key, NOT_INHERITED)
    }
    require_trust(_nested(changed), run.path, trust_code)
    return groups + [f"++{key}={_text(value)}" for key, value in changed.items()]


def _differences(values: Config, defaults: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            yield from _differences(value, defaults[key], f"{prefix}{key}.")
        elif key not in defaults or defaults[key] != value:
            yield f"{prefix}{key}", value


def _nested(changed: Config) -> list[Config]:
    """Each setting under the last word of its name, by which a `_target_` is known."""
    return [{key.rpartition(".")[2]: value} for key, value in changed.items()]


def _text(value: Any) -> str:
    """A value as Hydra's command line spells it."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else str(value).lower()
