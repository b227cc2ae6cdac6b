"""SSD's augmentation. Pictures are (H, W, 3) RGB, and boxes are corners in pixels."""

from collections.abc import Callable

import cv2
import numpy as np

from oidet.boxes import paired_iou
from oidet.detectors.inputs import MEAN, InputSize
from oidet.parts import Part
from oidet.training.targets import Objects
from oidet.training.transforms.flip import Flip

CROP_THRESHOLDS = (None, 0, 0.1, 0.3, 0.5, 0.7, 0.9)
CROP_TRIALS = 50


class SSDAugmentation(Part):
    """Distorts the colours, zooms out, crops, resizes to the network's square and mirrors."""

    name = "ssd"
    resizes = needs_size = True

    def __call__(
        self, picture: np.ndarray, objects: Objects, rng: np.random.Generator, size: InputSize
    ) -> tuple[np.ndarray, Objects]:
        picture, boxes = ssd_view(picture, objects.boxes, objects.labels >= 0, size.short_side, rng)
        return Flip()(picture, objects._replace(boxes=boxes), rng)


def colour_distortion(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Draw SSD's photometric distortion. It gives floats that are never clipped.

    SSD changes the contrast either before or after the saturation and hue. Without clipping the
    result is the same, so it is always done last, in one pass with the order of the channels.
    """
    shift, scale, _, saturate, turn, permute = rng.random(6) < 0.5
    contrast = rng.uniform(0.5, 1.5) if scale else 1
    brightness = rng.uniform(-32, 32) if shift else 0
    saturation = rng.uniform(0.5, 1.5) if saturate else 1
    hue = rng.uniform(-18, 18) if turn else 0
    # OpenCV wraps hues above 360, but not those below 0.
    in_hsv = np.column_stack([np.diag([1, saturation, 1]), [hue % 360, 0, 0]])
    in_rgb = contrast * np.eye(3)[rng.permutation(3) if permute else slice(None)]

    def distort(picture: np.ndarray) -> np.ndarray:
        pixels = picture.astype(np.float32)
        if shift:
            pixels += brightness
        if saturate or turn:
            cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV, dst=pixels)
            cv2.cvtColor(cv2.transform(pixels, in_hsv), cv2.COLOR_HSV2RGB, dst=pixels)
        return cv2.transform(pixels, in_rgb) if scale or permute else pixels

    return distort


def choose_crop(
    boxes: np.ndarray, width: int, height: int, rng: np.random.Generator
) -> np.ndarray | None:
    """MMDetection's rule: *every* box must reach the IoU threshold with the patch, and some box's
    centre must lie inside it. None means no crop."""
    smallest = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).min(initial=np.inf)
    least_patch = max(0, 0.3 * width - 1) * max(0, 0.3 * height - 1)
    while (threshold := CROP_THRESHOLDS[rng.integers(len(CROP_THRESHOLDS))]) is not None:
        shares, places = rng.uniform(0.3, 1, (CROP_TRIALS, 2)), rng.random((CROP_TRIALS, 2))
        if smallest < threshold * least_patch:  # the usual case, in which no patch can be good
            continue
        sides = shares * (width, height)
        corner = places * ((width, height) - sides)
        patches = np.hstack([corner, corner + sides]).astype(int)
        good = (sides.max(axis=1) <= 2 * sides.min(axis=1)) & (patches[:, 2:] > patches[:, :2]).all(
            1
        )
        if len(boxes):
            overlap = paired_iou(patches.T[:, :, None].astype(float), boxes.T[:, None])
            good &= (overlap.min(axis=1) >= threshold) & centred_in(boxes, patches[:, None]).any(
                axis=1
            )
        if good.any():
            return patches[good.argmax()]
    return None


def centred_in(boxes: np.ndarray, patch: np.ndarray) -> np.ndarray:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((centres > patch[..., :2]) & (centres < patch[..., 2:])).all(axis=-1)


def ssd_view(
    picture: np.ndarray, boxes: np.ndarray, objects: np.ndarray, side: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Colour, expand, crop and resize to a square. Only the boxes marked in `objects` steer the
    crop; those of them that it leaves out come back without area."""
    size = np.array(picture.shape[1::-1])
    canvas = (size * rng.uniform(1, 4)).astype(int) if rng.random() < 0.5 else size
    place = rng.uniform(0, canvas - size).astype(int)
    boxes = boxes + np.tile(place, 2)
    patch = choose_crop(boxes[objects], canvas[0], canvas[1], rng)
    if patch is None:
        patch = np.array([0, 0, *canvas])
    else:
        boxes[objects & ~centred_in(boxes, patch)] = 0
    extent = patch[2:] - patch[:2]
    boxes = ((boxes - np.tile(patch[:2], 2)) * np.tile(side / extent, 2)).clip(0, side)
    origin = patch[:2] - place
    return resized_window(picture, origin, extent, side, colour_distortion(rng)), boxes


def resized_window(
    picture: np.ndarray,
    origin: np.ndarray,
    extent: np.ndarray,
    side: int,
    colour: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The window at `origin` (x, y) of the coloured picture, with the mean all around it, resized
    to a square. A rim of the mean, which OpenCV repeats outwards, stands for the canvas."""
    size = np.array(picture.shape[1::-1])
    (left, top), (right, bottom) = origin.clip(0, size), (origin + extent).clip(0, size)
    if left == right or top == bottom:
        return np.full((side, side, 3), MEAN, np.float32)
    before, after = (origin < 0).astype(int), (origin + extent > size).astype(int)
    pixels = colour(picture[top:bottom, left:right]).astype(np.float32, copy=False)
    rim = before[1], after[1], before[0], after[0]
    framed = cv2.copyMakeBorder(pixels, *rim, cv2.BORDER_CONSTANT, value=MEAN)
    scale = extent / side
    to_pixels = np.column_stack([np.diag(scale), scale / 2 - 0.5 + origin.clip(max=0) + before])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(framed, to_pixels, (side, side), None, flags, cv2.BORDER_REPLICATE)
