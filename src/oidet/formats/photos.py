"""Decoding photos. OpenCV does it, as in the published runs."""

import io
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}

cv2.setNumThreads(0)  # loader workers are the parallelism, and a thread pool does not survive fork
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class UnreadablePhoto(OSError):
    """A file's bytes are not a whole photo."""


def decode(data: bytes, *, exif: bool = True) -> np.ndarray:
    """(height, width, 3) RGB uint8, whatever the file's format, depth and colour mode."""
    size(io.BytesIO(data))  # Pillow refuses more than 179 megapixels before anything is allocated
    flags = cv2.IMREAD_COLOR_RGB | (0 if exif else cv2.IMREAD_IGNORE_ORIENTATION)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise UnreadablePhoto("truncated or damaged")
    return pixels


def size(file: BinaryIO, *, exif: bool = False) -> tuple[int, int]:
    """Width and height, from the header alone."""
    try:
        with Image.open(file) as image:
            turned = exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if turned else image.size
    except Image.DecompressionBombError:
        raise UnreadablePhoto("larger than the limit of 179 megapixels") from None
    except (OSError, ValueError, SyntaxError):
        raise UnreadablePhoto("not a photo, or damaged") from None


def reason(error: OSError) -> str:
    return "missing" if isinstance(error, FileNotFoundError) else error.strerror or str(error)


def photos_below(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in found if not path.name.startswith("."))
