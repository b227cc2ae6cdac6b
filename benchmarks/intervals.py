"""How often `oidet compare`'s 95% intervals hold the true change, on simulated detectors.

Each trial draws a validation split of 27 classes with 16 photos each, and three seeds of two
methods. The methods are equally good, but each finds other photos hard, so the true change is 0.
"""

from argparse import ArgumentParser

import numpy as np

from oidet.console import print_table
from oidet.scoring.bootstrap import Evidence, Scores, change, resample_counts, weighted_aps
from oidet.scoring.matching import Matches

CLASSES, PHOTOS, SEEDS, RESAMPLES = 27, 27 * 16, 3, 100
IDS = [str(label) for label in range(CLASSES)]
GROUPS = {"all classes": slice(None), "a third of them": slice(CLASSES // 3)}


def simulated_run(image: np.ndarray, ease: np.ndarray, rng: np.random.Generator) -> Evidence:
    """`image` has each object's photo. An object is found if its ease, with noise, is above 0."""
    label, score = image % CLASSES, ease + rng.normal(0, 0.6, len(image))
    found, false = score > 0, rng.integers(0, PHOTOS, 4 * PHOTOS)
    columns = zip(
        (image[found], label[found], score[found], np.ones(found.sum(), bool)),
        (false, rng.integers(0, CLASSES, len(false)), rng.exponential(0.6, len(false)), false < 0),
        strict=True,
    )
    matches = Matches(*map(np.concatenate, columns), np.zeros(0))
    return Evidence(tuple(IDS), np.arange(PHOTOS), image, label, matches)


def trial(spread: float, rng: np.random.Generator) -> list[list[bool]]:
    """For each group: whether the interval holds 0, and whether one for the photos alone does."""
    image = np.repeat(np.arange(PHOTOS), rng.geometric(1 / 3.7, PHOTOS))
    counts = resample_counts(np.arange(PHOTOS), RESAMPLES, rng)
    counts = np.column_stack([np.ones(PHOTOS, np.uint8), counts])  # first, the split as it is
    shared, methods = rng.normal(0, 0.7, PHOTOS), []
    for _ in range(2):
        ease = (shared + rng.normal(0, 0.4, PHOTOS))[image]
        lucks = rng.normal(0, spread, (SEEDS, 1)) + rng.normal(0, 2 * spread, (SEEDS, CLASSES))
        runs = (simulated_run(image, ease + luck[image % CLASSES], rng) for luck in lucks)
        methods.append(np.array([weighted_aps(run, IDS, [counts]) for run in runs]))
    held = []
    for members in GROUPS.values():
        means = [np.nanmean(aps[:, members], axis=1) for aps in methods]
        pooled = [mean.mean(axis=0, keepdims=True) for mean in means]
        both = (change(*(Scores(x[:, 0], x[:, 1:]) for x in sides)) for sides in (means, pooled))
        held.append([found.low < 0 < found.high for found in both])
    return held


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    trials, rng, rows = parser.parse_args().trials, np.random.default_rng(0), []
    for name, spread in (("small", 0.02), ("large", 0.1)):
        shares = np.mean([trial(spread, rng) for _ in range(trials)], axis=0)
        rows += [[name, g, *map("{:.1%}".format, x)] for g, x in zip(GROUPS, shares, strict=True)]
    header = ["Spread of seeds", "mAP of", "Photos and seeds", "Photos alone"]
    print_table(header, rows, f"Intervals that hold the true change, of {trials}", left=2)


if __name__ == "__main__":
    main()
