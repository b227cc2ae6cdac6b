"""`oidet train RUN/config.yaml`: the same run again, from values that are data and never code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from exports import voc
from helpers import ROOT, assert_same_weights, checkpoint, settings, train

import oidet
from oidet.config.compose import settings_of

pytestmark = pytest.mark.slow

SHORT = ("trainer.max_steps=2", "trainer.limit_val_batches=1")


def edit(run, change):
    path = Path(run, "config.yaml")
    config = yaml.safe_load(path.read_bytes())
    change(config)
    path.write_text(yaml.safe_dump(config))


@pytest.fixture
def theirs(trained):
    shutil.copytree(trained, "theirs")
    return "theirs"


@pytest.mark.parametrize(
    "options",
    [
        "method=tsd recipe.min_steps=10",
        "model=retinanet loss=federated loss.sampled_classes=2 augmentation=[jitter,flip] ema=0.9",
    ],
)
def test_a_run_is_made_again_in_a_new_folder(options, small, oidet_command):
    train(small, "first", *SHORT, *options.split())
    oidet_command("train", "first/config.yaml")
    (second,) = Path("runs").iterdir()
    assert_same_weights("first", second)
    assert "is finished" in oidet_command("train", "first/config.yaml")
    assert Path("first/predictions.csv").read_text() == (second / "predictions.csv").read_text()
    assert oidet.train(str(second)).path.name == f"{second.name}-again"


def test_further_settings_act_as_they_would_have_on_the_first_command(small):
    first = [f"dataset.root={small}", *SHORT, "recipe.lr=0.01", "model.channels=16"]
    oidet.train(*first, "sampler=soft_balance", "sampler.exponent=0.2", "run_dir=first")
    for more in ("model=retinanet", "method=seesaw", "recipe.global_batch=4", "recipe=published"):
        again = settings_of("train", ["first/config.yaml", "sampler=group", more])
        fresh = settings_of("train", [*first, "sampler=group", more])
        fitted = ("recipe.max_warmup", "recipe.decay_span", "trainer.precision")
        assert {k for k, x in fresh.leaves().items() if again.get(k) != x} <= set(fitted), more
    assert settings_of("train", ["first", "sampler.exponent=0.3"])["sampler.exponent"] == 0.3


def test_a_saved_method_format_or_schedule_does_not_linger(theirs, refusal):
    voc("other", "other", ["p1", "p2"])
    moved = settings_of("train", [theirs, "dataset.root=other"])
    assert (moved["dataset.name"], moved["recipe.lr"]) == ("auto", 4e-3)
    edit(theirs, lambda x: x["recipe"].update(epochs=12, decay_epochs=[8, 11], decay_span=None))
    assert settings_of("train", [theirs, "recipe.epochs=6"])["recipe.decay_span"] == 12
    edit(theirs, lambda x: x.update(retrain_classifier=0.25))
    assert "method=group does not replace" in refusal("train", theirs, "method=group")
    assert settings_of("train", [theirs, "method=group", "retrain_classifier=0"])


def test_yamls_pairs_are_data_too(theirs, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    path = Path(theirs, "config.yaml")
    pairs = "name: standard\n  p: !!pairs [{k: '${oc.env:SECRET}'}]"
    path.write_text(path.read_text().replace("name: standard", pairs))
    assert settings_of("train", [theirs])["loss.p"] == [["k", "${oc.env:SECRET}"]]


def test_a_run_records_each_command_and_is_found_from_another_folder(
    small, oidet_command, monkeypatch
):
    Path("my data").symlink_to(small)
    for steps in (1, 2):
        train("my data", "first", *SHORT, f"trainer.max_steps={steps}")
    starts = [json.loads(line) for line in Path("first/starts.jsonl").read_text().splitlines()]
    assert [x["command"].count("max_steps=1") for x in starts] == [1, 0]
    assert starts[0]["command"].startswith("oidet train 'dataset.root=my data' ")
    assert torch.__version__.startswith(starts[0]["versions"]["torch"])
    assert {"python", "numpy", "pytorch-lightning"} < set(starts[0]["versions"])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    oidet_command("train", "-m", "../first/config.yaml", "seed=0,1", "run_dir=sweep")
    assert_same_weights("../first", "sweep/seed-0")


def test_a_users_parts_are_built_again_only_with_trust(small, oidet_command, refusal, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/extend")
    own = ("--config-dir", ROOT / "examples/extend/conf", "loss=adjusted", "loss.strength=2")
    oidet_command("train", *own, *settings(small, "first", *SHORT))
    assert "mine.loss.Adjusted" in refusal("train", "first/config.yaml")
    oidet_command("train", "first/config.yaml", "--trust-code", "run_dir=second")
    assert_same_weights("first", "second")
    assert "mine.loss.Adjusted" in refusal("train", "second/config.yaml")
    assert settings_of("train", ["first", "loss=standard"])["loss"] == {"name": "standard"}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x["loss"].update({"_target_ ": "planted.Loss"}),
        lambda x: x["model"].update(head={" _target_": "planted.Loss"}),
        lambda x: x["model"].update({"head._target_": "planted.Loss"}),
        lambda x: x["model"].update(_target_="planted.Loss"),
        lambda x: x.update(augmentation=[{"_target_ ": "planted.Loss"}]),
        lambda x: x.update(trust_code=True, schedule={"_target_": "planted.Loss"}),
        lambda x: x.update(schedule="${oc.create:{_target_:planted.Loss}}"),
        lambda x: x["callbacks"].update(a={"_target_\t": "planted.Loss"}),
        lambda x: x["loss"].update(p=[("k", {"_target_": "planted.Loss"})]),
        lambda x: x["loss"].update(name="standard +loss._target_=planted.Loss"),
    ],
)
@pytest.mark.parametrize("command", ["train", "retrain"])
def test_a_saved_run_imports_nothing_without_trust(command, change, theirs, refusal):
    Path("planted.py").write_text("open('imported', 'w')")
    edit(theirs, change)
    refusal(command, theirs, "trainer.max_steps=1")
    assert not Path("imported").exists() and not Path("runs").exists()


def test_saved_values_are_not_interpolated_and_choose_no_logger(theirs, oidet_command, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    odd = {"mAP": 0.5, "by": "${oc.env:SECRET} \\${oc.env:SECRET}"}
    logger = {"name": "wandb", "entity": "them"}
    edit(theirs, lambda x: x.update(published=odd, logger=logger, note="${oc.env:SECRET}"))
    edit(theirs, lambda x: x["trainer"].update(max_steps=1, limit_val_batches=1))
    edit(theirs, lambda x: x["dataset"].update(cache="planted"))
    assert "also has note" in oidet_command("train", theirs, "run_dir=a")
    oidet_command("retrain", theirs, "run_dir=b")
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert (config["published"], config["logger"]) == (odd, {"name": "local"})
    files = [path for run in "ab" for path in Path(run).rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    assert checkpoint("b")["global_step"] == 1 and not Path("planted").exists()


def test_what_is_no_training_runs_config_is_refused(theirs, refusal):
    Path("data.yaml").write_text("train: images\nnames: [a]")
    assert "dataset.root=data.yaml" in refusal("train", "data.yaml")
    assert "missing or damaged" in refusal("train", "absent/config.yaml")
    assert "not both" in refusal("train", theirs, "experiment=ssd_v6_group")
    edit(theirs, lambda x: x.update(objects={"loss": {}}))
    assert "given in Python" in refusal("train", theirs)
