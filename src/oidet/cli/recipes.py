"""Recipes for parts that Hydra does not know by name.

Hydra chooses a recipe's files by the names of the dataset and the model. It cannot look into a
folder, a `_target_` or a Python object, so in those cases the settings are composed once more.
"""

from pathlib import Path
from typing import Any

from oidet.data.dataset import Dataset
from oidet.jobs.identity import Config
from oidet.parts import TARGET, locate, short_name


def dataset_standing_for(
    values: Config, objects: Config, choice: str, given: list[str]
) -> str | None:
    """The dataset whose recipe suits this one, if that is not the `choice` that Hydra made."""
    own, root = objects.get("dataset"), values["dataset"]["root"]
    if isinstance(whole := own, Dataset):
        own, root = whole.layout, whole.root
    if own is None and TARGET not in values["dataset"]:
        name = values["dataset"]["name"] if choice == "auto" else None
    elif choice == "toy" and "dataset" not in given:  # only the default, with its tiny model
        name = _our_name(own or locate(str(values["dataset"][TARGET]))) or "voc"
    else:
        name = None
    if name == "auto":
        from oidet.data.recognising import format_of

        return format_of(Path(str(root)).expanduser())
    return name


def model_standing_for(values: Config, objects: Config, given: list[str]) -> str | None:
    """The name of our network that a user's is, or inherits from, or that `init_from` needs."""
    target = values["model"].get(TARGET)
    own = objects.get("model") or (target and locate(str(target)))
    if "model" in given:
        return None
    if own:
        return _our_name(own)
    return "transformers" if str(values["init_from"]).startswith("hf:") else None


def _our_name(part: Any) -> str | None:
    part = getattr(part, "func", part)
    kinds = (part if isinstance(part, type) else type(part)).__mro__
    return next(filter(None, map(short_name, kinds)), None)
