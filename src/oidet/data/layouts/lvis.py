"""LVIS: COCO's form, with lists of the classes that were looked for on each image."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from oidet.annotations import Annotations
from oidet.data.layouts import coco
from oidet.data.layouts.base import Layout
from oidet.data.layouts.coco import COCO, instance_files, labelled_like_lvis
from oidet.errors import some

_PHOTOS = ("train2017", "val2017", "test2017")


@dataclass(frozen=True)
class LVIS(Layout):
    name = "lvis"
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
        return coco.read_coco(self.files(root, split)[0], lvis=True)

    def photo_folder(self, split: str) -> str:
        return "."

    def photos_in(self, root: Path, split: str) -> str:
        """The folder that holds train2017 and val2017, since LVIS's validation split has photos of
        both. Detectron2 keeps that beside LVIS's. A dataset of other photos is laid out as COCO."""
        for base in (".", "images", "coco", "../coco"):
            if any((root / base / name).is_dir() for name in _PHOTOS):
                return base
        return COCO().photos_in(root, split) if split.lower().endswith(".json") else "."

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
