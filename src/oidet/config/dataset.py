"""The `dataset` settings as a Dataset. `check` and `pack` need this without torch."""

from dataclasses import fields

from oidet.config.factories import Maker
from oidet.config.settings import Settings
from oidet.data.dataset import Dataset
from oidet.data.holdout import HELD_OUT
from oidet.data.layouts.base import Layout
from oidet.errors import InputError


def dataset_of(settings: Settings) -> Dataset:
    if isinstance(given := settings.given("dataset"), Dataset):
        return given
    is_toys = settings.get("dataset.root") == "data/toy" and not settings.is_typed("dataset.root")
    if is_toys and settings.replaced("dataset"):
        raise InputError("Set dataset.root=...")
    layout = settings.part("dataset") or Maker.of(settings, "dataset", Layout)()
    values = settings["dataset"] | {"root": settings["dataset.root"]}
    options = {
        field.name: values[field.name] for field in fields(Dataset)[1:] if field.name in values
    }
    dataset = Dataset(layout, **options)
    _refuse_unused(settings, dataset)
    return dataset


def _refuse_unused(settings: Settings, dataset: Dataset) -> None:
    """Whether the validation split is held out may be known only once the data is found."""
    if dataset.val_split != HELD_OUT:
        idle = ["val_fraction", "split_seed", "val_list"]
        why = f"It applies only to dataset.val_split={HELD_OUT}."
    elif settings.chosen("dataset.val_photos"):
        idle, why = ["val_photos"], "A held-out split has the training split's photos."
    else:
        idle = ["val_fraction", "split_seed"] if dataset.val_list else []
        why = "dataset.val_list says which photos are held out."
    for key in (f"dataset.{name}" for name in idle):
        if settings.chosen(key) and settings.changed(key):
            raise InputError(f"{key}={settings[key]} has no effect. {why}")
