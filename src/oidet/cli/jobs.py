"""`oidet train` and `oidet eval`."""

import os
from functools import partial

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from oidet.cli import sweeps
from oidet.cli.arms import JOBS
from oidet.cli.config import run_with_hydra
from oidet.cli.settings import Settings
from oidet.errors import InputError


def train_command(arguments: list[str]) -> None:
    _launch("train", arguments)


def eval_command(arguments: list[str]) -> None:
    _launch("eval", arguments)


def _launch(name: str, arguments: list[str]) -> None:
    folder, arguments = sweeps.plan_sweep(arguments) or (None, arguments)
    leader = not any(int(os.environ.get(key, 0)) for key in ("RANK", "SLURM_PROCID"))
    if folder and leader:
        (folder / JOBS).unlink(missing_ok=True)
    try:
        run_with_hydra(name, partial(_task, name), arguments)
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{cause} See the logs in {folder}/.submitit. The same command resumes."
        ) from None
    finally:
        if folder and leader:
            sweeps.print_sweep(folder)


def _task(name: str, composed: DictConfig) -> float | None:
    """Returns the mAP, for a sweeper to optimise."""
    from oidet.cli.launching import run

    settings = Settings.of_job(name, composed)
    if settings.values["sweep"]:
        sweeps.place_job(settings.values, list(HydraConfig.get().overrides.task))
    return run(settings).get("mAP")
