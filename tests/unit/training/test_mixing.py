"""Augmentations that draw other photos."""

import numpy as np
from helpers import split_of

import oidet
from oidet.classes import Classes
from oidet.training.batches import Pipeline, TrainingBatches
from oidet.training.transforms.copy_paste import CopyPaste

BOX = [0.3, 0.3, 0.6, 0.6]
CLASSES = [0] * 8 + [1, 2]
SPLIT = split_of(
    Classes.named("abc"), [(i, c, BOX, 0) for i, c in enumerate(CLASSES)], [(0, 2, 0), (8, 2, 0)]
)


class Photos:
    """Black, with each class's object in a channel of its own. The second is broken."""

    def photo(self, split, image):
        if image == 1:
            raise OSError("broken")
        pixels = np.zeros((100, 100, 3), np.uint8)
        pixels[30:60, 30:60, CLASSES[image]] = 255
        return pixels


def batches(transform, seed=0, first_step=0, steps=40):
    size = oidet.InputSize(100)
    pipeline = Pipeline(SPLIT, Photos(), size, transforms=[transform], tells_checked=True)
    order = np.zeros((steps - first_step, 1, 1), int)
    each = TrainingBatches(pipeline, order, first_step, seed)
    return [each[i][0] for i in range(len(each))]


def test_boxes_follow_their_objects_and_all_goes_by_seed_and_step():
    transform = CopyPaste()
    made, seen = batches(transform), []
    for images, targets, *_ in made:
        covered = np.zeros((100, 100), bool)
        for box in (*targets.boxes[0], *targets.regions[0]):
            left, top, right, bottom = box.round().int().tolist()
            covered[top:bottom, left:right] = True
        assert not images.pixels[0, :100, :100][~covered].any()
        for box, label in zip(targets.boxes[0].round().int(), targets.labels[0], strict=True):
            inside = images.pixels[0, box[1] : box[3], box[0] : box[2], label]
            assert label < 0 or (inside > 0).float().mean() >= 0.6
        seen += targets.labels[0].tolist()
    assert {0, 1, 2} <= set(seen)
    assert made[-1].images.pixels.equal(batches(transform, first_step=39)[0].images.pixels)
    other = batches(transform, seed=1)
    assert any(not a.images.pixels.equal(b.images.pixels) for a, b in zip(made, other, strict=True))


def test_a_users_transform_draws_by_name_and_what_is_checked_narrows():
    def borrow(picture, objects, rng, photos):
        assert (photos.names, photos.counts.tolist()) == (("a", "b", "c"), [8, 1, 1])
        assert photos.draw(rng, "b")[1].labels.tolist() == [1]
        return picture, objects

    borrow.needs_photos = True
    assert batches(borrow, steps=1)[0].targets.checked.tolist() == [[False, False, True]]
    assert any("0001.jpg" in batch.unreadable for batch in batches(CopyPaste(20)))
