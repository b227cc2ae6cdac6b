"""A small synthetic dataset, drawn to show what a long tail does to a detector.

It is written as JPEGs and Open Images v6 files, and read back by the same code as the real thing.
"""

import csv
import logging
from pathlib import Path

import cv2
import numpy as np

from oidet.boxes import ioa
from oidet.classes import Classes
from oidet.data.class_files import write_classes, write_hierarchy
from oidet.data.layouts.open_images import OpenImages, google_files
from oidet.files import build_once

log = logging.getLogger(__name__)

SEED = 2019
SIZES = ((128, 96), (96, 128))
# For each split: boxes of the most frequent class, and of the rarest.
EXTREMES = {"train": (4000, 20), "validation": (500, 10)}
COLOURS = {
    "red": (205, 55, 50),
    "green": (60, 165, 75),
    "blue": (55, 95, 210),
    "yellow": (225, 195, 50),
}
_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CIRCLE = np.stack([np.cos(_TURN), np.sin(_TURN)], axis=1)
_ARM = np.array([(0.33, -0.33), (1, -0.33), (1, 0.33)])
# Outlines in the square from -1 to 1. All are symmetric, so a flip never changes a class.
SHAPES = {
    "disc": [_CIRCLE],
    "ring": [_CIRCLE, _CIRCLE * 0.55],
    "square": [np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])],
    "triangle": [np.array([(0, -1), (1, 1), (-1, 1)])],
    "diamond": [np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])],
    "cross": [np.concatenate([_ARM, _ARM[:, ::-1] * (-1, 1), -_ARM, _ARM[:, ::-1] * (1, -1)])],
}
LEAVES = [(colour, shape) for shape in SHAPES for colour in COLOURS]
BY_FREQUENCY = np.random.default_rng(SEED).permutation(len(LEAVES))
VARIED = BY_FREQUENCY[:6]
"""As in photos, the frequent classes vary most: half of their objects are faint sketches. Without
this, a few examples would teach a class everything, and balancing would cost the head nothing."""


class Toy(OpenImages):
    name = "toy"

    def files(self, root: Path, split: str) -> list[Path]:
        build_once(root, draw)
        return super().files(root, split)

    def splits(self, root: Path) -> list[str]:
        return []  # once drawn, it is Open Images

    def advice(self, root: Path, missing: list[Path]) -> list[str]:
        return super().advice(root, missing)[:-1]  # there is nothing to download


def is_toy(root: Path) -> bool:
    """Whether `root` holds a copy of the toy set, which is laid out as Open Images is."""
    listed = google_files("toy", root, "train").classes
    return listed.is_file() and b"/toy/" in listed.read_bytes()


def classes() -> Classes:
    """24 coloured shapes below Round and Angular. Two are also below Warning sign."""
    names = [f"{colour.title()} {shape}" for colour, shape in LEAVES]
    names += ["Round", "Angular", "Warning sign"]
    edges = [
        (i, names.index("Round" if shape in ("disc", "ring") else "Angular"))
        for i, (_, shape) in enumerate(LEAVES)
    ]
    edges += [(names.index(n), names.index("Warning sign")) for n in ("Red triangle", "Red cross")]
    ids = tuple("/toy/" + name.lower().replace(" ", "_") for name in names)
    return Classes(ids, tuple(names), tuple(edges))


def draw(root: Path, extremes: dict[str, tuple[int, int]] = EXTREMES) -> None:
    log.info("Drawing the toy dataset.")
    rng = np.random.default_rng(SEED)
    known = classes()
    for split, (most, fewest) in extremes.items():
        files = google_files("toy", root, split)
        folder = root / Toy().photo_folder(split)
        folder.mkdir(parents=True)
        files.boxes.parent.mkdir(exist_ok=True)
        counts = np.geomspace(most, fewest, len(LEAVES)).round().astype(int)
        with files.boxes.open("w", newline="") as one, files.labels.open("w", newline="") as two:
            boxes, labels = csv.writer(one), csv.writer(two)
            boxes.writerow(["ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax", "IsGroupOf"])
            labels.writerow(["ImageID", "Source", "LabelName", "Confidence"])
            for boxed in _scenes(np.repeat(BY_FREQUENCY, counts), rng):
                image_id = rng.bytes(8).hex()
                absent, unverified = _other_classes(known, boxed, rng)
                pixels, places, groups = _picture([*boxed, *unverified], rng)
                cv2.imwrite(str(folder / f"{image_id}.jpg"), pixels[..., ::-1])
                for label, (x1, y1, x2, y2), group in zip(boxed, places, groups, strict=False):
                    boxes.writerow([image_id, known.ids[label], x1, x2, y1, y2, int(group)])
                for label in sorted({*boxed, *absent}):
                    labels.writerow(
                        [image_id, "verification", known.ids[label], int(label in boxed)]
                    )
    write_classes(files.classes, known)
    write_hierarchy(files.hierarchy, known)


def _scenes(objects: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
    """One to three of the `objects` for each picture, and now and then none. They come sorted by
    class and only a fifth are shuffled, so that most pictures show one class, as photos do."""
    strays = np.flatnonzero(rng.random(len(objects)) < 0.2)
    objects[strays] = rng.permutation(objects[strays])
    ends = rng.choice(4, len(objects), p=[0.02, 0.33, 0.35, 0.3]).cumsum()
    scenes = np.split(objects, ends[ends < len(objects)])
    return [scenes[i].tolist() for i in rng.permutation(len(scenes))]


def _other_classes(
    known: Classes, boxed: list[int], rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Classes that are verified as absent, and at times one that is drawn without a box."""
    present = set(known.ancestors.expand(np.array(boxed, int))[1].tolist())
    strangers = [i for i in range(len(LEAVES)) if present.isdisjoint(known.ancestors.of(i))]
    unverified = [int(rng.choice(strangers))] if strangers and rng.random() < 0.05 else []
    present.update(known.ancestors.expand(np.array(unverified, int))[1].tolist())
    absent = rng.choice(sorted(set(range(len(known))) - present), 8, replace=False)
    return absent.tolist(), unverified


def _picture(
    objects: list[int], rng: np.random.Generator
) -> tuple[np.ndarray, list[list[float]], list[bool]]:
    """The pixels, each object's corners as fractions, and whether it was drawn as a group."""
    size = np.array(SIZES[rng.random() < 0.35])
    tint = rng.uniform(70, 190) + rng.normal(0, 14, (4, 4, 1)) + rng.normal(0, 7, (4, 4, 3))
    pixels = cv2.resize(tint, size.tolist(), interpolation=cv2.INTER_CUBIC).clip(0, 255)
    pixels = pixels.astype(np.uint8)
    places: list[np.ndarray] = []
    groups = [bool(rng.random() < 0.03) for _ in objects]
    for label, group in zip(objects, groups, strict=True):
        side = rng.uniform(44, 52) if group else rng.uniform(14, 40)
        sides = side * np.exp(rng.uniform(-0.2, 0.2, 2))
        corners = rng.uniform(0, size - sides, (30, 2))
        tries = np.hstack([corners, corners + sides])
        covered = ioa(tries, places).sum(axis=1) + ioa(places, tries).sum(axis=0)
        box = tries[covered.argmin()]
        places.append(box)
        cells = [(0.0, 0.0), (0.6, 0.0), (0.0, 0.6), (0.6, 0.6)] if group else [(0.0, 0.0)]
        for cell in cells:
            _paint(pixels, label, box[:2] + sides * cell, sides * (0.4 if group else 1), rng)
    for _ in range(rng.integers(3, 9)):  # twigs, which hide parts of the objects
        start, end = rng.uniform(0, size, (2, 2)).astype(int).tolist()
        colour = rng.uniform(30, 225, 3).tolist()
        cv2.line(pixels, start, end, colour, int(rng.integers(1, 3)), cv2.LINE_AA)
    noisy = (pixels + rng.normal(0, 10, pixels.shape)).clip(0, 255).astype(np.uint8)
    return noisy, [(box / np.tile(size, 2)).round(6).tolist() for box in places], groups


def _paint(
    pixels: np.ndarray, label: int, corner: np.ndarray, sides: np.ndarray, rng: np.random.Generator
) -> None:
    colour, shape = LEAVES[label]
    shade = (np.array(COLOURS[colour]) * rng.uniform(0.6, 1.2) + rng.normal(0, 22, 3)).clip(0, 255)
    tilt = cv2.getRotationMatrix2D((0, 0), rng.uniform(-18, 18), 1)[:, :2]
    tilted = [outline @ tilt for outline in SHAPES[shape]]
    low, extent = tilted[0].min(axis=0), np.ptp(tilted[0], axis=0)
    outlines = [(corner + (outline - low) / extent * sides - 0.5) * 16 for outline in tilted]
    points = [outline.round().astype(np.int32) for outline in outlines]
    if label in VARIED and rng.random() < 0.5:
        cv2.polylines(pixels, points, True, shade.tolist(), 1, cv2.LINE_AA, shift=4)
    else:
        cv2.fillPoly(pixels, points, shade.tolist(), cv2.LINE_AA, shift=4)
