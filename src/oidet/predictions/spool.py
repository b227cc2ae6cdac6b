"""Predictions in temporary files, for work whose memory must not grow with their number."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np

from oidet.errors import InputError
from oidet.predictions import coco_results, forms
from oidet.predictions.coco_results import CATEGORY, CLASS_NAMES, FILE, IMAGE_ID, Results
from oidet.ragged import run_starts
from oidet.tables import columns, pixels
from oidet.tables.collector import Text
from oidet.tables.columns import IMAGE, LABEL, SCORE
from oidet.tables.reader import Table, table_pieces

log = logging.getLogger(__name__)

ROW = np.dtype(
    [("image", "i4"), ("label", "i4"), ("model", "i4"), ("score", "f8"), ("corners", "f8", 4)]
)
ROWS = 1 << 16
"""About as many rows are in memory at a time."""


class Listing:
    """The distinct images or classes of a file, numbered as they appear."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self.names: dict[str, str] = {}
        """In COCO results, the name that goes with an id."""

    def add(self, text: Text) -> np.ndarray:
        """The number of each of the text's values."""
        return np.array([self.codes.setdefault(v, len(self.codes)) for v in text.values], np.int32)

    def name(self, table: Table, ids: Text, names: Text) -> None:
        pairs, rows = np.unique(ids.codes.astype(np.int64) << 32 | names.codes, return_index=True)
        for pair, row in zip(pairs.tolist(), rows.tolist(), strict=True):
            key, name = ids.values[pair >> 32], names.values[pair & 0xFFFFFFFF]
            if self.names.setdefault(key, name) != name:
                raise table.refusal(row, f"the id {key} is both {self.names[key]} and {name}")

    def spelt(self, *, by_name: bool) -> list[str]:
        named = by_name and len(self.names) == len(self.codes)
        return [self.names[key] if named else key for key in self.codes]


class Spool:
    """One file of predictions, copied to `store`. Its boxes are in the file's own unit, with their
    corners in order."""

    def __init__(self, path: Path, store: BinaryIO) -> None:
        self.path, self.store = path, store
        self.images, self.classes = Listing(), Listing()
        self.form = "coco" if coco_results.is_json(path) else "table"
        self.in_pixels, self.quoted_ids, self.rows, swapped = self.form == "coco", False, 0, 0
        self.counts, self.sizes = np.zeros(0, int), np.zeros((0, 2))
        """For each image: its rows, and its stated width and height or zeros."""
        if self.form == "coco":
            for results in coco_results.result_pieces(path):
                self._add_results(results)
        else:
            for table in table_pieces(path, *forms.LAYOUTS):
                swapped += self._add_table(table)
        if self.form == "kaggle":  # whose rows without a prediction must be kept too
            for table in table_pieces(path, (IMAGE,)):
                self.images.add(table.text[IMAGE.name])
            self._make_room()
        if swapped:
            log.warning("%s: put the swapped corners of %d boxes in order.", path, swapped)

    def pieces(self) -> Iterator[np.ndarray]:
        self.store.seek(0)
        for _ in range(0, self.rows, ROWS):
            yield np.frombuffer(self.store.read(ROWS * ROW.itemsize), ROW).copy()

    def _add_results(self, table: Results) -> None:
        coco_results.corners_from_sides(table, judge=not self.rows)
        self.quoted_ids |= table.quoted_ids
        images, classes = table.text[IMAGE_ID], table.text[CATEGORY]
        if FILE in table.text:
            self.images.name(table, images, table.text[FILE])
        if naming := next((key for key in CLASS_NAMES if key in table.text), None):
            self.classes.name(table, classes, table.text[naming])
        self._add(table, images, classes, table.numbers["corners"].T)

    def _add_table(self, table: Table) -> int:
        """Returns the number of boxes that were inside out."""
        self.form = "kaggle" if table.counts else "table"
        if not self.rows:
            self.in_pixels = pixels.in_pixels(table)
        if not self.in_pixels:
            columns.require_fractions(table)
        columns.image_ids(table)
        images, sides = table.text[IMAGE.name], table.numbers["corners"]
        stated = pixels.stated_sizes(table) if self.in_pixels else np.zeros((len(images.values), 2))
        # The authors' code puts swapped corners in order. Many of them are a wrong column order.
        swapped = int((sides[:2] > sides[2:]).any(axis=0).sum())
        if swapped > max(5, sides.shape[1] / 10):
            columns.corners_of(table, order_hint=forms.KAGGLE_HINT * bool(table.counts))
        ends = np.minimum(sides[:2], sides[2:]), np.maximum(sides[:2], sides[2:])
        index = self._add(table, images, table.text[LABEL.name], np.vstack(ends).T)
        known = self.sizes[index]
        if (other := ((known != stated) & (known * stated > 0)).any(axis=1)).any():
            cause = f"{images.values[other.argmax()]} has another width or height in an earlier row"
            raise table.refusal(images.first_row(int(other.argmax())), cause)
        self.sizes[index] = np.maximum(known, stated)
        return swapped

    def _add(self, table: Table, images: Text, classes: Text, corners: np.ndarray) -> np.ndarray:
        index, rows = self.images.add(images), np.zeros(len(corners), ROW)
        rows["image"], rows["label"] = index[images.codes], self.classes.add(classes)[classes.codes]
        rows["score"], rows["corners"] = table.numbers[SCORE.name], corners
        _write(self.store, rows)
        self._make_room()
        self.counts[index] += np.bincount(images.codes, minlength=len(index))
        self.rows += len(rows)
        return index

    def _make_room(self) -> None:
        more = len(self.images.codes) - len(self.counts)
        self.counts = np.pad(self.counts, (0, more))
        self.sizes = np.pad(self.sizes, ((0, more), (0, 0)))


def by_image(pieces: Iterable[np.ndarray], counts: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of `pieces` again, in runs of whole images and in the order of their numbers.
    `counts` has the most rows of each image, which says where in a file each run goes."""
    before = counts.cumsum() - counts
    firsts = run_starts(before // ROWS)
    starts = before[firsts]
    ends = starts.copy()
    with TemporaryFile() as store:
        for rows in pieces:
            run = firsts.searchsorted(rows["image"], side="right") - 1
            order = np.argsort(run, kind="stable")
            cuts = run_starts(run[order])
            for own, part in zip(run[order[cuts]], np.split(rows[order], cuts[1:]), strict=False):
                store.seek(int(ends[own]) * ROW.itemsize)
                _write(store, part)
                ends[own] += len(part)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            store.seek(start * ROW.itemsize)
            yield np.frombuffer(store.read((end - start) * ROW.itemsize), ROW)


def _write(store: BinaryIO, rows: np.ndarray) -> None:
    try:
        store.write(rows.view(np.uint8).data)
    except OSError as error:
        remedy = "Set TMPDIR to a folder with room for about 100 bytes a prediction"
        raise InputError(f"A temporary file cannot be written: {error}. {remedy}.") from None
