"""Which format a folder is in, and which of its splits are for training and validation."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oidet.annotations import GROUP, Annotations
from oidet.boxes import has_area
from oidet.data.folders import is_hidden, role_of
from oidet.data.holdout import HELD_OUT
from oidet.data.layouts.base import Layout
from oidet.errors import InputError, some
from oidet.parts import label, own_parts

LAYOUTS = "oidet.data.layouts"


class Recognised(NamedTuple):
    layout: Layout
    root: Path
    splits: list[str]


def recognise(root: Path, read: Callable[[Recognised, str, str], list[Annotations]]) -> Recognised:
    """What `root` holds. Several forms of the same boxes leave nothing to guess, so `read` is
    asked for the training and validation splits of each, and the first is taken if they agree."""
    first, *others = forms = _forms(root)
    if others and (reason := _disagreement(forms, read)):
        ways = "".join(f"\n  {_settings(form)}" for form in forms)
        raise InputError(f"{root} holds several formats, and {reason}. Choose one:{ways}")
    return first


def format_of(root: Path) -> str:
    """The name of the format that `recognise` gives, if it gives any, without reading a split."""
    return label(_forms(root)[0].layout)


def formats_in(root: Path) -> list[str]:
    """The names of all the formats that `root` is in."""
    try:
        return [label(form.layout) for form in _forms(root)]
    except InputError:
        return []


def _forms(root: Path) -> list[Recognised]:
    """Every format that `root` is in. An archive often unpacks into a folder of its own, so the
    search goes on below a folder that holds nothing else of use."""
    if not root.exists():
        raise InputError(f"dataset.root={root} does not exist.")
    if root.is_file() and root.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"dataset.root={root} is a file. Give the dataset's folder, unpacked.")
    layouts = [kind().for_auto() for _, kind in sorted(own_parts(LAYOUTS).items())]
    folders = [root]
    while len(inside := _contents(folders[0])) == 1 and len(folders) < 4:
        if role_of(inside[0].name) or inside[0].name.lower() in ("annotations", "images"):
            break
        folders.insert(0, inside[0])
    for folder in folders:
        if found := [Recognised(x, folder, s) for x in layouts if (s := x.splits(folder))]:
            return found
    below = [f for f in _subfolders(folders[0])[:50] if any(x.splits(f) for x in layouts)]
    if below:
        raise InputError(f"The data lies further down. Set dataset.root to one of {some(below)}.")
    raise InputError(
        f"{root} holds no dataset that oidet knows. It looked for YOLO's data.yaml or classes.txt "
        "(with labels/ beside images/, or each label file beside its photo), a COCO JSON file, "
        "VOC's XML files, and Open Images' *-annotations-bbox.csv."
    )


def choose_splits(found: Recognised, train: str, val: str) -> tuple[str, str]:
    """The splits that `train` and `val` stand for. A name that is there stands for itself, and
    train, validation and test stand for whatever this dataset calls them."""

    def having(*roles: str | None) -> list[str]:
        return next(filter(None, ([s for s in found.splits if role_of(s) == r] for r in roles)), [])

    def one(splits: list[str], setting: str) -> str:
        if len(splits) != 1:
            raise InputError(
                f"{found.root} has the splits {some(splits or found.splits, 10)}, and which is "
                f"meant is not clear. Choose with dataset.{setting}=..."
            )
        return splits[0]

    if train == "train" and train not in found.splits:
        usable = [split for split in having("train", "trainval", None) if split != val]
        train = one(usable, "train_split") if usable else train
    if val == "train" and val not in found.splits:
        return train, train
    if val in found.splits or val not in ("val", "valid", "validation", "test"):
        return train, val
    if role_of(val) != "validation":
        return train, one(splits, "val_split") if (splits := having(role_of(val))) else val
    if role_of(train) == "trainval":  # which holds the validation split's photos too
        return train, HELD_OUT
    # A test split is left alone, unless it is all that there is.
    splits = having("validation") if train in found.splits else having("validation", "test")
    splits = [split for split in splits if split != train]
    return train, one(splits, "val_split") if splits else HELD_OUT


def _disagreement(
    forms: list[Recognised], read: Callable[[Recognised, str, str], list[Annotations]]
) -> str | None:
    if not all(form.layout.exhaustive for form in forms):
        return "they are not the same dataset"
    sides = []
    for form in forms:
        try:
            sides.append(read(form, *choose_splits(form, "train", "validation")))
        except InputError as error:
            return f"its {label(form.layout)} form cannot be compared ({error})"
    pairs = (pair for other in sides[1:] for pair in zip(sides[0], other, strict=True))
    return next((f"they differ: {how}" for a, b in pairs if (how := _difference(a, b))), None)


def _settings(form: Recognised) -> str:
    try:
        train, val = choose_splits(form, "train", "validation")
    except InputError:
        train = val = "..."
    splits = f"dataset.train_split={train} dataset.val_split={val}"
    return f"dataset={label(form.layout)} dataset.root={form.root} {splits}"


def _difference(a: Annotations, b: Annotations) -> str | None:
    """How two forms of a split differ, if by more than rounding and what one cannot express."""
    one, two = _objects(a), _objects(b)
    counts = [Counter({key: len(boxes) for key, boxes in side.items()}) for side in (one, two)]
    for key in sorted(one.keys() | two.keys()):
        if counts[0][key] != counts[1][key]:
            return f"{key[0]} has {counts[0][key]} and {counts[1][key]} boxes of {key[1]}"
        gaps = np.abs(np.array(one[key])[:, None] - np.array(two[key])).max(axis=2)
        if max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) > 0.02:
            return f"the boxes of {key[1]} on {key[0]} lie in different places"
    return None


def _objects(split: Annotations) -> dict[tuple[str, str], list[list[float]]]:
    image, label, corners, flags = split.boxes()
    corners = corners.clip(0, 1)
    objects: dict[tuple[str, str], list[list[float]]] = {}
    for row in np.flatnonzero(has_area(corners) & (flags & GROUP == 0)):
        key = split.image_id(image[row]).rpartition("/")[2], split.classes.names[label[row]]
        objects.setdefault(key, []).append(corners[row].tolist())
    return objects


def _subfolders(folder: Path) -> list[Path]:
    found = sorted(filter(Path.is_dir, folder.iterdir())) if folder.is_dir() else []
    return [path for path in found if not is_hidden(path.name)]


def _contents(folder: Path) -> list[Path]:
    """The subfolders, unless there are files that may be annotations."""
    kinds = (".json", ".xml", ".yaml", ".yml", ".csv", ".names")
    if not folder.is_dir() or any(
        p.suffix.lower() in kinds or p.name.lower() == "classes.txt" for p in folder.iterdir()
    ):
        return []
    return _subfolders(folder)
