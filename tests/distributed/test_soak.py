"""A two-rank run is killed at random moments, saves included, and must end as an unbroken one.

OIDET_SOAK_KILLS sets the number of kills: 20 for the full test, and by default 4.
"""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import OIDET, assert_same_weights, finish, metrics, settings, start, wait_for

pytestmark = pytest.mark.cluster
KILLS = int(os.environ.get("OIDET_SOAK_KILLS", 4))


def saving():
    return any(Path("run/checkpoints").glob(".partial*"))


def test_random_kills_change_nothing(small):
    options = (f"trainer.max_steps={12 * KILLS}", "trainer.devices=2", "workers=1", "ema=0.9")
    options += (
        "checkpoint_minutes=0",
        "+trainer.val_check_interval=5",
        "trainer.limit_val_batches=2",
    )
    finish(start([*OIDET, "train", *settings(small, "whole", *options)]))
    command, rng = [*OIDET, "train", *settings(small, "run", *options)], random.Random(0)
    in_saves = 0
    for kill in range(KILLS):
        moment = ("saving", "training", "saving", "starting")[kill % 4]
        before, process = _stamp(), start(command)
        if moment == "starting":
            time.sleep(rng.uniform(1, 8))
        else:
            wait_for(lambda before=before: _stamp() != before)
            time.sleep(rng.uniform(0, 0.8))
        others = [
            x for x in psutil.Process(process.pid).children() if "LOCAL_RANK=1" in _environment(x)
        ]
        while moment == "saving" and not saving() and process.poll() is None:
            time.sleep(0.001)
        with suppress(ProcessLookupError):
            victim = rng.choice([-process.pid, process.pid, *(x.pid for x in others)])
            os.kill(victim, signal.SIGKILL)  # the whole job, rank 0 or rank 1
        output = process.communicate(timeout=120)[0]
        in_saves += saving()
        assert process.returncode and "damaged" not in output, output
    finish(start(command))
    assert_same_weights("whole", "run")
    assert metrics("whole") == metrics("run")
    print(f"{KILLS} kills, {in_saves} of them inside a save")


def _stamp():
    with suppress(OSError):
        return Path("run/checkpoints/last.ckpt").stat().st_mtime_ns


def _environment(process):
    with suppress(psutil.Error):
        return [f"{key}={value}" for key, value in process.environ().items()]
    return []
