"""`oidet score` on other frameworks' files, on datasets, and on rows that would mislead."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import OIDET, finish, start
from PIL import Image

import oidet
from oidet.predictions.score import repeated_rows
from oidet.tables import delimited

SIZES = {"a": (200, 100), "b": (100, 400), "c": (80, 80)}
BOXES = [("a", "owl", 20, 10, 80, 50), ("b", "owl", 10, 40, 60, 200), ("c", "ant", 8, 8, 40, 40)]
FOUND = [("c", "owl", 8, 8, 40, 40, 0.95), (*BOXES[0], 0.9), (*BOXES[2], 0.8)]
RIGHT = {"owl": 0.25, "ant": 1}
"""The owl on c is false, so that of a is found at precision 1/2, and that of b never."""
IDS, NUMBERS = {"a": 30, "b": 20, "c": 10}, {"ant": 5, "owl": 2}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return name


def frame(rows, *, pixels=True, sizes=True, name="{}.jpg"):
    columns = ["filename", "class", "xmin", "ymin", "xmax", "ymax", "score"][: len(rows[0])]
    table = pd.DataFrame(rows, columns=columns)
    table[["width", "height"]] = [SIZES[image] for image in table.filename]
    for side, size in zip(columns[2:6], ["width", "height"] * 2, strict=True):
        table[side] = table[side] / (1 if pixels else table[size])
    table["filename"] = table.filename.map(name.format)
    return table if sizes else table.drop(columns=["width", "height"])


def table(file, rows, **options):
    return write(file, frame(rows, **options).to_csv(index=False))


def entries(rows, ids=IDS):
    return [
        {"image_id": ids[i], "category_id": NUMBERS[c], "bbox": [x, y, x2 - x, y2 - y]}
        | dict(zip(["score"], score, strict=False))
        for i, c, x, y, x2, y2, *score in rows
    ]


def coco(rows=BOXES):
    images = [
        {"id": IDS[i], "file_name": f"{i}.jpg", "width": w, "height": h}
        for i, (w, h) in SIZES.items()
    ]
    categories = [{"id": number, "name": name} for name, number in NUMBERS.items()]
    return {"images": images, "categories": categories, "annotations": entries(rows)}


def photos(folder):
    Path(folder).mkdir(parents=True)
    for image, size in SIZES.items():
        Image.new("RGB", size).save(f"{folder}/{image}.jpg")


def yolo():
    for split in ("train", "val"):
        photos(f"yolo/images/{split}")
        for row in frame(BOXES, pixels=False, name="{}").to_numpy():
            box = " ".join(map(str, oidet.to_centres(row[2:6])[0]))
            write(f"yolo/labels/{split}/{row[0]}.txt", f"{int(row[1] == 'owl')} {box}\n")
    return write("yolo/data.yaml", "train: images/train\nval: images/val\nnames: [ant, owl]\n")


def voc():
    photos("voc/JPEGImages")
    for image, name, x, y, x2, y2 in BOXES:
        size = "<width>{}</width><height>{}</height>".format(*SIZES[image])
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        body = f"<size>{size}</size><object><name>{name}</name><bndbox>{box}</bndbox></object>"
        write(f"voc/Annotations/{image}.xml", f"<annotation>{body}</annotation>")
    for split in ("train", "val"):
        write(f"voc/ImageSets/Main/{split}.txt", "a\nb\nc\n")
    return "voc"


TRUTHS = {
    "pixel table": lambda: table("boxes.csv", BOXES),
    "fractions with sizes": lambda: table("boxes.csv", BOXES, pixels=False, name="{}"),
    "coco": lambda: write("truth.json", coco()),
    "yolo": yolo,
    "voc": voc,
}
PREDICTIONS = {
    "fractions": lambda: table("p.csv", FOUND, pixels=False, sizes=False, name="{}"),
    "pixels": lambda: table("p.csv", FOUND),
    "pixels without sizes": lambda: table("p.csv", FOUND, sizes=False),
    "windows paths": lambda: table("p.csv", FOUND, name="C:\\data\\{}.JPG"),
    "a coco dataset": lambda: write("p.json", coco(FOUND)),
}


def aps(result):
    return {entry.id: entry.ap for entry in result.classes}


@pytest.fixture
def score(oidet_command):
    def run(boxes, predictions, *more):
        printed = oidet_command(
            "score", "--boxes", boxes, "--predictions", predictions, "--json=out.json", *more
        )
        result = json.loads(Path("out.json").read_text())
        return {entry["id"]: entry["ap"] for entry in result["classes"]}, printed

    return run


@pytest.mark.parametrize("truth", TRUTHS)
def test_every_truth_takes_every_kind_of_predictions(truth, score):
    boxes = TRUTHS[truth]()
    for make in PREDICTIONS.values():
        found, printed = score(boxes, make(), "--protocol=voc")
        assert found == RIGHT and "Warning" not in printed
    by_size = oidet.score(boxes, PREDICTIONS["fractions"](), protocol="coco").coco
    assert (by_size["AP_small"], by_size["AP_large"]) == (1, None)


def test_coco_results_go_by_the_datasets_ids():
    truth = coco()
    for image, name in zip(truth["images"], ("10.jpg", "30.jpg", "20.jpg"), strict=True):
        image["file_name"] = name
    assert aps(oidet.score(write("truth.json", truth), write("p.txt", entries(FOUND)))) == RIGHT
    numbered = frame(FOUND).assign(filename=[10, 30, 10]).rename(columns={"filename": "image_id"})
    assert aps(oidet.score(write("truth.json", coco()), numbered)) == RIGHT


def test_class_numbers_are_not_guessed(score, refusal):
    data, found = yolo(), entries(FOUND, dict(zip("abc", "abc", strict=True)))
    for first in (0, 1):
        numbered = [e | {"category_id": first + (e["category_id"] == 2)} for e in found]
        result, printed = score(data, write("p.json", numbered))
        assert result == RIGHT and f"category_id {first} is taken for 'ant'" in printed
    write("p.json", [e | {"category_id": 1} for e in found])
    assert 'Add "category"' in refusal("score", "--boxes", data, "--predictions=p.json")


def test_a_table_may_number_its_classes_as_the_dataset_does():
    truth, found = write("t.json", coco()), frame(FOUND)
    found["category_id"] = found.pop("class").map(NUMBERS)
    assert aps(oidet.score(truth, found)) == RIGHT
    with pytest.raises(oidet.InputError, match="unknown class"):
        oidet.score(truth, found.assign(category_id=found.category_id + 3))


def test_results_that_count_from_zero_are_noticed(score):
    truth = coco()
    for entry in (*truth["categories"], *truth["annotations"]):
        key = "category_id" if "bbox" in entry else "id"
        entry[key] = 1 + (entry[key] == NUMBERS["ant"])
    found = [e | {"category_id": int(e["category_id"] == NUMBERS["ant"])} for e in entries(FOUND)]
    assert "count its classes from 0" in str(score(write("t.json", truth), write("r.json", found)))


def test_pixels_on_both_sides_need_no_sizes():
    boxes = frame(BOXES, sizes=False)
    assert aps(oidet.score(boxes, frame(FOUND), protocol="voc")) == RIGHT
    with pytest.raises(oidet.InputError, match="row 0: XMax is 80, which looks like pixels"):
        oidet.score(boxes, frame(FOUND, pixels=False))
    with pytest.raises(oidet.InputError, match="width and height as columns"):
        oidet.read_truth(boxes)


def test_photos_give_the_sizes_that_tables_lack(score, refusal):
    files = table("boxes.csv", BOXES, pixels=False, sizes=False), table("p.csv", FOUND, sizes=False)
    message = refusal("score", "--boxes", files[0], "--predictions", files[1])
    assert "p.csv, row 2" in message and "the size of c.jpg is not known" in message
    photos("photos")
    assert score(*files, "--protocol=voc", "--photos=photos")[0] == RIGHT


def test_a_boxs_own_width_is_not_taken_for_the_photos():
    found = frame(FOUND)
    found = found.assign(width=found.xmax - found.xmin, height=found.ymax - found.ymin)
    assert aps(oidet.score(frame(BOXES), found, protocol="voc")) == RIGHT
    with pytest.raises(oidet.InputError, match=r"c.jpg has the width 80 here and 90 in another"):
        oidet.score(frame(BOXES), frame(FOUND).assign(width=[80, 200, 90]))


@pytest.mark.parametrize("column", ["xmax", "width"])
def test_a_thousands_comma_is_not_taken_for_a_decimal_one(column):
    boxes = frame(BOXES).assign(**{column: ["1,200", "100", "80"]}).to_csv(index=False)
    with pytest.raises(oidet.InputError, match=r"row 2: .*1,200"):
        oidet.read_truth(write("boxes.csv", boxes))


def test_an_image_name_that_fits_two_photos_is_refused():
    boxes = frame(BOXES).assign(filename=["one/a.jpg", "two/a.jpg", "c.jpg"])
    with pytest.raises(oidet.InputError, match=r"a.jpg could be one/a.jpg or two/a.jpg"):
        oidet.score(boxes, frame(FOUND))
    with pytest.raises(oidet.InputError, match=r"x/c and y/c would both be the image c.jpg"):
        oidet.score(boxes, frame(FOUND).assign(filename=["x/c", "one/a", "y/c"]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"score": None}, "result 2: `score` is missing"),
        ({"bbox": [1, 2, 3]}, "result 2: `bbox` must be 4 finite numbers"),
        ({"bbox": []}, "result 2: `bbox` must be 4 finite numbers"),
        ({"score": float("nan")}, "result 2: `bbox` must be 4 finite numbers, and `score` one"),
        ({"bbox": [9, 9, -3, 4]}, "result 2: `bbox` has a negative width"),
    ],
)
def test_a_bad_coco_result_is_named(change, cause, refusal):
    found = entries(FOUND)
    found[1] |= change
    files = ["--boxes", write("truth.json", coco()), "--predictions", write("p.json", found)]
    assert f"p.json, {cause}" in refusal("score", *files)


def test_fully_labelled_data_points_to_its_protocols(score):
    files = write("truth.json", coco()), PREDICTIONS["pixels"]()
    found, printed = score(*files)
    assert found == RIGHT and "--protocol coco" in printed and "Warning" not in printed
    found, printed = score(*files, "--protocol=official")
    assert found["owl"] == 0.5 and "too high. Use --protocol voc" in printed
    assert (
        "If every object has a box, use --protocol voc" in score(table("b.csv", BOXES), files[1])[1]
    )


def test_duplicated_rows_are_counted(score):
    once = table("boxes.csv", BOXES), table("p.csv", FOUND)
    found, printed = score(table("twice.csv", BOXES * 2), once[1], "--protocol=voc")
    assert found["ant"] == 0.5 and "3 of the 6 true boxes are duplicates" in printed
    printed = score(once[0], table("twice.csv", [*FOUND, FOUND[1], (*BOXES[0], 0.3)]))[1]
    assert "1 of the 5 predictions are duplicates of an earlier row, such as owl on a" in printed


@pytest.mark.parametrize("in_order", [True, False])
def test_repeats_are_found_across_blocks(in_order, monkeypatch):
    monkeypatch.setattr("oidet.predictions.score._BLOCK", 16)
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, [9, 2, 2, 2, 3], (200, 5)))
    rows = rows.sort_values(0) if in_order else rows
    found = repeated_rows(*rows.to_numpy().T)
    assert found.tolist() == np.flatnonzero(rows.duplicated()).tolist() != []


def test_ancestors_that_would_be_doubled_are_noticed(score):
    options = ["--hierarchy", write("tree.json", {"animal": ["ant", "owl"]}), "--protocol=tsd"]
    boxes, copies = table("boxes.csv", BOXES), [(row[0], "animal", *row[2:]) for row in FOUND]
    assert "--no-expand-predictions" in score(boxes, table("p.csv", FOUND + copies), *options)[1]
    assert "Warning" not in score(boxes, table("p.csv", FOUND), *options)[1]


@pytest.mark.parametrize("blank", ["", " ", "NA", "NaN", "null"])
def test_a_blank_flag_is_zero(blank):
    boxes = frame(BOXES).assign(IsGroupOf=[blank, 0, blank], difficult=[0, 1, blank])
    files = write("boxes.csv", boxes.to_csv(index=False)), table("p.csv", FOUND)
    for source in (files[0], pd.read_csv(files[0])):
        assert aps(oidet.score(source, files[1], protocol="voc")) == {"owl": 0.5, "ant": 1}


def test_classes_that_differ_by_case(score):
    def renamed(rows, owl, ant):
        return [(row[0], {"owl": owl, "ant": ant}[row[1]], *row[2:]) for row in rows]

    files = table("boxes.csv", renamed(BOXES, "K", "k")), table("p.csv", renamed(FOUND, "K", "k"))
    found, printed = score(*files, "--protocol=voc")
    assert list(found) == ["K"] and "'K' and 'k'. --exact-names keeps them apart" in printed
    found, printed = score(*files, "--protocol=voc", "--exact-names")
    assert found == {"K": 0.25, "k": 1} and "Warning" not in printed


def test_labels_of_classes_without_boxes_are_ignored_and_counted(score, refusal):
    files = table("boxes.csv", BOXES, name="{}"), table("p.csv", FOUND)
    options = ["--classes", write("classes.csv", "owl\nant\n"), "--labels=labels.csv"]
    write("labels.csv", "ImageID,LabelName,Confidence\nc,owl,0\nc,sky,1\nd,sea,1\n")
    found, printed = score(*files, *options)
    assert found == RIGHT and "ignored 2 image-level labels" in printed and "3 images" in printed
    write("labels.csv", "ImageID,LabelName,Confidence\nc,sky,1\n")
    assert "unknown class" in refusal("score", "--boxes", files[0], "--predictions=p.csv", *options)


def test_a_kaggle_file_in_many_blocks_names_the_right_row(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 40)
    rows = "b,\n" * 30 + "c,owl .95 .1 .1 .5 .5 ant .8 .1 .1 .5 .5\na, owl .9 .1 .1 .4 .5 \n"
    text, boxes = "ImageID,PredictionString\n" + rows, frame(BOXES)
    assert aps(oidet.score(boxes, write("p.csv", text), protocol="voc")) == RIGHT
    for fault in ("high", "nan", ".9 .9"):
        with pytest.raises(oidet.InputError, match="row 33"):
            oidet.score(boxes, write("p.csv", text.replace("owl .9 ", f"owl {fault} ")))


def test_letters_that_the_terminal_lacks_are_escaped():
    boxes = table("boxes.csv", [("a", "Жук", 20, 10, 80, 50, 1)])
    command = [*OIDET, "score", "--boxes", boxes, "--predictions", boxes, "--protocol=voc"]
    printed = finish(start(command, PYTHONIOENCODING="ascii"))
    assert "\\u0416" in printed and "mAP 100.00" in printed


def test_scoring_a_dataset_does_not_import_torch():
    program = f"""
import sys, oidet
oidet.score({yolo()!r}, {PREDICTIONS["a coco dataset"]()!r}, protocol="coco")
print("torch:", "torch" in sys.modules)"""
    assert "torch: False" in finish(start([sys.executable, "-c", program]))
