"""A run never loses or corrupts its work, and an accident gives one line with the remedy."""

import os
import resource
import sys
from pathlib import Path

import pytest
from helpers import (
    SPY,
    assert_same_weights,
    checkpoint,
    finish,
    history,
    metrics,
    settings,
    start,
    train,
    wait_for,
)

from oidet.training.module import DetectionModule

pytestmark = pytest.mark.slow
RUN = ("trainer.max_steps=4", "trainer.limit_val_batches=1", "checkpoint_minutes=0")


def one_line(output, text):
    assert "Traceback" not in output and text in output, output


@pytest.fixture(scope="module")
def whole(small, tmp_path_factory):
    train(small, folder := tmp_path_factory.mktemp("whole"), *RUN)
    return folder


def test_a_second_job_is_refused_and_a_dead_one_blocks_nothing(small, whole, refusal):
    options = settings(small, "run", *RUN, "workers=1")
    first = start([*SPY, "train", *options], SPY_FAULT="PAUSE@2")
    wait_for(Path("paused-0").exists)
    before = Path("run/config.yaml").read_text()
    assert "Another job is running in run" in refusal("train", *options, "max_unreadable=5")
    assert Path("run/config.yaml").read_text() == before
    first.kill()  # its loader worker lives on for some seconds
    first.wait()
    train(small, "run", *RUN)
    finish(first, -9)
    assert_same_weights("run", whole)


def test_ctrl_c_saves_and_says_so(small, whole):
    command = [*SPY, "train", *settings(small, "run", *RUN, "checkpoint_minutes=15", "workers=1")]
    one_line(finish(start(command, SPY_FAULT="SIGINT@1"), 130), "Stopped by Ctrl-C at step 2")
    assert checkpoint("run")["global_step"] == 2
    train(small, "run", *RUN)
    assert_same_weights("run", whole)


def zeroed(data):
    middle = len(data) // 2
    return data[:middle] + bytes(1 << 16) + data[middle + (1 << 16) :]


@pytest.mark.parametrize(
    "damage", [zeroed, lambda data: data[:-999], lambda data: b""], ids=range(3)
)
def test_a_damaged_checkpoint_gives_way_to_the_previous(
    damage, small, whole, oidet_command, refusal
):
    train(small, "run", *RUN, "trainer.max_steps=3")
    last = Path("run/checkpoints/last.ckpt")
    last.write_bytes(damage(last.read_bytes()))
    assert "last.ckpt is" in refusal("eval", f"checkpoint={last}")
    Path("run/checkpoints/best.json").write_text("")
    output = oidet_command("train", *settings(small, "run", *RUN))
    assert "Going back to previous.ckpt, at step 2" in output and "best.json is damaged" in output
    assert_same_weights("run", whole)
    for path in last.parent.glob("*.ckpt"):
        path.write_bytes(damage(path.read_bytes()))
    assert "No earlier checkpoint is whole" in refusal("train", *settings(small, "run", *RUN))


def test_after_a_divergence_a_run_goes_on_at_a_lower_rate(small, whole, refusal, monkeypatch):
    options, step = (*RUN, "trainer.log_every_n_steps=1"), DetectionModule.training_step
    command = ["train", *settings(small, "run", *options)]
    assert "needs a checkpoint" in refusal(*command, "resume_lr_scale=0.5")
    with monkeypatch.context() as patch:
        poisoned = lambda self, batch: step(self, batch) / (self.global_step != 2)  # noqa: E731
        patch.setattr(DetectionModule, "training_step", poisoned)
        assert "add resume_lr_scale=0.5" in refusal(*command)
    assert "resume_lr_scale" in refusal(*command, "recipe.lr=1e-3")
    train(small, "run", *options, "resume_lr_scale=0.5", "trainer.max_steps=3")
    result = train(small, "run", *options)  # it stays, without being given again
    assert result["training"]["lr_changes"] == [{"step": 2, "scale": 0.5}]
    rates = [
        [row["train/lr"] for row in history(run) if "train/lr" in row] for run in ("run", whole)
    ]
    assert rates[0][-1] == pytest.approx(rates[1][-1] / 2)
    assert "would have no effect" in refusal(*command, "resume_lr_scale=0.1")


def test_a_full_disk_keeps_the_last_checkpoint(small, whole, refusal):
    train(small, "run", *RUN, "trainer.max_steps=2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        message = refusal("train", *settings(small, "run", *RUN))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be written: File too large. Make room" in message and "\n" not in message
    assert checkpoint("run")["global_step"] == 2 and not list(Path("run").rglob(".partial*"))
    train(small, "run", *RUN)
    assert_same_weights("run", whole)


def test_a_killed_loader_worker(small):
    command = [*SPY, "train", *settings(small, "run", "workers=1")]
    one_line(finish(start(command, SPY_FAULT="WORKER@1"), 1), "A loader worker has died")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_other_with_a_line(rank, small):
    process = start(
        [*SPY, "train", *settings(small, "run", *RUN, "trainer.devices=2")],
        SPY_FAULT="RANK@2",
        SPY_RANK=rank,
    )
    output = process.communicate(timeout=200)[0]
    assert process.returncode
    one_line(output, "has died")


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(small, refusal, oidet_command, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-1)'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    message = refusal("train", *settings(small, "run", "trainer.accelerator=auto"))
    assert "NVIDIA H100, but PyTorch" in message
    assert "on 1 × CPU in float32" in oidet_command("train", *settings(small, "run", *RUN))


WINDOWS = """
import enum, multiprocessing, os, signal, sys
import pytorch_lightning.trainer.connectors.signal_connector as connector

connector._IS_WINDOWS = True
names = {x.name: x.value for x in signal.Signals}
kept = {name: names[name] for name in ("SIGINT", "SIGTERM", "SIGABRT", "SIGILL", "SIGSEGV")}
signal.valid_signals = lambda: set(kept.values())
for name in ["SIGUSR1", "SIGUSR2", "SIGKILL", "sigwaitinfo", "sigtimedwait"]:
    delattr(signal, name)
signal.Signals = enum.IntEnum("Signals", kept)
for name in ("sched_getaffinity", "killpg", "getpgid"):
    delattr(os, name)
sys.modules["resource"] = None

if __name__ == "__main__":
    from oidet.cli.main import main

    multiprocessing.set_start_method("spawn")
    main(["train", *sys.argv[1:]])
    main(["predict", "run/checkpoints/last.ckpt", "data", "--out=found.csv"])
"""


def test_one_device_works_without_fork_posix_signals_or_utf_8(small, whole):
    """As far as Linux can imitate Windows. macOS lacks a part of the same things."""
    Path("windows.py").write_text(WINDOWS)
    Path("data").symlink_to(small / "OpenImages/validation")
    options = settings(small, "run", *RUN, "workers=1")
    locale = {
        "PYTHONIOENCODING": "cp1252",
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": 0,
        "PYTHONUTF8": 0,
    }
    finish(start([sys.executable, "windows.py", *options], **locale))
    assert_same_weights("run", whole)
    assert metrics("run")["mAP"] == metrics(whole)["mAP"] and Path("found.csv").exists()
