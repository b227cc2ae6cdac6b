"""Making a run again from its `config.yaml`. Saved values are data: nothing in them is
interpolated, and no class that they name is imported unless the user trusts it."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from oidet.config.files import ConfigFiles
from oidet.errors import InputError
from oidet.parts import require_trust
from oidet.run_directory import RunDirectory, read_settings
from oidet.runs.identity import role_of
from oidet.schema.catalogue import SETTINGS, entries
from oidet.schema.keys import Config, leaves, lookup, merged, nested, without
from oidet.schema.setting import Role

log = logging.getLogger(__name__)

GROUPS = ("recipe", "dataset", "model", "sampler", "loss")
PATHS = (
    *("dataset.root", "dataset.hierarchy", "dataset.val_list", "dataset.shards"),
    *("init_from", "model.backbone_weights"),
)
"""Those that count from the folder in which a run was started."""
FITTING = ("recipe.max_warmup", "recipe.decay_span")
"""A run whose `config.yaml` lacks these was made with null for both."""


@dataclass(frozen=True)
class SavedRun:
    path: Path
    values: Config

    @classmethod
    def read(cls, source: Path) -> "SavedRun":
        """`source` is a run directory or its `config.yaml`. What belongs to one start, such as the
        devices and the logger, is left out."""
        path = source / "config.yaml" if source.is_dir() else source
        values = read_settings(path)
        if not all(isinstance(values.get(group), dict) for group in GROUPS):
            raise InputError(
                f"{path} is not the config.yaml of a training run. For a dataset's YAML file, give "
                f"dataset.root={source}."
            )
        if "objects" in values:
            raise InputError(
                f"{path} does not hold all of the run's settings, since parts were given in "
                "Python. Run that program again."
            )
        if (
            lookup(values, FITTING[0], ...) is ...
        ):  # which may also show a figure that is not its own
            values = merged(values, {"published": None}, *(nested(key, None) for key in FITTING))
        batch, usual = values.get("global_batch"), values["recipe"].get("micro_batch")
        if isinstance(batch, int) and isinstance(usual, int):  # so that it follows another batch
            is_usual = values.get("micro_batch") == math.gcd(batch, usual)
            values["micro_batch"] = None if is_usual else values.get("micro_batch")
        of_one_start = [key for key, _ in leaves(values) if role_of(key) is Role.START]
        values = without(values, ["sweep", "logger", *of_one_start])
        return cls(path, merged(values, *_moved_paths(values, RunDirectory(path.parent))))

    def options(self, files: ConfigFiles) -> dict[str, str]:
        """The option of each group. A recipe that is not at hand has all its values in the file."""
        names = {group: self.values[group].get("name") for group in GROUPS}
        found = {group: name for group, name in names.items() if name in files.options(group)}
        return {"recipe": "quick"} | found

    def trusted(self, dropped: Collection[str], trust_code: bool) -> Config:
        """The values apart from those `dropped`, which is all that can be built from this file."""
        values = without(self.values, dropped)
        require_trust(values, self.path, trust_code)
        known = {setting.key.partition(".")[0] for setting in SETTINGS}
        if others := [str(key) for key in values if key not in known]:
            log.warning("%s also has %s, which is no setting.", self.path, ", ".join(others))
        return {key: value for key, value in values.items() if key in known}


def departures(values: Config, defaults: Config, whole: Config, prefix: str = "") -> Config:
    """The saved `values` that are not what the unresolved `defaults` would give again."""
    kept = {}
    for key, value in values.items():
        default = defaults.get(key, ...)
        if isinstance(default, str) and default.startswith("${"):
            default = lookup(whole, default[2:-1], ...)
        if isinstance(value, dict) and isinstance(default, dict):
            if below := departures(value, default, whole, f"{prefix}{key}."):
                kept[key] = below
        elif value != default:
            kept[key] = value
    return kept


def _moved_paths(values: Config, run: RunDirectory) -> list[Config]:
    """Relative paths that lead nowhere from here, as seen from where the run was started."""
    moved, starts = [], run.starts()
    folder = Path(str(starts[0].get("folder"))) if starts else run.path.resolve().parents[0]
    for key in PATHS:
        text = lookup(values, key)
        if entries(key)[0].accepts(text) and text and not Path(text).expanduser().exists():
            places = [folder] if starts else [folder, folder.parent]
            moved += [nested(key, str(x / text)) for x in places if (x / text).exists()][:1]
    return moved
