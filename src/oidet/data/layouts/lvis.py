"""LVIS: COCO's form, with lists of the classes that were looked for on each image."""

import mmap
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from oidet.annotations import ABSENT, DIFFICULT, NO_LABELS, NOT_EXHAUSTIVE, Annotations, Labels
from oidet.data.image_names import as_text
from oidet.data.layouts.base import Layout
from oidet.data.layouts.coco_json import (
    Instances,
    file_in_address,
    instance_files,
    photos_beside,
    read_instances,
)
from oidet.errors import InputError, some
from oidet.problem import LEFT_OUT, UNREAD, Problem

_PHOTOS = ("train2017", "val2017", "test2017")
_LISTS = {"neg_category_ids": ABSENT, "not_exhaustive_category_ids": NOT_EXHAUSTIVE}
"""LVIS boxes only some classes on each image. It lists those that were found to be absent, and
those of which not every object has a box."""


@dataclass(frozen=True)
class LVIS(Layout):
    name = "lvis"
    looks_for = "an LVIS JSON file"
    exhaustive = False
    protocol = "lvis"

    alone: bool = False
    """Whether the folder counts as LVIS only if it holds no other COCO dataset. LVIS's files are
    often put into COCO's own folder, which `dataset=auto` goes on taking for COCO."""

    def files(self, root: Path, split: str) -> list[Path]:
        if split.lower().endswith(".json"):
            return [root / split]
        name = f"lvis_v1_{'val' if split == 'validation' else split}.json"
        return [root / name if (root / name).is_file() else root / "annotations" / name]

    def read(self, root: Path, split: str) -> Annotations:
        return read_lvis(self.files(root, split)[0])

    def photo_folder(self, split: str) -> str:
        return "."

    def photos_in(self, root: Path, split: str) -> str:
        """The folder that holds train2017 and val2017, since LVIS's validation split has photos of
        both. Detectron2 keeps that beside LVIS's. A dataset of other photos is laid out as COCO."""
        for base in (".", "images", "coco", "../coco"):
            if any((root / base / name).is_dir() for name in _PHOTOS):
                return base
        return photos_beside(root, split) if split.lower().endswith(".json") else "."

    def splits(self, root: Path) -> list[str]:
        files = instance_files(root, every=not self.alone)
        if self.alone and not all(labelled_like_lvis(root / file) for file in files):
            return []
        ours = (file for file in files if labelled_like_lvis(root / file))
        short = (re.sub(r"^(annotations/)?lvis_v1_(.+)\.json$", r"\2", file) for file in ours)
        return list(dict.fromkeys(short))

    def for_auto(self) -> Self:
        return replace(self, alone=True)

    def advice(self, root: Path, missing: list[Path]) -> list[str]:
        if splits := self.splits(root):
            return [f"The splits here are {some(splits)}."]
        return ["The annotations are at lvisdataset.org, the photos COCO's train2017 and val2017."]


def labelled_like_lvis(path: Path) -> bool:
    """By a key that only LVIS has, without parsing the file. Its images come near the end."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.rfind(b'"neg_category_ids"') >= 0


def read_lvis(path: Path, *, boxless: bool = False) -> Annotations:
    """With `boxless`, a test split's list of images will do."""
    instances = read_instances(path, boxless=boxless)
    if not _has_lists(instances):
        raise InputError(f"{path} is not LVIS: no image has neg_category_ids. Set dataset=coco.")
    # Version 0.5 has the file names of COCO 2014 beside the addresses of 2017's photos.
    stated = zip(instances.images, instances.files, strict=True)
    files = [file_in_address(image) or file for image, file in stated]
    classes = replace(instances.classes, frequencies=_frequencies(instances))
    instances.boxes.flags[instances.ignored] |= DIFFICULT  # lvis-api's evaluator heeds `ignore`
    labels = _labels(instances, list(_LISTS))
    return replace(instances, files=files, classes=classes).annotations(labels)


def labels_for_coco(instances: Instances) -> Labels:
    """What `dataset=coco` can use of a file that is labelled like LVIS's."""
    if not _has_lists(instances):
        return NO_LABELS
    detail = (
        f"{instances.path} is labelled like LVIS. Its neg_category_ids are read as image-level "
        "labels, but not_exhaustive_category_ids are not, and a run scores every class on every "
        "image, so its AP is not LVIS's unless you set dataset=lvis"
    )
    instances.problems.append(Problem(UNREAD, "", detail))
    return _labels(instances, ["neg_category_ids"])


def _has_lists(instances: Instances) -> bool:
    return any(name in image for image in instances.images for name in _LISTS)


def _labels(instances: Instances, lists: list[str]) -> Labels:
    rows = []
    for name in lists:
        for image, entry in enumerate(instances.images):
            listed = entry.get(name) or []
            for key in map(as_text, listed if isinstance(listed, list) else [listed]):
                if key in instances.class_of:
                    rows.append((image, instances.class_of[key], _LISTS[name]))
                else:
                    fault = f"image {entry['id']} has the unknown {name[:-1]} {key[:40]}"
                    instances.problems.append(Problem(LEFT_OUT, "", f"{instances.path}: {fault}"))
    return Labels(*np.array(rows, int).reshape(-1, 3).T)


def _frequencies(instances: Instances) -> tuple[str, ...]:
    """LVIS states them, since they go by the training split whichever split this is."""
    bands = [""] * len(instances.classes)
    for entry in instances.categories:
        key = as_text(entry.get("id")) if isinstance(entry, dict) else ""
        if key not in instances.class_of:
            continue
        band = str(entry.get("frequency") or "").strip().lower()
        if band not in ("", "r", "c", "f", "rare", "common", "frequent"):
            raise InputError(
                f"{instances.path}: category {key} has the frequency {band[:40]!r}; it must be r, "
                "c or f."
            )
        bands[instances.class_of[key]] = band[:1]
    return tuple(bands)
