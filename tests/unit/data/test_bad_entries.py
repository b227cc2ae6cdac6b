"""Datasets with faults: what is read all the same, and what `oidet check` says of the rest."""

import json
from pathlib import Path

import numpy as np
import pytest
from exports import boxes_of, coco, expected, photo, problems, voc, voc_text, write, yolo

from oidet.annotations import ABSENT, Annotations
from oidet.classes import Classes
from oidet.data.checks import MISFIT, OUTSIDE, SCALED, TURNED, box_problems, photo_problems
from oidet.data.dataset import Dataset
from oidet.data.layouts.base import Layout
from oidet.data.layouts.open_images import google_files, read_tsd_boxes
from oidet.data.photo_source import WrongSize
from oidet.errors import InputError
from oidet.problem import LEFT_OUT, MEASURED, MERGED, RENAMED

STEMS = [f"p{i}" for i in range(6)]
CHECK = ("check", "dataset=auto", "dataset.root=d", "out=out")


def whole(name="all", **settings):
    return Dataset("auto", "d", name, name, **settings)


def details(split, kind=LEFT_OUT):
    return "\n".join(problem.detail for problem in split.problems if problem.kind == kind)


def test_check_compares_stated_sizes_with_the_photos(refusal):
    voc("d", "d", STEMS)
    photo("d/p0.jpg", turn=6)  # labelled as it is stored
    photo("d/p1.jpg", (40, 80), turn=6)  # labelled as it is shown, which is right
    photo("d/p2.jpg", (40, 40))
    photo("d/p3.jpg", (160, 80))
    photo("d/p4.jpg", turn=3)
    assert "2 photos" in refusal(*CHECK)
    turned, cropped = sorted(problems(MISFIT))
    assert "stated 80 x 40, decoded 40 x 80" in turned and "dataset.exif=false" in turned
    assert "p2.jpg" in cropped and "dataset.check_sizes=false" in cropped
    assert [[d[:2] for d in problems(kind)] for kind in (SCALED, TURNED)] == [["p3"], ["p4"]]
    split, stored = whole().training(), whole(exif=False).photos(training=True)
    assert stored.photo(split, 0).shape == (40, 80, 3)
    with pytest.raises(WrongSize, match=r"dataset\.exif=true"):
        stored.photo(split, 1)
    assert whole(check_sizes=False).photos(training=True).photo(split, 2).shape == (40, 40, 3)


def test_a_nearly_square_photo_is_seen_to_be_turned():
    photo("d/p1.jpg", (400, 399), turn=8), write("d/p1.xml", voc_text("p1", (400, 399)))
    with pytest.raises(InputError, match=r"do not fit 1 of 1.*dataset\.exif=false"):
        whole().photos(training=True).require_some(whole().training(), np.arange(1))


def test_missing_sizes_come_from_the_photos():
    def forget(data):
        data["images"][0] |= {"width": None, "height": None}
        del data["images"][1]["width"]

    coco("d", "d/all.json", STEMS, change=forget)
    split = whole("all.json").validation()
    assert boxes_of(split) == expected(STEMS) and details(split, MEASURED).count("80 x 40") == 2
    voc("e", "e", STEMS)
    write("e/p1.xml", voc_text("p1", (0, 0))), write("e/p2.xml", voc_text("p2", ("", "")))
    Path("e/p2.jpg").unlink()
    split = Dataset("voc", "e").training()
    assert boxes_of(split) == expected({*STEMS} - {"p2"}) and "p2.jpg has no" in details(split)


def test_bad_coco_entries_are_listed_at_once(oidet_command):
    def spoil(data):
        good = data["annotations"][0]
        faults = [{"bbox": [1, float("nan"), 2, 2]}, {"bbox": None}, {"image_id": 7}]
        data["annotations"] += [good | fault for fault in [*faults, {"category_id": 9}]] + [None]
        data["images"] += [{"id": 8}, data["images"][0] | {"id": 9}]
        good |= {"bbox": [], "segmentation": [[8, 4, 40, 10, 20, 20]], "image_id": 50.0}

    coco("d", "d/all.json", STEMS, change=spoil)
    assert "Entries left out (7)" in oidet_command(*CHECK, "dataset.val_split=all.json")
    assert len(problems(LEFT_OUT)) == 7
    assert boxes_of(whole("all.json").validation()) == expected(STEMS)


def test_bad_voc_and_yolo_entries_are_left_out(caplog):
    voc("d", "d", STEMS)
    write("d/p0.xml", voc_text("p0")[:-9])
    write("d/p1.xml", voc_text("p1").replace("<xmax>72<", "<xmax>wide<"))
    split = whole().validation()
    assert boxes_of(split) == expected(STEMS[2:]) | {"p1": expected(["p1"])["p1"][:1]}
    assert "p0.xml is not valid" in details(split) and "p1.xml, object 2" in details(split)
    yolo("e", "e", STEMS), write("e/classes.txt", "hen\nno\nfox")
    with Path("e/p1.txt").open("a") as file:
        file.write("3 .5 .5 .1 .1\n0 .5 .5\n0 nan .5 .1 .1\n0 40 20 8 8\n#REF! .5 .5 .1 .1\n")
    split = Dataset("yolo", "e", val_split="all").validation()
    assert boxes_of(split) == expected(STEMS)
    assert [f"p1.txt, line {n}" in details(split) for n in range(2, 8)] == [False] + [True] * 5


def test_bad_open_images_rows_are_left_out(copied):
    dataset, files = Dataset("oi_v6", str(copied)), google_files("oi_v6", copied, "validation")
    before = dataset.validation()
    with files.boxes.open("a") as boxes, files.labels.open("a") as labels:
        boxes.write("a,/toy/round,0,inf,0,1,0\nb,/toy/what,0,1,0,1,0\nc,/toy/round,0,1\n")
        labels.write("d,verification,/toy/round,maybe\n")
    split = dataset.validation()
    assert split.fingerprint == before.fingerprint
    assert [problem.image for problem in split.problems] == list("abcd")
    with files.boxes.open("a") as boxes:
        boxes.write("e,/toy/round,0,0.")
    with pytest.raises(InputError, match="row"):  # a truncated file has lost more than a row
        dataset.validation()
    path, found = write("tsd.txt", "a.jpg\n-1\n2\n9 0 0 1 1 0\n1 0 0 1 1 0\n"), []
    assert len(read_tsd_boxes(path, Classes.named(["hen"]), found)[1].label) == len(found) == 1


def test_photos_are_found_under_other_names_but_never_guessed(refusal):
    def rename(data):
        names = ["/mnt/old/p0.jpg", "P1.JPG", "p2.png", "caf%C3%A9 3.jpg", "a/p4.jpg", "b/p4.jpg"]
        for image, name in zip(data["images"], names, strict=True):
            image["file_name"] = name

    coco("d/images", "d/all.json", STEMS, change=rename)
    Path("d/images/p3.jpg").rename("d/images/cafe\u0301 3.jpg")
    assert "2 photos are missing" in refusal(*CHECK, "dataset.val_split=all.json")
    assert len(problems(RENAMED)) == 4
    assert f"a/p4.jpg: missing from {Path('d/images')}" in problems()


def test_voc_photos_and_lists_as_they_come():
    stems = ["hen 1", "barn, 2", "p3", "p4.v2", "p5"]
    voc("d/JPEGImages", "d/Annotations", stems)
    Path("d/JPEGImages/p3.jpg").rename("d/JPEGImages/p3.PNG")
    Path("d/JPEGImages/p5.jpg").rename("d/JPEGImages/IMG_5.jpg")
    write("d/Annotations/p5.xml", voc_text("p5").replace("p5.jpg", "C:\\old\\IMG_5.jpg"))
    lines = 'hen 1\r\n"barn, 2",\r\n\r\nJPEGImages/p3.PNG\r\np4.v2\r\np5\r\ngone'
    write("d/ImageSets/Main/all.txt", lines)
    split = whole().validation()
    assert boxes_of(split) == expected(stems) and "no gone.xml" in details(split)
    assert not photo_problems(split, np.arange(5), whole().photos(training=False))
    write("d/ImageSets/Main/all.txt", "p3  1\np5 -1\n")
    with pytest.raises(InputError, match="one class's list"):
        whole().validation()


def test_voc_corners_may_count_from_zero():
    voc("d", "d", ["p0", "p7"])
    write("d/p0.xml", voc_text("p0").replace("<xmin>9<", "<xmin>0<"))
    write("d/p7.xml", voc_text("p7").replace("<xmin>9<", "<xmin>-1<"))
    found = box_problems(whole().training(), whole().layout.slack_pixels)
    assert [problem[:2] for problem in found] == [(OUTSIDE, "p7")]


@pytest.mark.parametrize("used", [False, True])
def test_a_placeholder_category_does_not_rename_its_namesake(used):
    def add(data):
        data["categories"][0]["supercategory"] = "Hen"
        data["categories"].insert(0, {"id": 0, "name": "Hen", "supercategory": "none"})
        data["annotations"][0]["category_id"] = int(not used)

    coco("d", "d/all.json", STEMS, change=add)
    split = Dataset("coco", "d", "all.json").training()
    assert (split.classes.ids, split.classes.numbers) == (("hen", "no", "fox"), (1, 2, 3))
    assert boxes_of(split) == expected(STEMS) and bool(details(split, MERGED)) == used


def test_lvis_labels_are_read_and_the_difference_is_said(oidet_command):
    def federate(data):
        for image in data["images"]:
            image["coco_url"] = f"http://example.org/val2017/{image.pop('file_name')}"
        data["images"][0] |= {"neg_category_ids": [3], "not_exhaustive_category_ids": [1]}

    coco("d/val2017", "d/lvis.json", STEMS, change=federate)
    splits = ("dataset.train_split=lvis.json", "dataset.val_split=lvis.json")
    printed = oidet_command("check", "dataset=coco", "dataset.root=d", *splits)
    assert "AP is not LVIS's unless you set dataset=lvis" in printed
    split = Dataset("coco", "d", "lvis.json", "lvis.json").validation()
    assert [c.tolist() for c in split.labels()] == [[0], [2], [ABSENT]]


def test_spellings_merge_with_a_warning_or_stay_apart(oidet_command):
    voc("d", "d", STEMS)
    write("d/p3.xml", voc_text("p3").replace("hen", "Hen"))
    said = oidet_command(*CHECK, "photos=false")
    assert "'hen' and 'Hen' are one class" in said and "dataset.exact_names=true" in said
    assert whole().training().classes.ids == ("fox", "hen", "no")
    apart = whole(exact_names=True).training()
    assert apart.classes.ids == ("fox", "hen", "Hen", "no") and apart.box_counts[2] == 2
    assert apart.classes.indices_in(Classes.named(["hen", "FOX"])).tolist() == [0, 1, -1, -1]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tree.yaml", "animal:\n  bird: [Hen]\n  fox:\n"),
        ("tree.json", json.dumps({"animal": [{"bird": ["hen"]}, "fox"]})),
        (
            "google.json",
            '{"LabelName": "root", "Subcategory": [{"LabelName": "animal", "Subcategory": ['
            '{"LabelName": "bird", "Subcategory": [{"LabelName": "hen"}]},'
            '{"LabelName": "fox"}]}]}',
        ),
    ],
)
def test_any_dataset_takes_a_hierarchy(file, text):
    coco("d", "d/all.json", STEMS)
    split = whole("all.json", hierarchy=write(file, text)).validation()
    counts = dict(zip(split.classes.ids, split.box_counts.tolist(), strict=True))
    assert counts == {"hen": 5, "no": 2, "fox": 2, "animal": 7, "bird": 5}
    assert split.classes.numbers == (1, 2, 3, 4, 5)
    image, label, _ = split.labels()
    assert label[image == 0].tolist() == [1, 2]  # p0 shows a hen, which is a bird and an animal
    birds = whole("all.json", hierarchy=file, classes=["bird"]).training()
    assert birds.classes.ids == ("hen", "bird")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ship: [boat]", "none of the dataset's"),
        ("hen: {fox: [hen]}", "cycle"),
        ("&a [*a]", "YAML"),
    ],
)
def test_bad_hierarchies(text, cause):
    voc("d", "d", STEMS)
    with pytest.raises(InputError, match=cause):
        whole(hierarchy=write("tree.yaml", text)).training()


class Mine(Layout):
    def files(self, root, split):
        return [root / "boxes.json"]

    def read(self, root, split):
        photos = json.loads(self.files(root, split)[0].read_text())
        return Annotations.from_photos(photos, sizes=dict.fromkeys(photos, (80, 40)))

    def photo_folder(self, split):
        return "pictures"


def test_a_users_layout_gets_the_same_care():
    box = [0, 0, 0.5, 0.5]
    photos = {f"{s}.jpg": [["hen", box]] for s in STEMS} | {
        "x.jpg": [["Hen", box], ["hen", [9] * 4]]
    }
    write("d/boxes.json", json.dumps(photos))
    for stem in STEMS:
        photo(f"d/pictures/{stem}.jpg")
    photo("d/pictures/x.png", (40, 80))
    dataset = Dataset(Mine(), "d")
    split = dataset.training()
    assert split.classes.ids == ("hen",) and len(split.box_class) == 7
    assert {problem.kind for problem in split.problems} == {LEFT_OUT, RENAMED, MERGED}
    found = photo_problems(split, np.arange(7), dataset.photos(training=True))
    assert [problem[:2] for problem in found] == [(MISFIT, "x")]
    held = Dataset(Mine(), "d", val_split="held_out")
    assert (len(held.training()), len(held.validation())) == (6, 1)
