"""Mistakes, the page in a browser, the W&B workspace and the notebooks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, metrics, split_of
from plain_rules import PARENTS, as_tables, average_precisions, random_case

from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.data.truth import open_truth
from oidet.evaluator import read_inputs
from oidet.reports.findings import Findings
from oidet.reports.workspace import define_workspace
from oidet.scoring.bootstrap import weighted_aps
from oidet.scoring.matching import match
from oidet.scoring.mistakes import KINDS, classify
from oidet.scoring.protocols import choose_protocol

HOSTILE = "</script><img src=x onerror=alert(1)>"


def test_kinds_of_mistakes():
    truth = split_of(
        Classes.named("ab"), [(0, 0, [0, 0, 0.4, 0.4], 0), (0, 1, [0.6, 0.6, 1, 1], 0)]
    )
    corners = [
        [0, 0, 0.4, 0.4],
        [0, 0, 0.4, 0.35],
        [0, 0, 0.4, 0.1],
        [0.6, 0.6, 1, 1],
        [0, 0.7, 0.2, 1],
    ]
    found = Detections(
        np.zeros(5, int), np.zeros(5, int), np.linspace(1, 0.5, 5), np.array(corners)
    )
    matches = match(truth, found, protocol := choose_protocol("tsd"))
    assert [KINDS[k] for k in classify(truth, found, matches.take(~matches.hit), protocol)] == list(
        KINDS
    )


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


def test_the_report_in_a_browser(trained, oidet_command):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    names = [HOSTILE, *(f"Class {i}" for i in range(600))]
    boxes = pd.DataFrame(
        {"ImageID": "a", "LabelName": names, "XMin": 0, "XMax": 1, "YMin": 0, "YMax": 1}
    )
    boxes.to_csv("boxes.csv")
    boxes.assign(
        Score=np.linspace(1, 0, 601), XMax=[1 if i == 77 else 0.3 for i in range(601)]
    ).to_csv("found.csv")
    oidet_command("score", "--boxes=boxes.csv", "--predictions=found.csv", "--report=page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        troubles = []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog))
        page.on(
            "request", lambda request: request.url.startswith("http") and troubles.append(request)
        )
        page.goto(Path("page.html").resolve().as_uri())
        rows = page.locator("#classes tbody tr:visible")
        assert rows.count() == page.locator("#scatter circle").count() == 601
        page.get_by_role("button", name="AP", exact=True).click()
        assert "Class 76" in rows.first.inner_text()
        page.fill("#search", "ONERROR")
        assert (
            rows.count() == 1 and HOSTILE in rows.inner_text() and not page.locator("img").count()
        )
        page.goto((trained / "report.html").as_uri())
        assert f"{100 * metrics(trained)['mAP']:.1f}" in page.inner_text(".own")
        assert page.locator("figure image").count() == page.locator("rect.predicted").count() > 4
    assert not troubles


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


@pytest.mark.parametrize("name", ["1-the-long-tail", "2-group-against-class-aware"])
def test_notebooks_run(name, small, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source = f"DATASET, TRAINING = 'dataset.root={small}', 'trainer.max_steps=2'"
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("Error" in output.get("text", "") for output in outputs)
