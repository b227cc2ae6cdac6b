"""The W&B workspace that sets samplers side by side."""

from importlib.util import find_spec
from typing import Any

from oidet.errors import InputError
from oidet.scoring.frequency import BANDS
from oidet.scoring.protocols import OPEN_IMAGES


def define_workspace(entity: str, project: str) -> Any:
    """Runs are grouped by sampler, so seeds show as a mean with its range. Nothing is sent."""
    if not find_spec("wandb_workspaces"):
        raise InputError("This needs the `workspaces` extra: pip install wandb-workspaces")
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as ws

    def lines(title: str, *keys: str) -> Any:
        return panels.LinePlot(title=title, x="step", y=list(keys))

    published = ["published/group", "published/class_aware"]
    sections = {
        "Samplers side by side": [
            panels.BarPlot(
                title="Final mAP, beside MMDetection's", metrics=["val/mAP", *published]
            ),
            lines("mAP, beside MMDetection's", "val/mAP", *published),
        ],
        "The long tail": [lines(f"mAP of {band} classes", f"val/mAP_{band}") for band in BANDS],
        "Protocols": [lines(f"mAP under {name}", f"val/mAP_{name}") for name in OPEN_IMAGES],
        "Training": [
            lines("Loss", "train/loss"),
            lines("Learning rate", "train/lr"),
            lines("Images per second", "train/images_per_second"),
        ],
        "Results": [
            panels.WeavePanelSummaryTable(table_name="val/classes"),
            panels.MediaBrowser(media_keys=["val/photos"]),
        ],
    }
    return ws.Workspace(
        entity=entity,
        project=project,
        name="oidet: samplers side by side",
        sections=[ws.Section(name=name, panels=p, is_open=True) for name, p in sections.items()],
        runset_settings=ws.RunsetSettings(groupby=[ws.Config("sampler.name")]),
    )
