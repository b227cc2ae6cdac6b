"""`oidet check`: what a dataset holds, and what is wrong with it."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oidet.annotations import DIFFICULT, GROUP, Annotations
from oidet.data.dataset import Dataset
from oidet.data.photo_source import ELSEWHERE
from oidet.data.problems import (
    EMPTY,
    MISSING,
    OUTSIDE,
    TWICE,
    UNUSABLE,
    UNUSED,
    box_problems,
    class_problems,
    photo_problems,
    spelling_problems,
)
from oidet.problem import LEFT_OUT, Problem, summaries
from oidet.reports import plots
from oidet.reports.console import print_table
from oidet.reports.summary import write_csv
from oidet.sampling.base import ByClass, Sampler

log = logging.getLogger(__name__)


def check(dataset: Dataset, samplers: Sequence[Sampler], out: Path, *, photos: bool) -> int:
    """Print a summary and write the details to `out`. Returns the number of unusable photos."""
    splits = _splits(dataset)
    problems: list[list[Problem]] = []
    unusable = 0
    for name, split, training in splits:
        if problems and name == splits[0][0]:  # one split for both purposes
            problems.append(problems[0])
            continue
        found: list[Problem] = []
        if photos:
            images = dataset.training_images(split) if training else np.arange(len(split))
            found += photo_problems(split, images, dataset.photos(training=training))
        for line in summaries(found):
            log.warning("In the split %s: %s", name, line)
        if any(problem.kind == MISSING for problem in found):
            log.warning("Photos are missing. %s", ELSEWHERE)
        unusable += sum(problem.kind in UNUSABLE for problem in found)
        boxes = box_problems(split, dataset.layout.slack_pixels)
        merged = spelling_problems(splits[0][1].classes, split.classes)
        problems.append([*split.problems, *merged, *found, *boxes, *class_problems(split)])

    counts = [Counter(problem.kind for problem in found) for found in problems]
    usual = [*UNUSABLE] * photos + [LEFT_OUT, EMPTY, OUTSIDE, TWICE, UNUSED]
    kinds = dict.fromkeys([*usual, *sum(counts, Counter())])
    columns = [
        _contents(split) | {kind: count[kind] for kind in kinds}
        for (_, split, _), count in zip(splits, counts, strict=True)
    ]
    names = [name for name, *_ in splits]
    table = [[key, *(f"{column[key]:,}" for column in columns)] for key in columns[0]]
    print_table(["", *names], table, f"{dataset.name} in {dataset.folder}")
    rows = [(name, *p) for name, found in zip(names, problems, strict=True) for p in found]
    write_csv(out / "problems.csv", ["split", "problem", "image", "detail"], rows)
    dataset.save_split(out, splits[0][1], splits[-1][1])

    _, first, training = splits[0]
    if training and len(first.box_class):
        _long_tail(first, dataset.training_images(first), samplers, out)
        log.info("Details are in %s: problems.csv, classes.csv and long-tail.png.", out)
    else:
        log.info("Details are in %s.", out / "problems.csv")
    return unusable


def _splits(dataset: Dataset) -> list[tuple[str, Annotations, bool]]:
    """The name and annotations of each split that is there, and whether it is for training."""
    has_train, has_val = (
        dataset.files(s)[0].exists() for s in (dataset.train_split, dataset.val_split)
    )
    splits: list[tuple[str, Annotations, bool]] = []
    if has_train or not has_val:
        # Training needs image-level labels only under a loss that asks for them.
        labels = all(path.is_file() for path in dataset.files(dataset.train_split))
        splits.append((dataset.train_split, dataset.training(labels=labels), True))
    else:
        log.warning("The split %s is not there, and training needs it.", dataset.train_split)
    if has_val:
        splits.append((dataset.val_split, dataset.validation(), False))
    else:
        log.warning(
            "The split %s is not there, and training needs it. dataset.val_split=held_out takes "
            "one from the training split.",
            dataset.val_split,
        )
    return splits


def _long_tail(
    train: Annotations, images: np.ndarray, samplers: Sequence[Sampler], out: Path
) -> None:
    names, sizes = train.classes.names, train.class_images.lengths
    shown = exposure(train, images, samplers)
    plots.save(plots.long_tail(names, sizes, shown), out / "long-tail.png")
    by_class = zip(train.classes.ids, names, sizes, *shown.values(), strict=True)
    write_csv(out / "classes.csv", ["id", "name", "images", *shown], by_class)
    ends = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)][[0, -1]]
    table = [[name, *(f"{100 * shares[i]:.3g}%" for i in ends)] for name, shares in shown.items()]
    header = ["Sampler", *(f"{names[i]} ({sizes[i]:,} images)" for i in ends)]
    print_table(header, table, "Share of drawn images with the most frequent and the rarest class")


def exposure(
    split: Annotations, images: np.ndarray, samplers: Sequence[Sampler]
) -> dict[str, np.ndarray]:
    """For each sampler and class, the expected share of drawn images that have a box of it."""
    by_class, shares = ByClass.in_split(split), {}
    for sampler in samplers:
        draws = np.zeros(len(split))
        draws[images] = sampler.expected_draws(images, by_class)
        totals = [draws[by_class.of(label)].sum() for label in range(len(split.classes))]
        shares[sampler.name] = np.array(totals) / draws.sum()
    return shares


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
