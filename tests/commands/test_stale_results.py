"""An old result never passes for a new one."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from helpers import checkpoint, metrics, settings, train

import oidet
from oidet.config.compose import settings_of
from oidet.data import photo_digest
from oidet.detectors.backbones.resnet import Tiny
from oidet.runs.identity import identity

pytestmark = pytest.mark.slow

SHORT = ("trainer.max_steps=1", "trainer.limit_val_batches=1")


def alter(root, split, number=0):
    """Change one byte of a photo, and leave its size and its time of modification."""
    photo = sorted((root / "OpenImages" / split).iterdir())[number]
    content, before = bytearray(photo.read_bytes()), photo.stat()
    content[-20] ^= 1
    photo.write_bytes(content)
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    return photo


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_run_notices_changed_photos_but_not_a_copy(split, copied, oidet_command, refusal):
    train(copied, "run", *SHORT)
    copy = shutil.copytree(copied, Path("copy"), copy_function=shutil.copyfile)
    assert "is finished" in oidet_command("train", *settings(copy, "run", *SHORT))
    alter(copy, split)
    message = refusal("train", *settings(copy, "run", *SHORT))
    assert f"  {split[:5]}" in message and "accept_changed_photos=true" in message
    longer = (*SHORT, "trainer.max_steps=2")
    result = train(copy, "run", *longer, "accept_changed_photos=true")
    assert (result["step"], result["training"]["photo_changes"]) == (2, [1])
    assert "changed after step 1" in oidet_command("train", *settings(copy, "run", *longer))


def test_eval_scores_mended_photos_anew(trained, copied, oidet_command, refusal):
    photos = copied / "OpenImages/validation"
    whole = shutil.copytree(photos, Path("whole")).resolve()
    for photo in sorted(photos.iterdir())[::2]:
        photo.write_text("broken")
    command = ("eval", f"checkpoint={trained}", f"dataset.root={copied}", "workers=0")
    oidet_command(*command)
    oidet_command(*command, "run_dir=named")
    assert "validation photos:" in refusal(*command, "run_dir=named", f"dataset.val_photos={whole}")
    shutil.copytree(whole, photos, dirs_exist_ok=True)
    assert "validation photos:" in refusal(*command, "run_dir=named")
    oidet_command(*command)
    mended, broken = sorted(Path("runs").iterdir(), key=lambda run: len(metrics(run)["unreadable"]))
    assert (
        metrics(broken)["mAP"] != metrics(mended)["mAP"] == pytest.approx(metrics(trained)["mAP"])
    )
    assert "different photos" in refusal("compare", broken, mended)


def test_shards_count_as_their_photos_until_those_change(copied, oidet_command, refusal):
    train(copied, "run", *SHORT)
    oidet_command("pack", f"dataset.root={copied}", "out=shards")
    command = ("train", *settings(copied, "run", *SHORT, "dataset.shards=shards"))
    assert "is finished" in oidet_command(*command)
    photo = alter(copied, "validation")
    data = (f"dataset.root={copied}", "dataset.shards=shards")
    for words in (command, ("eval", "checkpoint=run", *data), ("check", *data, "photos=false")):
        assert f"such as {photo.name}. Write new shards" in refusal(*words)
    shutil.rmtree(copied / "OpenImages")
    assert "is finished" in oidet_command(*command)


def test_of_a_large_split_only_sizes_and_a_sample_are_read(copied, monkeypatch):
    monkeypatch.setattr(photo_digest, "READ_IN_FULL", 10)
    monkeypatch.setattr(photo_digest, "SAMPLE", 4)
    dataset, read, checksum = oidet.Dataset("toy", copied), [], photo_digest._checksum
    monkeypatch.setattr(photo_digest, "_checksum", lambda *x: read.append(x) or checksum(*x))
    digest = partial(dataset.photo_digest, dataset.validation(), training=False)
    before = digest()
    assert digest() == before and len(read) in (4, 5)
    with sorted((copied / "OpenImages/validation").iterdir())[1].open("ab") as photo:
        photo.write(b"0")
    assert digest() != before and len(read) in (4, 5)


def test_a_finished_run_is_scored_again_if_more_is_asked_for(small, oidet_command, refusal):
    options = ("trainer.max_steps=2", "trainer.limit_val_batches=1")
    assert train(small, "run", *options)["validation"]["images"] == 2
    assert train(small, "run", *options, "trainer.limit_val_batches=3")["validation"]["images"] == 6
    assert "losses" in train(small, "run", *options, "validation_loss=true")
    assert "more than the 1 that" in refusal("train", *settings(small, "run", *SHORT))


@pytest.fixture
def two_versions(monkeypatch, tmp_path):
    """A server of v1/model.pth and v2/model.pth, whose first weights are all 1 and all 2."""
    for version in (1, 2):
        weights = Tiny().state_dict()
        weights["conv1.0.weight"].fill_(version)
        Path(f"v{version}").mkdir()
        torch.save(weights, f"v{version}/model.pth")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def test_backbone_weights_count_by_their_content(two_versions, small, oidet_command, refusal):
    def words(source):
        return "train", *settings(small, "run", *SHORT, f"model.backbone_weights={source}")

    for version in (1, 2):
        source = f"model.backbone_weights={two_versions}/v{version}/model.pth"
        network = oidet.build(f"dataset.root={small}", source)[0].detector.network
        assert (network.backbone.body.conv1[0].weight == version).all()
    oidet_command(*words(f"{two_versions}/v1/model.pth"))
    assert "is finished" in oidet_command(*words("v1/model.pth"))
    for other in (f"{two_versions}/v2/model.pth", "v2/model.pth"):
        assert "content of model.backbone_weights" in refusal(*words(other))
    shutil.copy("v2/model.pth", "v1")
    assert "content of model.backbone_weights" in refusal(*words("v1/model.pth"))


def test_precision_and_clipping_are_part_of_a_run(small, oidet_command, refusal):
    unclipped = (*SHORT, "recipe.clip_norm=null")
    train(small, "run", *unclipped, "trainer.precision=bf16")
    command = ("train", *settings(small, "run", *unclipped))
    changes = ("trainer.precision=32", "trainer.gradient_clip_val=0.1")
    for older in (False, True):
        assert "is finished" in oidet_command(*command, "trainer.precision=bf16-mixed")
        for change in changes:
            assert f"  {change.partition('=')[0]}:" in refusal(*command, change)
        saved = checkpoint("run")
        assert older or saved["oidet"]["identity"].pop("trainer.precision") == "bf16-mixed"
        torch.save(saved, "run/checkpoints/last.ckpt")
    assert "in bf16-mixed" in oidet_command(*command, "trainer.max_steps=2")


def test_optuna_finds_the_best_trial(trained, small, oidet_command, refusal):
    sweep = ("-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1")
    sweep += ("hydra/sweeper/sampler=grid", "recipe.lr=choice(1e-6,0.5)")
    options = settings(
        small, "sweep", f"init_from={trained}", *SHORT, "trainer.limit_val_batches=6"
    )
    oidet_command("train", *sweep, *options, "recipe.warmup_steps=0")
    scores = [metrics(run.parent)["mAP"] for run in Path("sweep").glob("*/metrics.json")]
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"]
    assert best == max(scores) > min(scores)
    assert "worst mAP" in refusal("train", *sweep, *options, "hydra.sweeper.direction=minimize")


def test_an_argument_counts_even_if_one_of_our_parts_has_one_of_its_name(small, refusal):
    Path("gammas.py").write_text("""
import oidet
class Loss(oidet.Softmax):
    def __init__(self, gamma=1):
        super().__init__()""")
    train(small, "run", *SHORT, "loss._target_=gammas.Loss")
    own = settings(small, "run", *SHORT, "loss._target_=gammas.Loss", "loss.gamma=2")
    assert "loss.gamma: not set there" in refusal("train", *own)
    jitter = ["augmentation=jitter", "augmentation.high=1.5"]
    one, two = (settings_of("train", [*jitter, *x]).values for x in ([], ["augmentation.low=0.6"]))
    assert identity(one) != identity(two)
