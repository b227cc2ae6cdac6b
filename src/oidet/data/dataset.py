"""A dataset's settings, and the splits that they lead to."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from oidet.annotations import Annotations, as_bytes
from oidet.classes import Classes
from oidet.data import cleaning, holdout
from oidet.data.checks import spelling_problems
from oidet.data.holdout import HELD_OUT
from oidet.data.layouts.base import Layout
from oidet.data.photo_digest import photo_digest
from oidet.data.photo_source import PhotoSource
from oidet.data.recognising import LAYOUTS, Recognised, choose_splits, recognise
from oidet.data.store import Stored, default_cache, open_store
from oidet.errors import InputError, require_choice, some
from oidet.files import write_text
from oidet.parts import code_digest, describe, label, own_parts, package_digest, short_name
from oidet.photos.shards import Shards
from oidet.problem import summaries
from oidet.schema.catalogue import require

log = logging.getLogger(__name__)

AUTO = "auto"
VAL_FRACTION = 0.2


@dataclass(frozen=True)
class Dataset:
    """A dataset on disk, in the folder `root`.

    `format` is a `Layout`, or the name of one of ours such as "voc". With "auto" the format and the
    splits are recognised from the folder. The other arguments mean what the `dataset.*` settings of
    the same names mean.
    """

    format: Layout | str
    root: str
    train_split: str = "train"
    val_split: str = "validation"
    train_photos: str | None = None
    val_photos: str | None = None
    classes: Sequence[str] | None = None
    shards: str | None = None
    cache: str | None = None
    exif: bool = True
    check_sizes: bool = True
    exact_names: bool = False
    hierarchy: str | None = None
    val_fraction: float = VAL_FRACTION
    split_seed: int = 0
    val_list: str | None = None

    # These follow from the fields. They are no fields themselves, since those describe a run.
    if TYPE_CHECKING:
        layout: Layout = field(init=False)
        folder: Path = field(init=False)
        _notices: "_Notices" = field(init=False)

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)  # as a frozen dataclass must
        if not isinstance(self.format, Layout):
            require_choice("dataset", self.format, [AUTO, *own_parts(LAYOUTS)])
        require("dataset.", val_fraction=self.val_fraction, split_seed=self.split_seed)
        for key in ("root", "train_split", "val_split"):  # a Path, or a split such as 2012
            settle(key, str(getattr(self, key)))
        if self.classes is not None:
            names = self.classes if isinstance(self.classes, list | tuple) else [self.classes]
            settle("classes", [str(name) for name in names])
        found = self._find()
        settle("layout", found.layout)
        settle("folder", found.root)
        if found.splits:
            train, val = choose_splits(found, self.train_split, self.val_split)
            settle("train_split", train)
            settle("val_split", val)
        settle("_notices", _Notices(self, found.splits))

    @property
    def name(self) -> str:
        return label(self.layout)

    @property
    def cache_folder(self) -> Path:
        return _path(self.cache) if self.cache else default_cache()

    @property
    def exhaustive(self) -> bool:
        """Whether every object has a box, so that there is no need for image-level labels."""
        return self.layout.exhaustive

    @property
    def protocol(self) -> str:
        return self.layout.protocol or ("voc" if self.exhaustive else "mmdet")

    @property
    def lacks_boxes(self) -> bool:
        """A test split without boxes is usual. A validation split without them is a mistake, and
        is refused when it is opened."""
        expected = "val" in self.val_split.lower() or self.val_split == HELD_OUT
        return not expected and not self.files(self.val_split)[0].exists()

    def describe(self) -> dict[str, Any]:
        """The `dataset` settings that lead to it from any folder."""
        if self.format == AUTO:
            values: dict[str, Any] = {"name": AUTO}
        elif short_name(type(self.layout)):
            values = {"name": self.name}
        else:
            values = dict(describe(self.layout))
        values |= {x.name: describe(getattr(self, x.name)) for x in fields(self)[1:]}
        paths = {"root": self.folder, "hierarchy": self.hierarchy, "val_list": self.val_list}
        return values | {key: str(_path(path).resolve()) for key, path in paths.items() if path}

    def files(self, split: str, *, labels: bool = True) -> list[Path]:
        return self._layout(labels).files(self.folder, self._source(split))

    def require_files(self, files: Sequence[Path]) -> None:
        missing = [path for path in dict.fromkeys(files) if not path.is_file()]
        if not missing:
            return
        state = "lacks these files" if self.folder.is_dir() else "does not exist. It should hold"
        lines = [f"dataset.root={self.root} {state}:", *(f"  {path}" for path in missing[:8])]
        if len(missing) > 8:
            lines.append(f"  and {len(missing) - 8:,} more")
        if not self.folder.is_dir():
            splits = (self.train_split, self.val_split)
            folders = dict.fromkeys(self.layout.photo_folder(split) for split in splits)
            lines += [f"  {self.folder / name}/ with the photos" for name in folders]
        raise InputError("\n".join([*lines, *self.layout.advice(self.folder, missing)]))

    def training(self, *, labels: bool = False) -> Stored:
        """The training split, in float32 to halve its size."""
        split = self._open(self.train_split, labels, training=True)
        self._notices.opened(self.train_split, split)
        return split

    def validation(self) -> Stored:
        """In float64, so that overlaps come out as in Google's evaluator."""
        split = self._open(self.val_split, True, training=False)
        self._notices.opened(self.val_split, split)
        return split

    def save_split(self, folder: Path, train: Annotations, validation: Annotations) -> None:
        """If the validation split is held out, write the ids on each side to `folder`."""
        if self.val_split == HELD_OUT:
            for name, split in (("train", train), (HELD_OUT, validation)):
                ids = b"".join(image_id + b"\n" for image_id in split.ids.tolist())
                write_text(folder / f"{name}.txt", ids.decode())
            log.info("The ids of the training and held-out images are in %s.", folder)

    def training_images(self, split: Annotations) -> np.ndarray:
        """Those with a box; and where everything is annotated, the empty ones too."""
        everything = self.exhaustive and not self.classes
        return np.arange(len(split)) if everything else np.flatnonzero(split.has_box)

    def unannotated(self, classes: Classes) -> Annotations:
        """The validation split as nothing but the photos that are there."""
        source = self.photos(training=False)
        files = source.files()
        stems = [PurePosixPath(file).stem for file in files]
        if not files:
            raise InputError(f"There are no photos in {(source.shards or source).folder}.")
        if twice := [stem for stem, uses in Counter(stems).items() if uses > 1]:
            raise InputError(f"Several photos in {source.folder} are named {some(twice)}.")
        return Annotations.from_rows(classes, as_bytes(stems), files=as_bytes(files))

    def photos(self, *, training: bool) -> PhotoSource:
        training = training or self.val_split == HELD_OUT
        split = self.train_split if training else self.val_split
        chosen = self.train_photos if training else self.val_photos
        shards = Shards(_path(self.shards)) if self.shards else None
        usual = str(chosen or self.layout.photo_folder(split))
        folder = str(chosen or self.layout.photos_in(self.folder, split))
        # Shards are read where the photos are absent, so a folder that had to be looked for
        # cannot be part of their names. The split's name takes its place.
        own = _prefix(split.removesuffix(".json"), split)
        looked_for = bool(shards.names(own)) if shards and not chosen else folder != usual
        prefix = own if looked_for else _prefix(usual, split)
        return PhotoSource(self.folder / folder, prefix, shards, self.exif, self.check_sizes)

    def photo_digest(self, split: Annotations, *, training: bool) -> str:
        """Changes when the photos of `split` do. Refuses shards that are out of date."""
        images = self.training_images(split) if training else np.arange(len(split))
        return photo_digest(self.photos(training=training), split, images, self.cache_folder)

    def _find(self) -> Recognised:
        def read(form: Recognised, train: str, val: str) -> list[Annotations]:
            one = replace(
                self, format=form.layout, root=str(form.root), train_split=train, val_split=val
            )
            return [one._open(train, False, training=True), one._open(val, True, training=False)]

        root = _path(self.root)
        if self.format == AUTO:
            return recognise(root, read)
        layout = own_parts(LAYOUTS)[self.format]() if isinstance(self.format, str) else self.format
        return Recognised(layout, root, layout.splits(root) if layout.finds_splits else [])

    def _open(self, split: str, labels: bool, *, training: bool) -> Stored:
        layout = self._layout(labels)
        files = self.files(split, labels=labels)
        files += [_path(file) for file in (self.hierarchy, self.val_list) if file]
        self.require_files(files)
        source = self.photos(training=training)
        there = source.files() if layout.names_photos else []

        def parse() -> Annotations:
            parsed = layout.read(self.folder, self._source(split))
            if layout.names_photos:
                parsed = cleaning.with_photos_found(parsed, source, there)
            parsed = self._settled(cleaning.with_sizes_measured(parsed, source), training)
            if self.classes:
                parsed = parsed.restricted(self._chosen(parsed.classes, split))
            precision = np.float32 if training else np.float64
            return parsed.changed(box_corners=parsed.box_corners.astype(precision, copy=False))

        own_file = package_digest(type(layout).__module__)
        parser = [describe(layout), code_digest(describe(layout)), own_file]
        listing = hashlib.sha256("\n".join(there).encode(errors="replace")).hexdigest()
        key = [parser, listing, self._source(split), training, self.classes, self.exact_names]
        if there:
            key.append(self.exif)
        if self.val_split == HELD_OUT:
            key += [self.val_fraction, self.split_seed]
        purpose = "training" if training else "scoring"
        return open_store(self.cache_folder, files, key, parse, purpose)

    def _settled(self, split: Annotations, training: bool) -> Annotations:
        if not self.exact_names:
            split = cleaning.with_spellings_merged(split)
        if self.val_split == HELD_OUT:
            if self.val_list:
                held = holdout.listed(split, _path(self.val_list))
            else:
                held = holdout.hold_out(split, self.val_fraction, self.split_seed)
            split = holdout.side(split, held, training=training)
        if self.hierarchy:
            split = cleaning.with_tree(split, _path(self.hierarchy))
            if self.exhaustive and not training:
                split = cleaning.with_absent_classes(split)
        return split

    def _source(self, split: str) -> str:
        return self.train_split if split == HELD_OUT else split

    def _layout(self, labels: bool) -> Layout:
        """Labels may add images, and both sides must be cut from the same ones."""
        return self.layout if labels or self.val_split == HELD_OUT else self.layout.without_labels()

    def _chosen(self, classes: Classes, split: str) -> np.ndarray:
        wanted = list(self.classes or ())
        if self.exhaustive and split != self.train_split:  # a split may list only what it has
            wanted = [name for name in wanted if classes.candidates(name)] or wanted
        try:
            return classes.with_descendants(wanted)
        except InputError as error:
            raise InputError(f"dataset.classes: {error}.") from None


class _Notices:
    """Says what was found and what was left out, once however often a split is opened."""

    def __init__(self, dataset: Dataset, splits: list[str]) -> None:
        self._train, self._val = dataset.train_split, dataset.val_split
        self._of_dataset = list(_remarks(dataset, splits))
        self._classes: dict[str, Classes] = {}
        self._said: set[str] = set()

    def opened(self, name: str, split: Annotations) -> None:
        for level, message in self._of_dataset:
            self._say(level, message)
        for line in summaries(split.problems):
            self._say(logging.WARNING, f"In the split {name}: {line}")
        self._classes[name] = split.classes
        if self._train in self._classes and self._val in self._classes:
            merged = spelling_problems(self._classes[self._train], self._classes[self._val])
            for line in summaries(merged):
                self._say(logging.WARNING, f"In the split {self._val}: {line}")

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)


def _remarks(dataset: Dataset, splits: list[str]) -> Iterator[tuple[int, str]]:
    """Which of the `splits` that were found are used for what, and settings without effect."""
    train, val = dataset.train_split, dataset.val_split
    if splits:
        used = []
        if train in splits:
            used.append(f"training is {train}")
        if val != HELD_OUT:
            used.append(f"validation is {val}")
        if unused := [split for split in splits if split not in (train, val)]:
            used.append(f"not used: {some(unused)}")
        yield logging.INFO, f"Found {dataset.name} in {dataset.folder}: {'; '.join(used)}."
    if val == HELD_OUT:
        share = f"{100 * dataset.val_fraction:g}% of each class's images"
        which = f"the images in {dataset.val_list}" if dataset.val_list else share
        yield logging.INFO, f"Validation is {HELD_OUT}: {which}, taken from training."
        if dataset.val_photos:
            yield logging.WARNING, "dataset.val_photos has no effect on a held-out split."
    elif dataset.val_list or dataset.split_seed or dataset.val_fraction != VAL_FRACTION:
        settings = "dataset.val_fraction, split_seed and val_list"
        yield logging.WARNING, f"{settings} apply only to dataset.val_split={HELD_OUT}."


def _path(setting: object) -> Path:
    return Path(str(setting)).expanduser()


def _prefix(folder: str, split: str) -> str:
    """What precedes the names of a folder's photos in shards."""
    path = PurePosixPath(folder)
    outside = path.is_absolute() or Path(folder).is_absolute() or ".." in path.parts
    return f"{Path(split).stem if outside or not path.parts else path}/"
