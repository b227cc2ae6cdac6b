"""The page in a browser, and the W&B workspace."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from exports import voc
from helpers import history, metrics, settings
from plain_rules import PARENTS, as_tables, average_precisions, random_case

from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.predictions import forms
from oidet.predictions.score import read_inputs
from oidet.predictions.truth import open_truth
from oidet.reports import html
from oidet.reports.findings import Findings
from oidet.reports.page import charts
from oidet.reports.wandb import define_workspace
from oidet.scoring.bootstrap import Evidence, weighted_aps
from oidet.scoring.matching import Matches
from oidet.scoring.protocols import choose_protocol
from oidet.scoring.result import class_result

HOSTILE = "</script><img src=x onerror=alert(1)>"
TINY = ("model.backbone=tiny", "model.backbone_weights=none", "model.short_side=64")


def test_weighting_equals_repeating_images():
    rng, protocol = np.random.default_rng(0), choose_protocol("mmdet")
    boxes, labels, predictions = random_case(1)
    predictions = [(i, c, rng.random(), box) for i, c, _, box in predictions]
    tables = as_tables(boxes, labels, predictions)
    table = tables.pop("predictions")
    inputs = read_inputs(lambda: open_truth(**tables), table, protocol.name)
    truth, counts = inputs.truth, rng.integers(0, 4, (len(inputs.truth), 6), np.uint8)
    evidence = Findings(
        truth, inputs.detections, protocol, {}, None, np.arange(len(truth))
    ).evidence()
    weighted = weighted_aps(evidence, list(truth.classes.ids), [counts])
    for column, aps in zip(counts.T, weighted.T, strict=True):
        copies = dict(zip(map(bytes.decode, truth.ids), column, strict=True))
        case = [
            [(f"{r[0]}-{n}", *r[1:]) for r in rows for n in range(copies.get(r[0], 0))]
            for rows in (boxes, labels, predictions)
        ]
        ours = {
            name: ap for name, ap in zip(truth.classes.ids, aps, strict=True) if not np.isnan(ap)
        }
        assert ours == pytest.approx(average_precisions(*case, PARENTS, "mmdet"))


@pytest.mark.parametrize("share_of_hits", [0, 0.002, 0.5, 1])
def test_weighting_holds_along_long_runs_of_heavy_predictions(share_of_hits):
    rng, rows = np.random.default_rng(0), 1500
    image, score = rng.integers(0, 9, rows), rng.permutation(rows) / rows
    matches = Matches(image, 0 * image, score, rng.random(rows) < share_of_hits, np.arange(rows))
    counts = np.column_stack([np.full(9, 255), rng.integers(0, 3, (9, 4))]).astype(np.uint8)
    evidence = Evidence(("a",), np.arange(9), image, 0 * image, matches)
    expected = []
    for copies in counts[image].T:
        repeated = score.repeat(copies), matches.hit.repeat(copies)
        expected.append(class_result("a", "a", *repeated, len(repeated[0]), False).ap)
    assert weighted_aps(evidence, ["a"], [counts])[0] == pytest.approx(expected)


@pytest.fixture
def browser():
    """A page in Chromium. A script error, a dialog or a request to the network fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        troubles = []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog))
        page.on(
            "request", lambda request: request.url.startswith("http") and troubles.append(request)
        )
        yield page
    assert not troubles


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def shown_photos(page):
    pictures = "nodes => nodes.map(node => getComputedStyle(node).backgroundImage)"
    return page.locator(".photo:visible").evaluate_all(pictures)


def test_the_report_in_a_browser(browser, trained, oidet_command):
    """Each class has one box on a photo of its own. One is found, one misnamed, the rest missed."""
    names = [HOSTILE, *(f"Class {i}" for i in range(600))]
    corners = {"XMin": 0, "XMax": 1, "YMin": 0, "YMax": 1}
    boxes = pd.DataFrame(
        {"ImageID": [f"<i>{i}" for i in range(601)], "LabelName": names, **corners}
    )
    boxes.to_csv("boxes.csv")
    boxes.iloc[[0, 77]].assign(Score=0.9, LabelName=["Class 5", "Class 76"]).to_csv("found.csv")
    files = ("--boxes=boxes.csv", "--predictions=found.csv", "--protocol=voc")
    oidet_command("score", *files, "--report=page.html")
    browser.goto(Path("page.html").resolve().as_uri())
    rows = browser.locator("#classes tbody tr:visible")
    assert rows.count() == browser.locator("#scatter circle").count() == 601
    browser.get_by_role("button", name="AP", exact=True).click()
    assert "Class 76" in rows.first.inner_text()
    assert (
        browser.locator("#costs tr", has_text="Missed").locator("td").nth(1).inner_text() == "599"
    )
    assert browser.locator("#confusions td").all_inner_texts() == [
        HOSTILE,
        "Class 5",
        "1 of 1",
        "100.0%",
    ]
    browser.fill("#search", "ONERROR")
    assert rows.count() == 1 and HOSTILE in rows.inner_text()
    rows.locator("a").click()
    assert browser.locator("figcaption:visible").inner_text().endswith("<i>0")
    assert browser.locator("#chosen option:checked").inner_text() == HOSTILE
    assert browser.locator(".unfound:visible").count() == 1 and not browser.locator("img").count()
    assert fits_a_phone(browser)

    browser.goto((trained / "report.html").as_uri())
    result = metrics(trained)
    assert f"{100 * result['mAP']:.1f}" in browser.inner_text(".own")
    assert browser.locator(".figures div").count() == 3
    assert f"{100 * max(result['mistake_costs'].values()):.1f}" in browser.inner_text("#costs")
    assert browser.locator("#sizes tbody tr").count() > 1
    assert len(browser.get_attribute("polyline.training", "points").split()) == 3
    assert "lr: 0.004" in browser.inner_text("#settings")
    surest = shown_photos(browser)
    browser.select_option("#chosen", label="Round")
    assert len(surest) > 4 and surest != (own := shown_photos(browser)) and own
    assert all(photo.startswith('url("data:image/webp') for photo in surest + own)
    assert fits_a_phone(browser)


def test_a_report_without_predictions_or_other_classes(oidet_command):
    Path("boxes.csv").write_text("ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0,1,0,1\n")
    Path("found.csv").write_text("ImageID,LabelName,Score,XMin,XMax,YMin,YMax\n")
    oidet_command("score", "--boxes=boxes.csv", "--predictions=found.csv", "--report=page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "Missed: cat" in page and "confused" not in page and "Wrong class" not in page


def test_formulas_stay_text_in_predictions_and_are_read_back():
    names = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", "'=quoted", "-plain_4.jpg", "it's"]
    classes, each = Classes(tuple(names), tuple(names)), np.arange(len(names))
    found = Detections(each, each, np.ones(len(each)), np.tile([0.0, 0, 1, 1], (len(each), 1)))
    forms.write_csv(Path("found.csv"), found, names, classes)
    written = pd.read_csv("found.csv")
    assert (
        list(written.ImageID) == list(written.LabelName) == [f"'{x}" for x in names[:5]] + names[5:]
    )
    for source in ("found.csv", written):
        table = forms.read_prediction_table(source)
        assert table.text["ImageID"].rows() == table.text["LabelName"].rows() == names


def test_photos_shrink_until_the_page_fits(monkeypatch):
    monkeypatch.setattr(html, "MAX_BYTES", 200_000)
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    html.write_page(Path("a.html"), "base.html", {"title": ""}, lambda _: noise, [0], range(20))
    page = Path("a.html").read_bytes()
    assert page.count(b"data:image/webp") == 20 and 100_000 < len(page) <= 200_000


def test_fully_labelled_balanced_data_shows_only_what_applies(oidet_command):
    voc("d", "d", [f"p{i}" for i in range(12)])
    options = ("dataset=auto", "trainer.max_steps=1", *TINY)
    output = oidet_command("train", *settings("d", "run", *options))
    page = Path("run/report.html").read_text(encoding="utf-8").partition("<body>")[2]
    for word in ("mmdet", "official", "tsd", "ancestors", "descendants", "rare"):
        assert word not in output and word not in page.partition("<script>")[0]
    assert set(metrics("run")["protocols"]) == {"voc"}
    assert not {"val/mAP_official", "val/mAP_mmdet", "val/mAP_tsd"} & set(history("run")[-1])


def test_curves_survive_a_resume_and_a_divergence():
    rows = [{"step": step, "train/loss": 1000 / step} for step in range(1, 1001)]
    rows += [{"step": 500, "val/mAP": 0.2}, {"step": 1000, "val/mAP": 0.9}]
    rows += [{"step": 1000, "val/mAP": 0.4}, {"step": 1001, "train/loss": float("nan")}]
    loss, score = charts(rows, ["rare"])
    assert len(loss.lines["training"]) == 200 and np.isfinite(loss.lines["training"]).all()
    assert score.lines == {"all": [[0.5, 0.5], [1, 1]]} and score.y_ticks[-1] == (1, "40")


def test_the_workspace_plots_what_runs_log(trained):
    workspace = define_workspace("team", "oidet")
    spec = workspace._to_model().spec.model_dump_json(by_alias=True)
    logged = {
        key
        for line in (trained / "history.jsonl").read_text().splitlines()
        for key in json.loads(line)
    }
    plotted = {
        getattr(y, "name", y)
        for s in workspace.sections
        for p in s.panels
        for y in getattr(p, "y", ())
    }
    assert plotted - logged == {"published/group", "published/class_aware"}
    assert "sampler" in json.dumps(json.loads(spec)["section"]["runSets"][0]["grouping"])
