"""The true boxes of whatever trains, from its path alone."""

import logging
from pathlib import Path

from oidet.annotations import Annotations
from oidet.data.dataset import AUTO, Dataset
from oidet.data.holdout import HELD_OUT
from oidet.data.layouts.coco import COCO, labelled_like_lvis
from oidet.data.layouts.lvis import LVIS
from oidet.errors import InputError
from oidet.formats.coco import read_coco
from oidet.problem import summaries

log = logging.getLogger(__name__)


def is_dataset(path: Path) -> bool:
    """Whether `path` is for `open_split`, and not a table."""
    return path.is_dir() or path.suffix.lower() in (".json", ".yaml", ".yml")


def dataset_at(path: Path, split: str | None = None, *, exact_names: bool = False) -> Dataset:
    """The dataset whose validation split is a COCO JSON file; or a split of a `data.yaml`, or of a
    folder that `dataset=auto` recognises. By default that is the one that a run is validated on."""
    if not _is_json(path):
        return Dataset(AUTO, str(path), val_split=split or "validation", exact_names=exact_names)
    if split not in (None, HELD_OUT):
        raise InputError(f"{path} is one split. To choose another, give the dataset's folder.")
    root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    name = path.relative_to(root).as_posix()
    return Dataset(LVIS() if labelled_like_lvis(path) else COCO(), str(root), name, split or name)


def open_split(path: Path, split: str | None = None, *, exact_names: bool = False) -> Annotations:
    """The annotations of `dataset_at`."""
    dataset = dataset_at(path, split, exact_names=exact_names)
    # A lone file may lie anywhere, so the folders around it are searched only if that is needed.
    lvis = isinstance(dataset.layout, LVIS)
    if _is_json(path) and not split and (truth := read_coco(path, lvis=lvis)).sizes.all():
        for line in summaries(truth.problems):
            log.warning(line)
        return truth
    return dataset.validation()


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()
