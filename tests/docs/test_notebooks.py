"""The notebooks run, and their saved outputs are fit to publish."""

import json
import re
import shutil

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_saved_from_one_clean_run(name):
    cells = code_cells(nbformat.read(ROOT / "notebooks" / name, 4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and all(output.output_type != "error" for output in outputs)
    texts = [x.get("text") or x.data.get("text/plain") for x in outputs]
    assert not re.search(r"/(home|Users|root|tmp)/|site-packages", json.dumps(texts))


@pytest.mark.docs
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs(name, small, tmp_path):
    shutil.copytree(small, "data/toy")
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    saved = [any("data" in x for x in cell.outputs) for cell in code_cells(notebook)]
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source = "STEPS = 2"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    for cell, shows in zip(code_cells(notebook), saved, strict=True):
        assert cell.outputs or not shows, f"This cell no longer shows anything:\n{cell.source}"
    assert list(tmp_path.glob("runs/*/report.html"))
