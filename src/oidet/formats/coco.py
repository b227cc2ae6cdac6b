"""COCO's instances JSON, and COCO's own AP from pycocotools."""

import io
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from oidet.annotations import GROUP, Annotations, Boxes, Detections, as_bytes
from oidet.classes import Classes, spelling
from oidet.errors import InputError
from oidet.formats.columns import MAX_ID_LENGTH
from oidet.formats.json_file import read_json
from oidet.formats.predictions import coco_results

_FIELDS = {
    "images": ("id", "file_name", "width", "height"),
    "categories": ("id", "name"),
    "annotations": ("image_id", "category_id", "bbox"),
}


def read_coco(path: Path) -> Annotations:
    """A class's id is its name, which unlike its number means the same in every dataset. An
    image's id is its file's stem."""
    data = _checked(path)
    images, categories, rows = (data[key] for key in _FIELDS)
    image_of, class_of = _positions(path, "image", images), _positions(path, "category", categories)
    for place, row in enumerate(rows):
        for key, known in (("image_id", image_of), ("category_id", class_of)):
            if str(row[key]) not in known:
                raise InputError(f"{path}, annotations[{place}]: unknown {key} {row[key]!r}.")
    image = np.array([image_of[str(row["image_id"])] for row in rows], int)
    boxes = _numbers(path, "annotations", "bbox", [row["bbox"] for row in rows], 4)
    if not rows:
        raise InputError(f"{path} has no `annotations`. To predict alone, set submission=true.")
    if boxes.max() <= 1:
        raise InputError(f"{path}: every bbox looks like fractions; COCO's are in pixels.")
    boxes[:, 2:] += boxes[:, :2]
    return Annotations.from_rows(
        _classes(path, categories),
        _image_ids(path, images),
        Boxes(
            image,
            np.array([class_of[str(row["category_id"])] for row in rows], int),
            boxes / np.tile(_sizes(path, images)[image], 2),
            np.array([GROUP * _is_crowd(path, row) for row in rows], int),
        ),
        files=as_bytes([_file(entry) for entry in images]),
    )


def coco_ap(path: Path, truth: Annotations, found: Detections, images: np.ndarray) -> float:
    """AP over IoU 0.5 to 0.95, on `images` and the classes of `truth`, which came from `path`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    if not len(found.image):
        return 0.0
    data = _checked(path)
    index = truth.locate(_image_ids(path, data["images"])).tolist()
    ours = {str(entry["id"]): i for entry, i in zip(data["images"], index, strict=True)}
    sizes = _sizes(path, data["images"])[np.argsort(index)]
    boxes = _numbers(path, "annotations", "bbox", [row["bbox"] for row in data["annotations"]], 4)
    reference = COCO()
    reference.dataset = {
        "info": {},
        "images": [{"id": i} for i in index],
        "categories": [{"id": number} for number in truth.classes.numbers],
        "annotations": [
            {
                "id": place + 1,
                "image_id": ours[str(row["image_id"])],
                "category_id": int(row["category_id"]),
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": int(_is_crowd(path, row)),
            }
            for place, (row, box) in enumerate(
                zip(data["annotations"], boxes.tolist(), strict=True)
            )
        ],
    }
    with redirect_stdout(io.StringIO()):
        reference.createIndex()
        results = reference.loadRes(coco_results(found, range(len(truth)), sizes, truth.classes))
        evaluation = COCOeval(reference, results, "bbox")
        evaluation.params.imgIds = images.tolist()
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return max(0.0, float(evaluation.stats[0]))


def _checked(path: Path) -> dict[str, list[dict[str, Any]]]:
    data = read_json(path)
    if not isinstance(data, dict) or not data.get("images"):
        raise InputError(f"{path} is not a COCO instances file: it has no `images`.")
    for key, fields in _FIELDS.items():
        if not isinstance(data.setdefault(key, []), list):
            raise InputError(f"{path}: `{key}` must be a list.")
        for place, entry in enumerate(data[key]):
            if lacking := [
                f for f in fields if not isinstance(entry, dict) or entry.get(f) in (None, "")
            ]:
                raise InputError(f"{path}, {key}[{place}]: `{lacking[0]}` is missing.")
    return data


def _is_crowd(path: Path, row: dict[str, Any]) -> bool:
    value = str(row.get("iscrowd") or 0).lower()
    if value not in ("0", "false", "1", "1.0", "true"):
        raise InputError(f"{path}: iscrowd is {value!r}; it must be 0 or 1.")
    return value not in ("0", "false")


def _positions(path: Path, kind: str, entries: list[dict[str, Any]]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for place, entry in enumerate(entries):
        if positions.setdefault(str(entry["id"]), place) != place:
            raise InputError(f"{path}: the {kind} id {entry['id']!r} is used twice.")
    return positions


def _numbers(path: Path, key: str, field: str, rows: list[Any], width: int) -> np.ndarray:
    values = np.empty((len(rows), width))
    for place, row in enumerate(rows):
        try:
            values[place] = row if isinstance(row, list) and len(row) == width else np.nan
        except (TypeError, ValueError, OverflowError):
            values[place] = np.nan
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise InputError(f"{path}, {key}[{bad[0]}]: {field} must be {width} numbers.")
    return values


def _sizes(path: Path, images: list[dict[str, Any]]) -> np.ndarray:
    rows = [[entry["width"], entry["height"]] for entry in images]
    sizes = _numbers(path, "images", "width and height", rows, 2)
    if len(bad := np.flatnonzero(sizes.min(axis=1) <= 0)):
        raise InputError(f"{path}, images[{bad[0]}]: width and height must be above 0.")
    return sizes


def _file(image: dict[str, Any]) -> str:
    return str(image["file_name"]).strip().replace("\\", "/")


def _image_ids(path: Path, images: list[dict[str, Any]]) -> np.ndarray:
    """The files' stems or, if two are equal, their whole names."""
    files = [_file(entry) for entry in images]
    name, uses = Counter(files).most_common(1)[0]
    if uses > 1:
        raise InputError(f"{path}: the file {name!r} is listed {uses} times.")
    if max(map(len, files)) > MAX_ID_LENGTH:
        raise InputError(f"{path} has a file name over the limit of {MAX_ID_LENGTH} characters.")
    stems = [PurePosixPath(file).stem for file in files]
    return as_bytes(stems if len(set(stems)) == len(stems) else files)


def _classes(path: Path, categories: list[dict[str, Any]]) -> Classes:
    names = tuple(str(entry["name"]).strip() for entry in categories)
    try:
        numbers = tuple(int(entry["id"]) for entry in categories)
    except (TypeError, ValueError):
        raise InputError(f"{path}: category ids must be whole numbers.") from None
    uses = Counter(map(spelling, names))
    ids = (f"{n}#{i}" if uses[spelling(n)] > 1 else n for n, i in zip(names, numbers, strict=True))
    return Classes(tuple(ids), names, numbers=numbers)
