"""`oidet export`: the check of an ONNX file, and light checkpoints."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import detector, metrics
from tiny_models import save_backbone, save_detector

import oidet
from oidet.classes import Classes
from oidet.weights.onnx import export, resize_as_opencv


@pytest.mark.parametrize(
    ("old", "new"),
    [((97, 131), (64, 86)), ((40, 30), (333, 250)), ((128, 64), (64, 32)), ((1, 9), (5, 9))],
)
def test_the_graphs_resize_is_opencvs_to_the_last_bit(old, new):
    photo = np.random.default_rng(0).integers(0, 256, (*old, 3), np.uint8)
    ours = resize_as_opencv(torch.from_numpy(photo), *torch.tensor(new))
    assert np.array_equal(ours.numpy(), cv2.resize(photo, new[::-1]))


def test_every_detection_of_a_trained_model_has_its_match(trained, small, oidet_command):
    photos = sorted((small / "OpenImages/validation").iterdir())[:8]
    enlarged = [cv2.resize(cv2.imread(str(p))[..., ::-1], None, fx=2.3, fy=2.3) for p in photos]
    found = export(oidet.load(trained, "cpu"), Path("a.onnx"), enlarged)
    assert found.matched == found.in_pytorch == found.in_onnx > 100 and found.pixels < 0.01
    printed = oidet_command("export", trained, "--out=b.onnx", "--check", *photos[:2])
    assert "In 2 pictures PyTorch has" in printed and "Warning" not in printed


class Untraceable(oidet.Network):
    input_size, nms_iou = oidet.InputSize(64, 128), None

    def __init__(self, operation):
        super().__init__()
        self.operation, self.weight = operation, torch.nn.Parameter(torch.ones(1))

    def losses(self, images, targets):
        return {}

    def candidates(self, images, score_threshold):
        score = self.operation(images.pixels.float()).view(1) / 255 * self.weight
        return [oidet.Found(torch.tensor([[1.0, 1, 20, 20]]), score, torch.zeros(1).long())]


@pytest.mark.parametrize(
    ("operation", "cause"),
    [(lambda x: x.new_tensor(x.max().item() - 9), "0 match"), (torch.median, "aten::median")],
)
def test_a_graph_that_is_wrong_is_not_kept(operation, cause):
    model = oidet.Detector(Untraceable(operation), Classes.named(["owl"]))
    with pytest.raises(oidet.InputError, match=f"nothing was written.*{cause}"):
        export(model, Path("model.onnx"), [np.full((50, 50, 3), 99, np.uint8)])
    assert not list(Path().iterdir())


def test_transformers_models_export_only_as_checkpoints(oidet_command, refusal):
    source = save_detector("detr", "model")
    assert "cannot write model=transformers as ONNX" in refusal("export", source, "--out=a.onnx")
    oidet_command("export", source, "--out=a.ckpt", "--score-threshold=0.25")
    assert oidet.load("a.ckpt").score_threshold == 0.25


def test_a_light_checkpoint_scores_the_same_and_holds_no_paths(
    trained, small, oidet_command, refusal
):
    whole = trained / "checkpoints/last.ckpt"
    oidet_command("export", trained, "--out=light.ckpt")
    assert Path("light.ckpt").stat().st_size < 0.4 * whole.stat().st_size
    assert small.name.encode() in whole.read_bytes()
    assert small.name.encode() not in Path("light.ckpt").read_bytes()
    oidet_command(
        "eval", "checkpoint=light.ckpt", f"dataset.root={small}", "run_dir=scored", "workers=0"
    )
    assert metrics("scored")["mAP"] == pytest.approx(metrics(trained)["mAP"], abs=1e-6)
    assert "one of the inputs" in refusal("export", trained, f"--out={whole}")


@pytest.mark.parametrize(
    ("backbone", "model", "long_side"),
    [
        ("dinov2", "faster_rcnn", "null"),
        ("dinov2_with_registers", "retinanet", 96),
        ("timm:test_vit", "retinanet", 224),
        ("timm:test_convnext", "faster_rcnn", 96),
    ],
)
def test_library_backbones_export(backbone, model, long_side):
    source = backbone if ":" in backbone else save_backbone(backbone, Path.cwd() / "backbone")
    sizes = ("model.short_side=160", f"model.long_side={long_side}", "model.channels=16")
    ours = detector(model, "recipe=finetune", f"model.backbone={source}", *sizes).eval()
    for layer in ours.network.class_rows(3):
        torch.nn.init.normal_(ours.network.get_submodule(layer).weight, std=0.2)
    found = export(ours, Path("model.onnx"))
    assert found.in_pytorch > 100 and found.share > 0.98 and found.pixels < 0.05
