"""Photos and boxes for the benchmarks that train."""

import json
from pathlib import Path

import cv2
import numpy as np
from workload import scattered, taxonomy

from oidet.annotations import PRESENT, Annotations, Boxes, Labels, as_bytes
from oidet.data.photo_source import PhotoSource


def draw_photos(folder: Path) -> None:
    """1024 × 768 and about 300 kB, like Open Images'."""
    rng = np.random.default_rng(0)
    for number in range(16):
        smooth = cv2.resize(
            rng.uniform(0, 255, (24, 32, 3)), (1024, 768), interpolation=cv2.INTER_CUBIC
        )
        pixels = (smooth + rng.normal(0, 8, (768, 1024, 1))).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(folder / f"{number}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])


def annotate(photos: PhotoSource) -> Annotations:
    """8 boxes of 3 classes on each photo, and 12 verified classes."""
    rng, files, classes = np.random.default_rng(0), photos.files(), taxonomy()
    verified = rng.integers(0, len(classes), (len(files), 12))
    image, owner = np.arange(len(files)).repeat(8), np.arange(len(files)).repeat(12)
    boxes = Boxes(
        image,
        verified[image, rng.integers(0, 3, len(image))],
        scattered(rng, len(image)),
        0 * image,
    )
    labels = Labels(owner, verified.ravel(), np.tile(np.arange(12) < 3, len(files)) * PRESENT)
    return Annotations.from_rows(classes, as_bytes(files), boxes, labels, as_bytes(files))


def write_coco(photos: Path, folder: Path, counts: dict[str, int]) -> None:
    """A COCO dataset with `annotate`'s boxes, and so many photos in each split."""
    source = PhotoSource(photos)
    split = annotate(source)
    known = split.boxes()
    classes = [{"id": i, "name": f"class {i}"} for i in range(len(split.classes))]
    (folder / "annotations").mkdir()
    for name, count in counts.items():
        (folder / name).mkdir()
        images, boxes = [], []
        for image in range(count):
            own, file = image % len(split), f"{name}{image}.jpg"
            (folder / name / file).symlink_to((photos / split.file(own)).resolve())
            height, width = source.load(split.file(own)).shape[:2]
            images.append({"id": image, "file_name": file, "width": width, "height": height})
            rows = known.image == own
            for label, box in zip(known.label[rows], known.corners[rows], strict=True):
                x, y, right, bottom = (box * [width, height, width, height]).tolist()
                entry = {"id": len(boxes), "image_id": image, "category_id": int(label)}
                boxes.append(entry | {"bbox": [x, y, right - x, bottom - y]})
        content = {"images": images, "annotations": boxes, "categories": classes}
        (folder / "annotations" / f"instances_{name}.json").write_text(json.dumps(content))
