"""COCO: one JSON file for each split."""

import mmap
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.data.folders import files_below, has_photos, role_of
from oidet.data.layouts.base import Layout
from oidet.errors import some
from oidet.formats import coco
from oidet.scoring.coco import coco_result

_OTHER_TASKS = re.compile("keypoints|captions|panoptic|stuff|image_info")
_ONLY_A_ROLE = re.compile(r"(?i)(train|val|test|id|ation|ing|images?|imgs?|photos|set|[\W\d_])+")


@dataclass(frozen=True)
class COCO(Layout):
    name = "coco"

    placeholders: bool = True
    """Whether to keep the empty parent category that Roboflow puts first. A run's checkpoints
    have a place for each class, so `dataset=coco` goes on keeping it."""

    def files(self, root: Path, split: str) -> list[Path]:
        named = split.lower().endswith(".json")
        return [root / (split if named else f"annotations/instances_{split}.json")]

    def read(self, root: Path, split: str) -> Annotations:
        return coco.read_coco(self.files(root, split)[0], placeholders=self.placeholders)

    def photo_folder(self, split: str) -> str:
        return Path(split).stem

    def photos_in(self, root: Path, split: str) -> str:
        """The first place with photos, of those where COCO, CVAT, Roboflow, Label Studio and
        FiftyOne put them."""
        own = self.photo_folder(split)
        name = own.removeprefix("instances_")
        home = Path(split).parent if split.lower().endswith(".json") else Path("annotations")
        above = home.parent if home.name.lower() == "annotations" else home
        places = [Path(own), above / name, above / "images" / name]
        places += [p for base in (above, above / "images") for p in _of_role(root, base, split)]
        places += [base / below for base in (home, above) for below in ("images", "data")]
        places += [home, above]
        # Several splits' folders lie below the root, and each may have a 0001.jpg of its own.
        found = (p for p in places if has_photos(root / p, 0 if p == Path() else 16))
        return next(found, above if has_photos(root / above) else Path(own)).as_posix()

    def splits(self, root: Path) -> list[str]:
        files = instance_files(root)
        if all(labelled_like_lvis(root / file) for file in files):
            return []
        return [re.sub(r"^annotations/instances_(.+)\.json$", r"\1", file) for file in files]

    def for_auto(self) -> Self:
        return replace(self, placeholders=False)

    def advice(self, root: Path, missing: list[Path]) -> list[str]:
        splits = self.splits(root)
        return [f"The splits here are {some(splits)}. dataset=auto picks among them."] * bool(
            splits
        )

    def extra_metrics(
        self, root: Path, split: str, truth: Annotations, found: Detections, images: np.ndarray
    ) -> dict[str, float]:
        return {"coco_AP": coco_result(truth, found, images).mAP}


def instance_files(root: Path, *, every: bool = False) -> list[str]:
    """The files in COCO's form. Unless `every`, those with COCO's own names displace others that
    are for the same purpose."""
    files = sorted(files_below(root, {".json"}, 2))
    # COCO's own download has files of keypoints beside those of instances.
    official = [file for file in files if posixpath.basename(file).startswith("instances_")]
    if official and not every:
        taken = {None, *map(role_of, official)}
        other = (file for file in files if role_of(file) not in taken)
        files = official + [file for file in other if not _OTHER_TASKS.search(file)]
    return [file for file in files if _is_coco(root / file)]


def labelled_like_lvis(path: Path) -> bool:
    """By a key that only LVIS has, without parsing the file. Its images come near the end."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.rfind(b'"neg_category_ids"') >= 0


def _of_role(root: Path, base: Path, split: str) -> list[Path]:
    """The only folder in `base`, such as `val_images` or `valid`, named for the split's purpose."""
    names = [p.name for p in (root / base).glob("*/") if _ONLY_A_ROLE.fullmatch(p.name)]
    found = [base / name for name in names if role_of(name) and role_of(name) == role_of(split)]
    return found if len(found) == 1 else []


def _is_coco(path: Path) -> bool:
    """By its keys, without parsing what may be hundreds of megabytes. A file that is cut short, is
    UTF-16, or is for validation and lacks annotations counts too, so that it is refused and its
    split is not quietly missed."""
    if not path.is_file() or not path.stat().st_size:
        return bool(re.search("annotations|instances|coco", path.name))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def has(key: bytes) -> bool:
            return bool(re.search(b'"' + key + rb'"\s*:\s*\[', data))

        if b"\0" in data[:4]:
            return data.find('"categories"'.encode("utf-16-le")) >= 0
        if not data[-100:].rstrip().endswith((b"}", b"]")):
            return has(b"images") or has(b"categories")
        expected = role_of(f"{path.parent.name}/{path.name}") == "validation"
        return has(b"images") and has(b"categories") and (expected or has(b"annotations"))
