"""What a paper needs: a baseline beside a grid, every arm on another split, and its tables."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import metrics, settings

import oidet
from oidet.cli.main import main
from oidet.config.compose import settings_of
from oidet.config.jobs import loggers_of
from oidet.runs.rescoring import Rescored
from oidet.scoring.bootstrap import weighted_aps

ARMS = ["loss=softmax", "loss=marginal loss.unchecked=0.2", "loss=marginal loss.unchecked=1"]


@pytest.fixture(scope="module")
def grid(small, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper") / "grid"
    short = [f"init_from={trained}", "trainer.max_steps=1", "trainer.limit_val_batches=1"]
    swept = ["loss=softmax,marginal", "loss.unchecked=0.2,1", "seed=0,1"]
    main(["train", "-m", *settings(small, folder, *short, *swept)])
    return folder


def arms(path):
    table = pd.read_csv(path)
    return table[table.classes == "all"].set_index("arm").seeds.to_dict()


@pytest.mark.slow
def test_a_baseline_runs_once_beside_a_grid_and_arms_keep_their_names(grid, oidet_command):
    assert len(list(grid.glob("*/metrics.json"))) == 6
    assert list(arms(grid / "results.csv").items()) == [(arm, 2) for arm in ARMS]
    assert "no result yet" not in oidet_command("compare", grid, "--resamples=20")

    scoring = ["split=train", "trainer.limit_val_batches=1", "workers=0", "run_dir=test"]
    oidet_command("eval", f"checkpoint={grid}", *scoring)
    assert list(arms("test/results.csv").items()) == [(arm, 2) for arm in ARMS]
    assert metrics("test/loss-softmax_seed-1")["validation"]["images"] == 4
    output = oidet_command(
        "compare", "test", "--protocol=official", "--csv=t.csv", "--resamples=20"
    )
    assert "no result yet" not in output and list(arms("t.csv")) == ARMS
    own = [metrics(f"test/loss-softmax_seed-{i}")["protocols"]["official"] for i in (0, 1)]
    assert pd.read_csv("t.csv").mAP[0] == pytest.approx(sum(own) / 2)


def test_tables_keep_names_as_text_and_an_edited_one_is_not_replaced(
    trained, oidet_command, refusal
):
    command = ["compare", "--arm", "plain", trained, "--arm", r"a_b|50% \x", trained]
    command += ["--markdown=t.md", "--latex=t.tex", "--out=t.pdf", "--resamples=20"]
    oidet_command(*command), oidet_command(*command)
    figure = f"{100 * metrics(trained)['mAP']:.1f}"
    assert rf"| a\_b\|50% \\x | 1 | {figure} | +0.0 (+0.0 to +0.0)\*" in Path("t.md").read_text()
    latex = Path("t.tex").read_text()
    assert rf"a\_b\textbar{{}}50\% \textbackslash{{}}x & 1 & {figure} &" in latex
    Path("t.tex").write_text(latex.replace("plain", "Baseline"))
    assert "is not replaced" in refusal(*command)
    assert "does not suit" in refusal(*command[:7], "--protocol=coco")


def test_cocos_evidence_gives_cocos_ap(trained, small):
    import numpy as np

    from oidet.config.dataset import truth_of_run
    from oidet.scoring.coco import coco_evidence, coco_result

    mistakes = oidet.mistakes(trained)
    truth, found = truth_of_run(trained, None, False).annotations, mistakes._findings.detections
    result, images = coco_result(truth, found), np.arange(len(truth))
    once = [np.ones((len(truth), 1), np.uint8)]
    aps = weighted_aps(coco_evidence(truth, found, images), [x.id for x in result.classes], once)
    assert result.mAP > 0 and aps[:, 0] == pytest.approx([x.ap for x in result.classes], abs=1e-6)
    again = Rescored(trained, "tsd", lambda: truth_of_run(trained, None, False))
    assert again.metrics()["mAP"] == pytest.approx(metrics(trained)["protocols"]["tsd"])


def test_wandb_groups_the_seeds_of_an_arm_and_tells_arms_apart():
    def labels(*words):
        asked = settings_of("train", ["logger=wandb", *words])
        return loggers_of(asked, Path("run"), "toy", "faster_rcnn", "class_aware")[0].labels

    mine = "loss._target_=oidet.detectors.losses.seesaw.Seesaw"
    plain, own, other = labels(), labels(mine, "loss.p=0.5"), labels(mine, "loss.p=0.6")
    assert labels("seed=1")["group"] == plain["group"]
    assert len({x["group"] for x in (plain, own, other)}) == 3
    assert "Seesaw loss.p=0.5" in own["group"] and own["name"].endswith("seed=0")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("augmentation=flip,[jitter,flip]", ["flip", ["jitter", "flip"]]),
        ("augmentation=[jitter,flip] seed=0,1", 2 * [["jitter", "flip"]]),
        (
            "experiment=challenge2019_best seed=0,1",
            2 * [[{"name": "jitter", "low": 0.8, "high": 1}, "flip"]],
        ),
    ],
)
def test_a_sweep_takes_a_list_of_augmentations(words, expected, monkeypatch):
    jobs = []
    monkeypatch.setattr("oidet.config.jobs.run", lambda job: jobs.append(job) or {})
    main(["train", "-m", *words.split()])
    assert [job["augmentation"] for job in jobs] == expected
