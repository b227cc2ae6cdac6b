"""What a dataset holds, and what is wrong with it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oidet.annotations import DIFFICULT, GROUP, Annotations
from oidet.boxes import has_area
from oidet.data.dataset import Dataset
from oidet.data.photo_source import PhotoSource
from oidet.formats.photos import reason
from oidet.reports import plots
from oidet.reports.console import print_table, track
from oidet.reports.summary import write_csv
from oidet.sampling import Sampler
from oidet.threads import CORES, prefetched

log = logging.getLogger(__name__)

MISSING, BROKEN = "Missing photos", "Broken photos"
EMPTY, OUTSIDE, TWICE = "Boxes without area", "Boxes out of range", "Duplicate boxes"
UNUSED = "Classes without boxes"
_BLOCK = 1_000_000


class Problem(NamedTuple):
    kind: str
    image: str
    detail: str


def check(dataset: Dataset, samplers: Sequence[Sampler], out: Path, *, photos: bool) -> int:
    """Print a summary and write the details to `out`. Returns the number of unusable photos."""
    sources = dataset.sources(dataset.train_split, labels=True)
    labels = all(path.is_file() for path in sources.others)  # only the federated loss needs them
    dataset.require_files(dataset.sources(dataset.train_split, labels=labels))
    train = dataset.training(labels=labels)
    splits = [(dataset.train_split, train, True)]
    if dataset.sources(dataset.val_split, labels=True).boxes.exists():
        splits.append((dataset.val_split, dataset.validation(), False))
    else:
        log.warning("The split %s is not there, and training needs it.", dataset.val_split)

    columns, rows = [], []
    kinds = [MISSING, BROKEN] * photos + [EMPTY, OUTSIDE, TWICE, UNUSED]
    for name, split, training in splits:
        problems = [*box_problems(split), *class_problems(split)]
        if photos:
            images = dataset.training_images(split) if training else np.arange(len(split))
            problems += photo_problems(split, images, dataset.photos(training=training))
        counts = Counter(problem.kind for problem in problems)
        columns.append(_contents(split) | {kind: counts[kind] for kind in kinds})
        rows += [(name, *problem) for problem in problems]
    table = [[key, *(f"{column[key]:,}" for column in columns)] for key in columns[0]]
    print_table(["", *(name for name, *_ in splits)], table, f"{dataset.name} in {dataset.root}")
    write_csv(out / "problems.csv", ["split", "problem", "image", "detail"], rows)

    if len(train.box_class):
        names, sizes = train.classes.names, train.class_images.lengths
        shown = exposure(train, dataset.training_images(train), samplers)
        plots.save(plots.long_tail(names, sizes, shown), out / "long-tail.png")
        by_class = zip(train.classes.ids, names, sizes, *shown.values(), strict=True)
        write_csv(out / "classes.csv", ["id", "name", "images", *shown], by_class)
        ends = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)][[0, -1]]
        table = [
            [name, *(f"{100 * shares[i]:.3g}%" for i in ends)] for name, shares in shown.items()
        ]
        header = ["Sampler", *(f"{names[i]} ({sizes[i]:,} images)" for i in ends)]
        print_table(
            header, table, "Share of drawn images with the most frequent and the rarest class"
        )
    log.info("Details are in %s: problems.csv, classes.csv and long-tail.png.", out)
    return sum(kind in (MISSING, BROKEN) for _, kind, *_ in rows)


def exposure(
    split: Annotations, images: np.ndarray, samplers: Sequence[Sampler]
) -> dict[str, np.ndarray]:
    """For each sampler and class, the expected share of drawn images that have a box of it."""
    by_class, shares = split.class_images, {}
    for sampler in samplers:
        draws = np.zeros(len(split))
        draws[images] = sampler.expected_draws(images, by_class)
        totals = [draws[by_class.of(label)].sum() for label in range(len(split.classes))]
        shares[sampler.name] = np.array(totals) / draws.sum()
    return shares


def box_problems(split: Annotations) -> Iterator[Problem]:
    boxes = split.boxes()
    # Blocks of whole images keep the temporaries small.
    starts = np.unique(split.box_offsets[boxes.image[::_BLOCK]])
    for start, end in zip(starts, [*starts[1:], len(boxes.image)], strict=False):
        image, label, corners, _ = (column[start:end] for column in boxes)
        for kind, rows in (
            (EMPTY, np.flatnonzero(~has_area(corners.clip(0, 1)))),
            (OUTSIDE, np.unique(np.flatnonzero((corners < 0) | (corners > 1)) // 4)),
            (TWICE, _repeats(image, label, corners)),
        ):
            for row in rows:
                place = " ".join(f"{value:.6g}" for value in corners[row])
                yield Problem(
                    kind, split.image_id(image[row]), f"{split.classes.names[label[row]]} {place}"
                )


def class_problems(split: Annotations) -> Iterator[Problem]:
    """A class counts as used if a descendant has a box."""
    for label in np.flatnonzero(split.box_counts == 0):
        yield Problem(UNUSED, "", f"{split.classes.names[label]} ({split.classes.ids[label]})")


def photo_problems(split: Annotations, images: np.ndarray, source: PhotoSource) -> list[Problem]:
    def examine(image: int) -> Problem | None:
        try:
            source.load(split.file(image))
        except OSError as error:
            kind = MISSING if isinstance(error, FileNotFoundError) else BROKEN
            return Problem(kind, split.image_id(image), f"{split.file(image)}: {reason(error)}")
        return None

    examined = track(prefetched(examine, images.tolist(), CORES), "Decoding photos", len(images))
    return list(filter(None, examined))


def _repeats(image: np.ndarray, label: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Rows equal to an earlier one. Equal rows have equal sums, so few need comparing in full."""
    sums = image + label / 7 + corners @ np.sqrt([2, 3, 5, 11])
    ordered = np.sort(sums.round(9))
    suspects = np.flatnonzero(np.isin(sums.round(9), ordered[1:][np.diff(ordered) == 0]))
    rows = np.column_stack([image[suspects], label[suspects], corners[suspects]])
    return np.delete(suspects, np.unique(rows, axis=0, return_index=True)[1])


def _contents(split: Annotations) -> dict[str, int]:
    return {
        "Images": len(split),
        "Images with a box": int(split.has_box.sum()),
        "Classes": len(split.classes),
        "Boxes": len(split.box_class),
        "Group-of or crowd boxes": int(np.count_nonzero(split.box_flags & GROUP)),
        "Difficult boxes": int(np.count_nonzero(split.box_flags & DIFFICULT)),
        "Image-level labels": len(split.label_class),
    }
