"""`oidet fuse`, against a plain statement of the method and against its authors' answers."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exports import write

import oidet
from oidet.scoring import weighted_boxes
from oidet.tables import delimited

CORNERS = ["XMin", "YMin", "XMax", "YMax"]
SIZE = np.array([200, 100] * 2)
HEADER = "ImageID,LabelName,Score,XMin,YMin,XMax,YMax\n"


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(weighted_boxes, "ROWS", 70)


def model(seed, rows=150):
    """Boxes around a few places, on images and of classes in no order."""
    rng = np.random.default_rng(seed)
    places = np.array([[0.1, 0.1, 0.5, 0.6], [0.2, 0.15, 0.6, 0.6], [0.6, 0.5, 0.9, 0.9]])
    corners = places[rng.integers(3, size=rows)] + rng.uniform(-0.07, 0.07, (rows, 4))
    return pd.DataFrame({
        "ImageID": [f"photo{n}" for n in rng.integers(6, size=rows)],
        "LabelName": rng.choice(["red fox", "hen"], rows),
        "Score": rng.random(rows),
        **dict(zip(CORNERS, corners.T, strict=True)),
    })  # fmt: skip


def plainly(models, weights, threshold=0.55, skip=0.0, kind="avg", overflow=False):
    rows = pd.concat(m.assign(model=i, c=m.Score * weights[i]) for i, m in enumerate(models))
    fused, whole = [], sum(weights)
    for (image, label), own in rows[rows.Score >= skip].groupby(["ImageID", "LabelName"]):
        own, clusters, boxes = own.sort_values("c", ascending=False), [], []
        corners, c, source = own[CORNERS].to_numpy(), own.c.to_numpy(), own.model.tolist()
        for row, box in enumerate(corners):
            overlaps = oidet.iou(box, boxes)[0]
            if overlaps.max(initial=0) > threshold:
                (members := clusters[overlaps.argmax()]).append(row)
                boxes[overlaps.argmax()] = np.average(corners[members], 0, c[members])
            else:
                clusters.append([row]), boxes.append(box)
        for members, box in zip(clusters, boxes, strict=True):
            n, total, by = len(members), c[members].sum(), [source[row] for row in members]
            each, distinct = sum(weights[m] for m in by), sum(weights[m] for m in set(by))
            score = {
                "avg": total / n * (n if overflow else min(n, len(weights))) / whole,
                "max": c[members].max() / max(weights),
                "box_and_model_avg": total / each * distinct / whole,
                "absent_model_aware_avg": total / (each + whole - distinct),
            }[kind]
            fused.append([image, label, score, *box])
    table = pd.DataFrame(fused, columns=["ImageID", "LabelName", "Score", *CORNERS])
    return table.sort_values(["ImageID", "Score"], ascending=[True, False], ignore_index=True)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False, atol=1e-6)


def in_pixels(table, scale=1):
    table = table.assign(width=SIZE[0] * scale, height=SIZE[1] * scale)
    table[CORNERS] *= SIZE * scale
    return table


def as_results(table, **named):
    boxes = table[CORNERS].to_numpy() * SIZE
    boxes[:, 2:] -= boxes[:, :2]
    return [
        {"image_id": int(row.ImageID[-1]), "category_id": len(row.LabelName), "score": row.Score}
        | {"bbox": box.tolist(), **{key: getattr(row, column) for key, column in named.items()}}
        for row, box in zip(table.itertuples(), boxes, strict=True)
    ]


def as_submission(table):
    cells = table.drop(columns="ImageID").replace("red fox", "red_fox").astype(str)
    return cells.agg(" ".join, axis=1).groupby(table.ImageID).agg(" ".join)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("--iou-thr=0.7 --skip-box-thr=0.3", {"threshold": 0.7, "skip": 0.3}),
        ("--allows-overflow", {"overflow": True}),
        *(
            (f"--conf-type={x}", {"kind": x})
            for x in ("max", "box_and_model_avg", "absent_model_aware_avg")
        ),
    ],
)
def test_each_setting_follows_the_plain_method(options, settings, oidet_command):
    models = [model(seed) for seed in range(3)]
    for name, table in zip("abc", models, strict=True):
        table.to_csv(f"{name}.csv", index=False)
    weights = ["--weights", 2, 1, 0.5]
    oidet_command("fuse", "a.csv", "b.csv", "c.csv", "--out=f.csv", *weights, *options.split())
    assert_same(pd.read_csv("f.csv"), plainly(models, weights[1:], **settings))


def test_the_authors_answers(reference, oidet_command):
    data = json.loads((reference / "long-tail" / "wbf.json").read_text())

    def table(own):
        columns = {"ImageID": "a", "LabelName": own["labels"], "Score": own["scores"]}
        return pd.DataFrame(columns | dict(zip(CORNERS, np.transpose(own["boxes"]), strict=True)))

    files = [write(f"{i}.csv", table(x).to_csv(index=False)) for i, x in enumerate(data["models"])]
    for case in data["cases"]:
        settings = dict(case["settings"])
        options = ["--allows-overflow"] * settings.pop("allows_overflow")
        options += ["--weights", *settings.pop("weights")]
        options += [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        oidet_command("fuse", *files, "--out=f.csv", *options)
        assert_same(pd.read_csv("f.csv"), table(case))


def test_the_order_of_rows_changes_nothing_even_among_equal_scores(oidet_command):
    outputs = set()
    for order in range(3):
        for seed, name in enumerate("ab"):
            table = model(seed).round({"Score": 1}).sample(frac=1, random_state=order)
            table.to_csv(f"{name}.csv", index=False)
        oidet_command("fuse", "a.csv", "b.csv", "--out=f.csv")
        outputs.add(Path("f.csv").read_text())
    assert len(outputs) == 1 and "nan" not in outputs.pop()


def test_odd_boxes_are_settled_as_the_authors_do_and_said(oidet_command):
    write("a.csv", HEADER + "p,x,0.8,0.5,0.5,0,0\np,x,0.9,0.2,0.2,0.2,0.9\np,y,0.6,-0.2,0,1.2,1\n")
    write("b.csv", HEADER + "p,x,0.4,0,0,0.5,0.25\nq,x,0,0,0,1,1\nq,x,0,0,0,1,0.9\n")
    printed = oidet_command("fuse", "a.csv", "b.csv", "--out=f.csv", "--iou-thr=0.5")
    assert pd.read_csv("f.csv")[["Score", *CORNERS]].to_numpy().tolist() == [
        [0.4, 0, 0, 0.5, 0.5],
        [0.3, 0, 0, 1, 1],
        [0.2, 0, 0, 0.5, 0.25],  # an overlap of exactly the threshold does not merge
        [0, 0, 0, 1, 0.9],
    ]
    assert all(x in printed for x in ("swapped corners", "without area", "lacks 1 of the 2 images"))


def test_forms_and_spellings_may_differ(oidet_command):
    a, b, c, d = models = [model(seed) for seed in range(4)]
    write("run/predictions.csv", a.to_csv(index=False))
    b = b.assign(ImageID="C:\\photos\\" + b.ImageID + ".jpg", LabelName=b.LabelName.str.upper())
    write("b.csv.gz", gzip.compress(in_pixels(b).to_csv(sep=";", decimal=",").encode()))
    as_submission(c).rename("PredictionString").to_csv("c.csv")
    write("d.json", json.dumps(as_results(d, file_name="ImageID", category="LabelName")))
    oidet_command("fuse", "run", "b.csv.gz", "c.csv", "d.json", "--out=f.csv")
    assert_same(pd.read_csv("f.csv"), plainly(models, [1] * 4))


def test_letter_case_parts_classes_only_on_request(oidet_command):
    write("a.csv", HEADER + "p,q,0.8,0,0,1,1\nr,Q,0.6,0,0,1,1\n")
    write("b.csv", HEADER + "p,Q,0.4,0,0,1,1\nr,Q,0.2,0,0,1,1\n")
    command = ("fuse", "a.csv", "b.csv", "--out=f.csv")
    assert "'q' and 'Q' are one class" in oidet_command(*command)
    assert pd.read_csv("f.csv").Score.tolist() == pytest.approx([0.6, 0.4])
    assert "b.csv lacks 1 of the 2 classes, such as q" in oidet_command(*command, "--exact-names")
    assert pd.read_csv("f.csv").LabelName.tolist() == ["q", "Q", "Q"]


def test_an_accent_stored_apart_from_its_letter_makes_no_new_class(oidet_command):
    write("a.csv", HEADER + "p,caf\u00e9,0.8,0,0,1,1\n")
    write("b.csv", HEADER + "p,cafe\u0301,0.4,0,0,1,1\n")
    oidet_command("fuse", "a.csv", "b.csv", "--out=f.csv")
    assert pd.read_csv("f.csv").Score.tolist() == pytest.approx([0.6])


def test_the_result_keeps_the_form_of_its_inputs(oidet_command):
    a, b = models = [model(0), model(1)]
    expected = plainly(models, [1, 1])

    in_pixels(a).to_csv("a.csv"), in_pixels(b, 2).to_csv("b.csv")
    oidet_command("fuse", "a.csv", "b.csv", "--out=f.csv")
    found = pd.read_csv("f.csv").rename(columns={"ImageWidth": "width", "ImageHeight": "height"})
    assert_same(found, in_pixels(expected))

    for name, table in zip("ab", models, strict=True):
        rows = as_submission(table).reindex([f"photo{n}" for n in ("00", *range(7))])
        rows.rename("PredictionString").to_csv(f"{name}.csv")
        write(f"{name}.json", json.dumps(as_results(table)))
    oidet_command("fuse", "a.csv", "b.csv", "--out=f.csv")
    rows = pd.read_csv("f.csv", index_col="ImageID").PredictionString
    assert rows.index[rows.isna()].tolist() == ["photo00", "photo6"]
    words = np.reshape(" ".join(rows.dropna()).split(), (-1, 6))
    assert words[:, 1:].astype(float) == pytest.approx(expected[["Score", *CORNERS]], abs=1e-6)

    oidet_command("fuse", "a.json", "b.json", "--out=f.json")
    for own, right in zip(
        json.loads(Path("f.json").read_text()), as_results(expected), strict=True
    ):
        assert own == right | {
            key: pytest.approx(right[key], abs=1e-6) for key in ("bbox", "score")
        }


def test_a_file_without_predictions_is_a_model_that_found_nothing(oidet_command):
    model(0).to_csv("a.csv"), write("b.csv", HEADER), write("c.json", "[]")
    assert "has no predictions" in oidet_command("fuse", "a.csv", "b.csv", "c.json", "--out=f.csv")
    assert_same(pd.read_csv("f.csv"), plainly([model(0)], [1, 1, 1]))
    oidet_command("fuse", "b.csv", "b.csv", "--out=f.csv")
    assert pd.read_csv("f.csv").empty


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(ImageID=t.ImageID + "x"), "no image in common"),
        (lambda t: t.assign(LabelName="/m/01"), "no class in common"),
        (lambda t: in_pixels(t).drop(columns="width"), "the size of photo"),
        (lambda t: t.assign(XMin=t.XMax, XMax=t.XMin), "swapped corners"),
        (lambda t: t.assign(Score=t.Score.mask(t.index == 140)), "b.csv, row 142: Score is"),
        (lambda t: t.assign(XMax=t.XMax.mask(t.index == 140, 90)), "row 142: XMax is 90"),
        (lambda t: in_pixels(t).assign(width=200 + t.index // 140), "another"),
    ],
)
def test_files_that_do_not_fit_are_refused(change, message, refusal):
    model(0).to_csv("a.csv"), change(model(1)).to_csv("b.csv")
    assert message in refusal("fuse", "a.csv", "b.csv", "--out=f.csv")
    assert not Path("f.csv").exists()


def test_wrong_settings_and_ids_are_refused(refusal):
    write("a.json", json.dumps(as_results(model(0), category="LabelName")))
    write("b.json", Path("a.json").read_text().replace("hen", "owl"))
    command = ("fuse", "a.json", "b.json", "--out=f.json")
    assert "category_id 3 is owl in b.json and hen" in refusal(*command)
    assert "2 files and 1 --weights" in refusal(*command, "--weights=2")
    assert "above 0" in refusal(*command, "--weights", 1, 0)
    assert "only with --conf-type avg" in refusal(*command, "--allows-overflow", "--conf-type=max")
    assert "one of the inputs" in refusal(*command, "--out=a.json")
