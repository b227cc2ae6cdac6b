"""What LVIS adds to COCO's format. `class_of` gives the class of each category id, as text."""

from pathlib import Path
from typing import Any

import numpy as np

from oidet.annotations import ABSENT, NO_LABELS, NOT_EXHAUSTIVE, Labels
from oidet.classes import Classes
from oidet.data.image_names import as_text
from oidet.errors import InputError
from oidet.problem import LEFT_OUT, UNREAD, Problem

Entry = dict[str, Any]
_LISTS = {"neg_category_ids": ABSENT, "not_exhaustive_category_ids": NOT_EXHAUSTIVE}


def file_at(image: Entry) -> str:
    """The folder and name in the photo's address, if it has one."""
    return "/".join(str(image.get("coco_url") or "").split("/")[-2:])


def frequencies_in(
    path: Path, data: Entry, classes: Classes, class_of: dict[str, int]
) -> tuple[str, ...]:
    """LVIS states them, since they go by the training split whichever split this is."""
    bands = [""] * len(classes)
    for entry in data["categories"]:
        if isinstance(entry, dict) and (key := as_text(entry.get("id"))) in class_of:
            band = str(entry.get("frequency") or "").strip().lower()
            if band not in ("", "r", "c", "f", "rare", "common", "frequent"):
                raise InputError(
                    f"{path}: category {key} has the frequency {band[:40]!r}; it must be r, c or f."
                )
            bands[class_of[key]] = band[:1]
    return tuple(bands)


def labels_in(
    path: Path, images: list[Entry], class_of: dict[str, int], lvis: bool, problems: list[Problem]
) -> Labels:
    """LVIS boxes only some classes on each image. It lists those that were found to be absent, and
    those of which not every object has a box."""
    if not any(key in entry for entry in images for key in _LISTS):
        if lvis:
            raise InputError(
                f"{path} is not LVIS: no image has neg_category_ids. Set dataset=coco."
            )
        return NO_LABELS
    if not lvis:
        detail = (
            f"{path} is labelled like LVIS. Its neg_category_ids are read as image-level labels, "
            "but not_exhaustive_category_ids are not, and a run scores every class on every image, "
            "so its AP is not LVIS's unless you set dataset=lvis"
        )
        problems.append(Problem(UNREAD, "", detail))
    rows = []
    for name, value in list(_LISTS.items())[: 2 if lvis else 1]:
        for image, entry in enumerate(images):
            listed = entry.get(name) or []
            for key in map(as_text, listed if isinstance(listed, list) else [listed]):
                if key in class_of:
                    rows.append((image, class_of[key], value))
                else:
                    detail = f"{path}: image {entry['id']} has the unknown {name[:-1]} {key[:40]}"
                    problems.append(Problem(LEFT_OUT, "", detail))
    return Labels(*np.array(rows, int).reshape(-1, 3).T)
