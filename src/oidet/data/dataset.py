"""A dataset's settings, and the splits that they lead to."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from oidet.annotations import Annotations, as_bytes
from oidet.classes import Classes
from oidet.data import cleaning, holdout
from oidet.data.holdout import HELD_OUT
from oidet.data.layouts.base import Layout
from oidet.data.photo_digest import photo_digest
from oidet.data.photo_source import PhotoSource
from oidet.data.problems import spelling_problems
from oidet.data.recognising import LAYOUTS, Recognised, choose_splits, recognise
from oidet.data.store import Stored, default_cache, open_store
from oidet.errors import InputError, require_choice, some
from oidet.files import write_text
from oidet.parts import code_digest, describe, label, own_parts, short_name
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

    def __post_init__(self) -> None:
        if not isinstance(self.format, Layout):
            require_choice("dataset", self.format, [AUTO, *own_parts(LAYOUTS)])
        for key in ("root", "train_split", "val_split"):  # a Path, or a split such as 2012
            object.__setattr__(self, key, str(getattr(self, key)))
        if self.classes is not None:
            names = self.classes if isinstance(self.classes, list | tuple) else [self.classes]
            object.__setattr__(self, "classes", [str(name) for name in names])
        require("dataset.", val_fraction=self.val_fraction, split_seed=self.split_seed)
        found = self._find()
        vars(self).update(_found=found, _said=set(), _classes={})
        if found.splits:
            train, val = choose_splits(found, self.train_split, self.val_split)
            vars(self).update(train_split=train, val_split=val)

    @property
    def layout(self) -> Layout:
        return vars(self)["_found"].layout

    @property
    def name(self) -> str:
        return label(self.layout)

    @property
    def folder(self) -> Path:
        return vars(self)["_found"].root

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache).expanduser() if self.cache else default_cache()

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
        values = {field.name: describe(getattr(self, field.name)) for field in fields(self)[1:]}
        layout = {"name": self.name} if short_name(type(self.layout)) else describe(self.layout)
        layout |= {"name": AUTO} if self.format == AUTO else {}
        paths = {"root": self.folder, "hierarchy": self.hierarchy, "val_list": self.val_list}
        whole = {key: str(Path(str(p)).expanduser().resolve()) for key, p in paths.items() if p}
        return layout | values | whole

    def files(self, split: str, *, labels: bool = True) -> list[Path]:
        return self._layout(labels).files(self.folder, self._source(split))

    def require_files(self, files: Sequence[Path]) -> None:
        if not (missing := [path for path in dict.fromkeys(files) if not path.is_file()]):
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
        return self._told(self.train_split, self._open(self.train_split, labels, training=True))

    def validation(self) -> Stored:
        """In float64, so that overlaps come out as in Google's evaluator."""
        return self._told(self.val_split, self._open(self.val_split, True, training=False))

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
        shards = Shards(Path(self.shards).expanduser()) if self.shards else None
        usual = str(chosen or self.layout.photo_folder(split))
        folder = str(chosen or self.layout.photos_in(self.folder, split))
        # Shards are read where the photos are absent, so a folder that had to be looked for
        # cannot be part of their names. The split's name takes its place.
        own = _prefix(split.removesuffix(".json"), split)
        by_split = not chosen and (bool(shards.names(own)) if shards else folder != usual)
        prefix = own if by_split else _prefix(usual, split)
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

        root = Path(self.root).expanduser()
        if self.format == AUTO:
            return recognise(root, read)
        layout = own_parts(LAYOUTS)[self.format]() if isinstance(self.format, str) else self.format
        return Recognised(layout, root, layout.splits(root) if layout.finds_splits else [])

    def _open(self, split: str, labels: bool, *, training: bool) -> Stored:
        layout, files = self._layout(labels), self.files(split, labels=labels)
        files += [Path(str(file)).expanduser() for file in (self.hierarchy, self.val_list) if file]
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

        parser = [describe(layout), code_digest(describe(layout))]
        listing = hashlib.sha256("\n".join(there).encode(errors="replace")).hexdigest()
        held = self.val_split == HELD_OUT and (self.val_fraction, self.split_seed)
        options = [self._source(split), training, self.classes, self.exact_names, held]
        key = [parser, listing, there and self.exif, *options]
        purpose = "training" if training else "scoring"
        return open_store(self.cache_folder, files, key, parse, purpose)

    def _settled(self, split: Annotations, training: bool) -> Annotations:
        if not self.exact_names:
            split = cleaning.with_spellings_merged(split)
        if self.val_split == HELD_OUT:
            if self.val_list:
                held = holdout.listed(split, Path(str(self.val_list)).expanduser())
            else:
                held = holdout.hold_out(split, self.val_fraction, self.split_seed)
            split = holdout.side(split, held, training=training)
        if self.hierarchy:
            split = cleaning.with_tree(split, Path(str(self.hierarchy)).expanduser())
            if self.exhaustive and not training:
                split = cleaning.with_absent_classes(split)
        return split

    def _told(self, name: str, split: Stored) -> Stored:
        """Say what was found and what was left out, which a store remembers."""
        held, splits = self.val_split == HELD_OUT, vars(self)["_found"].splits
        if splits:
            used = [f"training is {self.train_split}"] * (self.train_split in splits)
            used += [f"validation is {self.val_split}"] * (not held)
            if unused := [s for s in splits if s not in (self.train_split, self.val_split)]:
                used.append(f"not used: {some(unused)}")
            self._say(logging.INFO, f"Found {self.name} in {self.folder}: {'; '.join(used)}.")
        if held:
            share = f"{100 * self.val_fraction:g}% of each class's images"
            which = f"the images in {self.val_list}" if self.val_list else share
            self._say(logging.INFO, f"Validation is {HELD_OUT}: {which}, taken from training.")
        if held and self.val_photos:
            self._say(logging.WARNING, "dataset.val_photos has no effect on a held-out split.")
        if not held and (self.val_list or self.split_seed or self.val_fraction != VAL_FRACTION):
            settings = "dataset.val_fraction, split_seed and val_list"
            self._say(logging.WARNING, f"{settings} apply only to dataset.val_split={HELD_OUT}.")
        for line in summaries(split.problems):
            self._say(logging.WARNING, f"In the split {name}: {line}")
        opened = vars(self)["_classes"]
        opened[name] = split.classes
        if self.train_split in opened and self.val_split in opened:
            merged = spelling_problems(opened[self.train_split], opened[self.val_split])
            for line in summaries(merged):
                self._say(logging.WARNING, f"In the split {self.val_split}: {line}")
        return split

    def _say(self, level: int, message: str) -> None:
        if message not in (said := vars(self)["_said"]):
            said.add(message)
            log.log(level, message)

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


def _prefix(folder: str, split: str) -> str:
    """What precedes the names of a folder's photos in shards."""
    path = PurePosixPath(folder)
    outside = path.is_absolute() or Path(folder).is_absolute() or ".." in path.parts
    return f"{Path(split).stem if outside or not path.parts else path}/"
