"""What the parity cases cannot show of the published recipe."""

import math
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import detector, history, settings, train

import oidet
from oidet.config.assembly import Assembly
from oidet.config.compose import settings_of
from oidet.config.files import CONF
from oidet.config.jobs import published_figures
from oidet.detectors.inputs import MEAN
from oidet.training.targets import Objects
from oidet.training.transforms import ssd as augmentation

PASS = 27_236


def published(*overrides):
    return Assembly(settings_of("train", ["dataset=oi_v6", *overrides]))


def optimiser(run):
    return run.optimizer([torch.zeros(1, requires_grad=True)]).defaults


def rate(run, step, total_steps, pass_steps):
    return optimiser(run)["lr"] * run.recipe_schedule(pass_steps)(step, total_steps, pass_steps)


def test_the_six_experiments():
    found = {}
    for path in (x for x in (CONF / "experiment").glob("*.yaml") if "by MMDet" in x.read_text()):
        config = settings_of("train", [f"experiment={path.stem}"])
        run, data = Assembly(config), config["dataset"]["name"]
        assert (config["trainer"]["precision"], config["published"]["protocol"]) == (32, "mmdet")
        batching, sampler = run.data.batching, run.data.sampler.name
        assert (
            published_figures(run.model.network.kind.name, data)[sampler]
            == config["published"]["mAP"]
        )
        sizes = (run.model.options["score_threshold"], batching.global_batch, batching.micro_batch)
        found[run.model.network.kind.name, data, sampler] = (config["published"]["mAP"], *sizes)
    assert found == {
        ("faster_rcnn", "oi_v6", "group"): (0.516, 0.05, 64, 2),
        ("faster_rcnn", "oi_v6", "class_aware"): (0.6, 0.05, 64, 2),
        ("faster_rcnn", "oi_challenge2019", "group"): (0.549, 0.01, 64, 2),
        ("faster_rcnn", "oi_challenge2019", "class_aware"): (0.65, 0.01, 64, 2),
        ("retinanet", "oi_v6", "group"): (0.615, 0.05, 64, 2),
        ("ssd", "oi_v6", "group"): (0.354, 0.02, 256, 8),
    }


@pytest.mark.parametrize("name", ["tsd_challenge2019", "challenge2019_best"])
def test_the_experiments_with_tsds_head_train_and_report(name, small, oidet_command):
    full = settings_of("train", [f"experiment={name}"])
    assert (full["model"]["backbone"], full["recipe"]["epochs"]) == ("resnet50", 12)
    tiny = [f"model.{x}" for x in ("backbone=tiny", "backbone_weights=none", "short_side=96")]
    tiny += [f"model.{x}=16" for x in ("channels", "hidden", "proposals", "roi_samples")]
    short = ("dataset=toy", "trainer.max_steps=1", "trainer.limit_val_batches=1", "global_batch=2")
    output = oidet_command("train", *settings(small, "run", f"experiment={name}", *tiny, *short))
    assert "loss_box_margin" in Path("run/history.jsonl").read_text()
    assert "72.2" not in output and (full.get("published.mAP") == 0.722) == ("best" not in name)


def test_learning_rates():
    run = published()
    assert run.data.batching.steps(1_743_042) == PASS
    module = oidet.DetectionModule(detector("ssd"), epochs=run.settings["recipe.epochs"])
    assert module.planned_steps(SimpleNamespace(pass_steps=PASS)) == 12 * PASS
    rates = {0: 0.00125, 13_000: 0.040625, 26_000: 0.08, 8 * PASS - 1: 0.08, 8 * PASS: 0.008}
    for step, expected in (rates | {11 * PASS: 0.0008}).items():
        assert rate(run, step, 12 * PASS, PASS) == pytest.approx(expected)
    ssd = published("model=ssd")
    assert ssd.data.batching.steps(1_743_042) == 20_427
    assert [rate(ssd, s, 1, 20_427) for s in (0, 20_000)] == pytest.approx([4e-5, 0.04])
    assert (run.settings["recipe.clip_norm"], optimiser(run)["weight_decay"]) == (35, 1e-4)
    assert (ssd.settings["recipe.clip_norm"], optimiser(ssd)["weight_decay"]) == (None, 5e-4)


def test_another_batch_scales_the_rate_and_max_steps_does_not(small):
    run = published("global_batch=16")
    assert (optimiser(run)["lr"], run.recipe_schedule(4 * PASS).warmup_steps) == (0.02, 104_000)
    for steps in (2, 3):
        options = ("trainer.limit_val_batches=0", "trainer.log_every_n_steps=1")
        train(small, f"run{steps}", f"trainer.max_steps={steps}", *options)
    assert history("run2")[1]["train/lr"] == history("run3")[1]["train/lr"]


@pytest.mark.parametrize(
    ("model", "classes", "weights", "trained"),
    [
        ("faster_rcnn", 500, 43_905_556 + 4100, 43_680_212 + 4100),  # a box for the background
        ("retinanet", 601, 48_776_837, 48_551_493),
        ("ssd", 601, 103_943_108, 103_943_108),
    ],
)
def test_what_trains_and_how_it_starts(model, classes, weights, trained):
    network = detector(model, classes=classes, dataset="oi_v6").network
    tensors = dict(network.named_parameters())
    assert sum(p.numel() for p in tensors.values()) == weights
    (group,) = (
        published(f"model={model}")
        .optimizer(p for p in network.parameters() if p.requires_grad)
        .param_groups
    )
    assert sum(p.numel() for p in group["params"]) == trained
    assert (group["momentum"], group["nesterov"]) == (0.9, False)
    for name, tensor in tensors.items():
        assert tensor.requires_grad != name.startswith(
            tuple(f"backbone.body.{n}" for n in ("conv1", "bn1", "layer1"))
        )
        if name.startswith(("backbone.body", "backbone.features", "backbone.extra.0")):
            continue
        if name.endswith("bias"):
            assert torch.allclose(
                tensor,
                torch.tensor(-math.log(99) * ("head.cls_logits" in name and model == "retinanet")),
            )
        elif name.endswith("scale_weight"):
            assert (tensor == 20).all()
        elif model == "ssd" or "fpn" in name or "box_head" in name:
            bound = math.sqrt(6 / (tensor[0].numel() + tensor[:, 0].numel()))  # Xavier's
            assert 0.99 * bound < tensor.abs().max() <= bound * 1.0001
        else:
            spread = 0.001 if "box_predictor.bbox_pred" in name else 0.01
            assert tensor.std().item() == pytest.approx(spread, rel=0.1)
    if model != "ssd":
        norm = network.train().backbone.body.layer2[0].bn1
        output = norm(5 + torch.randn(2, 128, 4, 4))
        assert output.mean() > 4 and not norm.running_mean.any() and norm.weight.requires_grad


def test_sizes_round_to_the_nearest_pixel():
    size = detector("retinanet", "model.backbone=tiny", dataset="oi_v6").network.input_size.of
    assert [size(2048, 1365), size(500, 500), size(300, 400)] == [
        (1024, 683),
        (800, 800),
        (768, 1024),
    ]


def test_ssd_crops_only_where_every_box_reaches_the_threshold(monkeypatch):
    rng, boxes = np.random.default_rng(0), np.array([[10.0, 10, 70, 70], [30, 30, 90, 90]])
    monkeypatch.setattr(augmentation, "CROP_THRESHOLDS", (None, 0.5))
    patches = [augmentation.choose_crop(boxes, 100, 100, rng) for _ in range(200)]
    patches = np.array([patch for patch in patches if patch is not None])
    assert len(patches) > 20 and oidet.iou(patches, boxes).min() >= 0.5
    apart = np.array([[0.0, 0, 45, 45], [55, 55, 100, 100]])  # either alone could be satisfied
    assert all(augmentation.choose_crop(apart, 100, 100, rng) is None for _ in range(50))


def test_ssd_boxes_follow_their_pixels(monkeypatch):
    monkeypatch.setattr(augmentation, "colour_distortion", lambda _: lambda pixels: pixels)
    picture, rng, kept = np.zeros((120, 160, 3), np.uint8), np.random.default_rng(0), 0
    picture[20:80, 30:90] = 255
    boxes = np.array([[30.0, 20, 90, 80], [140, 100, 160, 120]])
    for _ in range(40):
        view, (moved, _) = augmentation.SSDAugmentation()(
            picture, Objects(boxes, np.ones(2)), rng, oidet.InputSize(100)
        )
        if moved[0, 2] > moved[0, 0]:
            y, x = np.nonzero(view[..., 0] > 190)
            assert moved[0] == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1.5)
            kept += 1
    assert 20 < kept < 40


@pytest.mark.parametrize("window", [(-50, -20, 300, 210), (10, 5, 40, 33), (-60, -60, 30, 30)])
def test_the_window_equals_building_the_canvas(window):
    picture = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    canvas = np.full((400, 500, 3), MEAN, np.float32)
    canvas[100:190, 100:220] = picture
    x, y, width, height = window
    expected = cv2.resize(canvas[100 + y :, 100 + x :][:height, :width], (64, 64))
    view = augmentation.resized_window(
        picture, np.array(window[:2]), np.array(window[2:]), 64, lambda p: p
    )
    assert view == pytest.approx(expected, abs=0.02)


def test_colours_are_not_clipped():
    rng, picture = np.random.default_rng(0), np.array([[[250, 10, 5], [0, 0, 0]]], np.uint8)
    results = np.array([augmentation.colour_distortion(rng)(picture) for _ in range(300)])
    assert np.isfinite(results).all() and results.max() > 300 and results.min() < -20
