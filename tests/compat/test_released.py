"""What the first release stored still opens, and a run keeps its folder and its identity."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint, metrics, settings, train

from oidet.config.compose import settings_of
from oidet.config.request import Request
from oidet.config.sweeps import Sweep
from oidet.runs.identity import folder_for

SHORT = ("trainer.max_steps=1", "trainer.limit_val_batches=0")


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet"])
def test_format_1_predicts_and_resumes_as_it_did(name, oidet_command, refusal):
    with tarfile.open(ROOT / "tests/compat/fixtures/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())[name]
    assert checkpoint(name)["oidet"]["format"] == metrics(name)["format"] == 1
    scoring = ("dataset.root=data", "run_dir=scored", "trainer.limit_val_batches=1")
    oidet_command(
        "eval", f"checkpoint={name}/checkpoints/last.ckpt", *scoring, "trainer.accelerator=cpu"
    )
    rows = Path("scored/predictions.csv").read_text().splitlines()[1:]
    ours, theirs = (row.split(",") for row in (rows[0], expected["first_detection"]))
    assert (len(rows), ours[:2]) == (expected["detections"], theirs[:2])
    assert list(map(float, ours[2:])) == pytest.approx(list(map(float, theirs[2:])), abs=1e-5)

    command = ["train", *expected["settings"], f"run_dir={name}"]
    output = oidet_command(*command, "trainer.max_steps=2")
    assert "is finished" in output and "made by other code: oidet was 0.1.0" in output
    for change in ("recipe.lr=0.5", "loss=focal", "augmentation=none", "init_from=other.ckpt"):
        assert change.partition("=")[0] in refusal(*command, change).partition("\n")[2]
    shutil.copytree(name, "before")
    oidet_command(*command, "trainer.max_steps=5")
    weights = checkpoint(name)["state_dict"]
    for key, values in expected["biases_at_step_5"].items():
        torch.testing.assert_close(weights[key], torch.tensor(values), rtol=0, atol=2e-6)
    assert "95% interval" in oidet_command("compare", "before", name, "--resamples=20")


def default_folder(*overrides):
    return folder_for(settings_of("train", overrides).values | {"micro_batch": 8}, "run").name


def sweep_folder(*overrides):
    return Sweep.planned(Request.of("train", ["seed=0,1", *overrides], sweeping=True)).folder


def test_default_folders_are_the_first_releases():
    circumstances = ("checkpoint_minutes=1", "dataset.cache=x", "workers=3", "logger=tensorboard")
    assert default_folder() == default_folder(*circumstances) == "run-6cad9f"
    assert default_folder("augmentation=none") != default_folder()
    assert sweep_folder() == sweep_folder(*circumstances) == Path("runs/sweep-05f7f1")
    Path("runs/sweep-4b0fd4").mkdir(parents=True)
    assert sweep_folder("checkpoint_minutes=1") == Path("runs/sweep-4b0fd4")


def test_init_from_counts_by_its_content(small, trained, oidet_command, refusal):
    shutil.copy(trained / "checkpoints/last.ckpt", "a.ckpt")
    shutil.copy("a.ckpt", "b.ckpt")
    first = default_folder("init_from=a.ckpt")
    assert default_folder("init_from=b.ckpt") == first
    train(small, "run", *SHORT, "init_from=a.ckpt")
    assert "is finished" in oidet_command(
        "train", *settings(small, "run", *SHORT, "init_from=b.ckpt")
    )
    shutil.copy("run/checkpoints/last.ckpt", "a.ckpt")
    assert default_folder("init_from=a.ckpt") != first
    assert "init_from: weights" in refusal(
        "train", *settings(small, "run", *SHORT, "init_from=a.ckpt")
    )
    Path("a.ckpt").unlink()
    assert train(small, "run", *SHORT, "init_from=a.ckpt", "trainer.max_steps=2")["step"] == 2


def test_a_change_in_a_users_code_is_reported(small, oidet_command):
    source = Path("my_schedule.py")
    source.write_text("def constant(step, total_steps, pass_steps):\n    return 1\n")
    command = ["train", *settings(small, "run", *SHORT, "+schedule._target_=my_schedule.constant")]
    assert "other code" not in oidet_command(*command) + oidet_command(*command)
    source.write_text(source.read_text().replace("1", "2"))
    assert "made by other code: my_schedule was" in oidet_command(*command)
