"""COCO's results: a JSON list with an entry for each detection, in pixels."""

import json
import logging
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.data.image_names import as_text, as_texts
from oidet.errors import InputError
from oidet.files import replacing
from oidet.tables import delimited
from oidet.tables.collector import Text
from oidet.tables.columns import IMAGE, LABEL, SCORE
from oidet.tables.reader import Table
from oidet.tables.text_files import read_json

log = logging.getLogger(__name__)

IMAGE_ID, CATEGORY, FILE = "image_id", "category_id", "file_name"
IDS = (IMAGE_ID, CATEGORY)
CLASS_NAMES = ("category", "category_name")
NAMES = (FILE, *CLASS_NAMES)
BATCH = 4096
"""Entries that are Python objects at one time. All of LVIS's at once would take gigabytes."""
_NO_NUMBERS = "`bbox` must be 4 finite numbers, and `score` one"
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{\s*")')


class _Entry(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: Any = None
    category: Any = None
    category_name: Any = None


@dataclass(frozen=True)
class Results(Table):
    """As a table in pixels, with the columns `image_id` and `category_id` beside the usual ones. It
    has `LabelName` only if every entry names its class."""

    has_files: bool = False
    """Whether `ImageID` holds file names, and not the entries' `image_id`."""
    quoted_ids: bool = False
    """Whether the first `image_id` is a string, which to other tools is no number."""

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return _refusal(self.name, row, cause)


def is_json(path: Path) -> bool:
    with delimited.opened(path) as stream:
        start = stream.read(4096)
    return ".json" in map(str.lower, path.suffixes[-2:]) or bool(_JSON_START.match(start))


def parse_results(data: Any, name: str) -> Results:
    """`data` is the list, or a whole COCO dataset whose annotations have scores."""
    items = _named(data) if isinstance(data, Mapping) and "annotations" in data else data
    if not isinstance(items, list):
        raise InputError(
            f"{name} is not a list of COCO results with image_id, category_id, bbox and score."
        )
    return _table(name, len(items), lambda rows: _checked(name, items[rows], rows.start))


def read_results(path: Path) -> Results:
    """msgspec reads a list as programs write it. Python's parser, which is several times slower
    and larger, reads anything else, be it only to say what is wrong."""
    name = str(path)
    texts = _entry_texts(path)
    if texts is None:
        return parse_results(read_json(path), name)

    def entries(rows: slice) -> list[_Entry]:
        batch = b"[%b]" % b",".join(texts[rows])
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.json.decode(batch, type=list[_Entry])
        try:
            items = json.loads(batch)
        except (ValueError, RecursionError):
            items = read_json(path)[rows]  # which names the fault's place in the file
        return _checked(name, items, rows.start)

    return _table(name, len(texts), entries)


def _entry_texts(path: Path) -> list[msgspec.Raw] | None:
    """Each entry unparsed, if the file is a list in strict JSON."""
    with delimited.opened(path) as stream:
        data = memoryview(stream.read_buffer())
    if bytes(data[:3]) == BOM_UTF8:
        data = data[3:]
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(data, type=list[msgspec.Raw])
    return None


def _checked(name: str, items: list[Any], first_row: int) -> list[_Entry]:
    """From mappings whose numbers may be of any type, such as arrays or text."""
    entries = []
    for row, item in enumerate(items, first_row):
        for key in (*IDS, "bbox", "score"):
            if not isinstance(item, Mapping) or item.get(key) is None:
                raise _refusal(name, row, f"`{key}` is missing")
        if isinstance(item["bbox"], str | Mapping):
            raise _refusal(name, row, _NO_NUMBERS)
        try:
            x, y, width, height = map(float, item["bbox"])
            score = float(item["score"])
        except (TypeError, ValueError, OverflowError):
            raise _refusal(name, row, _NO_NUMBERS) from None
        names = {key: item.get(key) for key in NAMES}
        image, category = (x if type(x) is int else as_text(x) for x in map(item.get, IDS))
        entries.append(_Entry(image, category, (x, y, width, height), score, **names))
    return entries


def _table(name: str, length: int, entries_in: Callable[[slice], list[_Entry]]) -> Results:
    """A name counts only if every entry has it."""
    numbers = np.empty((5, length))
    boxes, scores = numbers[:4], numbers[4]
    codes = {key: np.empty(length, np.int32) for key in (*IDS, *NAMES)}
    code_of: dict[str, dict[Any, int]] = {key: defaultdict(count().__next__) for key in codes}
    for start in range(0, length, BATCH):
        rows = slice(start, start + BATCH)
        entries = entries_in(rows)
        sides = np.fromiter(chain.from_iterable(entry.bbox for entry in entries), float)
        boxes[:, rows] = sides.reshape(-1, 4).T
        scores[rows] = [entry.score for entry in entries]
        for key in list(codes):
            values = list(map(attrgetter(key), entries))
            if key in IDS or all(isinstance(value, str) and value for value in values):
                codes[key][rows] = np.fromiter(map(code_of[key].__getitem__, values), np.int32)
            else:
                del codes[key]
    finite = np.isfinite(numbers).all(axis=0)
    if not finite.all():
        raise _refusal(name, finite.argmin(), _NO_NUMBERS)
    _to_corners(name, boxes)

    text = {key: _as_text(codes[key], list(code_of[key])) for key in codes}
    text[IMAGE.name] = text.get(FILE, text[IMAGE_ID])
    if naming := [key for key in CLASS_NAMES if key in text]:
        text[LABEL.name] = text[naming[0]]
    quoted = length > 0 and isinstance(entries_in(slice(0, 1))[0].image_id, str)
    columns = {"corners": boxes, SCORE.name: scores}
    return Results(name, text, columns, has_files=FILE in text, quoted_ids=quoted)


def _as_text(codes: np.ndarray, values: list[Any]) -> Text:
    """Values that differ in the file, such as 7 and "7", may be the same text."""
    texts: dict[str, int] = {}
    recoding = [texts.setdefault(text, len(texts)) for text in as_texts(values)]
    return Text(np.array(recoding, np.int32)[codes], list(texts))


def _to_corners(name: str, boxes: np.ndarray) -> None:
    """Check that (4, N) boxes are x, y, width and height in pixels, and turn them into corners."""
    negative = (boxes[2:] < 0).any(axis=0)
    if negative.any():
        raise _refusal(name, negative.argmax(), "`bbox` has a negative width or height")
    if 0 < boxes.max(initial=0) <= 1:
        raise InputError(f"{name}: every bbox looks like fractions; COCO's are in pixels.")
    if (boxes[2:] > boxes[:2]).all() and (boxes[:2] > 0).any(axis=0).sum() >= 10:
        log.warning(
            "%s: every bbox looks like two corners, but is read as x, y, width, height.", name
        )
    boxes[2:] += boxes[:2]


def _refusal(name: str, row: int | np.integer, cause: str) -> InputError:
    return InputError(f"{name}, result {row + 1}: {cause}.")


def result_classes(table: Results, classes: Classes) -> Results:
    """The table with `LabelName` filled in. A name goes before a number, since a model may number
    its classes otherwise than these boxes do."""
    named = table.text.get(LABEL.name)
    if named and (not classes.numbers or any(map(classes.candidates, named.values))):
        return table
    if named and named.values:
        log.warning(
            "The boxes have none of the results' class names, such as %r, so category_id is used.",
            named.values[0],
        )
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
    write_entries(path, boxes, images, fields)


def write_entries(
    path: Path,
    detections: Detections,
    images: Sequence[Mapping[str, object]],
    classes: Sequence[Mapping[str, object]],
) -> None:
    """Detections in pixels, each with the fields of its image and of its class."""
    *columns, corners = detections
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(7)
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write("[")
        gap = ""
        for image, label, score, box in zip(*columns, boxes, strict=True):
            entry = {**images[image], **classes[label], "bbox": box.tolist(), "score": float(score)}
            file.write(gap + json.dumps(entry))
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
