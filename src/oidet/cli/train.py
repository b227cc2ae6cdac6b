"""`oidet train`."""

from oidet.config.running import run_jobs


def train_command(arguments: list[str]) -> None:
    run_jobs("train", arguments)
