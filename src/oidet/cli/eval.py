"""`oidet eval`."""

from oidet.config.running import run_jobs


def eval_command(arguments: list[str]) -> None:
    run_jobs("eval", arguments)
