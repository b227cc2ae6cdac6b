"""`oidet retrain`: a finished run made again, for its classifier alone."""

import logging
import shlex
from argparse import ArgumentParser
from pathlib import Path

from oidet.cli.options import add_trust
from oidet.cli.train import train_command
from oidet.config.files import inert, quoted
from oidet.errors import InputError
from oidet.run_directory import RunDirectory

log = logging.getLogger(__name__)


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
    words = [str(run.config), "retrain_classifier=1", f"init_from={quoted(inert(str(run.last)))}"]
    if not any(word.lstrip("+").startswith(("sampler=", "sampler._", "method=")) for word in given):
        words.append("sampler=class_aware")
    if args.trust_code:
        words.append("trust_code=true")
    log.info("This is: oidet train %s", shlex.join([*words, *given]))
    train_command([*words, *given])
