"""Write random annotations and predictions with the proportions of Open Images v6."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from oidet.classes import Classes
from oidet.data.class_files import write_classes, write_hierarchy

CLASSES, VERIFIED, BLOCK = 601, 12, 50_000


def taxonomy() -> Classes:
    """A forest of 150 trees, in which each further class hangs below one of the first 200."""
    parents = np.random.default_rng(0).integers(0, np.arange(150, CLASSES).clip(max=200))
    return Classes(
        tuple(f"/m/{i:05x}" for i in range(CLASSES)),
        tuple(f"Class {i}" for i in range(CLASSES)),
        tuple(enumerate(parents.tolist(), 150)),
    )


def scattered(rng: np.random.Generator, count: int) -> np.ndarray:
    sides = 0.03 ** rng.random((count, 2))
    corner = rng.random((count, 2)) * (1 - sides)
    return np.hstack([corner, corner + sides])


def block(rng: np.random.Generator, images: int, predictions: int) -> dict[str, pa.Table]:
    ids = pa.array(sorted(rng.bytes(8).hex() for _ in range(images)))
    names = pa.array(taxonomy().ids)
    popularity = np.random.default_rng(1).permutation((np.arange(CLASSES) + 4.0) ** -1.7)
    checked = rng.choice(CLASSES, (images, VERIFIED), p=popularity / popularity.sum())

    def table(image: np.ndarray, label: np.ndarray, **more: np.ndarray) -> pa.Table:
        if (boxes := more.pop("boxes", None)) is not None:
            more |= dict(zip(("XMin", "YMin", "XMax", "YMax"), boxes.round(6).T, strict=True))
        return pa.table({"ImageID": ids.take(image), "LabelName": names.take(label), **more})

    counts = rng.geometric(1 / 8.4, images)
    owner = np.repeat(np.arange(images), counts)
    label, boxes = checked[owner, rng.integers(0, 3, len(owner))], scattered(rng, len(owner))
    flags = ("IsOccluded", "IsTruncated", "IsGroupOf", "IsDepiction", "IsInside")
    marks = {flag: (rng.random(len(owner)) < 0.08).astype(np.int8) for flag in flags}
    pairs, first = np.unique(np.arange(images)[:, None] * CLASSES + checked, return_index=True)

    image = np.repeat(np.arange(images), predictions)
    target = (counts.cumsum() - counts)[image] + rng.integers(counts[image])
    luck, aim = rng.random(len(image)), boxes[target]
    blur = rng.normal(0, 0.12, aim.shape) * np.tile(aim[:, 2:] - aim[:, :2], 2)
    near = np.sort((aim + blur).clip(0, 1).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    guesses = [label[target], checked[image, rng.integers(0, VERIFIED, len(image))]]
    return {
        "boxes": table(owner, label, boxes=boxes, **marks),
        "labels": table(
            *np.divmod(pairs, CLASSES), Confidence=(first % VERIFIED < 3).astype(np.int8)
        ),
        "predictions": table(
            image,
            np.select([luck < 0.2, luck < 0.45], guesses, rng.integers(0, CLASSES, len(image))),
            Score=(rng.random(len(image)) ** np.where(luck < 0.2, 1, 4)).round(8),
            boxes=np.where(luck[:, None] < 0.2, near, scattered(rng, len(image))),
        ),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=41_620)
    parser.add_argument("--predictions", type=int, default=100, help="for each image")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_classes(args.out / "classes.csv", taxonomy())
    write_hierarchy(args.out / "hierarchy.json", taxonomy())
    rng = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    for start in range(0, args.images, BLOCK):
        for name, rows in block(rng, min(BLOCK, args.images - start), args.predictions).items():
            with (args.out / f"{name}.csv").open("ab" if start else "wb") as file:
                file.write(b"" if start else ",".join(rows.column_names).encode() + b"\n")
                pyarrow.csv.write_csv(rows, file, options)


if __name__ == "__main__":
    main()
