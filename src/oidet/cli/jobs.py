"""`oidet train` and `oidet eval`."""

import os

from oidet.cli.arms import JOBS, print_sweep
from oidet.config.request import read_command_line
from oidet.config.running import run_with_hydra, show
from oidet.config.settings import Settings
from oidet.config.sweeps import Sweep
from oidet.errors import InputError


def train_command(arguments: list[str]) -> None:
    _launch("train", arguments)


def eval_command(arguments: list[str]) -> None:
    _launch("eval", arguments)


def _launch(command: str, arguments: list[str]) -> None:
    request, flags = read_command_line(command, arguments)
    if flags.cfg:
        return show(request, flags)
    if not flags.multirun:
        return run_with_hydra(request, _job)
    sweep = Sweep.planned(request)
    leader = not any(int(os.environ.get(key, 0)) for key in ("RANK", "SLURM_PROCID"))
    if leader:
        (sweep.folder / JOBS).unlink(missing_ok=True)
    try:
        run_with_hydra(request, _job, sweep)
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{cause} See the logs in {sweep.folder}/.submitit. The same command resumes."
        ) from None
    finally:
        if leader:
            print_sweep(sweep.folder)


def _job(settings: Settings) -> float | None:
    """Returns the mAP, for a sweeper to maximise."""
    from oidet.cli.launching import run

    return run(settings).get("mAP")
