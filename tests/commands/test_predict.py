"""Detecting in pictures and folders as people have them."""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import detector
from PIL import Image

import oidet
from oidet.classes import Classes
from oidet.weights import checkpoint

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
COLUMNS = ["ImageID", "LabelName", "Score", "XMin", "XMax", "YMin", "YMax", "DisplayName"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run directory whose untrained model finds something everywhere."""
    folder = tmp_path_factory.mktemp("run")
    model = detector(
        "faster_rcnn", "model.score_threshold=0", classes=Classes.named(["ant", "owl"])
    )
    checkpoint.save(model, folder / "checkpoints" / "last.ckpt")
    return folder


@pytest.fixture(scope="module")
def model(run):
    return oidet.load(run, "cpu")


def photos(*names, pixels=PIXELS):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name, "PNG")


def ids_in(file):
    return list(pd.read_csv(file, dtype=str).ImageID.unique())


def test_every_kind_of_picture_gives_the_files_result(model):
    photos("a.png")
    expected, planes = model.predict("a.png"), torch.from_numpy(PIXELS).permute(2, 0, 1)
    assert isinstance(expected, pd.DataFrame) and list(expected) == COLUMNS and len(expected)
    with Image.open("a.png") as opened:
        pictures = [opened, opened.convert("RGBA"), PIXELS, PIXELS / 255, PIXELS.astype(float)]
        pictures += [planes, (planes / 255).requires_grad_(), Path("a.png").read_bytes()]
        found = model.predict(pictures, torch.stack([planes, planes]))
    assert list(found.ImageID.unique()) == [f"image{n}" for n in range(10)]
    for _, rows in found.groupby("ImageID"):
        assert rows[COLUMNS[1:]].to_numpy().tolist() == expected[COLUMNS[1:]].to_numpy().tolist()
    grey = PIXELS[..., 0]
    assert model.predict(grey).equals(model.predict(Image.fromarray(grey)))


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (torch.linspace(-2, 2, 300).reshape(3, 10, 10), "not normalised"),
        (np.zeros((5, 6, 7)), r"shape \(5, 6, 7\)"),
        (7, "type int"),
        ([], "no photos"),
    ],
)
def test_what_is_no_picture_is_refused(model, picture, cause):
    with pytest.raises(oidet.InputError, match=cause):
        model.predict(picture)


def test_results_draw_themselves(model):
    photos("in/a.png", "in/b.png")
    found, in_pixels = model.predict("in"), model.predict("in", pixels=True, paths=True)
    drawn, bare = found.draw("b", threshold=0), found[:0].draw(1, threshold=0)
    assert drawn.size == bare.size and drawn.tobytes() != bare.tobytes()
    for same in (
        found[found.ImageID == "b"],
        pickle.loads(pickle.dumps(in_pixels)).tail(len(found) // 2),
    ):
        assert (np.array(same.draw(threshold=0)) == np.array(drawn)).mean() > 0.99
    assert in_pixels.XMax.to_numpy() == pytest.approx(found.XMax * 60) and set(
        in_pixels.ImageHeight
    ) == {40}
    assert set(in_pixels.Path) == {"in/a.png", "in/b.png"}
    assert found.save_drawings("out") == [Path("out/a.jpg"), Path("out/b.jpg")]
    with pytest.raises(oidet.InputError, match="one of a, b"):
        found.draw()
    with pytest.raises(oidet.InputError, match="over the photos"):
        found.save_drawings("in")


def test_photos_of_one_name_are_told_apart(run, oidet_command):
    photos("in/cam1/0001.jpg", "in/cam2/0001.jpg", "in/cam2/0002.jpg", "in/cam2/0002.png")
    oidet_command(
        "predict", run, "in", "in/cam1/0001.jpg", "--out=o.csv", "--draw=drawn", "--paths"
    )
    assert ids_in("o.csv") == ["cam1/0001", "cam2/0001", "cam2/0002.jpg", "cam2/0002.png"]
    assert pd.read_csv("o.csv").Path[0] == "in/cam1/0001.jpg"
    assert len(list(Path("drawn").glob("cam?/*.jpg"))) == 4


def test_every_file_left_out_is_counted(run, oidet_command):
    photos("in/a.jfif", "in/x.jpg/b.png", "in/.git/c.jpg", "in/.git/d.jpg", "in/e.heic", "in/f.txt")
    assert "Wrote 2 drawings to in/drawn; 4 left out" in oidet_command(
        "predict", run, "in", "--draw=in/drawn"
    )
    for more in (["--draw=in/drawn"], []):
        printed = oidet_command("predict", run, "in", "--out=o.csv", *more)
        assert ids_in("o.csv") == ["a", "b"] and "6 left out" in printed
    for reason in (
        "hidden files (2)",
        "drawings (2)",
        "converted to JPEG or PNG first (1)",
        "f.txt",
    ):
        assert reason in printed


def test_an_odd_file_loses_no_other_photos_results(run, oidet_command):
    photos("in/a.jpg", 'in/b, "c".jpg')
    photos("in/long.png", pixels=np.zeros((40, 70_000, 3), np.uint8))
    photos("in/dot.png", pixels=PIXELS[:1, :1])
    Path("in/empty.jpg").mkdir()
    Path("in/link.jpg").symlink_to("nowhere")
    Path("in/nothing.jpg").touch()
    if latin := sys.platform == "linux":
        photos(os.fsdecode(b"in/caf\xe9.jpg"))
    for more in (["--format=coco"], ["--format=kaggle"], ["--paths", "--draw=drawn"]):
        printed = oidet_command("predict", run, *sorted(Path("in").iterdir()), "--out=o", *more)
        assert "2 unreadable; 1 left out" in printed
    assert {"a", 'b, "c"', "dot", *["caf%E9"] * latin} <= set(ids_in("o"))
    assert len(list(Path("drawn").iterdir())) == 4 + latin


def test_a_suffix_that_is_not_the_format_is_pointed_out(run, oidet_command):
    photos("in/a.png")
    assert "will be plain CSV" in oidet_command("predict", run, "in", "--out", "found.json")


def test_outputs_are_tried_before_the_work(refusal):
    photos("a.jpg")
    assert "cannot be written" in refusal("predict", "none.ckpt", "a.jpg", "--out=a.jpg/o.csv")
    assert "cannot be written" in refusal("predict", "none.ckpt", "a.jpg", "--draw=a.jpg/drawn")
    assert "Give --out" in refusal("predict", "none.ckpt", "a.jpg")
    assert "no checkpoints/last.ckpt" in refusal("predict", ".", "a.jpg", "--out=o.csv")


def test_coco_results_carry_the_datasets_ids(run, oidet_command):
    photos("in/2.jpg", "in/7.jpg")
    images = [
        {"id": 5, "file_name": "2.jpg", "width": 600, "height": 400},
        {"id": 2, "file_name": "3.jpg"},
    ]
    Path("test.json").write_text(
        json.dumps({"images": images, "categories": [{"id": 1, "name": "Owl"}]})
    )
    command = ["predict", run, "in", "--out=o.json", "--format=coco"]
    assert "guessed from its file's name" in oidet_command(*command)
    guessed = pd.read_json("o.json")
    assert set(zip(guessed.image_id, guessed.file_name, strict=True)) == {
        (2, "2.jpg"),
        (7, "7.jpg"),
    }
    assert "test.json lacks (1): in/7.jpg" in oidet_command(*command, "--ids=test.json")
    own = pd.read_json("o.json")
    assert set(own.image_id) == {5} and own.bbox[0] == pytest.approx(
        np.multiply(guessed.bbox[0], 10)
    )
    assert dict(zip(own.category, own.category_id, strict=True)) == {"owl": 1, "ant": 2}
