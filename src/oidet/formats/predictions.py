"""Predictions: Google's CSV and Kaggle's submission in and out, and COCO's results out."""

import csv
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oidet.annotations import Annotations, Detections
from oidet.atomic import replacing
from oidet.classes import Classes
from oidet.errors import InputError, some
from oidet.formats import columns
from oidet.formats.collector import Text
from oidet.formats.columns import CORNERS, IMAGE, LABEL
from oidet.formats.table import Column, Source, Table, read_table
from oidet.ragged import offsets_of, sorting

log = logging.getLogger(__name__)

_SCORE = Column("Score", number=True, aliases=("confidence", "conf"))
_STRING = Column("PredictionString", may_be_empty=True)
_KAGGLE_ORDER = "Label Score XMin YMin XMax YMax"


def read_prediction_table(source: Source) -> Table:
    return read_table(source, "predictions", (IMAGE, LABEL, _SCORE, *CORNERS), (IMAGE, _STRING))


def detections_in(table: Table, truth: Annotations, *, all_classes_known: bool) -> Detections:
    """Predictions on the images and classes of `truth`. Those left out are counted in a warning."""
    hint = ""
    if _STRING.name in table.text:
        table = _unpacked(table)
        hint = (
            f". A Kaggle submission's order is {_KAGGLE_ORDER}, not the annotation files' "
            "XMin XMax YMin YMax"
        )
    corners = columns.corners_of(table, order_hint=hint)
    label = columns.class_indices(table, truth.classes, strict=all_classes_known)
    image = _image_indices(table, truth)
    detections = Detections(image, label, table.numbers[_SCORE.name], corners)
    if not len(image):
        log.warning("%s has no predictions.", table.name)
        return detections
    if (label < 0).any():
        strangers = [v for v in table.text[LABEL.name].values if not truth.classes.candidates(v)]
        if (label < 0).all():
            raise table.refusal(
                0,
                f"unknown class {strangers[0]!r}, and no class in common with the boxes. If one "
                "file has ids and the other names, give the class list too",
            )
        ignored = f"{(label < 0).sum():,} predictions of classes that the annotations never mention"
        log.warning("Ignored %s: %s.", ignored, some(strangers))
    usable = (image >= 0) & (label >= 0)
    return detections if usable.all() else detections.take(usable)


def _image_indices(table: Table, truth: Annotations) -> np.ndarray:
    text = table.text[IMAGE.name]
    index = truth.locate(columns.image_ids(table))
    image, unknown = index.take(text.codes), np.flatnonzero(index < 0)
    if len(unknown):
        columns.refuse_respelt_ids(table, unknown, truth.ids)
        if len(unknown) == len(index):
            raise InputError(
                f"{table.name} has no image in common with the boxes: it has ids such as "
                f"{text.values[0]}, and they have {truth.image_id(0)}. Is it the same split?"
            )
        ignored = f"{(image < 0).sum():,} predictions for {len(unknown):,} unknown images"
        log.warning("Ignored %s: %s.", ignored, some((text.values[i] for i in unknown), 3))
    return image


class _Unpacked(Table):
    """A submission with a row for each prediction, whose messages still name the file's rows."""

    def refusal(self, row: int | np.integer, cause: str) -> InputError:
        return super().refusal(self.numbers["row"][row], cause)


def _unpacked(table: Table) -> Table:
    strings = table.text[_STRING.name]
    filled = np.flatnonzero(np.array([bool(value) for value in strings.values])[strings.codes])
    cells = pa.array(strings.values, pa.large_string()).take(strings.codes[filled])
    words = pc.utf8_split_whitespace(cells)
    lengths = pc.list_value_length(words).to_numpy()
    if (odd := lengths % 6 > 0).any():
        raise table.refusal(
            filled[odd.argmax()],
            f"{lengths[odd.argmax()]} values do not make whole predictions of {_KAGGLE_ORDER}. "
            "The file may be truncated, or a class name may have a space (write it as _)",
        )
    rows, flat = np.repeat(filled, lengths // 6), words.flatten()
    fields = [flat.take(np.arange(i, len(flat), 6)) for i in range(6)]
    labels, images = fields[0].dictionary_encode(), table.text[IMAGE.name]
    text = {LABEL.name: Text(labels.indices.to_numpy(), labels.dictionary.to_pylist())}
    used, codes = np.unique(images.codes[rows], return_inverse=True)
    text[IMAGE.name] = Text(codes, [images.values[code] for code in used])
    unpacked = _Unpacked(table.name, text, {"row": rows}, table.file)
    score, *corners = map(unpacked.parse_numbers, fields[1:], (_SCORE, *CORNERS))
    unpacked.numbers.update({_SCORE.name: score, "corners": np.stack(corners)})
    return unpacked


def as_table(detections: Detections, ids: Sequence[str], classes: Classes) -> pa.Table:
    xmin, ymin, xmax, ymax = detections.corners.T
    return pa.table({
        "ImageID": pa.array(ids, pa.string()).take(detections.image),
        "LabelName": pa.array(classes.ids, pa.string()).take(detections.label),
        "Score": detections.score,
        "XMin": xmin, "XMax": xmax, "YMin": ymin, "YMax": ymax,
    })  # fmt: skip


def write_csv(path: Path, detections: Detections, ids: Sequence[str], classes: Classes) -> None:
    table = as_table(detections, ids, classes)
    quoting = "needed" if set("".join([*ids, *classes.ids])) & set(',"\r\n') else "none"
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(",".join(table.column_names).encode() + b"\n")
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
        pyarrow.csv.write_csv(table, file, options)


def write_kaggle(
    path: Path, detections: Detections, ids: Sequence[str], classes: Classes, *, expand: bool
) -> None:
    """A row for every image. With `expand`, each detection is repeated for its ancestors."""
    words = ["_".join(class_id.split()) for class_id in classes.ids]
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([IMAGE.name, _STRING.name])
        for image_id, found in zip(ids, _by_image(detections, len(ids)), strict=True):
            _, label, score, corners = found.with_ancestors(classes) if expand else found
            rows = zip(label.tolist(), score.tolist(), corners.tolist(), strict=True)
            parts = (f"{words[c]} {s} {b[0]} {b[1]} {b[2]} {b[3]}" for c, s, b in rows)
            writer.writerow([image_id, " ".join(parts)])


def coco_results(
    detections: Detections, ids: Sequence[str | int], sizes: np.ndarray, classes: Classes
) -> list[dict[str, object]]:
    """In pixels, from each image's (width, height). Classes without a number count from 1."""
    boxes = detections.corners * np.tile(sizes[detections.image], 2)
    boxes[:, 2:] -= boxes[:, :2]
    numbers = classes.numbers or range(1, len(classes) + 1)
    rows = zip(*(c.tolist() for c in (*detections[:3], boxes.round(3))), strict=True)
    return [
        {
            "image_id": ids[image],
            "category_id": numbers[label],
            "category": classes.ids[label],
            "bbox": box,
            "score": score,
        }
        for image, label, score, box in rows
    ]


def _by_image(detections: Detections, images: int) -> Iterator[Detections]:
    ordered, offsets = (
        detections.take(sorting(detections.image)),
        offsets_of(detections.image, images),
    )
    return (ordered.take(slice(offsets[i], offsets[i + 1])) for i in range(images))
