"""Write a random truth.json and predictions.json with the proportions of LVIS v1 validation."""

import json
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from workload import scattered

CLASSES, FREQUENT, COMMON = 1203, 405, 461
BOXED, ABSENT, DETECTIONS = 4, 8, 300
"""For each image: the classes drawn to be boxed, those drawn to be absent, and the detections."""
SIZE = np.array([640, 480])
POPULARITY = (np.arange(CLASSES) + 10.0) ** -1.3
POPULARITY /= POPULARITY.sum()


def in_pixels(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]) * np.tile(SIZE, 2)


def one_image(rng: np.random.Generator, number: int) -> tuple[dict, list[dict], list[dict]]:
    """The image's entry, its true boxes and its detections. As in real files, each true box has
    an outline, and each number of a detection is a float32 written with all its digits."""
    checked = rng.choice(CLASSES, BOXED + ABSENT, replace=False, p=POPULARITY) + 1
    label = checked[rng.integers(0, BOXED, rng.geometric(1 / 12.4))]
    boxes = scattered(rng, len(label))
    image = {
        "id": number,
        "coco_url": f"http://images.cocodataset.org/val2017/{number:012}.jpg",
        "width": int(SIZE[0]),
        "height": int(SIZE[1]),
        "neg_category_ids": checked[BOXED:].tolist(),
        "not_exhaustive_category_ids": [int(label[0])] if rng.random() < 0.3 else [],
    }
    true = [
        {
            "image_id": number,
            "category_id": category,
            "segmentation": [(box[:2] + rng.random((45, 2)) * box[2:]).round(2).ravel().tolist()],
            "area": round(0.6 * box[2] * box[3], 2),
            "bbox": box.round(2).tolist(),
        }
        for category, box in zip(label.tolist(), in_pixels(boxes), strict=True)
    ]

    luck, target = rng.random(DETECTIONS), rng.integers(len(label), size=DETECTIONS)
    aim = boxes[target]
    blur = rng.normal(0, 0.12, aim.shape) * np.tile(aim[:, 2:] - aim[:, :2], 2)
    near = np.sort((aim + blur).clip(0, 1).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    guesses = [label[target], rng.choice(checked, DETECTIONS)]
    other = rng.choice(CLASSES, DETECTIONS, p=POPULARITY) + 1
    columns = (
        np.select([luck < 0.1, luck < 0.2], guesses, other),
        in_pixels(np.where(luck[:, None] < 0.1, near, scattered(rng, DETECTIONS))).astype("f4"),
        (rng.random(DETECTIONS) ** np.where(luck < 0.1, 1, 4)).astype("f4"),
    )
    found = [
        {"image_id": number, "category_id": category, "bbox": box, "score": score}
        for category, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]
    return image, true, found


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rng, images, boxes = np.random.default_rng(0), [], []
    with (args.out / "predictions.json").open("w", encoding="utf-8") as file:
        for number in (rng.choice(580_000, args.images, replace=False) + 1).tolist():
            image, true, found = one_image(rng, number)
            file.write((", " if images else "[") + json.dumps(found)[1:-1])
            images.append(image)
            boxes += [box | {"id": place} for place, box in enumerate(true, len(boxes) + 1)]
        file.write("]")
    bands = ("f" * FREQUENT + "c" * COMMON).ljust(CLASSES, "r")
    classes = [{"id": n, "name": f"class_{n}", "frequency": b} for n, b in enumerate(bands, 1)]
    truth = {"annotations": boxes, "images": images, "categories": classes}
    (args.out / "truth.json").write_text(json.dumps(truth), encoding="utf-8")


if __name__ == "__main__":
    main()
