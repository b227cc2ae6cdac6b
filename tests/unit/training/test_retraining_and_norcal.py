"""The two methods that come after the features are learnt: classifier retraining and NorCal."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import yaml
from helpers import (
    assert_close,
    assert_same_weights,
    checkpoint,
    detector,
    long_tail_answers,
    metrics,
    settings,
    train,
)

import oidet
from oidet.detectors import calibration
from oidet.detectors.losses.focal import Focal
from oidet.detectors.losses.norcal import NorCal
from oidet.detectors.losses.seesaw import Seesaw

pytestmark = pytest.mark.slow

UNSCORED = "trainer.limit_val_batches=0"
CLASSIFIER = {f"network.roi_heads.box_predictor.cls_score.{x}" for x in ("weight", "bias")}


def changed(before, after, prefix="detector."):
    own = (key for key in after if key.startswith(prefix) and not after[key].equal(before[key]))
    return {key.removeprefix(prefix) for key in own}


class Watch(pl.Callback):
    def __init__(self):
        self._states, self._photos, self._rates = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, *_):
        self._states.append({key: x.clone() for key, x in module.state_dict().items()})
        self._photos.append({name for micro in batch for name in micro.ids})

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self._rates.append(optimizer.param_groups[0]["lr"])


def test_a_second_stage_trains_only_a_new_classifier_on_balanced_photos(small):
    options = ("recipe.epochs=0", "recipe.min_steps=3", "recipe.warmup_steps=0", UNSCORED)
    options += ("retrain_classifier=0.5", "sampler=group", "ema=0.9")
    oidet.train(*settings(small, "whole", *options), callbacks=(watch := Watch()))
    states = watch._states
    assert len(states) == 6 and len(changed(states[1], states[2])) > 20
    assert changed(states[3], states[5]) == changed(states[2], states[5], "average.") == CLASSIFIER
    rows = [states[i][f"average.{max(CLASSIFIER)}"].flatten() for i in (2, 3)]
    assert abs(torch.corrcoef(torch.stack(rows))[0, 1]) < 0.2
    assert watch._rates[:3] == watch._rates[3:] and watch._rates[0] > watch._rates[2]

    split = oidet.Dataset("toy", small).training()
    for steps, rounds in ((watch._photos[3:], True), (watch._photos[:3], False)):
        images = [i for i in range(len(split)) if split.image_id(i) in set().union(*steps)]
        seen = {label for i in images for label in split.box_class[split.box_rows(i)]}
        assert (len(seen) >= min(24, np.count_nonzero(split.class_images.lengths))) == rounds

    for steps in (3, 4, 6):
        train(small, "pieces", *options, f"trainer.max_steps={steps}")
    assert_same_weights("whole", "pieces")


def test_retrain_needs_only_the_run(small, oidet_command, refusal):
    own = ("model.head={name:standard}", "model.hidden=24", "loss=seesaw", "loss.p=0.5", "seed=3")
    own += ("sampler=repeat_factor", "recipe.repeat_threshold=0.5", "trainer.max_steps=2", UNSCORED)
    train(small, "first run", *own, "dataset.classes=[Warning_sign]", "augmentation=[flip]")
    oidet_command("retrain", "first run", "run_dir=second", "trainer.accelerator=cpu")
    before, after = (checkpoint(run)["state_dict"] for run in ("first run", "second"))
    assert changed(before, after) == {*CLASSIFIER, "network.loss.seen"}
    old, new = (yaml.safe_load(Path(x, "config.yaml").read_text()) for x in ("first run", "second"))
    assert new["sampler"]["name"] == "class_aware" and metrics("second")["step"] == 2
    for key in ("model", "loss", "seed", "global_batch", "micro_batch", "augmentation"):
        assert old[key] == new[key]

    printed = oidet_command("retrain", "first run", "loss=softmax", "run_dir=third")
    assert "cls_score starts afresh" in " ".join(printed.split())

    assert "no setting recipe.epocs" in refusal("retrain", "first run", "recipe.epocs=1")
    assert "not the directory of a finished" in refusal("retrain", "absent")
    Path("second/config.yaml").write_text("model: [")
    assert "is missing or damaged" in refusal("retrain", "second")
    old["model"]["head"] = {"_target_": "os.getcwd"}
    Path("first run/config.yaml").write_text(yaml.safe_dump(old))
    assert "--trust-code" in refusal("retrain", "first run")


def test_norcal_gives_its_authors_numbers(reference):
    given = long_tail_answers(reference, "norcal")
    logits = torch.tensor(given["logits"]).roll(1, dims=1)
    for case in given["cases"]:
        norcal = NorCal(case["gamma"], given["image_counts"])
        assert_close(oidet.Softmax().divided(logits, norcal.log_divisors), case["scores"])


@pytest.mark.parametrize("loss", [oidet.Softmax(), Seesaw(3), Focal()], ids=lambda x: x.name)
def test_norcal_follows_its_formula_and_keeps_that_ranking(loss):
    torch.manual_seed(0)
    logits, divisors = torch.randn(20, 3 + loss.extra_columns), torch.tensor([30.0, 3, 1])
    scores = loss.scores(logits)
    shares, rivals = scores / divisors, (lambda x: x.sum(1, True)) if loss.extra_columns else abs
    expected = shares / (1 - rivals(scores) + rivals(shares))
    loss.norcal = NorCal(0.5, [900, 9, 0])
    assert_close(loss.divided(logits, loss.norcal.log_divisors), expected)
    calibrated = loss.calibrated(logits)
    assert calibrated.flatten().argsort().equal(expected.flatten().argsort())
    assert calibrated[:, 0].max() > 0.3 > expected[:, 0].max()


@pytest.mark.parametrize("model", ["faster_rcnn", "retinanet", "ssd"])
def test_norcal_favours_the_rare_class_in_every_model(model):
    own = detector(model, "model.score_threshold=0").eval()
    own.training_images = [1000, 1, 1000]
    photo = own.resize(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8))
    plain = own.detect([photo], [0])
    own.calibrate(1)
    assert set(own.detect([photo], [0]).label[:5]) == {1} != set(plain.label)
    own.calibrate(0)
    assert (own.detect([photo], [0]).score == plain.score).all()


def test_norcal_is_chosen_on_training_photos_and_saved(
    copied, trained, oidet_command, refusal, monkeypatch
):
    monkeypatch.setattr(calibration, "EXPONENTS", (2, 0.1))
    options = (f"init_from={trained}", "method=norcal", "trainer.max_steps=1", "ema=0.5")
    output = oidet_command("train", *settings(copied, "run", *options))
    tried = output.partition("training photos (")[2].partition(")")[0].split(", ")
    figures = {float(key): float(value) for key, value in (x.split(": ") for x in tried)}
    chosen, result = metrics("run")["norcal"], metrics("run")["mAP"]
    assert figures[chosen] == max(figures.values()) > min(figures.values())
    assert oidet.load("run").norcal == chosen and oidet.load("run", norcal=0).norcal == 0

    Path("run/metrics.json").unlink()  # as if it had been killed in its last validation
    assert train(copied, "run", *options)["mAP"] == result
    for name, setting in (("again", "auto"), ("off", 0)):
        scoring = ("checkpoint=run", f"run_dir={name}", "trainer.accelerator=cpu", "workers=0")
        oidet_command("eval", *scoring, f"model.norcal={setting}")
    best = {
        x: pd.read_csv(f"{x}/predictions.csv").Score.nlargest(9) for x in ("run", "again", "off")
    }
    assert list(best["again"]) == pytest.approx(list(best["run"]), abs=1e-5) != list(best["off"])
    assert "model.norcal: not set there, 0.3 now" in refusal("eval", *scoring, "model.norcal=0.3")
    assert "from 0 to 2, or auto" in refusal("eval", "checkpoint=run", "model.norcal=true")

    older = checkpoint("run")
    del older["oidet"]["training_images"], older["oidet"]["norcal"]
    torch.save(older, "older.ckpt")
    photo = next((copied / "OpenImages/validation").iterdir())
    oidet_command("predict", "older.ckpt", photo, "--out=a.csv", f"--norcal={chosen}")
    shutil.rmtree(copied / "OpenImages/train")
    oidet_command("predict", "run", photo, "--out=b.csv")
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    assert "needs the training data" in refusal("predict", "run", photo, "--out=c", "--norcal=auto")


def test_classes_that_are_matched_by_name_keep_their_counts_and_norcal(
    small, trained, oidet_command
):
    saved = checkpoint(trained)
    about = saved["oidet"]
    about["training_boxes"] = {f"other {k}": n for k, n in about["training_boxes"].items()}
    about["classes"]["ids"] = [f"other {x}" for x in about["classes"]["ids"]]
    torch.save(saved, "other.ckpt")
    options = (f"dataset.root={small}", "trainer.accelerator=cpu", "workers=0", "run_dir=scored")
    printed = oidet_command("eval", "checkpoint=other.ckpt", "model.norcal=auto", *options)
    assert float(printed.partition("training photos (0: ")[2].partition(",")[0]) > 0
    counts = [[x["training_boxes"] for x in metrics(run)["classes"]] for run in (trained, "scored")]
    assert counts[0] == counts[1] and any(counts[0])
