"""Fusing files of predictions, in memory that does not grow with their rows."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from oidet.annotations import Annotations, Detections, as_bytes
from oidet.boxes import has_area
from oidet.classes import Classes, respellings
from oidet.data.image_names import ImageNames
from oidet.errors import InputError, some
from oidet.predictions import coco_results, forms
from oidet.predictions.coco_results import CATEGORY, FILE, IMAGE_ID
from oidet.predictions.spool import Listing, Spool, by_image
from oidet.scoring.weighted_boxes import Fusion, fuse
from oidet.tables import pixels
from oidet.threads import prefetched

log = logging.getLogger(__name__)

_FORMS = {"coco": "COCO results", "kaggle": "a Kaggle submission", "table": "a table"}


def fuse_files(paths: Sequence[Path], out: Path, rules: Fusion, exact_names: bool = False) -> None:
    """`out` has the form that all of `paths` have, and is a table if they differ."""
    with ExitStack() as stack:
        files = [Spool(path, stack.enter_context(TemporaryFile())) for path in paths]
        ensemble, written = _Ensemble(files, exact_names), 0

        def fused(rows: np.ndarray) -> Detections:
            found = Detections(*(rows[name] for name in Detections._fields))
            return fuse(found, rows["model"], rules)

        def parts() -> Iterator[Detections]:
            nonlocal written
            for part in prefetched(fused, by_image(ensemble.rows(rules), ensemble.counts), 2):
                written += len(part.score)
                yield part._replace(corners=part.corners.round(7))

        ensemble.write(out, parts())
    form, given = _FORMS[ensemble.form], sum(file.rows for file in files)
    if (out.suffix.lower() == ".json") != (ensemble.form == "coco") or out.suffix.lower() == ".gz":
        log.warning("%s is %s in plain text, whatever its suffix says.", out, form)
    log.info(
        f"Fused {given:,} predictions for {len(ensemble.ids):,} images into {written:,}, and wrote "
        f"them to {out} as {form} in {'pixels' if ensemble.in_pixels else 'fractions'}."
    )


class _Ensemble:
    """Several files' images, classes and units, brought together."""

    def __init__(self, files: list[Spool], exact_names: bool) -> None:
        self.files, filled = files, [file for file in files if file.rows] or files
        for file in files:
            if not file.rows:
                log.warning("%s has no predictions.", file.path)
        forms = {file.form for file in filled}
        self.form = forms.pop() if len(forms) == 1 else "table"
        self.in_pixels = all(file.in_pixels for file in filled)
        by_name = self.form != "coco"  # COCO results go by their ids, unless they meet a table
        self.ids, self.image_index = _merged_images(files, by_name)
        self.classes, self.class_index = _merged_classes(files, by_name, exact_names)
        for file, images, classes in zip(files, self.image_index, self.class_index, strict=True):
            _warn_of_lacking(file, "images", self.ids, images)
            _warn_of_lacking(file, "classes", self.classes.ids, classes)
        self.counts, self.sizes = np.zeros(len(self.ids), int), np.zeros((len(self.ids), 2))
        for file, index in list(zip(files, self.image_index, strict=True))[::-1]:
            self.counts[index] += file.counts
            stated = (file.sizes > 0).all(axis=1)
            self.sizes[index[stated]] = file.sizes[stated]

    def rows(self, rules: Fusion) -> Iterator[np.ndarray]:
        """The boxes that take part, clipped to their photos, in one unit and one numbering."""
        unit = self.sizes if self.in_pixels else np.ones_like(self.sizes)
        limit = np.tile(np.where(unit > 0, unit, np.inf), 2)
        for model, file in enumerate(self.files):
            index, left_out = self.image_index[model], Counter[str]()
            scale = np.tile(self._scale(file, index, unit[index]), 2)
            for rows in file.pieces():
                corners = rows["corners"] / scale[rows["image"]]
                rows["image"], rows["model"] = index[rows["image"]], model
                rows["label"] = self.class_index[model][rows["label"]]
                rows["corners"] = corners.clip(0, limit[rows["image"]])
                low, flat = rows["score"] < rules.skip_box_thr, ~has_area(rows["corners"])
                left_out[f"with a score below {rules.skip_box_thr:g}"] += int(low.sum())
                left_out["without area in the photo"] += int((flat & ~low).sum())
                yield rows[~(low | flat)]
            for why, count in (+left_out).items():
                log.info(f"{file.path}: left out {count:,} boxes {why}.")

    def write(self, out: Path, parts: Iterable[Detections]) -> None:
        if self.form == "coco":
            quoted = any(file.quoted_ids for file in self.files)
            images = self._fields(lambda file: file.images, self.ids, IMAGE_ID, FILE, quoted)
            classes = self._fields(
                lambda file: file.classes, self.classes.ids, CATEGORY, "category"
            )
            coco_results.write_entries(out, parts, images, classes)
        elif self.form == "kaggle":
            forms.write_kaggle_parts(out, parts, self.ids, self.classes)
        else:
            ids = pa.array(self.ids, pa.string())
            tables = (self._table(part, ids) for part in parts)
            header = self._table(Detections.join([]), ids).column_names
            forms.write_tables(out, header, tables, [*self.ids, *self.classes.ids])

    def _table(self, part: Detections, ids: pa.Array) -> pa.Table:
        table = forms.as_table(part, ids, self.classes)
        for side, column in enumerate(pixels.SIZE if self.in_pixels and self.sizes.any() else ()):
            values = self.sizes[part.image, side]
            table = table.append_column(column.name, pa.array(values, mask=values == 0))
        return table

    def _scale(self, file: Spool, index: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """What to divide each image's corners by. A file's own sizes come first, since its photos
        may have been resized."""
        if not file.in_pixels:
            return np.ones_like(unit)
        sizes = np.where(file.sizes.min(axis=1, keepdims=True) > 0, file.sizes, self.sizes[index])
        if not self.in_pixels and (unknown := ~sizes.all(axis=1) & (file.counts > 0)).any():
            raise InputError(
                f"{file.path} is in pixels and another file in fractions, but the size of "
                f"{self.ids[index[unknown.argmax()]]} is not known. Give all files in one unit, or "
                "this one as a table with the photos' width and height."
            )
        return np.divide(sizes, unit, out=np.ones_like(unit), where=sizes > 0)

    def _fields(
        self,
        listing: Callable[[Spool], Listing],
        ids: Sequence[str],
        id_key: str,
        name_key: str,
        quoted: bool = False,
    ) -> list[dict[str, object]]:
        """What COCO results say of each image or class."""
        names: dict[str, str] = {}
        for file in self.files:
            for key, name in listing(file).names.items():
                if names.setdefault(key, name) != name:
                    raise InputError(
                        f"{id_key} {key} is {name} in {file.path} and {names[key]} in a file "
                        "before it. Give results with the same ids, or give tables."
                    )
        return [
            {id_key: int(key) if key.isdecimal() and not quoted else key}
            | ({name_key: names[key]} if key in names else {})
            for key in ids
        ]


def _merged_images(files: list[Spool], by_name: bool) -> tuple[list[str], list[np.ndarray]]:
    """All files' images, sorted, and where each file's own are among them. They are found as
    `oidet score` finds a photo: by its name, with or without suffix and folders."""
    known: list[str] = []
    indices = []
    for file in files:
        own = file.images.spelt(by_name=by_name)
        index = np.full(len(own), -1)
        if own and known:
            ids = as_bytes(known)
            try:
                found = ImageNames(Annotations.from_rows(Classes((), ()), ids)).by_name(own)
            except InputError as error:
                raise InputError(f"{file.path}: {error}.") from None
            if (found < 0).all():
                raise _nothing_in_common(file, "image", own, known)
            index[found >= 0] = np.argsort(ids, kind="stable")[found[found >= 0]]
        if (uses := np.bincount(index[index >= 0], minlength=1)).max() > 1:
            twice = " and ".join(own[i] for i in np.flatnonzero(index == uses.argmax())[:2])
            same = f"the image {known[uses.argmax()]}"
            raise InputError(f"{file.path}: {twice} would both be {same}. Name them alike.")
        new = np.flatnonzero(index < 0)
        index[new] = len(known) + np.arange(len(new))
        known += [own[i] for i in new]
        indices.append(index)
    rank = np.argsort(sorted(range(len(known)), key=known.__getitem__))
    return sorted(known), [rank[index] for index in indices]


def _merged_classes(
    files: list[Spool], by_name: bool, exact: bool
) -> tuple[Classes, list[np.ndarray]]:
    """All files' classes, spelt as in the first that has them, and where each file's own are."""
    names = [file.classes.spelt(by_name=by_name) for file in files]
    classes = Classes.named((name for own in names for name in sorted(own)), exact=exact)
    indices = [np.array([classes.find(name) for name in own], int) for own in names]
    known: set[int] = set()
    for file, own, index in zip(files, names, indices, strict=True):
        if own and known and known.isdisjoint(index):
            raise _nothing_in_common(file, "class", own, [classes.ids[i] for i in sorted(known)])
        known.update(index)
        for group in () if exact else respellings(own):
            both = " and ".join(map(repr, group))
            log.warning("%s: %s are one class; --exact-names keeps them apart.", file.path, both)
    return classes, indices


def _nothing_in_common(file: Spool, what: str, own: list[str], known: list[str]) -> InputError:
    return InputError(
        f"{file.path} has no {what} in common with the files before it: it has {some(own, 2)}, "
        f"and they have {some(known, 2)}. Name them alike."
    )


def _warn_of_lacking(file: Spool, what: str, every: Sequence[str], index: np.ndarray) -> None:
    if file.rows and len(lacking := np.setdiff1d(np.arange(len(every)), index)):
        log.warning(
            f"{file.path} lacks {len(lacking):,} of the {len(every):,} {what}, such as "
            f"{every[lacking[0]]}. That counts as finding nothing."
        )
