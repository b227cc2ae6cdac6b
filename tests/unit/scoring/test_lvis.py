"""LVIS: its protocol against a plain statement of the rules and against lvis-api's answers, its
folders, and its runs."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from exports import coco, coco_data, photo, write
from helpers import checkpoint, metrics, train

import oidet
from oidet.annotations import NOT_EXHAUSTIVE
from oidet.predictions.score import read_inputs
from oidet.predictions.truth import open_truth
from oidet.scoring import lvis, matching
from oidet.scoring.bootstrap import weighted_aps

SIZES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}
CLASSES = {8: "f", 3: "f", 1: "c", 7: "r", 5: "c"}


def random_case(seed):
    """Boxes on a grid and scores in tenths, so that overlaps, areas and scores tie often. One
    image has over 300 predictions, and one has no true box."""
    rng = np.random.default_rng(seed)
    numbers = (rng.choice(200, 8, replace=False) + 1).tolist()

    def entry(near=None):
        box = rng.integers([0, 0, 0, 1], [5, 5, 10, 10]) * 16
        if near:
            box = (np.array(near["bbox"]) + 16 * rng.choice([-1, 0, 0, 0, 1], 4)).clip(0)
        own = {"image_id": rng.choice(numbers[:-1]), "category_id": rng.choice([*CLASSES][:4])}
        return {k: int((near or own)[k]) for k in own} | {"bbox": box.tolist()}

    boxes = [entry() for _ in range(14)]
    boxes += [entry(box) for box in boxes * 2]
    for place, box in enumerate(boxes, 1):
        box.update(id=place, area=box["bbox"][2] * box["bbox"][3] * float(rng.choice([1, 0.6])))
    images = []
    for n in numbers:
        boxed = {box["category_id"] for box in boxes if box["image_id"] == n}
        images.append({
            "id": n, "width": 333, "height": 301,
            "coco_url": f"http://images.cocodataset.org/val2017/{rng.integers(9)}{n}.jpg",
            "neg_category_ids": [c for c in CLASSES if c not in boxed and rng.random() < 0.5],
            "not_exhaustive_category_ids": [c for c in boxed if rng.random() < 0.3],
        })  # fmt: skip
    found = [entry() for _ in range(60)] + [entry(box) for box in boxes * 2]
    found += [entry() | {"image_id": boxes[0]["image_id"]} for _ in range(400)]
    found += [entry() | {"image_id": numbers[-1]} for _ in range(9)]
    found = [
        found[i] | {"score": int(rng.integers(1, 10)) / 10} for i in rng.permutation(len(found))
    ]
    classes = [{"id": n, "name": f"kind_{n}", "frequency": band} for n, band in CLASSES.items()]
    truth = {"images": images, "annotations": boxes, "categories": classes}
    write("truth.json", json.dumps(truth)), write("found.json", json.dumps(found))
    return truth, found


def best(found, key, limit):
    lists = defaultdict(list)
    for one in sorted(found, key=lambda one: -one["score"]):
        lists[one[key]].append(one)
    return [one for own in lists.values() for one in own[:limit]]


def overlap(a, b):
    w, h = (max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return w * h / (a[2] * a[3] + b[2] * b[3] - w * h)


def plain_ap(truth, found, category, threshold, low, high):
    """`found` has each image's predictions of a class by falling score."""
    outcomes, count = [], 0
    for image in sorted(truth["images"], key=lambda image: image["id"]):
        place = (image["id"], category)
        free = [b for b in truth["annotations"] if (b["image_id"], b["category_id"]) == place]
        free = [box for box in free if box["area"] > 0]
        if not free and category not in image["neg_category_ids"]:
            continue
        count += sum(low <= box["area"] <= high for box in free)
        for one in (f for f in found if (f["image_id"], f["category_id"]) == place):
            if not (area := one["bbox"][2] * one["bbox"][3]):
                continue
            merits = [
                (low <= box["area"] <= high, value, i)
                for i, box in enumerate(free)
                if (value := overlap(one["bbox"], box["bbox"])) >= threshold
            ]
            if merits:
                outcomes += [(one["score"], 1)] * max(merits)[0]
                free.pop(max(merits)[2])
            elif low <= area <= high and category not in image["not_exhaustive_category_ids"]:
                outcomes.append((one["score"], 0))
    hits = np.cumsum([hit for _, hit in sorted(outcomes, key=lambda outcome: -outcome[0])])
    if not count:
        return None
    precision = hits / np.arange(1, len(hits) + 1)
    return np.mean([precision[hits / count >= r].max(initial=0) for r in np.linspace(0, 1, 101)])


def plain_figures(truth, found):
    """The nine figures, and each class's AP."""
    aps = {
        size: {
            category: [
                plain_ap(truth, found, category, t, *span) for t in np.linspace(0.5, 0.95, 10)
            ]
            for category in CLASSES
        }
        for size, span in SIZES.items()
    }

    def mean(size="", band=None, at=slice(None)):
        chosen = (own for c, own in aps[size].items() if band in (None, CLASSES[c]))
        values = [own[at] for own in chosen if own[0] is not None]
        return np.mean(values) if values else None

    figures = {"AP": mean(), "AP50": mean(at=0), "AP75": mean(at=5)}
    figures |= {f"AP{x}": mean(x) for x in "sml"} | {f"AP{x}": mean(band=x) for x in "rcf"}
    return figures, {f"kind_{c}": np.mean(own) for c, own in aps[""].items() if own[0] is not None}


@pytest.mark.parametrize("seed", range(4))
def test_every_figure_follows_the_plain_rules(seed, monkeypatch):
    monkeypatch.setattr(matching, "CHUNK_ROWS", [20, 200_000][seed % 2])
    monkeypatch.setattr(lvis, "PER_CLASS", 120)
    truth, found = random_case(seed)
    result = oidet.score("truth.json", "found.json")
    for figures, key, kept in (
        (result.lvis, "ap", best(found, "image_id", 300)),
        (result.lvis_fixed, "ap_fixed", best(found, "category_id", 120)),
    ):
        expected, by_class = plain_figures(truth, kept)
        assert figures == pytest.approx(expected, abs=1e-12)
        assert {c.id: getattr(c, key) for c in result.classes} == pytest.approx(by_class, abs=1e-12)
    assert result.mAP == result.lvis["AP"] != result.lvis_fixed["AP"]


def test_the_answers_of_lvis_api(reference, monkeypatch):
    folder = reference / "long-tail" / "lvis"
    files = folder / "truth.json", folder / "predictions.json"
    expected, classes = (
        json.loads((folder / "expected.json").read_text()),
        oidet.read_truth(files[0]).classes,
    )
    number = dict(zip(classes.ids, map(str, classes.numbers), strict=True))
    result = oidet.score(*files, protocol="lvis")
    for figures, key, answers in (
        (result.lvis, "ap", expected),
        (result.lvis_fixed, "ap_fixed", expected["fixed"]),
    ):
        assert figures == pytest.approx({name: answers[name] for name in figures}, abs=1e-9)
        by_class = {number[entry.id]: getattr(entry, key) for entry in result.classes}
        assert by_class == pytest.approx(answers["per_class"], abs=1e-9)
    monkeypatch.setattr(lvis, "PER_CLASS", 20)
    assert oidet.score(*files).lvis_fixed == pytest.approx(expected["fixed_20_per_class"], abs=1e-9)


def test_the_metric_agrees_by_id_and_with_targets():
    truth, found = random_case(0)
    split = oidet.read_truth("truth.json")
    by_id = oidet.OpenImagesMAP(split, box_format="xywh")
    with_targets = oidet.OpenImagesMAP(split, box_format="xywh")

    def labels(numbers):
        return [split.classes.numbers.index(number) for number in numbers]

    def entry(rows, image, **keys):
        own = [row for row in rows if row["image_id"] == image["id"]]
        columns = {k: np.array([row[v] for row in own]) for k, v in keys.items()}
        return columns | {"labels": labels(row["category_id"] for row in own)}

    for image in sorted(truth["images"], key=lambda image: image["id"]):
        own = entry(found, image, boxes="bbox", scores="score")
        by_id.update([own | {"image_id": image["id"], "boxes": own["boxes"] / ([333, 301] * 2)}])
        target = entry(truth["annotations"], image, boxes="bbox", area="area")
        target["negative_labels"] = labels(image["neg_category_ids"])
        target["not_exhaustive_labels"] = labels(image["not_exhaustive_category_ids"])
        with_targets.update([own], [target])
    expected = oidet.score("truth.json", found).lvis
    assert by_id.result().lvis == with_targets.result().lvis == pytest.approx(expected)


def test_a_resample_has_the_ap_of_its_images():
    truth, found = random_case(1)
    inputs = read_inputs(lambda: open_truth("truth.json"), found, "lvis")
    split = inputs.truth
    evidence = lvis.lvis_evidence(split, inputs.detections, np.arange(len(split)))
    drawn = np.array([[1] * 8, [1, 0, 1, 1, 0, 1, 1, 0]]).T
    ids = [f"kind_{n}" for n in CLASSES]
    aps = weighted_aps(evidence, ids, [drawn])
    for column, counts in zip(aps.T, drawn.T, strict=True):
        images = [
            i for i in truth["images"] if counts[[*map(split.source_id, range(8))].index(i["id"])]
        ]
        expected = plain_figures(truth | {"images": images}, best(found, "image_id", 300))[1]
        assert column == pytest.approx([expected.get(i, np.nan) for i in ids], nan_ok=True)


def test_a_box_marked_ignore_neither_counts_nor_penalises():
    truth, found = random_case(0)
    box = truth["annotations"][0] | {"bbox": [280, 280, 20, 20], "area": 400, "ignore": 1}
    before = oidet.score("truth.json", found[:200]).lvis
    write("truth.json", json.dumps(truth | {"annotations": [*truth["annotations"], box]}))
    assert oidet.score("truth.json", [*found[:200], box | {"score": 1}]).lvis == before


def lvis_file(path, stems, photos="d"):
    """The odd photos lie in train2017, the others in val2017, and version 0.5's names mislead."""
    data = coco_data(stems)
    for image, stem in zip(data["images"], stems, strict=True):
        file = f"{'train' if int(stem) % 2 else 'val'}2017/{stem}.jpg"
        photo(f"{photos}/{file}")
        image["coco_url"] = f"http://images.cocodataset.org/{file}"
        image["file_name"] = f"COCO_val2014_{stem}.jpg"
        image["not_exhaustive_category_ids"] = [1] * (int(stem) % 2)
        image["neg_category_ids"] = [3] * (int(stem) % 3 != 2)
    for box in data["annotations"]:
        box |= {"area": 100, "segmentation": [[1, 2, 3, 4, 5, 6]]}
    for category, band in zip(data["categories"], "fcr", strict=True):
        category["frequency"] = band
    write(path, json.dumps(data))


TRAIN, VAL = [str(n) for n in range(10, 18)], [str(n) for n in range(20, 26)]


@pytest.mark.parametrize(
    ("name", "files", "photos"),
    [
        ("lvis", "d/annotations/lvis_v1_{}.json", "d"),
        ("auto", "d/annotations/lvis_v1_{}.json", "d"),
        ("lvis", "d/lvis_v1_{}.json", "coco"),
        ("auto", "d/annotations/lvis_v0.5_{}.json", "d/images"),
    ],
)
def test_the_usual_folders_are_read(name, files, photos):
    lvis_file(files.format("train"), TRAIN, photos), lvis_file(files.format("val"), VAL, photos)
    dataset = oidet.Dataset(name, "d")
    assert (dataset.name, dataset.protocol, len(dataset.training())) == ("lvis", "lvis", 8)
    split = dataset.validation()
    assert [split.file(0), split.file(1)] == ["val2017/20.jpg", "train2017/21.jpg"]
    assert dataset.photos(training=False).has(split.file(1)) and not split.problems
    assert split.labelled(np.arange(2), NOT_EXHAUSTIVE).tolist() == [[0, 0, 0], [1, 0, 0]]
    assert split.classes.frequencies == ("f", "c", "r")


def test_a_folder_of_coco_stays_coco_and_is_no_lvis():
    lvis_file("d/annotations/lvis_v1_val.json", VAL)
    for split in ("train2017", "val2017"):
        coco(f"d/{split}", f"d/annotations/instances_{split}.json", TRAIN)
    assert oidet.Dataset("auto", "d").name == "coco"
    assert len(oidet.Dataset("lvis", "d").validation()) == len(VAL)
    with pytest.raises(oidet.InputError, match="no image has neg_category_ids"):
        oidet.Dataset("lvis", "d", val_split="annotations/instances_val2017.json").validation()


def test_the_federated_loss_has_no_negatives_of_a_class_that_is_not_exhaustive():
    from oidet.detectors.losses.federated import known_classes

    lvis_file("d/lvis_v1_train.json", ["10", "13"])  # a no and, on 13 alone, a hen; no fox
    split = oidet.Dataset("lvis", "d", val_split="train").training(labels=True)
    labels, rng = np.array([[1, -1], [1, 0]]), np.random.default_rng(0)
    for sampled, on_ten in ((0, [0, 1, 1]), (3, [1, 1, 1])):
        known = known_classes(split, [0, 1], labels, False, rng, sampled)
        assert known.background.tolist() == [on_ten, [0, 1, 1]]
        assert known.known[1].tolist() == [[0, 1, 1], [1, 1, 1]]


def test_a_run_is_scored_as_lvis_with_300_detections(oidet_command):
    lvis_file("d/lvis_v1_train.json", TRAIN), lvis_file("d/lvis_v1_val.json", VAL)
    tiny = "backbone=tiny backbone_weights=none short_side=64 long_side=128 channels=16"
    options = [
        "dataset=auto",
        "model=retinanet",
        "loss=federated",
        "trainer.max_steps=2",
        "ema=0.5",
    ]
    own = train("d", "run", *options, *(f"model.{setting}" for setting in tiny.split()))
    assert own["protocol"] == "lvis" and own["protocols"] == {"lvis": own["lvis"]["AP"]}
    assert checkpoint("run")["oidet"]["test"]["max_detections"] == 300
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 1 + 300 * len(VAL)
    assert list(own["bands"].values()) == pytest.approx([own["lvis"][f"AP{x}"] for x in "rcf"])
    assert "LVIS's rare classes" in Path("run/report.html").read_text(encoding="utf-8")
    printed = oidet_command("score", "--run=run", "--json=again.json", "--csv=again.csv")
    assert all(x in printed for x in ("APr", "AP-fixed", "lvis protocol (IoU 0.5 to 0.95"))
    assert Path("again.csv").read_text().splitlines()[0].endswith("ap_fixed,frequency")
    assert json.loads(Path("again.json").read_text())["lvis"] == own["lvis"]

    oidet_command("eval", "checkpoint=run", "model.max_detections=7", "run_dir=few", "workers=0")
    assert len(Path("few/predictions.csv").read_text().splitlines()) == 1 + 7 * len(VAL)
    assert metrics("few")["mAP"] < own["mAP"]
    as_results = ("--format=coco", "--ids=d/lvis_v1_val.json", "--out=found.json")
    oidet_command("predict", "run", "d", *as_results)
    assert oidet.score("d", "found.json").lvis == pytest.approx(own["lvis"])
    assert "under the lvis protocol" in oidet_command("compare", "run", "few", "--resamples=20")
