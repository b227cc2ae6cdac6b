"""`oidet compare` and `oidet workspace`."""

import logging
from argparse import ArgumentParser
from pathlib import Path

from oidet.errors import InputError

log = logging.getLogger(__name__)


def compare_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet compare", description="Set runs against the first one.")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--resamples", type=int, default=1000, help="default: 1000")
    parser.add_argument("--out", type=Path, default="compare.png", help="default: compare.png")
    args = parser.parse_args(arguments)
    if args.out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out {args.out} must end in .png, .svg or .pdf.")

    from oidet.reports import plots
    from oidet.reports.comparison import compare, print_comparison

    comparison = compare(args.runs, args.resamples)
    print_comparison(comparison)
    plots.save(plots.side_by_side(comparison), args.out)
    log.info("Drew %s.", args.out)


def workspace_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet workspace", description="Save a W&B view of the samplers.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="oidet", help="default: oidet")
    args = parser.parse_args(arguments)

    from oidet.reports.workspace import define_workspace

    workspace = define_workspace(args.entity, args.project)
    try:
        print(workspace.save().url)
    except Exception as error:  # W&B's client has many kinds
        raise InputError(f"W&B did not take the workspace; try `wandb login`. ({error})") from None
