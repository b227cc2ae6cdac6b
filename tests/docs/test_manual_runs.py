"""The manual's quick examples, run as a reader would run them, but with training cut short."""

import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import pytorch_lightning as pl
from manual import PAGES, blocks, commands, oidet_arguments, save
from PIL import Image, ImageDraw

import oidet
from oidet.cli.main import main

pytestmark = pytest.mark.docs

SHORT = ("trainer.max_steps=2", "trainer.accelerator=cpu", "workers=0", "global_batch=2")
TINY = (
    *("model.backbone=tiny", "model.backbone_weights=none"),
    *("model.short_side=64", "model.long_side=64"),
)


def shortened(settings):
    """Two steps, and a tiny backbone in place of one that would be downloaded."""
    return [*settings, *SHORT, *TINY]


@pytest.fixture
def folder(small, trained, tmp_path, monkeypatch):
    """A working folder with what the pages take for granted."""
    shutil.copytree(small, "data/toy")
    shutil.copytree(trained, "runs/mine")
    for split, count in (("train", 6), ("val", 3)):
        photos, labels = (Path("my-data", kind, split) for kind in ("images", "labels"))
        photos.mkdir(parents=True)
        labels.mkdir(parents=True)
        for number in range(count):
            photo = Image.new("RGB", (64, 64), (len(split), 90, 20 * number))
            ImageDraw.Draw(photo).ellipse((16, 16, 48, 48), ("red", "white", "blue")[number % 3])
            photo.save(photos / f"{split}{number}.jpg")
            (labels / f"{split}{number}.txt").write_text(f"{number % 3} 0.5 0.5 0.5 0.5\n")
    Path("my-data/data.yaml").write_text(
        "train: images/train\nval: images/val\nnames: [hen, duck, fox]\n"
    )
    shutil.copytree("my-data/images/val", "photos")
    train = oidet.train
    monkeypatch.setitem(vars(oidet), "train", lambda *x, **parts: train(*shortened(x), **parts))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def run_python(source, names):
    with pytest.MonkeyPatch.context() as patch:
        if "pl.Trainer(" in source:
            real = pl.Trainer
            patch.setattr(pl, "Trainer", lambda **x: real(**x | {"max_steps": 2}))
        exec(source, names)


def run_shell(script):
    for words in commands(script):
        command, *rest = oidet_arguments(words)
        main([command, *(shortened(rest) if command == "train" else rest)])
        for flag, path in pairwise(rest):
            assert flag not in ("--out", "--draw", "--report") or Path(path).exists()


@pytest.mark.parametrize("page", [x for x in PAGES if any(block.runs for block in blocks(x))])
def test_a_pages_quick_examples_run(page, folder):
    names = {}
    for block in blocks(page):
        if save(block) or not block.runs:
            continue
        if block.language == "python":
            run_python(block.text, names)
        else:
            run_shell(block.text)
    assert all((run.parent / "metrics.json").exists() for run in Path().rglob("config.yaml"))
