"""Each sampler against its formula, and how an epoch is cut into steps."""

import numpy as np
import pytest

from oidet.errors import InputError
from oidet.parts import own_parts
from oidet.ragged import Ragged
from oidet.sampling.base import ByClass
from oidet.sampling.order import Batching, epoch_order

SAMPLERS = own_parts("oidet.sampling")
MEMBERS = [list(range(50)), [2, 8, *range(50, 58)], [], [58, 59]]
IMAGES = np.arange(60)
BY_CLASS = ByClass(np.cumsum([0, *map(len, MEMBERS)]), np.concatenate(MEMBERS).astype(np.int32))
BY_CLASS.boxes = np.array([50, 548, 0, 2])
BALANCED = np.array([sum(1 / len(m) for m in MEMBERS if i in m) for i in IMAGES])


def named(name, *arguments, **options):
    return SAMPLERS[name](*arguments, **options)


def draw(sampler, seed=0):
    return sampler.draw(IMAGES, BY_CLASS, np.random.default_rng(seed))


def order(sampler="class_aware", batching=None, **options):
    options = {"seed": 0, "epoch": 0} | options
    return epoch_order(named(sampler), batching or Batching(8, 2), IMAGES, BY_CLASS, **options)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (named("group"), np.ones(60)),
        (named("class_aware"), 60 / 3 * BALANCED),
        (named("class_aware", images_per_visit=4), 60 / 3 * BALANCED),
        (named("class_aware_tsd"), 60 / 3 * BALANCED),
        (named("class_aware_oltr", reduce=2), 50 / 2 * BALANCED),
        (named("soft_balance", exponent=0), np.ones(60)),
        (named("soft_balance", exponent=0.5), 60 * BALANCED**0.5 / (BALANCED**0.5).sum()),
        (named("soft_balance", exponent=1), 60 / 3 * BALANCED),
        # sqrt(0.5 / (10 / 60)) rounds up to 2, and sqrt(0.5 / (2 / 60)) to 4.
        (
            named("repeat_factor", threshold=0.5),
            np.array([4 if i in MEMBERS[3] else 2 if i in MEMBERS[1] else 1 for i in IMAGES]),
        ),
        # The shares are sqrt(50 / 60 × 50 / 600) = 0.26, 0.39 and 0.0105.
        (
            named("instance_repeat_factor", threshold=0.3),
            np.array([6 if i in MEMBERS[3] else 2 if i in MEMBERS[0] else 1 for i in IMAGES]),
        ),
    ],
)
def test_frequencies_follow_the_formula(sampler, expected):
    epochs = [draw(sampler, seed) for seed in range(1000)]
    assert {len(epoch) for epoch in epochs} == {round(expected.sum())}
    counts = np.bincount(np.concatenate(epochs), minlength=60) / len(epochs)
    assert (abs(counts - expected) < 5 * np.sqrt(expected / len(epochs))).all()
    assert sampler.expected_draws(IMAGES, BY_CLASS) == pytest.approx(expected)


@pytest.mark.parametrize("name", SAMPLERS)
def test_photos_without_boxes_are_shown_as_often_as_shuffling_shows_them(name):
    sampler = named(name, threshold=0.5) if "repeat" in name else named(name)
    images = np.arange(90)
    epoch = sampler.draw(images, BY_CLASS, np.random.default_rng(0))
    counts = np.bincount(epoch, minlength=90)[60:]
    assert counts.sum() == pytest.approx(len(epoch) / 3, abs=1) and np.ptp(counts) <= 1
    assert 0.15 < np.mean(epoch[: len(epoch) // 2] >= 60) < 0.5
    expected = sampler.expected_draws(images, BY_CLASS)
    assert expected[60:].sum() == pytest.approx(expected.sum() / 3)


def test_group_shows_each_image_once():
    assert sorted(draw(named("group"))) == list(IMAGES) != list(draw(named("group")))


@pytest.mark.parametrize("per_visit", [1, 2])
def test_class_aware_goes_round_the_classes_and_through_each_ones_images(per_visit):
    apart = Ragged(np.array([0, 50, 55, 55, 60]), IMAGES)
    epoch = named("class_aware", per_visit).draw(IMAGES, apart, np.random.default_rng(0))
    classes = np.digitize(epoch, [50, 55]).reshape(-1, 3, per_visit)
    assert (classes == classes[..., :1]).all()
    assert (np.sort(classes[..., 0]) == [0, 1, 2]).all()
    assert len({tuple(visits) for visits in classes[..., 0]}) > 1
    assert (np.sort(epoch[epoch >= 55].reshape(-1, 5)) == np.arange(55, 60)).all()
    assert len(set(epoch[epoch < 50])) == 20


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_order_depends_on_seed_and_epoch_alone(name):
    orders = [order(name, seed=s, epoch=e).tobytes() for s, e in [(0, 0), (0, 0), (1, 0), (0, 1)]]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


def test_the_last_step_fills_up_from_the_start():
    flat = order("group").ravel()
    assert (len(flat), list(flat[60:])) == (64, list(flat[:4]))
    assert len(order("group", Batching(8, 2, repeats=3))) == Batching(8, 2, 3).steps(60) == 23


def test_aspect_grouping_stays_inside_each_step():
    aspects = np.random.default_rng(0).choice([0.75, 1.33], 60)
    plain, grouped = order(), order(aspects=aspects)
    assert (np.sort(plain.reshape(8, -1)) == np.sort(grouped.reshape(8, -1))).all()
    assert (np.ptp(aspects[grouped], axis=2) > 0).sum(axis=1).max() == 1


def test_devices_must_divide():
    assert Batching(64, 2).accumulation(8) == 4
    with pytest.raises(InputError, match=r"1, 2, 4, 8, 16, 32\..*global_batch=66"):
        Batching(64, 2).accumulation(3)
