"""`oidet workspace`."""

from argparse import ArgumentParser

from oidet.errors import InputError
from oidet.reports.wandb import define_workspace


def workspace_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet workspace", description="Save a W&B view of the samplers.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="oidet", help="default: oidet")
    args = parser.parse_args(arguments)
    workspace = define_workspace(args.entity, args.project)
    try:
        print(workspace.save().url)
    except Exception as error:  # W&B's client has many kinds
        raise InputError(f"W&B did not take the workspace; try `wandb login`. ({error})") from None
