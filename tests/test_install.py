"""The wheel, away from the checkout."""

import sys
import zipfile
from pathlib import Path

from helpers import ROOT, finish, metrics, settings, start


def test_the_wheel_trains_from_another_folder(small, tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    program = "import oidet.cli.main as cli, oidet.cli.config as c; print(c.CONF); cli.main()"
    options = settings(small, "run", "trainer.max_steps=1", "trainer.limit_val_batches=2")
    output = finish(
        start([sys.executable, "-c", program, "train", *options], PYTHONPATH=tmp_path / "site")
    )
    assert str(tmp_path / "site/oidet/conf") in output
    assert metrics("run")["step"] == 1 and Path("run/report.html").exists()
