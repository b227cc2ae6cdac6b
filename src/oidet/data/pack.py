"""A dataset's photos into shards."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from oidet.console import track
from oidet.data.dataset import Dataset
from oidet.data.photo_source import PhotoSource
from oidet.errors import InputError, some
from oidet.files import build_once
from oidet.photos.shards import require_inside, write_shards
from oidet.threads import prefetched

log = logging.getLogger(__name__)


def pack(dataset: Dataset, splits: Sequence[str], out: Path, shard_bytes: int) -> None:
    """Copy the files as they are. Missing ones are reported, and stay missing in the shards."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Remove it, or set another out=...")
    wanted: dict[str, tuple[PhotoSource, str]] = {}
    for split in splits:
        source, files = _photos_of(replace(dataset, shards=None), split)
        wanted |= {source.prefix + require_inside(file): (source, file) for file in files}
    missing = []

    def read(name: str) -> tuple[str, bytes | None]:
        source, file = wanted[name]
        try:
            return name, source.read(file)
        except OSError:
            return name, None

    def photos() -> Iterator[tuple[str, bytes]]:
        for name, data in track(prefetched(read, wanted, 16), "Packing", len(wanted)):
            if data is None:
                missing.append(name)
            else:
                yield name, data
        if len(missing) == len(wanted):
            raise InputError(f"There are no photos to pack; expected {some(missing, 2)}.")

    build_once(out, lambda folder: write_shards(folder, photos(), shard_bytes))
    if missing:
        log.warning("Missing photos, left out (%d): %s.", len(missing), some(missing))
    shards = len(list(out.glob("*.tar")))
    count = len(wanted) - len(missing)
    log.info(f"Packed {count:,} photos into {shards} shard(s). Use dataset.shards={out}")


def _photos_of(dataset: Dataset, split: str) -> tuple[PhotoSource, list[str]]:
    training = split == dataset.train_split
    if not training:
        own = dataset.val_photos if split == dataset.val_split else None
        dataset = replace(dataset, val_split=split, val_photos=own)
    source = dataset.photos(training=training)
    if not training and dataset.lacks_boxes:
        return source, source.files()
    annotations = dataset.training() if training else dataset.validation()
    images = dataset.training_images(annotations) if training else range(len(annotations))
    return source, [annotations.file(image) for image in images]
