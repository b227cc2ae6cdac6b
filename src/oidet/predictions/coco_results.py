"""COCO's results: a JSON list with an entry for each detection, in pixels."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.data.image_names import as_text, as_texts
from oidet.errors import InputError
from oidet.files import replacing
from oidet.heap import keep_freed_memory
from oidet.predictions import json_list
from oidet.tables import delimited
from oidet.tables.collector import Collector, Text
from oidet.tables.columns import IMAGE, LABEL, SCORE
from oidet.tables.reader import Table
from oidet.tables.text_files import read_json
from oidet.threads import prefetched

log = logging.getLogger(__name__)

IMAGE_ID, CATEGORY, FILE = "image_id", "category_id", "file_name"
IDS = (IMAGE_ID, CATEGORY)
CLASS_NAMES = ("category", "category_name")
NAMES = (FILE, *CLASS_NAMES)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{\s*")')


@dataclass(frozen=True)
class Results(Table):
    """As a table in pixels. It has the column `LabelName` only if every entry names its class."""

    has_files: bool = False
    """Whether `ImageID` holds file names, and not the entries' `image_id`."""
    quoted_ids: bool = False
    """Of a piece: whether the first `image_id` is a string, which to other tools is no number."""

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return InputError(f"{self.name}, result {self.skipped + row + 1}: {cause}.")


def is_json(path: Path) -> bool:
    with delimited.opened(path) as stream:
        start = stream.read(4096)
    return ".json" in map(str.lower, path.suffixes[-2:]) or bool(_JSON_START.match(start))


def parse_results(data: Any, name: str) -> Results:
    """`data` is the list, or a whole COCO dataset whose annotations have scores."""
    return _joined(name, [_piece(name, 0, _entries(data, name))], 1)


def read_results(path: Path) -> Results:
    blocks = 1 + (path.stat().st_size // delimited.BLOCK_BYTES if path.is_file() else 0)
    return _joined(str(path), result_pieces(path), blocks)


def result_pieces(path: Path) -> Iterator[Results]:
    """The file as consecutive tables, at least one, whose text columns are named as in the file.
    Their boxes are as written, and are yet to go through `corners_from_sides`."""
    name, done = str(path), 0
    keep_freed_memory()

    def parse(block: memoryview) -> tuple[memoryview, Results | None]:
        return block, _regular_piece(name, block)

    try:
        for block, regular in prefetched(parse, json_list.blocks(path)):
            piece = regular or _piece(name, done, json_list.entries(block))
            yield replace(piece, skipped=done)
            done += len(piece.numbers[SCORE.name])
    except json_list.Irregular:
        yield _piece(name, done, _entries(read_json(path), name)[done:])


def corners_from_sides(table: Results, *, judge: bool = True) -> None:
    """Check that the boxes are x, y, width and height in pixels, and turn them into corners.
    `judge` looks at them as a whole too, which a file's last few must be spared."""
    boxes = table.numbers["corners"]
    if (negative := (boxes[2:] < 0).any(axis=0)).any():
        raise table.refusal(negative.argmax(), "`bbox` has a negative width or height")
    if judge and 0 < boxes.max(initial=0) <= 1:
        raise InputError(f"{table.name}: every bbox looks like fractions; COCO's are in pixels.")
    if judge and (boxes[2:] > boxes[:2]).all() and (boxes[:2] > 0).any(axis=0).sum() >= 10:
        log.warning(
            "%s: every bbox looks like two corners, but is read as x, y, width, height.", table.name
        )
    boxes[2:] += boxes[:2]


def _entries(data: Any, name: str) -> list[Any]:
    entries = _named(data) if isinstance(data, Mapping) and "annotations" in data else data
    if not isinstance(entries, list):
        raise InputError(
            f"{name} is not a list of COCO results with image_id, category_id, bbox and score."
        )
    return entries


def _piece(name: str, skipped: int, entries: list[Any]) -> Results:
    table = Results(name, {}, {}, skipped=skipped)
    numbers = np.empty((len(entries), 5))
    for row, entry in enumerate(entries):
        for key in (*IDS, "bbox", "score"):
            if not isinstance(entry, Mapping) or entry.get(key) is None:
                raise table.refusal(row, f"`{key}` is missing")
        try:
            numbers[row] = [
                *([] if isinstance(entry["bbox"], str) else entry["bbox"]),
                entry["score"],
            ]
            numbers[row, 3] = entry["bbox"][3]  # NumPy would spread a lone score over the row
        except (TypeError, ValueError, OverflowError, LookupError):
            numbers[row] = np.nan
    if not (finite := np.isfinite(numbers).all(axis=1)).all():
        raise table.refusal(finite.argmin(), "`bbox` must be 4 finite numbers, and `score` one")
    table.numbers.update({"corners": numbers[:, :4].T.copy(), SCORE.name: numbers[:, 4].copy()})
    for key in (*IDS, *NAMES):
        if key in IDS or _are_names(entry.get(key) for entry in entries):
            table.text[key] = _text([entry[key] for entry in entries])
    return replace(table, quoted_ids=any(isinstance(e[IMAGE_ID], str) for e in entries[:1]))


def _regular_piece(name: str, block: memoryview) -> Results | None:
    """None where `_piece` must look at each entry, be it only to say what is wrong."""
    if not (found := json_list.columns(block, ("bbox", "score"), (*IDS, *NAMES))):
        return None
    numbers, coded = found
    if [len(numbers.get(key, ())) for key in ("bbox", "score")] != [4, 1]:
        return None
    stack = np.array(numbers["bbox"] + numbers["score"])
    if not np.isfinite(stack).all() or any(k not in coded or None in coded[k].values for k in IDS):
        return None
    table = Results(name, {}, {"corners": stack[:4], SCORE.name: stack[4]})
    for key, (codes, values) in coded.items():
        if key in IDS or _are_names(values):
            recoding, distinct = _text(values)
            table.text[key] = Text(recoding.take(codes), distinct)
    return replace(table, quoted_ids=isinstance(coded[IMAGE_ID].values[0], str))


def _are_names(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str) and value for value in values)


def _joined(name: str, pieces: Iterable[Results], expected: int) -> Results:
    """A name counts only if every entry has it."""
    numbers = Collector(5, expected)
    known: dict[str, dict[str, int]] = {key: {} for key in (*IDS, *NAMES)}
    codes: dict[str, list[np.ndarray]] = {key: [] for key in known}
    for piece in pieces:
        numbers.append([*piece.numbers["corners"], piece.numbers[SCORE.name]])
        codes = {key: parts for key, parts in codes.items() if key in piece.text}
        for key, parts in codes.items():
            own, distinct = piece.text[key], known[key]
            recoding = [distinct.setdefault(value, len(distinct)) for value in own.values]
            parts.append(np.array(recoding, np.int32).take(own.codes))
    keys = {IMAGE.name: FILE if FILE in codes else IMAGE_ID, CATEGORY: CATEGORY}
    if naming := next((key for key in CLASS_NAMES if key in codes), None):
        keys[LABEL.name] = naming
    table = Results(
        name,
        {column: Text(np.concatenate(codes[k]), list(known[k])) for column, k in keys.items()},
        {"corners": numbers.numbers()[:4], SCORE.name: numbers.numbers()[4]},
        has_files=FILE in codes,
    )
    corners_from_sides(table)
    return table


def result_classes(table: Results, classes: Classes) -> Results:
    """The table with `LabelName` filled in. A name goes before a number, since a model may number
    its classes otherwise than these boxes do."""
    named = table.text.get(LABEL.name)
    if named and (not classes.numbers or any(map(classes.candidates, named.values))):
        return table
    if named and named.values:
        unknown = f"The boxes have none of the results' class names, such as {named.values[0]!r}"
        log.warning("%s, so category_id is used.", unknown)
    codes, values = table.text[CATEGORY]
    numbers = classes.numbers
    if not numbers and not all(map(classes.candidates, values)):
        numbers = _counted(table.name, values, classes)
    by_number = dict(zip(map(str, numbers), classes.ids, strict=False))
    if values and numbers and by_number.keys().isdisjoint(values):
        cause = f"category_id is {values[0]}, and the boxes' categories are {min(numbers)} to "
        raise table.refusal(0, f"{cause}{max(numbers)}; none is in common")
    if "0" in values and min(numbers, default=0) == 1:
        log.warning(
            "%s seems to count its classes from 0, and the boxes count from 1. If so, every class "
            "is taken for its neighbour: add 1 to each category_id.",
            table.name,
        )
    lacking = "category_id {}" if numbers else "{}"
    labels = Text(codes, [by_number.get(value, lacking.format(value)) for value in values])
    return replace(table, text=table.text | {LABEL.name: labels})


def with_numbers_named(table: Table, classes: Classes) -> Table:
    """For a table of predictions that gives its classes as a dataset numbers them."""
    codes, values = table.text[LABEL.name]
    if not values or not all(map(str.isdecimal, values)) or any(map(classes.candidates, values)):
        return table
    numbers = classes.numbers or _counted(table.name, values, classes)
    by_number = dict(zip(map(str, numbers), classes.ids, strict=True))
    if not by_number.keys() >= set(values):
        return table  # which is refused for its unknown classes
    if classes.numbers:
        log.warning("%s: the class numbers are taken for the boxes' category ids.", table.name)
    labels = Text(codes, [by_number[value] for value in values])
    return replace(table, text=table.text | {LABEL.name: labels})


def write_results(
    path: Path,
    detections: Detections,
    images: Sequence[Mapping[str, object]],
    sizes: np.ndarray,
    classes: Classes,
) -> None:
    """`images` has the fields that name each image, and `sizes` its width and height. Classes
    without a number count from 1. No digit is lost, so the file scores as the CSV does."""
    boxes = detections._replace(corners=detections.corners * np.tile(sizes[detections.image], 2))
    numbers = classes.numbers or range(1, len(classes) + 1)
    fields = [{CATEGORY: n, "category": name} for n, name in zip(numbers, classes.ids, strict=True)]
    write_entries(path, [boxes], images, fields)


def write_entries(
    path: Path,
    parts: Iterable[Detections],
    images: Sequence[Mapping[str, object]],
    classes: Sequence[Mapping[str, object]],
) -> None:
    """Detections in pixels, each with the fields of its image and of its class."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write("[")
        gap = ""
        for *columns, corners in parts:
            boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(7)
            for image, label, score, box in zip(*columns, boxes, strict=True):
                entry = {**images[image], **classes[label], "bbox": box.tolist()}
                file.write(gap + json.dumps(entry | {"score": float(score)}))
                gap = ",\n"
        file.write("]\n")


def _named(data: Mapping[str, Any]) -> Any:
    """A dataset's annotations, each with the names that the dataset gives to its numbers."""
    try:
        files = {as_text(i["id"]): i.get("file_name") for i in data.get("images", [])}
        names = {as_text(c["id"]): c.get("name") for c in data.get("categories", [])}
        return [
            {
                "file_name": files.get(as_text(e.get("image_id"))),
                "category": names.get(as_text(e.get(CATEGORY))),
            }
            | e
            for e in data["annotations"]
        ]
    except (TypeError, KeyError, AttributeError):
        return None


def _counted(name: str, values: list[str], classes: Classes) -> tuple[int, ...]:
    """Numbers for classes that have none: from 0 or from 1, whichever alone fits the results."""
    used = set(values)
    spans = [range(start, start + len(classes)) for start in (0, 1)]
    fitting = [span for span in spans if used <= set(map(str, span))]
    if len(fitting) != 1:
        raise InputError(
            f"{name} gives its classes as numbers, and the boxes do not say which class has "
            'which. Add "category" with the class\'s name to each result, or name them in a table.'
        )
    log.warning(
        "The boxes do not number their classes, so category_id %d is taken for %r, and so on in "
        "their order.",
        fitting[0][0],
        classes.names[0],
    )
    return tuple(fitting[0])


def _text(values: list[Any]) -> Text:
    texts = as_texts(values)
    distinct = dict(zip(dict.fromkeys(texts), count()))
    return Text(np.fromiter(map(distinct.__getitem__, texts), np.int32), list(distinct))
