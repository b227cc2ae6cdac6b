"""Our two classes under a Trainer of the user's own, and Lightning's parts under our command."""

import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    OIDET,
    assert_same_weights,
    checkpoint,
    finish,
    history,
    metrics,
    settings,
    start,
    train,
)
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import oidet

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning"
)
STEPS = 7  # an epoch of `small` has 6


def sized(small):
    return f"dataset.root={small}", "global_batch=8", "micro_batch=2"


def stock(**flags):
    return pl.Trainer(accelerator="cpu", enable_progress_bar=False, **flags)


@pytest.mark.slow
def test_a_stock_trainer_gives_the_commands_weights(small):
    train(small, "run", f"trainer.max_steps={STEPS}", "ema=0.9")
    module, data = oidet.build(*sized(small), "ema=0.9")
    trainer = stock(max_steps=STEPS)
    trainer.fit(module, data)
    assert data.training.epoch_steps < STEPS
    torch.testing.assert_close(module.state_dict(), checkpoint("run")["state_dict"], rtol=0, atol=0)
    (figures,) = trainer.validate(module, data, verbose=False)
    assert figures["val/mAP"] == metrics("run")["mAP"]

    # Lightning's own checkpoint, goes on to the same weights.
    (saved,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    bare = oidet.DetectionModule.load_from_checkpoint(saved, ema=0.9)
    with pytest.raises(oidet.InputError, match="this module has none"):
        stock(max_steps=STEPS + 1, logger=False).fit(bare, data, ckpt_path=saved)
    again, data = oidet.build(*sized(small), "ema=0.9")
    stock(max_steps=STEPS + 1).fit(again, data, ckpt_path=saved)
    train(small, "run", f"trainer.max_steps={STEPS + 1}", "ema=0.9")
    torch.testing.assert_close(again.state_dict(), checkpoint("run")["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_stock_trainer_gives_the_commands_weights_on_two_ranks(small):
    Path("stock.py").write_text(f"""
import oidet, pytorch_lightning as pl
trainer = pl.Trainer(max_steps={STEPS}, devices=2, accelerator="cpu")
trainer.fit(*oidet.build(*{sized(small)}))
trainer.save_checkpoint("stock/checkpoints/last.ckpt")""")
    finish(start([sys.executable, "stock.py"]))
    options = settings(small, "run", f"trainer.max_steps={STEPS}", "trainer.devices=2")
    assert "training_step" in finish(start([*OIDET, "train", *options, "+trainer.profiler=simple"]))
    assert_same_weights("stock", "run")


@pytest.mark.parametrize(
    "flag",
    [
        {"accumulate_grad_batches": 2},
        {"limit_train_batches": 1},
        {"overfit_batches": 1},
        {"gradient_clip_val": 1},
        {"precision": "bf16-true"},
    ],
    ids=lambda flag: next(iter(flag)),
)
def test_a_flag_that_would_train_wrongly_is_refused_by_name(flag, small):
    with pytest.raises(oidet.InputError, match=next(iter(flag))):
        stock(max_steps=1, **flag).fit(*oidet.build(*sized(small)))


def test_with_no_hydra_and_lightnings_own_parts(small):
    data = oidet.DetectionData(
        oidet.Dataset("toy", small), "group", global_batch=8, limit_val_batches=2
    )
    network = oidet.RetinaNet(len(data.classes), "tiny", short_side=96, channels=16, head_convs=0)
    detector = oidet.Detector(network, data.classes, score_threshold=0)
    module = oidet.DetectionModule(detector, optimizer=partial(torch.optim.AdamW, lr=1e-3))
    stock(fast_dev_run=True).fit(module, data)
    best = ModelCheckpoint("kept", monitor="val/mAP", mode="max")
    stop = EarlyStopping("val/mAP", min_delta=1, patience=2, mode="max")
    trainer = stock(
        max_steps=50,
        val_check_interval=2,
        callbacks=[best, stop],
        logger=CSVLogger("logs"),
        log_every_n_steps=1,
        profiler="simple",
    )
    trainer.fit(module, data)
    rows = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert rows.dropna(subset="val/mAP").step.tolist() == [2, 4, 6]
    assert rows.dropna(subset="train/loss").step.tolist() == list(range(1, trainer.global_step + 1))
    assert "training_step" in trainer.profiler.summary()

    loaded = oidet.DetectionModule.load_from_checkpoint(best.best_model_path)
    (figures,) = stock().validate(loaded, data, verbose=False)
    assert figures["val/mAP"] == best.best_model_score
    photos = [photo for batch in stock().predict(loaded, data) for photo in batch]
    assert [photo["image_id"] for photo in photos] == [
        data.validation.truth.image_id(i) for i in range(4)
    ]
    assert all(photo["boxes"].shape == (100, 4) for photo in photos)


def test_early_stopping_finishes_a_run_and_tensorboard_sees_it(small, oidet_command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stop = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/mAP,mode:max,"
    stop += "min_delta:1,patience:1}"
    options = (f"+callbacks.stop={stop}", "+trainer.val_check_interval=3", "logger=tensorboard")
    result = train(small, "run", *options, "trainer.limit_val_batches=2")
    assert result["step"] == checkpoint("run")["global_step"] == 6
    assert [row["step"] for row in history("run") if "val/mAP" in row] == [3, 6]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val/mAP")
    assert (events[-1].step, events[-1].value) == (6, pytest.approx(result["mAP"]))
    command = settings(small, "run", *options, "trainer.limit_val_batches=2")
    assert "is finished" in oidet_command("train", *command)


def test_a_fast_dev_run_leaves_nothing(small, oidet_command):
    assert "saved nothing" in oidet_command(
        "train", *settings(small, "run", "+trainer.fast_dev_run=2")
    )
    assert not Path("run").exists()


def test_the_task_returns_the_map_to_a_sweeper(small, monkeypatch, oidet_command):
    from hydra._internal.core_plugins.basic_launcher import BasicLauncher

    returned, launch = [], BasicLauncher.launch
    monkeypatch.setattr(
        BasicLauncher, "launch", lambda *a, **k: returned.extend(launch(*a, **k)) or returned
    )
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/search.yaml").write_text("# @package hydra.sweeper.params\nseed: 0,1")
    options = settings(small, "sweep", "trainer.max_steps=1", "experiment=search")
    oidet_command("train", "-m", *options, "--config-dir=conf")
    assert [job.return_value for job in returned] == [
        metrics(f"sweep/seed-{i}")["mAP"] for i in (0, 1)
    ]
