"""The JSON files of instances that COCO and LVIS share: finding them, and reading them."""

import gc
import json
import math
import mmap
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np

from oidet.annotations import GROUP, NO_LABELS, Annotations, Boxes, Labels, as_bytes, require_text
from oidet.classes import Classes, spelling
from oidet.data.folders import files_below, has_photos, role_of
from oidet.data.image_names import as_text
from oidet.errors import InputError
from oidet.problem import LEFT_OUT, MERGED, UNREAD, Problem, nothing_usable
from oidet.tables.columns import MAX_ID_LENGTH
from oidet.tables.delimited import opened
from oidet.tables.text_files import read_json

Entry = dict[str, Any]
_OTHER_TASKS = re.compile("keypoints|captions|panoptic|stuff|image_info")
_ONLY_A_ROLE = re.compile(r"(?i)(train|val|test|id|ation|ing|images?|imgs?|photos|set|[\W\d_])+")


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


def photos_beside(root: Path, split: str) -> str:
    """The first place with photos, of those where COCO, CVAT, Roboflow, Label Studio and FiftyOne
    put them."""
    own = Path(split).stem
    name = own.removeprefix("instances_")
    home = Path(split).parent if split.lower().endswith(".json") else Path("annotations")
    above = home.parent if home.name.lower() == "annotations" else home
    places = [Path(own), above / name, above / "images" / name]
    places += _of_role(root, above, split) + _of_role(root, above / "images", split)
    places += [home / "images", home / "data", above / "images", above / "data", home, above]
    for place in places:
        # Several splits' folders lie below the root, and each may have a 0001.jpg of its own.
        if has_photos(root / place, depth=0 if place == Path() else 16):
            return place.as_posix()
    return above.as_posix() if has_photos(root / above) else own


def _of_role(root: Path, base: Path, split: str) -> list[Path]:
    """The only folder in `base`, such as `val_images` or `valid`, named for the split's purpose."""
    names = [p.name for p in (root / base).glob("*/") if _ONLY_A_ROLE.fullmatch(p.name)]
    found = [base / name for name in names if role_of(name) and role_of(name) == role_of(split)]
    return found if len(found) == 1 else []


@dataclass(frozen=True)
class Instances:
    """A file's usable entries, in the file's order."""

    path: Path
    images: list[Entry]
    categories: list[Any]
    class_of: dict[str, int]
    """The class of each category id, as text."""
    classes: Classes
    ids: list[str]
    files: list[str]
    sizes: np.ndarray
    boxes: Boxes
    areas: list[float]
    ignored: list[bool]
    """Whether each box is marked `ignore`."""
    problems: list[Problem]

    def annotations(self, labels: Labels = NO_LABELS) -> Annotations:
        return Annotations.from_rows(
            self.classes,
            as_bytes(self.ids),
            self.boxes,
            labels,
            as_bytes(self.files),
            sizes=self.sizes,
            source_ids=as_bytes([json.dumps(entry["id"]) for entry in self.images]),
            box_areas=np.array(self.areas),
            problems=self.problems,
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python would spend up to a third of the time looking for cycles among a file's entries."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def read_instances(path: Path, *, placeholders: bool = True, boxless: bool = False) -> Instances:
    """A class's id is its name, which unlike its number means the same in every dataset. An
    image's id is its file's stem. Without `placeholders`, a first category that is only the
    others' supercategory is no class. With `boxless`, a test split's list of images will do."""
    data = _parsed(path)
    if not isinstance(data, dict) or not data.get("images"):
        raise InputError(f"{path} is not a COCO instances file: it has no `images`.")
    for key in ("images", "categories", "annotations"):
        if not isinstance(data.setdefault(key, []), list):
            raise InputError(f"{path}: `{key}` must be a list.")
    rows = data["annotations"]
    if not rows and not boxless:
        raise InputError(f"{path} has no `annotations`. To predict alone, set submission=true.")

    problems: list[Problem] = []
    images = _images(path, data["images"], problems)
    files = [_file(entry) for entry in images]
    stems = [PurePosixPath(file).stem for file in files]
    ids = stems if len(set(stems)) == len(stems) else files
    image_of = {as_text(entry["id"]): i for i, entry in enumerate(images)}
    classes, class_of = _classes(path, data, placeholders, problems)

    objects = _plain_boxes(rows, image_of, class_of)
    if objects is None:
        objects = _usable_boxes(path, rows, ids, image_of, class_of, problems)
    boxes, areas, ignored = objects
    if not areas and not boxless:
        raise nothing_usable(path, problems)
    if areas and boxes.corners.max() <= 1:
        raise InputError(f"{path}: every bbox looks like fractions; COCO's are in pixels.")
    sizes = np.array([[_number(entry.get(k)) for k in ("width", "height")] for entry in images])
    sizes[~(sizes > 0).all(axis=1)] = 0
    boxes.corners[:, 2:] += boxes.corners[:, :2]
    boxes.corners[:] /= np.tile(np.where(sizes > 0, sizes, 1)[boxes.image], 2)
    return Instances(
        path,
        images,
        data["categories"],
        class_of,
        classes,
        ids,
        files,
        sizes,
        boxes,
        areas,
        ignored,
        problems,
    )


class _Plain(msgspec.Struct, gc=False):
    """An object as programs write it. Its outline, nine tenths of a file, is left unparsed."""

    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: Literal[0, 1] = 0
    ignore: Literal[0, 1] = 0


class _PlainFile(TypedDict):
    images: Any
    categories: Any
    annotations: list[_Plain]


def _parsed(path: Path) -> Any:
    with opened(path) as stream, suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(stream.read_buffer(), type=_PlainFile)
    return read_json(path)


def _images(path: Path, entries: list[Any], problems: list[Problem]) -> list[Entry]:
    """The usable entries. If two photos share an id, nobody can tell whose its boxes are."""
    files_of: dict[str, set[str]] = {}
    named: list[tuple[int, str, str]] = []
    faults: dict[int, tuple[str, str]] = {}
    for place, entry in enumerate(entries):
        try:
            key, file = as_text(_field(entry, "id")), _file(entry)
            if len(file) > MAX_ID_LENGTH:
                raise InputError(f"the file name is over the limit of {MAX_ID_LENGTH} characters")
            require_text(file)
        except InputError as error:
            faults[place] = "", str(error)
        else:
            files_of.setdefault(key, set()).add(file)
            named.append((place, key, file))
    kept: dict[str, Entry] = {}
    for place, key, file in named:
        if len(files_of[key]) > 1:
            faults[place] = PurePosixPath(file).stem, f"the image id {key} is used twice"
        elif file in kept:
            faults[place] = PurePosixPath(file).stem, f"the file {file!r} is listed already"
        else:
            kept[file] = entries[place]
    for place, (image, cause) in sorted(faults.items()):
        problems.append(Problem(LEFT_OUT, image, f"{path}, images[{place}]: {cause}"))
    return list(kept.values())


def _file(image: Entry) -> str:
    if not image.get("file_name") and file_in_address(image):
        return file_in_address(image)
    return str(_field(image, "file_name")).strip().replace("\\", "/")


def file_in_address(image: Entry) -> str:
    """The folder and name in the photo's `coco_url`, if it has one."""
    return "/".join(str(image.get("coco_url") or "").split("/")[-2:])


def _classes(
    path: Path, data: Entry, placeholders: bool, problems: list[Problem]
) -> tuple[Classes, dict[str, int]]:
    """The classes, and the index of each category id."""
    names: dict[int, str] = {}
    parents: dict[int, str] = {}
    keys: dict[str, int] = {}
    for place, entry in enumerate(data["categories"]):
        try:
            value = _number(_field(entry, "id"))
            if not value.is_integer():
                raise InputError("category ids must be whole numbers")
            number, name = int(value), str(_field(entry, "name")).strip()
        except InputError as error:
            problems.append(Problem(LEFT_OUT, "", f"{path}, categories[{place}]: {error}"))
            continue
        if names.setdefault(number, name) != name:
            raise InputError(f"{path}: the category id {number} is used twice.")
        parents[number] = spelling(str(entry.get("supercategory")))
        keys |= {as_text(entry["id"]): number, str(number): number}

    # Roboflow starts with a category for the whole project, which may be named like a real one.
    def used(number: int) -> bool:
        rows = (row for row in map(_entry, data["annotations"]) if isinstance(row, dict))
        return any(keys.get(as_text(row.get("category_id"))) == number for row in rows)

    below: dict[str, list[int]] = {}
    for number, parent in parents.items():
        below.setdefault(parent, []).append(number)
    for number, name in list(names.items()):
        if parents[number] == spelling(name):
            continue
        children = [n for n in below.get(spelling(name), []) if n in names]
        namesakes = [n for n in children if spelling(names[n]) == spelling(name)]
        if namesakes:
            if used(number):
                detail = f"{path}: categories {number} and {namesakes[0]} are both {name!r}"
                problems.append(Problem(MERGED, "", detail))
            keys = {key: namesakes[0] if n == number else n for key, n in keys.items()}
            del names[number]
        elif children and not placeholders and number == 0 and not used(number):
            del names[number]

    uses = Counter(map(spelling, names.values()))
    ids = (f"{name}#{n}" if uses[spelling(name)] > 1 else name for n, name in names.items())
    index = {number: i for i, number in enumerate(names)}
    classes = Classes(tuple(ids), tuple(names.values()), numbers=tuple(names))
    return classes, {key: index[number] for key, number in keys.items() if number in index}


def _plain_boxes(
    rows: list[Any], image_of: dict[str, int], class_of: dict[str, int]
) -> tuple[Boxes, list[float], list[bool]] | None:
    """`_usable_boxes` a column at a time. None if any row needs a closer look."""
    if not rows or not isinstance(rows[0], _Plain):
        return None
    try:
        boxes = Boxes(
            _looked_up([row.image_id for row in rows], image_of),
            _looked_up([row.category_id for row in rows], class_of),
            np.fromiter(chain.from_iterable([row.bbox for row in rows]), float).reshape(-1, 4),
            np.array([row.iscrowd for row in rows]) * GROUP,
        )
    except KeyError:
        return None
    areas = [math.nan if row.area is None else row.area for row in rows]
    return boxes, areas, [row.ignore == 1 for row in rows]


def _looked_up(ids: list[int | str], known: dict[str, int]) -> np.ndarray:
    distinct = {value: known[as_text(value)] for value in set(ids)}
    return np.fromiter(map(distinct.__getitem__, ids), int)


def _usable_boxes(
    path: Path,
    rows: list[Any],
    ids: list[str],
    image_of: dict[str, int],
    class_of: dict[str, int],
    problems: list[Problem],
) -> tuple[Boxes, list[float], list[bool]]:
    """Of the rows that can be used: the boxes, the areas, and which are marked `ignore`."""
    areas, ignored, boxes = [], [], []
    for place, row in enumerate(map(_entry, rows)):
        image_id = ""
        try:
            image = _find(row, "image_id", image_of)
            image_id = ids[image]
            boxes.append((image, _find(row, "category_id", class_of), _box(row), _flags(row)))
        except InputError as error:
            problems.append(Problem(LEFT_OUT, image_id, f"{path}, annotations[{place}]: {error}"))
            continue
        ignored.append(row.get("ignore") == 1)
        area = row.get("area")
        areas.append(_number(area))
        if math.isnan(areas[-1]) and area not in (None, ""):
            detail = f"{path}, annotations[{place}]: area {str(area)[:40]!r} is no number"
            problems.append(Problem(UNREAD, image_id, f"{detail}, so that of its box counts"))
    return Boxes.of(boxes), areas, ignored


def _entry(row: Any) -> Any:
    return msgspec.structs.asdict(row) if isinstance(row, _Plain) else row


def _box(row: Entry) -> list[float]:
    """Left, top, width and height. Some tools write an outline alone."""
    box, outlines = row.get("bbox"), row.get("segmentation")
    if not box and isinstance(outlines, list) and all(isinstance(o, list) for o in outlines):
        values = np.array([_number(value) for outline in outlines for value in outline])
        if len(values) >= 6 and len(values) % 2 == 0:
            points = values.reshape(-1, 2)
            box = [*points.min(axis=0), *np.ptp(points, axis=0)]
    numbers = list(map(_number, box)) if isinstance(box, list | tuple) else []
    if len(numbers) != 4 or math.isnan(sum(numbers)):
        raise InputError(f"bbox must be 4 numbers, not {str(row.get('bbox'))[:60]}")
    return numbers


def _flags(row: Entry) -> int:
    value = str(row.get("iscrowd") or 0).lower()
    if value not in ("0", "false", "1", "1.0", "true"):
        raise InputError(f"iscrowd is {value[:40]!r}; it must be 0 or 1")
    return 0 if value in ("0", "false") else GROUP


def _field(entry: Any, key: str) -> Any:
    if not isinstance(entry, dict) or entry.get(key) in (None, ""):
        raise InputError(f"`{key}` is missing")
    return entry[key]


def _find(row: Any, key: str, known: dict[str, int]) -> int:
    found = known.get(as_text(_field(row, key)))
    if found is None:
        raise InputError(f"unknown {key} {str(row[key])[:40]}")
    return found


def _number(value: Any) -> float:
    """NaN for anything that is no finite number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan
