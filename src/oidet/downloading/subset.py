"""Cutting a small, complete dataset out of Open Images' own files."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from oidet.annotations import Annotations
from oidet.classes import Classes
from oidet.errors import InputError
from oidet.files import replacing
from oidet.tables.columns import IMAGE, LABEL
from oidet.tables.reader import read_table


@dataclass(frozen=True)
class Selection:
    classes: Sequence[str] = ()
    max_photos: int | None = None

    def __bool__(self) -> bool:
        return bool(self.classes or self.max_photos)

    def kept_classes(self, classes: Classes) -> np.ndarray:
        if not self.classes:
            return np.arange(len(classes))
        try:
            return classes.with_descendants(self.classes)
        except InputError as error:
            raise InputError(f"--classes: {error}.") from None

    def images(self, split: Annotations) -> np.ndarray:
        """Images with a box of the kept classes; always the same ones.

        Under `max_photos` each class gets one image first, rarest first, so that none is lost.
        The rest are drawn evenly from all, which keeps the long tail.
        """
        by_class = split.class_images
        kept = [label for label in self.kept_classes(split.classes) if len(by_class.of(label))]
        rng = np.random.default_rng(0)
        firsts = [rng.choice(members) for members in sorted(map(by_class.of, kept), key=len)]
        others = rng.permutation(np.unique(by_class.expand(np.array(kept, int))[1]))
        queue = np.concatenate([np.array(firsts, int), others])
        _, first_places = np.unique(queue, return_index=True)
        return np.sort(queue[np.sort(first_places)][: self.max_photos])


def copy_rows(source: Path, target: Path, image_ids: set[str], class_ids: set[str]) -> None:
    """The rows of these images and classes, with all their columns as they were written."""
    table = read_table(source, "annotations", (IMAGE, LABEL))
    assert table.file
    wanted = np.ones(len(table.text[IMAGE.name].codes), bool)
    for column, allowed in ((IMAGE, image_ids), (LABEL, class_ids)):
        codes, values = table.text[column.name]
        wanted &= np.array([value in allowed for value in values])[codes]
    with replacing(target) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(table.file.header)
        writer.writerows(cells for _, cells in compress(table.file.rows(), wanted.tobytes()))
