"""`oidet compare`, a sweep's closing table, and the intervals in both."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import metrics, settings
from scipy.stats import ttest_ind

from oidet.run_directory import RunDirectory
from oidet.scoring.bootstrap import Evidence, Scores, change
from oidet.scoring.frequency import Frequencies
from oidet.scoring.matching import Matches
from oidet.scoring.result import class_result

BOXES = {"a": 3, "b": 30, "c": 300}


def write_run(path, skill, seed, values=None, *, finished=True, digest="same", code=None, **config):
    """A run directory of a detector that finds each of 120 boxes with the chance `skill`."""
    run, rng = RunDirectory(Path(path)), np.random.default_rng([seed, int(100 * skill)])
    run.path.mkdir(parents=True)
    config = {"skill": skill, "seed": seed, "sweep": values and {"values": values}} | config
    run.config.write_text(yaml.safe_dump(config))
    image, label = np.arange(120), np.arange(120) % 3
    matches = Matches(image, label, rng.random(120), rng.random(120) < skill, image)
    own = [matches.take(label == i) for i in range(3)]
    classes = [
        class_result(name, name, m.score, m.hit, 40, False).figures() | {"training_boxes": boxes}
        for m, (name, boxes) in zip(own, BOXES.items(), strict=True)
    ]
    if finished:
        run.write_evidence(Evidence(tuple(BOXES), image, image, label, matches))
        about = {"format": 1, "protocol": "voc", "frequencies_from": "training", "classes": classes}
        about["mAP"] = np.mean([entry["ap"] for entry in classes])
        run.write_metrics(
            about | {"validation": {"digest": digest, "images": 120}, "code": code or {}}
        )


@pytest.fixture
def sweep():
    """Three methods over three seeds. The last method has one seed finished and one begun."""
    for method, skill, seeds in (("plain", 0.4, 3), ("good", 0.9, 3), ("=late", 0.5, 2)):
        for seed in range(seeds):
            name = f"'{method}'" if "=" in method else method
            values, done = {"method": name, "seed": str(seed)}, (method, seed) != ("=late", 1)
            write_run(f"sweep/method-{method}_seed-{seed}", skill, seed, values, finished=done)
    plan = {"hydra": {"overrides": {"task": ["method=plain,good,'=late'", "seed=range(3)"]}}}
    Path("sweep/multirun.yaml").write_text(yaml.safe_dump(plan))
    return Path("sweep")


def table(path="table.csv"):
    return pd.read_csv(path).set_index(["arm", "classes"])


def test_an_unfinished_sweep_is_pooled_and_says_what_is_missing(sweep, oidet_command):
    output = oidet_command("compare", sweep, "--csv=table.csv", "--resamples=200")
    assert "late_seed-1 has not finished" in output
    assert output.count("not started") == output.count("'=late' seed=2 has not started") == 1
    rows = table()
    assert rows.xs("all", level=1).seeds.to_dict() == {
        "method=plain": 3,
        "method=good": 3,
        "method='=late'": 1,
    }
    good, plain = (
        [metrics(f"sweep/method-{x}_seed-{i}") for i in range(3)] for x in ("good", "plain")
    )
    found = rows.loc["method=good", "all"]
    assert found.mAP == pytest.approx(np.mean([m["mAP"] for m in good]))
    assert found.standard_deviation == pytest.approx(np.std([m["mAP"] for m in good], ddof=1))
    assert found.change == pytest.approx(found.mAP - np.mean([m["mAP"] for m in plain]))
    assert 0 < found.low < found.change < found.high
    rare = np.mean([m["classes"][0]["ap"] for m in good])
    assert rows.mAP["method=good", "rare"] == pytest.approx(rare)
    assert list(rows.xs("all", level=1).interval_covers[1:]) == ["images and seeds", "images"]
    assert Path("compare.png").stat().st_size > 10_000

    oidet_command("compare", *sorted(sweep.iterdir()), "--csv=starred.csv", "--resamples=200")
    assert Path("starred.csv").read_text() == Path("table.csv").read_text()
    oidet_command("compare", sweep, "--baseline=good", "--csv=table.csv", "--resamples=200")
    assert table().high["method=plain", "all"] == pytest.approx(-found.low)


def test_what_is_pooled(oidet_command):
    def arms(*arguments):
        oidet_command("compare", *arguments, "--csv=table.csv", "--resamples=20", "--out=a.svg")
        return table().xs("all", level=1).seeds.to_dict()

    for seed in (0, 1):
        write_run(f"a{seed}", 0.5, seed, workers=seed)
        write_run(f"b{seed}", 0.5, seed, init_from=f"sweep/seed-{seed}/last.ckpt")
    shutil.copytree("a0", "copy")
    assert arms("a0", "b0", "a1", "b1", "copy") == {
        "a0 and others": 2,
        "b0 and others": 2,
        "copy": 1,
    }
    assert arms("a0", "a1") == {"a0": 1, "a1": 1}
    assert arms("a0", "--arm", "=mine", "a1", "b0") == {"a0": 1, "'=mine": 2}


def test_runs_of_other_code_are_no_seeds_and_equal_arms_are_pointed_out(oidet_command):
    for seed, code in enumerate("aabb"):
        write_run(f"runs/{seed}", 0.5, seed, code={"my_loss": code})
    printed = oidet_command("compare", "runs", "--csv=table.csv", "--resamples=20")
    assert list(table().xs("all", level=1).seeds) == [2, 2]
    assert "runs/2 is not pooled with runs/0" in printed and "my_loss" in printed
    assert "same AP" not in printed
    write_run("twin", 0.5, 0, group_of="drop")
    assert "same AP for every class" in oidet_command("compare", "runs/0", "twin", "--resamples=20")


def test_seeds_of_a_sweep_that_differ_in_another_setting_are_told_why(oidet_command):
    for seed in (0, 1):
        write_run(f"runs/{seed}", 0.5, seed, {"method": "a", "seed": seed}, ema=seed / 2)
        write_run(f"other/{seed}", 0.6, seed, {"method": "a", "seed": seed})
    printed = oidet_command("compare", "runs", "other", "--resamples=20")
    assert "runs/1 is not pooled with runs/0, since they differ in ema." in printed
    assert printed.count("not pooled") == 1


def test_refusals(sweep, refusal):
    write_run("other", 0.5, 0, digest="another")
    assert "different validation data" in refusal("compare", sweep, "other")
    assert "not a finished run" in refusal("compare", "other", "nowhere")
    assert "'method=plain', 'method=good'" in refusal("compare", sweep, "--baseline=best")
    assert "has not finished" in refusal("compare", "other", sweep / "method-=late_seed-1")
    assert "each of them once" in refusal("compare", "other", "--arm", "x", "other", "other")


@pytest.mark.slow
def test_a_sweep_ends_with_the_table_that_compare_gives(small, trained, oidet_command):
    short = (
        "trainer.max_steps=1",
        "trainer.limit_val_batches=4",
        "recipe.lr=1e-3,1e-2",
        "seed=1,2",
    )
    start = f"init_from={trained}/checkpoints/last.ckpt"
    output = oidet_command("train", "-m", *settings(small, "sweep", start, *short))
    assert "recipe.lr=0.01 against recipe.lr=0.001" in output
    again = oidet_command("compare", *sorted(Path("sweep").iterdir()), "--csv=table.csv")
    assert "Warning" not in again
    assert Path("table.csv").read_text() == Path("sweep/results.csv").read_text()
    assert table().mAP.iloc[0] > 0 and set(table().seeds) == {2}


def test_without_noise_from_the_images_the_interval_is_welchs():
    before, after = np.array([0.1, 0.13, 0.12]), np.array([0.2, 0.15, 0.22, 0.3])
    found = change(*(Scores(x, np.tile(x[:, None], 50)) for x in (before, after)))
    expected = ttest_ind(after, before, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    "by_seed, by_image, by_both", [(0.3, 0, 0.1), (0.1, 1, 1), (0, 0, 1), (0.02, 1, 0.1)]
)
def test_intervals_from_three_seeds_cover_95_percent(by_seed, by_image, by_both):
    """Two equal methods, whose score is a mean over 100 images with three sources of noise."""
    rng, covered = np.random.default_rng(0), []
    weights = rng.multinomial(100, np.full(100, 0.01), 300).T / 100
    for _ in range(1000):
        noise = rng.normal(0, by_seed, (2, 3, 1)) + rng.normal(0, by_image, (2, 1, 100))
        noise += rng.normal(0, by_both, (2, 3, 100))
        found = change(*(Scores(side.mean(axis=1), side @ weights) for side in noise))
        covered.append(found.low < 0 < found.high)
    assert 0.93 < np.mean(covered) < 0.98


def test_intervals_cover_a_change_to_the_same_weights_whose_effect_varies_by_seed():
    """As NorCal's does. Both sides are wrong on the same images, so resampling sees no change."""
    rng, covered = np.random.default_rng(0), []
    weights = rng.multinomial(100, np.full(100, 0.01), 300).T / 100
    for _ in range(1000):
        before = rng.normal(0, 1, (3, 100))
        after = before + rng.normal(0, 0.1, (3, 1))
        found = change(*(Scores(side.mean(axis=1), side @ weights) for side in (before, after)))
        covered.append(found.low < 0 < found.high)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize(
    "boxes, distinct",
    [
        ([100, 110, 120], False),
        ([300, 310, 4000], False),
        ([0, 0, 0, 0, 5, 5], False),
        ([5, 500], False),
        ([4, 10, 20, 30, 80, 300], True),
    ],
)
def test_bands_are_shown_only_if_they_differ_in_frequency(boxes, distinct):
    frequencies = Frequencies({str(i): count for i, count in enumerate(boxes)})
    assert bool(frequencies.distinct_bands(list(frequencies.boxes))) == distinct
