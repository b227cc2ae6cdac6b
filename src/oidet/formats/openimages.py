"""Google's box and image-level label files."""

import logging

import numpy as np

from oidet.annotations import DIFFICULT, GROUP, NO_LABELS, Annotations, Boxes, Labels
from oidet.classes import Classes, spelling
from oidet.errors import InputError, some
from oidet.formats import columns
from oidet.formats.class_files import Tree, with_hierarchy
from oidet.formats.columns import CORNERS, IMAGE, LABEL
from oidet.formats.table import Column, Source, Table, read_table

log = logging.getLogger(__name__)

_GROUP = Column("IsGroupOf", number=True, aliases=("group of", "is crowd"), required=False)
_DIFFICULT = Column("IsDifficult", number=True, aliases=("difficult",), required=False)
_CONFIDENCE = Column("Confidence", number=True)


def read_box_table(source: Source) -> Table:
    table = read_table(source, "boxes", (IMAGE, LABEL, *CORNERS, _GROUP, _DIFFICULT))
    if not table.text[IMAGE.name].values:
        raise InputError(f"{table.name} has no boxes.")
    return table


def read_label_table(source: Source) -> Table:
    table = read_table(source, "labels", (IMAGE, LABEL, _CONFIDENCE))
    if not table.text[IMAGE.name].values:
        raise InputError(f"{table.name} has no image-level labels.")
    return table


def classes_seen(tables: list[Table], tree: Tree | None) -> Classes:
    """The classes to use where no list is given: all that the files mention."""
    seen = [value for table in tables for value in table.text[LABEL.name].values]
    if tree is None:
        return Classes.named(seen)
    in_tree = {spelling(label) for label, _ in tree.links}
    outside = sorted({value for value in seen if spelling(value) not in in_tree})
    if len(outside) == len(set(seen)):
        raise InputError(
            f"{tree.source} and {tables[0].name} have no class in common. If one has ids and the "
            "other names, give the class list too."
        )
    if outside:
        log.warning(
            "%s lacks these classes, so they have no parent: %s", tree.source, some(outside)
        )
    return with_hierarchy(Classes.named([*seen, *(label for label, _ in tree.links)]), tree)


def box_rows(table: Table, classes: Classes, *, strict: bool = True) -> tuple[np.ndarray, Boxes]:
    """The distinct image ids, and the rows."""
    codes = table.text[IMAGE.name].codes
    flags = np.zeros(len(codes), np.uint8)
    for column, bit in ((_GROUP, GROUP), (_DIFFICULT, DIFFICULT)):
        if column.name in table.numbers:
            flags[_flag(table, column, (-1, 0, 1))] |= bit  # -1 is Google's "unknown"
    label = columns.class_indices(table, classes)
    corners = np.ascontiguousarray(columns.corners_of(table, strict=strict))
    return columns.image_ids(table), Boxes(codes, label, corners, flags)


def with_labels(
    classes: Classes, ids: np.ndarray, boxes: Boxes, table: Table | None
) -> Annotations:
    """The split of these boxes and the labels in `table`, which may add images."""
    labels = NO_LABELS
    if table is not None:
        theirs = columns.image_ids(table)
        by_id = np.argsort(ids, kind="stable")
        image = by_id[np.searchsorted(ids[by_id], theirs).clip(max=len(ids) - 1)]
        known = ids[image] == theirs
        unmatched = np.ones(len(ids), bool)
        unmatched[image[known]] = False
        columns.refuse_respelt_ids(table, np.flatnonzero(~known), ids[unmatched])
        if not known.any():
            log.warning(
                "%s has no image in common with the boxes. Is it their split's?", table.name
            )
        image[~known] = len(ids) + np.arange((~known).sum())
        ids = np.concatenate([ids, theirs[~known]])
        labels = Labels(
            image.astype(np.int32).take(table.text[IMAGE.name].codes),
            columns.class_indices(table, classes),
            _flag(table, _CONFIDENCE, (0, 1)),
        )
    return Annotations.from_rows(classes, ids, boxes, labels)


def _flag(table: Table, column: Column, allowed: tuple[int, ...]) -> np.ndarray:
    values = table.numbers.pop(column.name)
    if not (valid := np.isin(values, allowed)).all():
        row = valid.argmin()
        raise table.refusal(row, f"{column.name} is {values[row]:g}; it must be 0 or 1")
    return values == 1
