"""One tiny dataset, written as each annotation tool would."""

import json
from pathlib import Path

import pandas as pd
from PIL import Image

WIDTH, HEIGHT = 80, 40
NAMES = ["hen", "no", "fox"]  # `no` is false to most YAML readers


def objects(stem):
    """Class numbers and pixel corners, which depend on the photo's number alone."""
    n = int("".join(filter(str.isdigit, stem)))
    return [(n % 3, (8 + n % 7, 4, 40, 20))] + [(0, (48, 10, 72, 30))] * (n % 2)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(path)


def photo(path, size=(WIDTH, HEIGHT), turn=None):
    exif = Image.Exif()
    exif.update({0x0112: turn} if turn else {})
    Image.new("RGB", size, (90, 120, 30)).save(write(path, b""), exif=exif)


def yolo_text(stem):
    return "".join(
        f"{c} {(a + x) / 2 / WIDTH} {(b + y) / 2 / HEIGHT} {(x - a) / WIDTH} {(y - b) / HEIGHT}\n"
        for c, (a, b, x, y) in objects(stem)
    )


def yolo(images, labels, stems):
    for stem in stems:
        photo(f"{images}/{stem}.jpg")
        write(f"{labels}/{stem}.txt", yolo_text(stem))


def voc_text(stem, size=(WIDTH, HEIGHT)):
    entries = "".join(
        f"<object><name>{NAMES[c]}</name><bndbox><xmin>{a + 1}</xmin><ymin>{b + 1}</ymin>"
        f"<xmax>{x}</xmax><ymax>{y}</ymax></bndbox></object>"
        for c, (a, b, x, y) in objects(stem)
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{stem}.jpg</filename>{stated}{entries}</annotation>"


def voc(images, annotations, stems):
    for stem in stems:
        photo(f"{images}/{stem}.jpg")
        write(f"{annotations}/{stem}.xml", voc_text(stem))


def coco_data(stems, prefix=""):
    return {
        "images": [
            {"id": 50 - i, "file_name": f"{prefix}{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for i, stem in enumerate(stems)
        ],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": 50 - i, "category_id": c + 1, "bbox": [a, b, x - a, y - b], "area": i}
            for i, stem in enumerate(stems)
            for c, (a, b, x, y) in objects(stem)
        ],
    }


def coco(images, file, stems, prefix="", change=lambda data: None):
    for stem in stems:
        photo(f"{images}/{stem}.jpg")
    change(data := coco_data(stems, prefix))
    return write(file, json.dumps(data))


def boxes_of(split):
    """For each photo's stem, its class names and pixel corners."""
    pixels = (split.box_corners * ([WIDTH, HEIGHT] * 2)).astype(float).round(3)
    return {
        split.image_id(i).rpartition("/")[2]: [
            (split.classes.names[c], tuple(corners))
            for c, corners in zip(
                split.box_class[split.box_rows(i)], pixels[split.box_rows(i)].tolist(), strict=True
            )
        ]
        for i in range(len(split))
    }


def expected(stems):
    return {stem: [(NAMES[c], corners) for c, corners in objects(stem)] for stem in stems}


def problems(kind=None, out="out"):
    table = pd.read_csv(f"{out}/problems.csv").drop_duplicates()
    return list(table.detail[table.problem == kind] if kind else table.detail)
