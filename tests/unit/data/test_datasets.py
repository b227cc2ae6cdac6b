"""The store, the dataset formats, photos, shards and `oidet check`."""

import io
import json
import os
import pickle
import runpy
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exports import boxes_of, coco_data, expected, write
from helpers import assert_same_weights, finish, start, train
from PIL import Image

from oidet.annotations import DIFFICULT, GROUP, Detections
from oidet.data.dataset import Dataset
from oidet.data.layouts import coco, open_images, toy
from oidet.data.layouts.open_images import google_files
from oidet.errors import InputError
from oidet.photos import decoding
from oidet.photos.shards import Shards
from oidet.predictions.forms import detections_in, read_prediction_table
from oidet.scoring.coco import coco_result
from oidet.scoring.matching import match
from oidet.scoring.protocols import OPEN_IMAGES, choose_protocol
from oidet.scoring.result import summarise


def aps(truth, source, protocol):
    rules = choose_protocol(protocol)
    found = detections_in(read_prediction_table(source), truth, all_classes_known=False)
    return {c.id: c.ap for c in summarise(truth, match(truth, found, rules), rules).classes}


@pytest.mark.slow
def test_the_toy_set(tmp_path):
    dataset = Dataset("toy", "toy")
    split = dataset.training(labels=True)
    boxes, source = np.bincount(split.box_class), dataset.photos(training=True)
    assert len(split.classes) >= 20 and boxes.max() >= 100 * boxes.min() > 0
    assert np.bincount([child for child, _ in split.classes.edges]).max() == 2
    assert (split.box_flags == GROUP).any() and set(split.label_value) == {0, 1}
    assert {round(float(aspect), 2) for aspect in source.aspects(split)} == {0.75, 1.33}


def test_the_toy_set_is_always_the_same(small, tmp_path):
    np.random.seed(5)
    toy.draw(tmp_path, {"train": (10, 1), "validation": (3, 1)})
    files = [path.relative_to(small) for path in small.rglob("*.*")]
    assert all((small / file).read_bytes() == (tmp_path / file).read_bytes() for file in files)


def test_the_store_pickles_as_its_path_and_follows_its_sources(copied):
    dataset, path = Dataset("toy", str(copied)), google_files("toy", copied, "train").boxes
    listing, first = sorted(copied.rglob("*")), dataset.training()
    assert sorted(copied.rglob("*")) == listing  # so a read-only dataset works
    assert len(pickle.dumps(first)) < 500 and not first.box_corners.flags.writeable
    assert pickle.loads(pickle.dumps(first)).fingerprint == first.fingerprint
    assert dataset.training().path == first.path
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b",0\r\n", b",1\r\n", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert dataset.training().box_flags.sum() == first.box_flags.sum() + 1


def test_killed_and_simultaneous_builds_leave_a_right_store(small):
    program = """
import os, sys, time, numpy
from oidet.data.dataset import Dataset
save = numpy.save
def slow_save(path, array):
    save(path, array)
    time.sleep(0.05)
    if path.stem == "box_class":
        print("building", flush=True)
        if sys.argv[2] == "die":
            os.kill(os.getpid(), 9)
numpy.save = slow_save
print(Dataset("toy", sys.argv[1], cache="cache").training().fingerprint)"""
    finish(start([sys.executable, "-c", program, small, "die"]), -9)
    processes = [start([sys.executable, "-c", program, small, "live"]) for _ in range(3)]
    outputs = "".join(map(finish, processes))
    assert outputs.count("building") == 1
    assert outputs.count(Dataset("toy", str(small)).training().fingerprint) == 3


def test_restricting_classes_keeps_their_official_ap(small, trained):
    whole, part = (
        Dataset("toy", str(small), classes=c).validation()
        for c in (None, ["warning sign", "Blue disc"])
    )
    assert set(part.classes.names) == {"Warning sign", "Red triangle", "Red cross", "Blue disc"}
    everything, some = (
        aps(truth, trained / "predictions.csv", "official") for truth in (whole, part)
    )
    assert some == {class_id: everything[class_id] for class_id in some}
    verified = [choose_protocol("official").verified(t, np.arange(len(t))) for t in (whole, part)]
    assert (verified[0][:, part.classes.indices_in(whole.classes)] == verified[1]).all()


def write_tsd(folder, truth):
    """`truth` in TSD's files, with the classes numbered backwards."""
    folder.mkdir(parents=True)
    classes, count = truth.classes, len(truth.classes)
    rows = [f"{classes.ids[i]},{classes.names[i]},{count - i}\n" for i in range(count)]
    (folder / "cls-label-description.csv").write_text("".join(rows))
    tree = np.zeros((count + 1, count + 1))
    tree[tuple(count - side for side in classes.ancestors.expand(np.arange(count)))] = 1
    with (folder / "class_label_tree.np").open("wb") as file:
        np.save(file, tree)
    lines = []
    for image in np.flatnonzero(truth.has_box):
        boxes = list(
            zip(
                *(column[truth.box_rows(image)].tolist() for column in truth.boxes()[1:]),
                strict=True,
            )
        )
        lines += [f"validation/{truth.file(image)}", "-1", str(len(boxes))]
        lines += [
            " ".join(map(str, [count - label, *corners, flags])) for label, corners, flags in boxes
        ]
    (folder / "challenge-2019-validation-detection-bbox.txt").write_text("\r\n".join(lines) + "\n")


def test_tsds_layout_scores_like_googles(small, trained, tmp_path):
    google = Dataset("toy", str(small)).validation()
    write_tsd(folder := tmp_path / "challenge2019", google)
    files = google_files("oi_challenge2019", tmp_path, "validation")
    files.labels.write_bytes(google_files("toy", small, "validation").labels.read_bytes())
    dataset = Dataset("oi_challenge2019", str(tmp_path))
    assert dataset.validation().classes.ids == google.classes.ids[::-1]
    assert dataset.validation().fingerprint == google.fingerprint
    for protocol in OPEN_IMAGES:
        assert aps(dataset.validation(), trained / "predictions.csv", protocol) == aps(
            google, trained / "predictions.csv", protocol
        )
    text = files.boxes.with_suffix(".txt")
    text.write_text("\n".join(text.read_text().splitlines()[:-1]))
    with pytest.raises(InputError, match="truncated"):
        dataset.validation()
    listing = folder / "cls-label-description.csv"
    (folder / "headed.csv").write_text("mid,name,no\n" + listing.read_text())
    with pytest.raises(InputError, match="number in each row"):
        open_images.read_tsd_classes(folder / "headed.csv", folder / "class_label_tree.np")
    (folder / "class_label_tree.np").write_bytes(pickle.dumps(np.eye(28)))
    with pytest.raises(InputError, match="unpickles nothing"):
        open_images.read_tsd_classes(
            folder / "cls-label-description.csv", folder / "class_label_tree.np"
        )


def test_both_real_layouts_hold_the_same(reference, monkeypatch):
    for options in (["google"], ["tsd", "--tsd"]):
        monkeypatch.setattr(sys, "argv", ["", *options])
        runpy.run_path(str(reference / "tools/lay_out_photos.py"), run_name="__main__")
    google, theirs = (Dataset("oi_challenge2019", root).validation() for root in ("google", "tsd"))
    assert len(google) == 20 and google.fingerprint == theirs.fingerprint


def voc_root(xml, image_id="a"):
    for folder in ("Annotations", "ImageSets/Main"):
        Path("voc", folder).mkdir(parents=True, exist_ok=True)
    Path("voc/ImageSets/Main/test.txt").write_text(f"\ufeff{image_id}\r\n\r\n")
    Path("voc/Annotations/a.xml").write_text(xml)
    return Dataset("voc", "voc", val_split="test")


VOC = """<annotation><filename>a.png</filename><size><width>100</width><height>50</height></size>
<object><name>dog</name><difficult>1</difficult>
<part><name>head</name><bndbox><xmin>3</xmin><ymin>3</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>
<bndbox><xmin>1</xmin><ymin>11</ymin><xmax>50</xmax><ymax>50</ymax></bndbox></object></annotation>"""


def test_voc():
    split = voc_root(VOC).validation()
    assert (split.classes.ids, split.file(0), split.box_flags[0]) == (("dog",), "a.png", DIFFICULT)
    assert split.box_corners.tolist() == [[0, 0.2, 0.5, 1]]


@pytest.mark.parametrize(
    ("xml", "image_id", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><a>&c;</a>', "a", "entities"),
        ("<a>" * 100_000, "a", "nested deeper"),
        (VOC[:-20], "a", "truncated"),
        (VOC.replace(">100<", ">0<"), "a", "no stated size, and its photo is missing"),
        (VOC.replace(">11<", "><"), "a", "ymin> is missing"),
        (VOC, "../b", r"no \.\./b.xml"),
        (VOC, "b", "b.xml"),
    ],
    ids=range(7),
)
def test_bad_voc(xml, image_id, cause):
    with pytest.raises(InputError, match=cause):
        voc_root(xml, image_id).validation()


def as_coco(truth, sizes):
    boxes = truth.boxes()
    corners = boxes.corners * np.tile(sizes[boxes.image], 2)
    corners[:, 2:] -= corners[:, :2]
    rows = zip(
        boxes.image.tolist(),
        boxes.label.tolist(),
        corners.tolist(),
        boxes.flags.tolist(),
        strict=True,
    )
    return {
        "images": [
            {"id": 99 - i, "file_name": truth.file(i), "width": w, "height": h}
            for i, (w, h) in enumerate(sizes.tolist())
        ][::-1],
        "categories": [
            {"id": 2 * i + 1, "name": name} for i, name in enumerate(truth.classes.names)
        ],
        "annotations": [
            {"image_id": 99 - i, "category_id": 2 * c + 1, "bbox": b, "iscrowd": g}
            for i, c, b, g in rows
        ],
    }


@pytest.fixture
def coco_file(small, tmp_path):
    dataset = Dataset("toy", str(small))
    truth, source = dataset.validation(), dataset.photos(training=False)
    sizes = np.array([source.load(truth.file(i)).shape[1::-1] for i in range(len(truth))])
    (tmp_path / "mine.json").write_text(json.dumps(as_coco(truth, sizes)))
    return tmp_path / "mine.json"


def test_coco_and_its_own_ap(coco_file, small):
    split, original = coco.read_coco(coco_file), Dataset("toy", str(small)).validation()
    assert split.box_corners == pytest.approx(original.box_corners)
    assert split.box_flags.tolist() == original.box_flags.tolist()
    image, label, corners, _ = split.boxes()
    narrowed = corners.copy()
    narrowed[:, 2] -= 0.28 * (corners[:, 2] - corners[:, 0])  # IoU 0.72 passes 5 of 10 thresholds
    for boxes, ap in ((corners, 1), (narrowed, 0.5)):
        found = Detections(image, label, np.ones(len(image)), boxes)
        assert coco_result(split, found).mAP == pytest.approx(ap)


def test_training_on_coco_reports_ap50_and_ap(coco_file, small, trained, capfd):
    paths = [f"dataset.{s}_split={coco_file}" for s in ("train", "val")]
    paths += [f"dataset.{s}_photos=OpenImages/validation" for s in ("train", "val")]
    model = [
        "model.backbone=tiny",
        "model.channels=48",
        "model.short_side=96",
        f"init_from={trained}/checkpoints/last.ckpt",
    ]
    result = train(small, "run", "dataset=coco", "trainer.max_steps=1", *paths, *model)
    assert result["protocol"] == "voc" and 0 < result["coco_AP"] < result["mAP"]
    assert "AP50" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"category_id": ', '"category_id": 100', r"annotations[0]: unknown category_id"),
        ('"bbox": [', '"bbox": [1, ', "bbox must be 4 numbers"),
        ('"iscrowd": ', '"iscrowd": 7', "it must be 0 or 1"),
    ],
    ids=range(3),
)
def test_a_bad_coco_entry_is_left_out(old, new, cause, coco_file):
    whole = coco.read_coco(coco_file)
    coco_file.write_text(coco_file.read_text().replace(old, new, 1))
    split = coco.read_coco(coco_file)
    assert len(split.box_class) == len(whole.box_class) - 1
    assert [cause in problem.detail for problem in split.problems] == [True]


@pytest.mark.parametrize(
    "change",
    [
        {"iscrowd": False},
        {"image_id": 50.0},
        {"image_id": "50"},
        {"category_id": "1"},
        {"bbox": ["8", "4", "32", "16"]},
        {"note": float("nan")},
    ],
    ids=str,
)
def test_an_entry_in_another_form_reads_like_a_plain_one(change):
    data = coco_data(["a0", "a1", "a2"])
    plain = coco.read_coco(write("plain.json", json.dumps(data)))
    data["annotations"][0] |= change
    other = coco.read_coco(write("other.json", json.dumps(data)))
    assert boxes_of(other) == boxes_of(plain) == expected(["a0", "a1", "a2"])
    assert other.box_areas.tolist() == plain.box_areas.tolist() and not other.problems
    assert not other.box_flags.any()


def test_an_area_that_is_no_number_is_reported_and_its_box_kept():
    data = coco_data(["a0", "a1", "a2"])
    data["annotations"][0]["area"] = "1,024"
    split = coco.read_coco(write("areas.json", json.dumps(data)))
    assert boxes_of(split) == expected(["a0", "a1", "a2"])
    assert ["area '1,024' is no number" in problem.detail for problem in split.problems] == [True]


def test_absurd_coco_is_refused(coco_file):
    coco_file.write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested"):
        coco.read_coco(coco_file)


def test_real_coco_and_voc_are_read_whole(reference):
    path = reference / "as-users-have-them/coco-instances.json"
    split, rows = coco.read_coco(path), json.loads(path.read_text())["annotations"]
    assert (len(split.box_class), split.box_flags.sum()) == (
        len(rows),
        sum(r["iscrowd"] for r in rows),
    )
    cells = Dataset("voc", str(reference / "bccd"), "trainval", "test")
    assert len(cells.training()) + len(cells.validation()) == 364


def encoded(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")]
)
def test_colour_modes(mode, kind):
    picture = Image.new("RGB", (16, 8), (204, 51, 0)).convert(mode)
    assert decoding.decode(encoded(picture, kind)) == pytest.approx(
        np.array(picture.convert("RGB"), int), abs=3
    )


def test_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(Image.new("RGB", (16, 8)), exif=exif)
    assert (
        decoding.decode(data).shape[1::-1] == decoding.size(io.BytesIO(data), exif=True) == (8, 16)
    )
    assert decoding.decode(data, exif=False).shape[1::-1] == (16, 8)


def test_shards_train_to_the_same_weights(copied, oidet_command, refusal):
    options = ("trainer.max_steps=3", "workers=1")
    loose = train(copied, "loose", *options)
    oidet_command("pack", f"dataset.root={copied}", "out=shards", "shard_gb=0.0002")
    tars = sorted(Path("shards").glob("*.tar"))
    with tarfile.open(tars[1]) as tar:
        member = tar.getmembers()[3]
        assert tar.extractfile(member).read() == (copied / member.name).read_bytes()
    (copied / "OpenImages").rename("moved")
    assert train(copied, "packed", *options, "dataset.shards=shards") == loose
    assert_same_weights("loose", "packed")
    assert "not an empty folder" in refusal("pack", f"dataset.root={copied}", "out=shards")
    os.truncate(tars[0], 5000)
    with pytest.raises(InputError, match="truncated"):
        Shards(Path("shards"))


def test_a_shard_refuses_names_that_leave_its_folder(copied, refusal):
    with google_files("toy", copied, "train").boxes.open("a") as boxes:
        boxes.write("../../escape,/toy/round,0,1,0,1,0\n")
    assert "outside its folder" in refusal("pack", f"dataset.root={copied}", "out=shards")
    assert not Path("shards").exists()


def test_check(copied, oidet_command, refusal):
    command = ["check", f"dataset.root={copied}", "out=out"]
    assert "soft_balance" in oidet_command(*command) and pd.read_csv("out/problems.csv").empty
    path = google_files("toy", copied, "train").boxes
    first, *_, last = path.read_text().splitlines()[1:]
    with path.open("a") as boxes:
        boxes.write(
            f"{first}\n{first[:16]},/toy/round,0.5,0.5,0,1,0\n{first[:16]},/toy/round,0,1.2,0,1,0\n"
        )
    with google_files("toy", copied, "train").classes.open("a") as classes:
        classes.write("/toy/new,=New\n")
    (copied / f"OpenImages/train/{first[:16]}.jpg").unlink()
    (copied / f"OpenImages/train/{last[:16]}.jpg").write_text("no photo")
    assert "2 photos are missing or broken" in refusal(*command)
    problems = pd.read_csv("out/problems.csv").query("split == 'train'")
    assert len(problems) == problems.problem.nunique() == 6 and "'=New (/toy/new)" in set(
        problems.detail
    )
    oidet_command(*command, "photos=false")
    shares = pd.read_csv("out/classes.csv").query("images > 0")
    assert shares.class_aware.min() >= 1 / len(shares) > shares.group.min()
    assert Image.open("out/long-tail.png").width > 1000
