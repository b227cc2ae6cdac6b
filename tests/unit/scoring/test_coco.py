"""The coco protocol against pycocotools: from files, and through the Metric."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import by_pycocotools

import oidet
from oidet.scoring import matching


def random_case(seed):
    """Boxes on a grid and scores in tenths, so that overlaps, areas and scores tie often."""
    rng = np.random.default_rng(seed)
    step = [16, 8, 3.2][seed % 3]
    numbers = rng.choice(200, 12, replace=False).tolist()
    images = [
        {"id": n, "file_name": f"{rng.integers(9)}{n}.jpg", "width": 333 + n, "height": 301}
        for n in numbers
    ]

    def entry(near=None):
        box = rng.integers([0, 0, 0, 1], [5, 5, 10, 10]) * step
        if near:
            box = (np.array(near["bbox"]) + step * rng.choice([-1, 0, 0, 0, 1], 4)).clip(0)
        own = {"image_id": int(rng.choice(numbers[:-1])), "category_id": int(rng.choice([3, 7, 8]))}
        return own | {k: near[k] for k in own if near} | {"bbox": box.round(2).tolist()}

    boxes = [entry() for _ in range(30)]
    boxes += [entry(box) for box in boxes * 2]
    for place, box in enumerate(boxes, 1):
        area = box["bbox"][2] * box["bbox"][3] * float(rng.choice([1, 1, 0.6]))
        box.update(id=place, area=area, iscrowd=int(rng.random() < 0.1))
    found = [entry() for _ in range(40)] + [entry(box) for box in boxes + boxes[:1] * 120]
    found += [entry() | {"category_id": 1}, entry() | {"image_id": numbers[-1]}]
    for result in found:
        result["score"] = int(rng.integers(1, 10)) / 10
    categories = [{"id": n, "name": f"kind {n}"} for n in (8, 3, 1, 7)]
    return {"images": images, "annotations": boxes, "categories": categories}, found


def written(seed):
    truth, found = random_case(seed)
    Path("truth.json").write_text(json.dumps(truth))
    Path("found.json").write_text(json.dumps(found))
    return truth, found, by_pycocotools("truth.json", "found.json")


@pytest.mark.parametrize("seed", range(12))
def test_all_twelve_figures_equal_pycocotools(seed, monkeypatch):
    monkeypatch.setattr(matching, "CHUNK_ROWS", [20, 200_000][seed % 2])
    _, found, expected = written(seed)
    for predictions in ("found.json", found):
        result = oidet.score("truth.json", predictions, protocol="coco")
        assert list(result.coco.values()) == pytest.approx(expected, abs=1e-12)
    assert result.mAP == result.coco["AP"] == pytest.approx(np.mean([c.ap for c in result.classes]))


def test_the_metric_takes_cocos_ids():
    truth, found, expected = written(0)
    split = oidet.read_truth("truth.json")
    metric = oidet.OpenImagesMAP(split, "coco", box_format="xywh")
    for image in truth["images"] * 2:
        own = [result for result in found if result["image_id"] == image["id"]]
        entry = {
            "image_id": torch.tensor([image["id"]]),
            "boxes": np.array([r["bbox"] for r in own]) / ([image["width"], image["height"]] * 2),
            "scores": [r["score"] for r in own],
            "labels": [split.classes.numbers.index(r["category_id"]) for r in own],
        }
        metric.update([entry])
    assert list(metric.result().coco.values()) == pytest.approx(expected, abs=1e-12)


def test_the_metric_takes_targets():
    truth, found, expected = written(1)
    metric = oidet.OpenImagesMAP(protocol="coco", box_format="xywh")

    def entry(rows, image, **keys):
        keys |= {"boxes": "bbox", "labels": "category_id"}
        own = [row for row in rows if row["image_id"] == image]
        return {k: torch.from_numpy(np.array([row[v] for row in own])) for k, v in keys.items()}

    for image in sorted(image["id"] for image in truth["images"]):
        target = entry(truth["annotations"], image, iscrowd="iscrowd", area="area")
        metric.update([entry(found, image, scores="score")], [target])
    assert list(metric.result().coco.values()) == pytest.approx(expected, abs=1e-12)


def test_the_command_prints_and_writes_every_figure(oidet_command, refusal):
    expected = written(2)[2]
    command = ["score", "--boxes=truth.json", "--predictions=found.json", "--protocol=coco"]
    printed = oidet_command(*command, "--json=out.json", "--csv=out.csv", "--report")
    assert f"mAP {100 * expected[0]:.2f} under the coco protocol (IoU 0.5 to 0.95" in printed
    assert f"AP75 {100 * expected[2]:.1f}" in printed and "AP_large –" in printed
    assert json.loads(Path("out.json").read_text())["coco"]["AR10"] == pytest.approx(expected[7])
    assert "its own ten IoU thresholds" in refusal(*command, "--iou=0.75")
    Path("found.json").write_text("[]")
    assert "mAP 0.00" in oidet_command(*command)


def test_without_sizes_there_are_no_figures_by_size():
    box = {"ImageID": ["a"], "LabelName": ["x"], "XMin": [0], "YMin": [0], "YMax": [1]}
    found = box | {"XMax": [0.72], "Score": [1]}
    result = oidet.score(box | {"XMax": [1]}, found, protocol="coco")
    assert (result.mAP, result.coco["AP75"], result.coco["AP_large"]) == (0.5, 0, None)
