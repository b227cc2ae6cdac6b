"""The wheel, away from the checkout, under a user's own project."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint, finish, metrics, start

SHORT = (
    "trainer.max_steps=2",
    "trainer.limit_val_batches=1",
    "trainer.accelerator=cpu",
    "workers=0",
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    finish(start([*pip, "--target", folder / "site", wheel]))
    return folder / "site"


@pytest.fixture
def run(site):
    shutil.copytree(ROOT / "examples/extend", ".", dirs_exist_ok=True)

    def run(*command, code=0):
        return finish(start([sys.executable, *command], PYTHONPATH=site), code)

    run("draw_data.py")
    return run


@pytest.mark.slow
def test_each_of_the_nine_parts_alters_the_result(run, site, small):
    assert str(site) in run("-c", "import oidet.config.files as c; print(c.CONF)")
    shutil.copytree(small, "data/toy")
    run("one_at_a_time.py", *SHORT)
    weights = {path.name: checkpoint(path)["state_dict"] for path in Path("runs").iterdir()}
    plain = weights.pop("nothing")
    alike = {
        name
        for name, own in weights.items()
        if all(torch.equal(own.get(k, v + 1), v) for k, v in plain.items())
    }
    assert len(weights) == 9 and alike == {"logger"}
    assert Path("runs/logger/notes.txt").read_text().startswith("Step 2: ")
    assert Path("runs/nothing/report.html").exists()


@pytest.mark.slow
def test_all_nine_from_a_config_and_then_only_with_trust(run, site):
    oidet = site / "bin/oidet"
    options = ("trainer.max_steps=60", "recipe.warmup_steps=5", "run_dir=run", *SHORT[2:])
    run(oidet, "train", "--config-dir", "conf", "experiment=mine", *options)
    assert metrics("run")["mAP"] > 0.1 and Path("run/notes.txt").exists()
    last = "run/checkpoints/last.ckpt"
    Path("mine/__init__.py").write_text("open('imported', 'w')")
    assert "--trust-code" in run(oidet, "predict", last, "data/discs", "--out=a.csv", code=1)
    assert not Path("imported").exists()
    output = run(
        oidet, "eval", f"checkpoint={last}", "trust_code=true", "run_dir=again", *SHORT[2:]
    )
    assert metrics("again")["mAP"] == pytest.approx(metrics("run")["mAP"], abs=1e-6), output
