"""No setting is ignored: each one changes the result, or is refused."""

import json
import runpy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import OIDET, ROOT, assert_same_weights, checkpoint, finish, settings, start, train

import oidet
from oidet.cli.config import CONF
from oidet.cli.settings import Settings
from oidet.parts import describe

SAMPLERS = [f"sampler={path.stem}" for path in (CONF / "sampler").glob("*.yaml")]
SHORT = ("trainer.max_steps=2", "trainer.limit_val_batches=0")


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/extend")


def under(group, text):
    return [f"{group}.{setting}" for setting in text.split()]


@cache
def outcome(small, *options):
    """The weights after two steps, what they detect, and how long the run and an epoch would be."""
    sizes = (
        f"dataset.root={small}",
        "global_batch=8",
        "micro_batch=2",
        "trainer.limit_val_batches=1",
    )
    module, data = oidet.build(*{x.partition("=")[0]: x for x in (*sizes, *options)}.values())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", num_sanity_val_steps=0, **quiet)
    trainer.fit(module, data)
    found = trainer.predict(module, data)[0][0]["scores"]
    weights = sum(x.double().abs().sum().item() for x in module.state_dict().values())
    return weights, found.sum(), module.planned_steps(data), data.epoch_steps


CHANGES = [
    ("", [x for x in SAMPLERS if x != "sampler=class_aware"]),
    ("", ["sampler.images_per_visit=2", "seed=1", "global_batch=4", "micro_batch=4", "ema=0.5"]),
    ("", ["loss=focal", "loss=federated", "model=retinanet", "model=ssd", "augmentation=none"]),
    ("", under("recipe", "optimizer=sgd lr=0.1 weight_decay=0.5 warmup_steps=3 warmup_start=0.5")),
    ("", under("recipe", "epochs=999 min_steps=9 decay_epochs=[0] repeats=2 clip_norm=0.001")),
    ("", under("recipe", "global_batch=8 augmentation=ssd")),
    ("", under("model", "frozen=true short_side=64 long_side=96 channels=32 first_level=4")),
    ("", under("model", "anchor_scale=2 hidden=32 anchor_samples=8 proposals=9 roi_samples=8")),
    (
        "dataset.classes=[Warning_sign]",
        under("model", "score_threshold=0.5 soft_nms=true flip=true max_detections=3"),
    ),
    ("sampler=class_aware_oltr", ["sampler.reduce=2", "sampler.images_per_visit=3"]),
    ("sampler=repeat_factor", ["sampler.threshold=0.5", "recipe.repeat_threshold=0.9"]),
    ("sampler=soft_balance", ["sampler.exponent=0.1"]),
    ("loss=federated", ["loss.sampled_classes=0", "recipe.sampled_classes=2"]),
    ("model=retinanet loss=focal", ["loss.gamma=1", "loss.alpha=0.5", "model.head_convs=1"]),
    ("model.head=tsd", ["model.head={name:tsd,margin:0}"]),
    ("model=retinanet", ["loss=softmax", "loss=federated"]),
    ("global_batch=40 micro_batch=20 sampler=group", ["group_of=ignore", "group_of=drop"]),
]


@pytest.mark.parametrize(("base", "changes"), CHANGES, ids=[changes[0] for _, changes in CHANGES])
@pytest.mark.slow
def test_every_option_changes_the_result(base, changes, small):
    outcomes = {change: outcome(small, *base.split(), *change.split()) for change in ["", *changes]}
    alike = [change for change, own in outcomes.items() if list(outcomes.values()).count(own) > 1]
    assert not alike


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("+lr=0.1", "Nothing reads the setting lr. Did you mean recipe.lr?"),
        ("lr=0.1", "no setting lr. Did you mean recipe.lr?"),
        ("+recipe.momentum=0.5", "Nothing reads the setting recipe.momentum."),
        ("+model.chanels=8", "Did you mean model.channels?"),
        ("+dataset.clases=[a]", "Did you mean dataset.classes?"),
        ("+logger.project=x", "logger.project=x has no effect"),
        ("+callbacks.stop.patience=3", "callbacks.stop needs a _target_"),
        ("+trainer.enable_checkpointing=false", "checkpoint_minutes"),
        ("model=retinanet model.proposals=9", "model.proposals=9 has no effect"),
        ("dataset=oi_v6 model=ssd model.channels=8", "model.channels=8 has no effect"),
        ("retrain_classifier=1", "needs init_from"),
        ("model=retinanet model.head=tsd", "model.head=tsd has no effect"),
        ("model.head={name:tsd,margn:1}", "Nothing reads the setting model.head.margn"),
        ("sampler=group +sampler.exponent=0.5", "sampler.exponent=0.5 has no effect"),
        ("recipe.repeat_threshold=0.5", "recipe.repeat_threshold=0.5 has no effect"),
        ("+optimizer._target_=torch.optim.SGD recipe.lr=0.5", "recipe.lr=0.5 has no effect"),
        ("+optimizer._target_=torch.optim.SGD recipe.lr=2e-3", "recipe.lr=0.002 has no effect"),
        ("+checkpoint=x", "checkpoint=x has no effect"),
        ("+loss._target_=mine.loss.Adjusted +loss.strenght=1", "loss.strenght"),
        ("sampler=group +sampler._target_=mine.sampler.RareTwice", "sampler.name=group has no"),
        ("+sampler._target_=mine.absent.Sampler", "cannot be imported"),
        ("+sampler._target_=mine.callback.CentreGradients", "must be a Sampler"),
        ("--config-dir conf loss=hinge", "loss is 'hinge'; choose one of"),
        ("--config-dir conf loss=padded", "Nothing reads the setting loss.pad."),
        ("--config-dir conf experiment=typo", "Did you mean recipe.lr?"),
    ],
)
def test_a_setting_that_nothing_reads_is_refused_before_any_work(options, message, mine, refusal):
    for file, text in (
        ("loss/hinge", "name: hinge"),
        ("loss/padded", "{name: standard, pad: 0.8}"),
        ("experiment/typo", "# @package _global_\nlr: 0.1"),
    ):
        Path("conf", file).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{file}.yaml").write_text(text)
    assert message in refusal("train", *options.split())
    assert [path.name for path in Path().iterdir()] == ["conf"]


def test_other_commands_refuse_them_too(trained, refusal):
    assert "Did you mean photos?" in refusal("check", "+photo=false")
    assert "Did you mean shard_gb?" in refusal("pack", "+shard_gbs=1")
    assert "seed=1 has no effect" in refusal(
        "eval", f"checkpoint={trained}/checkpoints/last.ckpt", "+seed=1"
    )
    with pytest.raises(oidet.InputError, match="makes no Trainer"):
        oidet.build("trainer.max_steps=3")


def test_an_interpolated_setting_counts_as_read(small):
    train(small, "run", *SHORT, "+rate=0.25", "+optimizer={_target_:torch.optim.SGD,lr:${rate}}")
    assert checkpoint("run")["optimizer_states"][0]["param_groups"][0]["initial_lr"] == 0.25


def test_a_sweep_over_parts_may_hold_a_setting_for_one_of_them(small, oidet_command):
    options = settings(
        small, "sweep", *SHORT, "sampler=group,repeat_factor", "recipe.repeat_threshold=1"
    )
    assert (
        oidet_command("train", "-m", *options).count("has no use for recipe.repeat_threshold") == 1
    )


OWN = (
    "model.backbone={_target_:mine.backbone.Plain,dropout:0.3}",
    "+loss._target_=mine.loss.Adjusted",
    "+parameter_groups={_target_:mine.groups.without_decay,lr:0.01}",
    "+augmentation._target_=mine.augmentation.upside_down",
    "+sampler._target_=mine.sampler.RareTwice",
    "trainer.limit_val_batches=0",
)


def test_a_users_parts_resume_exactly(small, mine):
    train(small, "whole", *OWN, "trainer.max_steps=7")
    for steps in (2, 6, 7):
        train(small, "pieces", *OWN, f"trainer.max_steps={steps}", f"workers={steps % 2}")
    assert_same_weights("whole", "pieces")
    saved = checkpoint("pieces")
    assert saved["state_dict"]["detector.network.loss.seen"].sum() > 100
    rates = [group["lr"] for group in saved["optimizer_states"][0]["param_groups"]]
    assert rates[1] / rates[0] == pytest.approx(0.01 / (2e-3 * 0.5**0.5))


@pytest.mark.slow
def test_a_losss_state_does_not_depend_on_the_ranks(small, mine):
    options = (*OWN[1:], "trainer.max_steps=3", "model.frozen=true", "recipe.optimizer=sgd")
    train(small, "one", *options)
    command = [*OIDET, "train", *settings(small, "two", *options, "trainer.devices=2")]
    finish(start(command, PYTHONPATH=ROOT / "examples/extend"))
    assert_same_weights("one", "two", tolerance=1e-5)


def test_a_users_classes_load_only_on_request(small, mine, refusal):
    train(small, "run", *OWN, "trainer.max_steps=1")
    last = "run/checkpoints/last.ckpt"
    for load in (oidet.load, oidet.DetectionModule.load_from_checkpoint):
        with pytest.raises(oidet.InputError, match=r"mine\.backbone\.Plain.*trust_code=True"):
            load(last)
    assert "trust_code=true" in refusal("eval", f"checkpoint={last}")
    assert "--trust-code" in refusal("export", last)
    assert oidet.load(last, trust_code=True).loss.seen.sum() > 27

    train(small, "ours", *SHORT)
    content = checkpoint("ours")
    content["oidet"]["dataset"]["classes"] = {"_target_": "os.mkdir", "path": "ran"}
    torch.save(content, "odd.ckpt")
    assert "os.mkdir" in refusal("eval", "checkpoint=odd.ckpt") and not Path("ran").exists()


def test_forward_gives_losses_or_detections(small):
    for model in ("faster_rcnn", "retinanet", "ssd"):
        module, data = oidet.build(f"dataset.root={small}", f"model={model}")
        data.open(module.detector, training=True)
        batch = data.pipeline.batch(*data.pipeline.load([0, 1]), np.random.default_rng(0))
        for part in (module, module.detector, module.detector.network):
            assert {"class", "box"} <= set(part(batch.images, batch.targets))
            assert [found.boxes.shape[1] for found in part(batch.images)] == [4, 4]


def test_a_users_own_option_files(small, mine, oidet_command):
    Path("conf/dataset").mkdir(parents=True)
    Path("conf/dataset/renamed.yaml").write_text(f"name: toy\nroot: {small}")
    Path("conf/dataset/lines.yaml").write_text("_target_: mine.layout.JsonLines\nroot: data/discs")
    runpy.run_path(str(ROOT / "examples/extend/draw_data.py"))
    assert "yellow" in oidet_command("check", "--config-dir=conf", "dataset=lines")
    tiny = ("model.backbone=tiny", "model.backbone_weights=none")
    for option, classes in (("renamed", 27), ("lines", 4)):
        assert len(oidet.build(f"dataset={option}", *tiny, config_dir="conf")[1].classes) == classes
    with pytest.raises(oidet.InputError, match="not a folder"):
        oidet.build(config_dir="absent")


def test_a_part_given_as_an_object_gets_the_recipe_of_its_name():
    def composed(*overrides, **objects):
        values = Settings.compose("train", overrides, **objects).values
        return [values[key] for key in ("recipe", "model", "group_of")]

    for name in ("coco", "oi_v6"):
        assert composed(dataset=oidet.Dataset(name, "root")) == composed(f"dataset={name}")
    assert composed(model=oidet.RetinaNet) == composed("model=retinanet")


def test_functions_and_objects_that_differ_are_different_runs():
    class Private:
        def __init__(self, factor):
            self._factors = {factor}

        def scale(self, step, total_steps, pass_steps):
            return min(self._factors)

    def each(factor):
        return [lambda *_: factor, lambda *_, f=factor: f, Private(factor), Private(factor).scale]

    one, again, other = ([json.dumps(describe(x)) for x in each(k)] for k in (1, 1, 0.5))
    assert one == again and not set(one) & set(other)
    assert describe(lambda *_: 1) != describe(lambda *_: 2)


@pytest.mark.slow
def test_a_script_may_train_twice_on_two_ranks_with_a_loss_that_meets_no_photo(copied):
    for photo in sorted((copied / "OpenImages/train").iterdir())[::2]:
        photo.unlink()
    options = settings(
        copied, "", *SHORT, "trainer.max_steps=4", "trainer.devices=2", "micro_batch=1"
    )
    options = [x for x in options if not x.startswith(("run_dir", "global_batch"))]
    Path("twice.py").write_text(f"""
import os, random, oidet
from mine.loss import Adjusted
for name in ("a", "b"):
    rate = f"recipe.lr={{random.uniform(1e-3, 2e-3)}}"  # the ranks must all take rank 0's
    run = oidet.train(*{options}, "global_batch=2", rate, f"run_dir={{name}}", loss=Adjusted)
print("Ended at step", run.metrics["step"])""")
    output = finish(start([sys.executable, "twice.py"], PYTHONPATH=ROOT / "examples/extend"))
    assert output.count("Ended at step 4") == 1 and checkpoint("a")["global_step"] == 4


def test_numpy_values_and_nested_targets_leave_a_checkpoint_that_loads(small):
    Path("wrapped.py").write_text("""
import oidet
class Wrapped(oidet.Backbone):
    channels, strides = [8], [8]
    def __init__(self, stem):
        super().__init__()
        self.stem = stem
    def forward(self, pixels):
        return [self.stem(pixels)]""")
    stem = "{_target_:torch.nn.Conv2d,in_channels:3,out_channels:8,kernel_size:8,stride:8}"
    options = (*SHORT, f"model.backbone={{_target_:wrapped.Wrapped,stem:{stem}}}")

    class Stateful(pl.Callback):
        def __init__(self, state):
            self.state_dict = lambda: {"state": state}

    for name in ("a", "b"):
        parts = {"schedule": lambda *_: np.cos(1), "callbacks": Stateful(np.float32(1))}
        run = oidet.train(*settings(small, name, *options), **parts)
    assert_same_weights("a", "b")
    assert oidet.load(run.checkpoint, trust_code=True).network.backbone.body.stem.stride == (8, 8)
    with pytest.raises(oidet.InputError, match=r"numpy.*could not resume"):
        oidet.train(*settings(small, "c", *SHORT), callbacks=Stateful(np.zeros(2)))
