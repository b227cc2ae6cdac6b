"""Multi-scale training and scale jitter."""

import numpy as np
import pytest

import oidet
from oidet.detectors.inputs import InputSize
from oidet.training.targets import Objects
from oidet.training.transforms.jitter import ScaleJitter
from oidet.training.transforms.multi_scale import MultiScale

SIZES = [InputSize(96, 128), InputSize(112), InputSize(100, pad_to=1)]


def scene():
    """A black photo with a red and a green box."""
    photo = np.zeros((200, 300, 3), np.uint8)
    photo[20:80, 30:110, 0], photo[120:190, 220:290, 1] = 255, 255
    boxes = np.array([[30, 20, 110, 80], [220, 120, 290, 190]], np.float32)
    return photo, Objects(boxes, np.array([0, 1]))


def views(transform, size, count=60):
    return [transform(*scene(), np.random.default_rng(seed), size) for seed in range(count)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("transform", [MultiScale(0.4, 1.5), ScaleJitter(0.4, 3)])
def test_boxes_stay_on_their_objects(transform, size):
    for picture, objects in views(transform, size):
        assert picture.dtype == np.uint8 and (objects.labels >= 0).any()
        for channel, box in enumerate(objects.boxes.clip(0, np.tile(picture.shape[1::-1], 2))):
            rows, columns = np.nonzero((picture[..., channel] > 127) & (picture[..., 2] == 0))
            if len(rows):
                drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                assert box == pytest.approx(drawn, abs=1)
            else:
                assert (box[2:] - box[:2]).min() < 1.5


def test_multi_scale_spans_its_range_and_keeps_the_shape():
    for size, (width, height) in zip(SIZES, [(128, 85), (112, 112)], strict=False):
        shapes = np.array([picture.shape[:2] for picture, _ in views(MultiScale(), size)])
        assert 0.59 < shapes[:, 1].min() / width < 0.65 and 0.95 < shapes[:, 1].max() / width <= 1
        assert shapes[:, 0] == pytest.approx(shapes[:, 1] * height / width, abs=1)
    assert {picture.shape for picture, _ in views(MultiScale(), SIZES[2])} == {(100, 100, 3)}


def test_jitter_keeps_the_size_and_makes_slivers_regions():
    seen = views(ScaleJitter(1.2, 1.6, visible=0.9), SIZES[0])
    assert {picture.shape for picture, _ in seen} == {(85, 128, 3)}
    cut = [((o.boxes - o.boxes.clip(0, [128, 85] * 2)).any(axis=1), o.labels < 0) for _, o in seen]
    assert any(region.any() for _, region in cut)
    assert not any((region & ~is_cut).any() for is_cut, region in cut)
    nothing = Objects(np.zeros((0, 4), np.float32), np.zeros(0, int))
    picture, _ = ScaleJitter()(scene()[0], nothing, np.random.default_rng(0), SIZES[1])
    assert picture.shape == (112, 112, 3)


def test_settings_name_them_with_their_arguments(small, refusal):
    def built(text):
        module, data = oidet.build(f"dataset.root={small}", text)
        data.open(module.detector, training=True)
        batch = data.training.pipeline.batch(
            *data.training.pipeline.load([0, 1]), np.random.default_rng(0)
        )
        assert all(loss.isfinite() for loss in module(batch.images, batch.targets).values())
        return data.transforms[0]

    assert built("augmentation=[multi_scale,flip]") == MultiScale()
    assert built("augmentation=[{name:jitter,low:0.8},flip]") == ScaleJitter(low=0.8)
    assert built("augmentation={name:jitter,high:3}") == ScaleJitter(high=3)
    assert "it takes low, high" in refusal("train", "augmentation=[{name:jitter,lo:1}]")
    assert "`high` of jitter must be at least" in refusal(
        "train", "augmentation=[{name:jitter,low:3}]"
    )
    assert "must be flip, multi_scale, jitter" in refusal("train", "augmentation=[{low:3}]")
