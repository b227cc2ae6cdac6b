"""COCO results read by msgspec give what Python's parser gives for the whole file."""

import json
from pathlib import Path

import numpy as np
import pytest
from exports import coco_data, write

from oidet.data.layouts.coco import read_coco
from oidet.errors import InputError
from oidet.predictions import coco_results
from oidet.predictions.coco_results import parse_results, read_results


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(coco_results, "BATCH", 7)


def results(**more):
    rng = np.random.default_rng(0)
    return [
        {"image_id": n // 7, "category_id": n % 5, "score": rng.random() ** 20}
        | {"bbox": (rng.random(4) * 90).tolist()}
        | more
        for n in range(120)
    ]


def content(table):
    numbers = {key: values.tolist() for key, values in table.numbers.items()}
    return numbers, {key: text.rows() for key, text in table.text.items()}, table.has_files


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": "\t"}])
def test_regular_entries_need_no_look_at_each(style, monkeypatch):
    entries = results(file_name='é "1".jpg', category="hen [a: b]", area=None)
    for entry in entries:
        entry["segmentation"] = {"size": [1, 2], "counts": "a:[" * entry["category_id"]}
    path = write("r.json", "\ufeff" + json.dumps(entries, **style).replace("\n", "\r\n") + "\n")
    expected = content(parse_results(entries, "r"))
    monkeypatch.setattr(coco_results, "_checked", None)
    assert content(read_results(path)) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"category": "hen [old]"},
        {"category": "hen, old"},
        {"category": "}, {" * 300},
        {"category": None},
        {"image_id": "7"},
        {"score": "0.5"},
        {"segmentation": {"size": [1, 2], "counts": "a:["}},
        {"parts": [{"a": 1}] * 300},
    ],
)
@pytest.mark.parametrize("rows", [slice(1), slice(90, 91), slice(None)])
def test_other_entries_are_read_all_the_same(change, rows):
    entries = results(category="hen")
    for entry in entries[rows]:
        entry |= change
    path = write("r.json", json.dumps(entries))
    assert content(read_results(path)) == content(parse_results(entries, "r"))


def test_keys_in_another_order_are_not_taken_for_each_other():
    entries = results()
    for row in (0, 1, 50):
        entries[row] = {"category_id": 0} | entries[row]
    path = write("r.json", json.dumps(entries))
    assert content(read_results(path)) == content(parse_results(entries, "r"))


@pytest.mark.parametrize(
    "fault",
    [{"score": float("nan")}, {"image_id": None}, {"bbox": [1, 2, 3]}, {"bbox": [1, 2, -3, 4]}],
)
def test_a_fault_is_named_by_its_place_in_the_file(fault):
    entries = results()
    entries[99] |= fault
    with pytest.raises(InputError, match="result 100: "):
        read_results(write("r.json", json.dumps(entries)))


@pytest.mark.parametrize("cut", [1, 2, 40])
def test_a_truncated_file_is_refused(cut):
    with pytest.raises(InputError, match="not valid JSON, or truncated"):
        read_results(write("r.json", json.dumps(results())[:-cut]))


def test_outlines_are_skipped_only_where_every_object_has_a_bbox():
    data = coco_data(["1", "2"])
    for box in data["annotations"]:
        box["segmentation"] = [[0, 0, 40, 0, 40, 10]]
    whole = read_coco(write("a.json", json.dumps(data))).box_corners.tolist()
    del data["annotations"][0]["bbox"]
    write("a.json", json.dumps(data))
    assert read_coco(Path("a.json")).box_corners.tolist() == [[0, 0, 0.5, 0.25], *whole[1:]]
