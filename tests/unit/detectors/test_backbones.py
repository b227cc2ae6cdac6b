"""Backbones from timm and transformers, the cache of their features, and `recipe=finetune`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import assert_same_weights, checkpoint, detector, settings, train
from tiny_models import save_backbone

import oidet
from oidet.config.files import CONF
from oidet.detectors.backbones.feature_cache import FeatureCache
from oidet.detectors.backbones.hf import VisionTransformer
from oidet.detectors.backbones.timm import Timm

SMALL = ("model.short_side=64", "model.channels=16", "trainer.limit_val_batches=1")


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save_backbone("dinov2", tmp_path_factory.mktemp("vit"))


def finetune(backbone, *more):
    return ("recipe=finetune", f"model.backbone={backbone}", *SMALL, *more)


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers", "vit", "siglip_vision_model"])
def test_a_transformers_maps_are_the_librarys_own_tokens(kind):
    import transformers

    source = save_backbone(kind, Path.cwd() / kind).removeprefix("hf:")
    ours = VisionTransformer(source).eval()
    ours.load_pretrained(ours.pretrained())
    assert ours.mean == pytest.approx([51, 102, 153]) and ours.std == [127.5] * 3
    pixels = torch.randn(2, 3, 64, 64)
    *_, last, summary = ours(pixels)
    seen = torch.nn.functional.interpolate(pixels, (56, 56), mode="bilinear")
    tokens = transformers.AutoModel.from_pretrained(source)(seen).last_hidden_state
    whole = tokens.mean(dim=1) if "siglip" in kind else tokens[:, 0]
    wanted = torch.nn.functional.layer_norm(torch.cat([tokens[:, -16:], whole[:, None]], 1), [16])
    torch.testing.assert_close(torch.cat([last.flatten(2), summary.flatten(2)], 2).mT, wanted)
    assert ours(torch.randn(1, 3, 70, 96))[0].shape == (1, 16, 5, 6)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_timms_maps_fit_their_strides_and_every_weight_trains(name):
    backbone = Timm(name)
    maps = backbone(torch.randn(2, 3, 64, 160))
    shapes = zip(backbone.channels, backbone.strides, strict=True)
    assert [x.shape for x in maps] == [(2, c, 64 // s, 160 // s) for c, s in shapes]
    sum(x.sum() for x in maps).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


def test_timms_backbone_brings_its_own_weights_and_normalisation(small):
    module, _ = oidet.build(f"dataset.root={small}", "model.backbone=timm:resnet18.a1_in1k")
    ours = detector("faster_rcnn", "model.backbone=resnet18")
    ours.load_backbone("hf:timm/resnet18.a1_in1k")
    pixels = torch.randn(1, 3, 64, 64)
    theirs = module.detector.eval().network.backbone.body(pixels)[1:]
    torch.testing.assert_close(theirs, ours.eval().network.backbone.body(pixels))
    normalise = detector("retinanet", "model.backbone=timm:test_vit").network.normalise
    assert normalise.mean.tolist() == normalise.std.tolist() == [127.5] * 3


def test_a_file_of_timms_classifier_loads_whole_or_not_at_all():
    import timm

    whole, backbone = (
        timm.create_model("test_convnext", num_classes=7).eval(),
        Timm("test_convnext"),
    )
    backbone.load_pretrained(whole.state_dict())
    pixels = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone.eval()(pixels)[-1], whole.forward_features(pixels))
    with pytest.raises(oidet.InputError, match=r"it also has stages\.0\.blocks\.9"):
        backbone.load_pretrained(whole.state_dict() | {"stages.0.blocks.9.gamma": torch.ones(1)})


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("model=retinanet", "model.frozen=false"),
        ("model.backbone=timm:test_resnet", "model.backbone_weights=none", "model.frozen=false"),
    ],
)
@pytest.mark.slow
def test_it_trains_resumes_exactly_and_predicts_without_its_source(options, vit, small):
    own = shutil.copytree(vit.removeprefix("hf:"), Path.cwd() / "own")
    options = finetune(f"hf:{own}", *options)
    train(small, "whole", *options, "trainer.max_steps=3")
    train(small, "broken", *options, "trainer.max_steps=1")
    train(small, "broken", *options, "trainer.max_steps=3")
    assert_same_weights("whole", "broken")
    shutil.rmtree(own)
    assert len(oidet.load("whole").predict(np.full((50, 70, 3), 99, np.uint8)))


def test_the_cache_changes_nothing_and_spares_the_backbone(vit, small, monkeypatch):
    calls, maps = [], VisionTransformer.maps
    monkeypatch.setattr(VisionTransformer, "maps", lambda *x: calls.append(1) or maps(*x))
    options = finetune(vit, "trainer.max_steps=2", "dataset.cache=cache")
    train(small, "none", *options, "feature_cache_gb=0")
    assert not Path("cache/features").exists()
    train(small, "cold", *options)
    damaged = next(Path("cache/features").iterdir())
    os.truncate(damaged, 100)
    calls.clear()
    train(small, "warm", *options)
    assert len(calls) == 3  # the constructor's trial, the digest's, and the damaged entry
    assert_same_weights("none", "cold")
    assert_same_weights("none", "warm")
    key = "detector.network.backbone.body.network.layernorm.weight"
    assert checkpoint("warm")["state_dict"][key].eq(1).all()


def test_the_cache_knows_other_weights_and_stops_at_its_limit(vit, caplog):
    backbone, pixels = VisionTransformer(vit[3:], frozen=True), torch.randn(1, 3, 32, 32)
    backbone.cache = FeatureCache(Path("features"), 1e-6)
    before = backbone(pixels)[0]
    backbone.load_state_dict(VisionTransformer(vit[3:]).state_dict())
    assert not torch.equal(before, backbone(pixels)[0])
    assert len(list(Path("features").iterdir())) == 1
    assert "feature_cache_gb=1e-06" in caplog.text


def test_the_cache_knows_other_code(vit, monkeypatch):
    first, second = (VisionTransformer(vit[3:], frozen=True) for _ in range(2))
    second.load_state_dict(first.state_dict())
    first.cache = second.cache = FeatureCache(Path("features"), 1)
    pixels, maps = torch.randn(1, 3, 32, 32), VisionTransformer.maps
    before = first(pixels)[0]
    monkeypatch.setattr(VisionTransformer, "maps", lambda *x: [2 * y for y in maps(*x)])
    assert torch.equal(second(pixels)[0], 2 * before)


def test_a_backbone_that_trains_loads_without_gradients(vit, small, oidet_command):
    options = ("model.frozen=false", "model.backbone_weights=none", "trainer.max_steps=1")
    printed = oidet_command("train", *settings(small, "run", *finetune(vit, *options)))
    assert "starts from random weights, but has a learning rate of its own" in printed
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = oidet.load("run", "cpu").predict([np.zeros((64, 64, 3), np.uint8)])
        assert set(found.ImageID) == {"image0"}


def test_the_backbone_learns_more_slowly_layer_by_layer(vit, small):
    options = finetune(vit, "model.frozen=false", "backbone_lr_scale=0.1", "layer_decay=0.5")
    module, data = oidet.build(f"dataset.root={small}", *options)
    trainer = pl.Trainer(fast_dev_run=1, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(module, data)
    groups = trainer.optimizers[0].param_groups
    scale = {p: x["initial_lr"] / groups[0]["initial_lr"] for x in groups for p in x["params"]}
    network = module.detector.network
    body = network.backbone.body.network
    layers = [network.rpn, body.layernorm, *reversed(body.encoder.layer)]
    weights = [*(next(x.parameters()) for x in layers), body.embeddings.cls_token]
    assert [scale[p] for p in weights] == pytest.approx([1, 0.1, 0.05, 0.025, 0.0125, 0.00625])


@pytest.mark.parametrize(
    "option",
    [f"{x.parent.name}={x.stem}" for y in ("sampler", "loss") for x in sorted(CONF.glob(f"{y}/*"))],
)
def test_finetune_works_with_every_sampler_and_loss(option, vit, small):
    model = ["model=retinanet"] * (option == "loss=efl")
    module, data = oidet.build(f"dataset.root={small}", *finetune(vit, option, *model))
    before = [p.clone() for p in module.parameters() if p.requires_grad]
    pl.Trainer(fast_dev_run=1, accelerator="cpu", enable_progress_bar=False).fit(module, data)
    after = [p for p in module.parameters() if p.requires_grad]
    assert all(b.isfinite().all() for b in after)
    assert not any(torch.equal(a, b) for a, b in zip(before, after, strict=True) if a.dim() > 1)


def test_the_probe_averages_the_features_under_a_box():
    from oidet.detectors.backbones.pyramid import Deepest
    from oidet.detectors.heads.probe import _described

    features, summary = torch.randn(1, 5, 3, 4), torch.randn(1, 5, 1, 1)
    seen = _described(Deepest(features, 16, summary), torch.tensor([[[16.0, 32, 40, 48]]]))[0]
    mean = (2 * features[0, :, 2, 1] + features[0, :, 2, 2]) / 3
    wanted = torch.nn.functional.layer_norm(torch.stack([mean, summary.flatten()]), [5])
    torch.testing.assert_close(seen, wanted.flatten())


def test_what_cannot_be_used_is_refused(vit, small, refusal):
    Path("cnn").mkdir()
    Path("cnn/config.json").write_text('{"model_type": "resnet"}')
    for options, message in {
        "model.backbone=timm": "timm:NAME",
        "model.backbone=timm:resnet17": "It has resnet1",
        "model.backbone=timm:hf-hub:timm/resnet18": "no network named",
        "model.backbone=timm:test_resnet.nothing": "cannot be a backbone",
        "model.backbone=hf:./nowhere": "names no folder",
        "model.backbone=hf:./cnn": "no plain vision transformer",
        "recipe=finetune model.backbone=tiny": "no weights of its own",
        f"recipe=finetune model.backbone={vit} layer_decay=0.5": "has no effect",
        "feature_cache_gb=1": "has no effect",
        "layer_decay=2": "from 0 to 1",
    }.items():
        assert message in refusal("train", *settings(small, "run", *options.split()))
