"""A run's figure comes out again from its own predictions, and from those of `oidet predict`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import by_pycocotools, metrics, settings, train
from PIL import Image

import oidet
from oidet.data.dataset import Dataset


@pytest.fixture
def scored(oidet_command):
    def run(*arguments):
        printed = oidet_command("score", *arguments, "--json=again.json")
        assert "have changed" not in printed
        return json.loads(Path("again.json").read_text())["mAP"]

    return run


def test_a_run_scores_again_under_each_protocol(trained, scored):
    for protocol, figure in metrics(trained)["protocols"].items():
        assert scored("--run", trained, "--protocol", protocol) == figure > 0


def test_a_run_on_some_classes_and_images_scores_again(small, trained, scored):
    start = [f"init_from={trained}", "trainer.max_steps=1", "trainer.limit_val_batches=5"]
    dataset = Dataset("toy", str(small), classes=["/toy/angular"])
    chosen = [s for s in settings(small, "run", *start) if not s.startswith("dataset.")]
    oidet.train(*chosen, dataset=dataset)
    assert metrics("run")["validation"]["images"] == 10
    assert scored("--run=run") == metrics("run")["mAP"] > 0


def as_coco(small):
    """The toy validation split, with ids that have nothing to do with its files' names."""
    dataset = Dataset("toy", str(small))
    split, source = dataset.validation(), dataset.photos(training=False)
    Path("data/images").mkdir(parents=True)
    images, boxes = [], []
    for image in range(len(split)):
        picture, name = Image.fromarray(source.load(split.file(image))), f"{image}.png"
        picture.save(f"data/images/{name}")
        images.append(
            {"id": 900 - image, "file_name": name, "width": picture.width, "height": picture.height}
        )
        rows = split.box_rows(image)
        for label, corners in zip(split.box_class[rows], split.box_corners[rows], strict=True):
            x, y, x2, y2 = (corners * np.tile(picture.size, 2)).round().tolist()
            boxes.append(
                {"id": len(boxes) + 1, "image_id": 900 - image, "category_id": 3 * int(label) + 2}
                | {"bbox": [x, y, x2 - x, y2 - y], "area": (x2 - x) * (y2 - y), "iscrowd": 0}
            )
    names = [{"id": 3 * n + 2, "name": name} for n, name in enumerate(split.classes.names)]
    content = {"images": images, "annotations": boxes, "categories": names}
    Path("data/all.json").write_text(json.dumps(content))


def test_train_predict_and_score_agree_with_pycocotools(small, trained, oidet_command, scored):
    as_coco(small)
    data = ["dataset=coco", "dataset.train_split=all.json", "dataset.val_split=all.json"]
    model = ["model.backbone=tiny", "model.channels=48", "model.short_side=96"]
    own = train("data", "run", *data, *model, f"init_from={trained}", "trainer.max_steps=1")
    predict = ["predict", "run", "data/images", "--device=cpu"]
    oidet_command(*predict, "--out=found.json", "--format=coco", "--ids=data/all.json")
    oidet_command(*predict, "--out=found.csv", "--pixels")
    assert own["coco_AP"] == pytest.approx(
        by_pycocotools("data/all.json", "found.json")[0], abs=1e-6
    )
    for file in ("run/predictions.csv", "found.json", "found.csv"):
        files = ["--boxes=data/all.json", "--predictions", file]
        assert scored(*files) == pytest.approx(own["mAP"], abs=1e-6)
        assert scored(*files, "--protocol=coco") == pytest.approx(own["coco_AP"], abs=1e-6)
    assert own["coco_AP"] > 0
