"""Boxes drawn on photos."""

from colorsys import hsv_to_rgb
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oidet.annotations import Detections
from oidet.classes import Classes

MIN_SIDE = 512
"""Smaller photos are enlarged, so that captions fit."""


def draw_detections(pixels: np.ndarray, found: Detections, classes: Classes) -> Image.Image:
    picture = Image.fromarray(pixels)
    if (zoom := -(-MIN_SIDE // max(picture.size))) > 1:
        picture = picture.resize((zoom * picture.width, zoom * picture.height))
    pen, font = ImageDraw.Draw(picture), _font(max(12, max(picture.size) // 60))
    for row in np.argsort(found.score):  # the surest on top
        x1, y1, x2, y2 = found.corners[row] * np.tile(picture.size, 2)
        red, green, blue = (int(255 * v) for v in hsv_to_rgb(found.label[row] * 0.618 % 1, 0.65, 1))
        pen.rectangle((x1, y1, x2, y2), outline=(red, green, blue), width=int(font.size // 6))
        caption = f"{classes.names[found.label[row]]} {found.score[row]:.2f}"
        width, height = pen.textlength(caption, font) + 4, font.size + 4
        x, y = max(0, min(x1, picture.width - width)), max(0, y1 - height)
        pen.rectangle((x, y, x + width, y + height), fill=(red, green, blue))
        pen.text((x + 2, y), caption, fill="black", font=font)
    return picture


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
