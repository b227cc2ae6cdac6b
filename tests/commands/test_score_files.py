"""`oidet score` on files as people save them, and on files that cannot be scored."""

import csv
import gzip
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import finish, start

import oidet
from oidet.data import class_files
from oidet.predictions.forms import read_prediction_table
from oidet.tables import delimited

FILES = {
    "boxes.csv": """ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf
0801961485534636,/m/dog,0.1,0.3,0.5,0.9,0
0801961485534636,/m/cat,0.5,0.9,0.1,0.5,1
2675713441079e56,/m/dog,0.2,0.4,0.6,0.8,-1
""",
    "labels.csv": """ImageID,LabelName,Confidence
2675713441079e56,/m/cat,0
0801961485534636,/m/dog,1
""",
    "predictions.csv": """ImageID,LabelName,Score,XMin,XMax,YMin,YMax
0801961485534636,/m/dog,0.9,0.1,0.3,0.5,0.9
0801961485534636,/m/cat,0.5,0.6,0.7,0.2,0.3
2675713441079e56,/m/cat,0.7,0.2,0.4,0.6,0.8
""",
    "classes.csv": "/m/dog,Dog\n/m/cat,House cat\n/m/animal,Animal\n",
    "hierarchy.json": json.dumps(
        {
            "LabelName": "root",
            "Subcategory": [
                {
                    "LabelName": "/m/animal",
                    "Subcategory": [{"LabelName": "/m/dog"}, {"LabelName": "/m/cat"}],
                }
            ],
        }
    ),
}
CLEAN = {"/m/dog": 0.5, "/m/cat": 0.5, "/m/animal": 0}
KAGGLE = """ImageId,PredictionString
0801961485534636,/m/dog 0.9 0.1 0.5 0.3 0.9 house_cat 0.5 0.6 0.2 0.7 0.3
ffff,
2675713441079e56,/m/cat 0.7 0.2 0.6 0.4 0.8
"""


def arguments(**changes):
    """Write the files. A change is a new text, a function of the old one, or None to leave out."""
    options = ["score", "--json=out.json"]
    for name, text in FILES.items():
        change = changes.get(Path(name).stem, text)
        if change is not None:
            content = change(text) if callable(change) else change
            content = content if isinstance(content, bytes) else content.encode()
            path = Path(name + ".gz" * content.startswith(b"\x1f\x8b"))
            path.write_bytes(content)
            options.append(f"--{Path(name).stem}={path}")
    return options


def written():
    return {c["id"]: c["ap"] for c in json.loads(Path("out.json").read_text())["classes"]}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def swap(old, new):
    return lambda text: text.replace(old, new, 1)


SAVED = {
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "bars": lambda t: t.replace(",", "|"),
    "decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda t: re.sub(r"(\d)\.(\d)", r'"\1,\2"', t),
    "byte-order mark": lambda t: "\ufeff" + t,
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "CR": lambda t: t.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n,,\n  \n"),
    "title": lambda t: "Export of 3 May\n\n" + t,
    "spaces": lambda t: t.replace(",", " , "),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "extra column": each_line(lambda line: line + ",note"),
    "gzip": lambda t: gzip.compress(t.encode()),
}
SAVED_WITH_HEADER = {
    "lower case": str.lower,
    "snake case": swap("ImageID,LabelName", "image_id,label_name"),
    "column order": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "names": lambda t: t.replace("/m/dog", "DOG").replace("/m/cat", "House cat"),
    "joined files with marks": lambda t: t + "\ufeff" + t.splitlines()[0] + "\n",
    "quotes after a space": lambda t: re.sub(r"(/m/\w+)", r' "\1"', t),
    "joined files": lambda t: t + t.splitlines()[0] + "\n",
    "index column": lambda t: "".join(f"{n or ''},{x}\n" for n, x in enumerate(t.splitlines())),
}


@pytest.mark.parametrize("block_bytes", [50, 1 << 20])
@pytest.mark.parametrize("form", SAVED | SAVED_WITH_HEADER)
def test_saved_forms_score_the_same(form, block_bytes, oidet_command, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    tables = ["boxes", "labels", "predictions"] + ["classes"] * (form in SAVED)
    oidet_command(*arguments(**dict.fromkeys(tables, (SAVED | SAVED_WITH_HEADER)[form])))
    assert written() == CLEAN


@pytest.mark.parametrize("suffix", [".csv", ".json", ".csv.gz"])
def test_reading_reserves_little_more_than_the_rows_need(suffix, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 40_000)
    boxes = np.random.default_rng(0).integers(100, 400, (20_000, 4))
    corners, path = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), Path("p" + suffix)
    if suffix == ".json":
        entry = {"image_id": 1, "category_id": 1, "score": 1}
        path.write_text(json.dumps([entry | {"bbox": box} for box in boxes.tolist()]))
    else:
        table = pd.DataFrame(corners, columns=["XMin", "YMin", "XMax", "YMax"])
        table.assign(ImageID="a", LabelName="b", Score=1).to_csv(path, index=False)
    read = read_prediction_table(path).numbers["corners"]
    assert (corners == read.T).all() and read.base.shape[1] <= 1.25 * len(boxes)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("oidet.predictions.coco_results.is_json", "predictions.csv does not fit in memory"),
        ("oidet.cli.score.evaluate", "oidet score ran out of memory"),
    ],
)
def test_running_out_of_memory_is_a_message(place, message, refusal, monkeypatch):
    monkeypatch.setattr(place, lambda *_: np.empty(1 << 60, np.uint8))
    assert message in refusal(*arguments())


def test_a_kaggle_submission_scores_the_same(oidet_command):
    oidet_command(*arguments(predictions=KAGGLE))
    assert written() == CLEAN


def test_dataframes_score_the_same():
    arguments()
    tables = {
        n: pd.read_csv(f"{n}.csv", dtype={"ImageID": str})
        for n in ("boxes", "labels", "predictions")
    }
    result = oidet.score(**tables, hierarchy="hierarchy.json", classes="classes.csv")
    assert oidet.score(tables["boxes"], pd.DataFrame([])).mAP == 0
    assert dict(result.to_frame()[["id", "ap"]].to_numpy()) == CLEAN


CYCLE = swap(
    '{"LabelName": "/m/dog"}', '{"LabelName": "Dog", "Subcategory": [{"LabelName": "Animal"}]}'
)
REFUSED = [
    ("predictions", swap("0.6,0.7", "60,70"), "row 3: XMin is 60, which looks like pixels"),
    ("predictions", swap("0.6,0.7", "0.7,0.6"), "row 3: swapped corners"),
    ("predictions", swap("cat,0.5", "cat,"), "row 3: Score is missing"),
    ("predictions", swap("cat,0.5", "cat,NaN"), "row 3: Score is NaN"),
    ("predictions", swap("cat,0.5", "cat,high"), "row 3: Score is 'high', not a number"),
    (
        "predictions",
        lambda t: "Title\n" + t.replace("\n", "\n\n").replace("0.7,0.2,0.4", ",0.2,0.4"),
        "row 8",
    ),
    ("predictions", swap("Score", "Rank"), "lacks the column(s) Score"),
    ("predictions", swap("/m/cat", "Dogg"), "row 3: unknown class 'Dogg'"),
    ("predictions", swap("0801961485534636", "8.01961E+14"), "row 2: the image id 8.01961E+14 was"),
    ("predictions", swap("0801961485534636", "801961485534636"), "spreadsheet"),
    ("predictions", lambda t: t[:-12], "row 4: 5 values, not 7; the file may be truncated"),
    ("predictions", lambda t: gzip.compress(t.encode())[:-15], "truncated"),
    ("predictions", lambda t: t.encode("utf-16"), "not UTF-8"),
    ("predictions", lambda t: re.sub(r"(?m)^\d", "x", t), "no image in common"),
    ("predictions", KAGGLE.replace("0.5 0.3", "0.3 0.05"), "row 2: swapped corners"),
    ("predictions", KAGGLE[:-5], "row 4: 5 values do not make whole predictions"),
    ("predictions", KAGGLE.replace("cat 0.7", "cat nan"), "row 4: Score is NaN"),
    ("boxes", swap("/m/cat", "/m/cow"), "row 3: unknown class '/m/cow'"),
    ("boxes", swap("0.5,1", "0.5,2"), "row 3: IsGroupOf is 2"),
    ("boxes", swap("YMax", "YMax,ymax"), "two columns named YMax"),
    ("boxes", "", "has no boxes"),
    ("classes", swap("House", '"House'), "row 2: a quote is not closed"),
    ("hierarchy", swap("Subcategory", "children"), "needs a Subcategory list"),
    ("labels", swap("cat,0", "cat,0.4"), "row 2: Confidence is 0.4"),
    ("classes", lambda t: t + "/m/dog,Hound\n", "row 4: the class '/m/dog' is listed twice"),
    ("hierarchy", CYCLE, "has a cycle"),
    ("hierarchy", lambda t: t[:-9], "not valid JSON"),
    ("hierarchy", "[" * 100_000, "nested"),
]


@pytest.mark.parametrize(("file", "change", "cause"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refusals_name_the_file_the_row_and_the_cause(file, change, cause, refusal):
    message = refusal(*arguments(**{file: change}))
    assert message.startswith(f"Error: {file}.")
    assert cause in message


@pytest.mark.parametrize("header", ["LabelName,DisplayName", "id,label", "class_id,class"])
def test_a_class_lists_header_is_no_class(header):
    Path("classes.csv").write_text(f"{header}\n/m/dog,Dog\n")
    assert class_files.read_classes("classes.csv").ids == ("/m/dog",)


def test_output_goes_through_a_link(oidet_command):
    Path("out.json").symlink_to("real.json")
    oidet_command(*arguments())
    assert Path("out.json").is_symlink() and written() == CLEAN


def test_an_ambiguous_name_is_refused(refusal):
    options = arguments(classes=lambda t: t + "/m/toy,Dog\n", predictions=swap("/m/dog", "Dog"))
    assert "both /m/dog and /m/toy" in refusal(*options)


@pytest.mark.parametrize(
    "text", ["", FILES["predictions.csv"].splitlines()[0], KAGGLE[:25] + "a,\n"]
)
def test_no_predictions_score_zero(text, oidet_command):
    assert "has no predictions" in oidet_command(*arguments(predictions=text))
    assert written() == dict.fromkeys(CLEAN, 0)


def test_warnings(oidet_command):
    stranger = arguments(predictions=lambda t: t + "ffff,/m/dog,1,0,1,0,1\n")
    assert "Ignored 1 predictions for 1 unknown images" in oidet_command(*stranger)
    assert written() == CLEAN
    assert "without image-level labels" in oidet_command(*arguments(labels=None))
    assert "Warning" not in oidet_command(*arguments(labels=None), "--protocol=tsd")
    assert "lack their ancestor" in oidet_command(*arguments())
    assert "Warning" not in oidet_command(*arguments(), "--expand-predictions")
    assert written()["/m/animal"] == 1
    assert "mmdet" in oidet_command(*arguments(), "--protocol=mmdet", "--no-expand-predictions")
    assert written()["/m/animal"] == 0


def test_names_stay_text(oidet_command):
    options = arguments(classes=lambda t: t.replace("Dog", "=1+1").replace("Animal", "[/red]"))
    assert "[/red]" in oidet_command(*options, "--csv=out.csv")
    with Path("out.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["protocol"], first["name"], first["ap"]) == ("official", "'=1+1", "0.5")


def test_scoring_imports_neither_torch_nor_pandas():
    program = f"""
import sys, oidet, oidet.cli.main
oidet.cli.main.main({arguments()})
oidet.score("boxes.csv", "predictions.csv"), oidet.iou
print("loaded:", [name for name in ("torch", "pandas") if name in sys.modules])"""
    assert "loaded: []" in finish(start([sys.executable, "-c", program]))


def test_real_files_as_users_have_them(reference, refusal):
    theirs, clean = reference / "as-users-have-them", reference / "scoring" / "photos"
    classes = class_files.read_classes(clean / "classes.csv")
    assert (
        class_files.read_classes(theirs / "classes-saved-by-a-spreadsheet.csv").ids == classes.ids
    )
    trees = map(
        class_files.read_tree, (theirs / "fiftyone-hierarchy.json", clean / "hierarchy.json")
    )
    assert len({class_files.with_hierarchy(classes, tree) for tree in trees}) == 1
    submission = theirs / "submission-with-swapped-corners.csv"
    assert "XMin YMin XMax YMax" in refusal(
        "score", "--boxes", clean / "boxes.csv", "--predictions", submission
    )
