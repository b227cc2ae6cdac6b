"""Where each kind of dataset keeps its files."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oidet.annotations import Annotations
from oidet.formats import class_files, coco, openimages, tsd, voc


class Sources(NamedTuple):
    boxes: Path
    others: list[Path]
    parse: Callable[[], Annotations]


class GoogleFiles(NamedTuple):
    boxes: Path
    labels: Path
    classes: Path
    hierarchy: Path


def google_files(name: str, root: Path, split: str) -> GoogleFiles:
    if name == "oi_challenge2019":
        folder = root / "challenge2019"
        return GoogleFiles(
            folder / f"challenge-2019-{split}-detection-bbox.csv",
            folder / f"challenge-2019-{split}-detection-human-imagelabels.csv",
            folder / "challenge-2019-classes-description-500.csv",
            folder / "challenge-2019-label500-hierarchy.json",
        )
    folder = root / "annotations"
    return GoogleFiles(
        folder / f"{'oidv6-' * (split == 'train')}{split}-annotations-bbox.csv",
        folder / f"{split}-annotations-human-imagelabels-boxable.csv",
        folder / "class-descriptions-boxable.csv",
        folder / "bbox_labels_600_hierarchy.json",
    )


def photo_folder(name: str, split: str) -> str:
    """Below the root."""
    return {"voc": "JPEGImages", "coco": Path(split).stem}.get(name, f"OpenImages/{split}")


def sources(name: str, root: Path, split: str, *, labels: bool) -> Sources:
    if name == "voc":
        listing, folder = root / "ImageSets" / "Main" / f"{split}.txt", root / "Annotations"
        ids = voc.read_split(listing) if listing.is_file() else []
        files = [folder / f"{image_id}.xml" for image_id in ids]
        return Sources(listing, files, lambda: voc.read_voc(folder, ids))
    if name == "coco":
        path = root / (split if split.endswith(".json") else f"annotations/instances_{split}.json")
        return Sources(path, [], lambda: coco.read_coco(path))
    return _open_images(name, google_files(name, root, split), labels)


def _open_images(name: str, files: GoogleFiles, labels: bool) -> Sources:
    """Google's files or, for the Challenge, TSD's in place of its boxes or of its classes."""
    tsd_boxes = files.boxes.with_suffix(".txt")
    tsd_classes = [
        files.classes.with_name(n) for n in ("cls-label-description.csv", "class_label_tree.np")
    ]
    challenge = name == "oi_challenge2019"
    boxes_are_tsd = challenge and tsd_boxes.exists() and not files.boxes.exists()
    classes_are_tsd = boxes_are_tsd or (
        challenge and tsd_classes[0].exists() and not files.classes.exists()
    )

    def parse() -> Annotations:
        if classes_are_tsd:
            classes = tsd.read_tsd_classes(*tsd_classes)
        else:
            tree = class_files.read_tree(files.hierarchy)
            classes = class_files.with_hierarchy(class_files.read_classes(files.classes), tree)
        if boxes_are_tsd:
            ids, boxes = tsd.read_tsd_boxes(tsd_boxes, classes)
        else:
            ids, boxes = openimages.box_rows(
                openimages.read_box_table(files.boxes), classes, strict=False
            )
        table = openimages.read_label_table(files.labels) if labels else None
        return openimages.with_labels(classes, ids, boxes, table)

    others = tsd_classes if classes_are_tsd else [files.classes, files.hierarchy]
    boxes = tsd_boxes if boxes_are_tsd else files.boxes
    return Sources(boxes, others + [files.labels] * labels, parse)
