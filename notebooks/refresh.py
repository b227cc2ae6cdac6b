"""Run the notebooks in one empty folder, and save their outputs.

    python notebooks/refresh.py [NOTEBOOK ...]

Their prose speaks of the saved figures, so read it again afterwards.
"""

import base64
import io
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from PIL import Image

PROGRESS = re.compile(r"^(Step|Detecting: batch) [\d,]+/.*\n", re.MULTILINE)
NO_WIDGETS = "ignore:IProgress not found"  # tqdm's warning, which names a path of the machine


def refresh(path, folder):
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
    client.execute(cwd=folder, env=os.environ | {"PYTHONWARNINGS": NO_WIDGETS})
    notebook.metadata.language_info = {"name": "python"}
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if "text" in output:
            output.text = PROGRESS.sub("", output.text)
        elif "image/png" in output.data:
            output.data.pop("image/jpeg", None)
            output.data["image/png"] = in_few_colours(output.data["image/png"])
    nbformat.write(notebook, path)


def in_few_colours(png):
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(small := io.BytesIO(), "PNG")
    return base64.b64encode(small.getvalue()).decode()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
            refresh(path, folder)
