"""Decoding photos. OpenCV decodes, as in the published runs."""

import io
import logging
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

log = logging.getLogger(__name__)

_PILLOW_FORMATS = {"AVIF", "BMP", "GIF", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP"}
"""Pillow knows more, but hands some of those to other programs."""
_PILLOW_FAULTS = (OSError, ValueError, SyntaxError, EOFError)
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_TURN_BACK = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

cv2.setNumThreads(0)  # loader workers are the parallelism, and a thread pool does not survive fork
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class UnreadablePhoto(OSError):
    """A file's bytes are not a whole photo."""


def decode(data: bytes, *, exif: bool = True) -> np.ndarray:
    """(height, width, 3) RGB uint8, whatever the file's format, depth and colour mode."""
    header = _header(io.BytesIO(data))
    kind = header.format if header else None
    orientation = 0 if exif else cv2.IMREAD_IGNORE_ORIENTATION
    flags = cv2.IMREAD_COLOR_RGB | orientation
    pixels = None if kind == "AVIF" else _by_opencv(data, flags)  # OpenCV misses an AVIF's turn
    if pixels is None and data.startswith(_JPEG_START) and _lacks_only_its_end(data):
        pixels = _by_opencv(data + _JPEG_END, flags)
    turn = _orientation(header) if header and kind == "TIFF" and not exif else None
    if pixels is None and header and kind in _PILLOW_FORMATS and header.mode not in ("F", "I"):
        with suppress(*_PILLOW_FAULTS):
            pixels = from_pillow(header, exif=exif)
    elif pixels is not None and not data.startswith(_JPEG_START) and pixels.max() <= 64:
        # OpenCV 4 garbles a deep TIFF when asked for RGB, so this takes BGR.
        deep = _by_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | orientation)
        if deep is not None and deep.itemsize == 2:
            pixels = eight_bits(deep[..., ::-1])
    if pixels is None:
        raise UnreadablePhoto(_fault(data, has_header=header is not None))
    if turn in _TURN_BACK:  # both libraries turn a TIFF whether they are asked to or not
        pixels = np.array(Image.fromarray(pixels).transpose(_TURN_BACK[turn]))
    return pixels


def from_pillow(image: Image.Image, *, exif: bool = True) -> np.ndarray:
    """The pixels as `decode` gives them."""
    if exif:
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I;16"):
        return np.repeat(eight_bits(np.asarray(image))[..., None], 3, axis=2)
    return np.array(image.convert("RGB"))


def eight_bits(deep: np.ndarray) -> np.ndarray:
    """16-bit values as uint8. Cameras store 10, 12 or 14 bits in them, which would be black."""
    bits = next((n for n in (8, 10, 12, 14) if deep.max() < 1 << n), 16)
    if bits < 16 and deep.any():
        _warn_of_depth(bits)
    return (deep.clip(0) >> (bits - 8)).astype(np.uint8)


def size(file: BinaryIO, *, exif: bool = False) -> tuple[int, int]:
    """The width and height that `decode` gives, from the header alone where Pillow can read it."""
    image: Any = _header(file)
    if image is None:
        file.seek(0)
        height, width = decode(file.read(), exif=exif).shape[:2]
        return width, height
    width, height = image.size
    if image.format == "TIFF":  # whose size Pillow has turned already
        width, height = (image.tag_v2[tag] for tag in (256, 257))
    if exif and image.format == "PNG" and "exif" not in image.info:
        # Pillow would decode the whole picture to look for a turn that is stored behind it.
        file.seek(max(0, file.seek(0, io.SEEK_END) - (1 << 16)))
        exif = b"eXIf" in file.read()
    return (height, width) if exif and _orientation(image) in (5, 6, 7, 8) else (width, height)


def is_turned(file: BinaryIO) -> bool:
    image = _header(file)
    return image is not None and _orientation(image) in range(2, 9)


def reason(error: OSError) -> str:
    return "missing" if isinstance(error, FileNotFoundError) else error.strerror or str(error)


def _header(file: BinaryIO) -> Image.Image | None:
    """Pillow refuses more than 179 megapixels here, before anything is allocated."""
    try:
        return Image.open(file)
    except Image.DecompressionBombError:
        raise UnreadablePhoto("larger than the limit of 179 megapixels") from None
    except _PILLOW_FAULTS:
        return None


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except _PILLOW_FAULTS:  # OpenCV, too, takes a photo with damaged EXIF data as it is stored
        return None


def _by_opencv(data: bytes, flags: int) -> np.ndarray | None:
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        return None


def _lacks_only_its_end(data: bytes) -> bool:
    """Whether a JPEG's pixels are the same whatever follows its last byte. In a truncated one,
    they take up the noise that is put there. The noise holds each of the restart markers, in case
    the cut came just before one."""
    noise = bytes(range(254, 0, -3))
    noise += b"".join(bytes([0xFF, marker]) + noise for marker in range(0xD0, 0xD8))
    whole = data.removesuffix(b"\xff")
    try:
        one, other = (Image.open(io.BytesIO(whole + x + _JPEG_END)).tobytes() for x in (b"", noise))
    except _PILLOW_FAULTS:
        return False
    return one == other


def _fault(data: bytes, *, has_header: bool) -> str:
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and not has_header:
        return "a HEIC photo, which oidet cannot decode; convert it to JPEG or PNG"
    raw = _by_opencv(data, cv2.IMREAD_UNCHANGED) if data[:2] in (b"II", b"MM") else None
    if raw is not None and (raw.dtype.kind == "f" or raw.itemsize > 2):
        return (
            f"a TIFF of {raw.dtype} values, which have no fixed black and white; "
            "scale them and save it with 8 or 16 bits"
        )
    return "truncated or damaged" if has_header else "not a photo, or damaged"


@cache
def _warn_of_depth(bits: int) -> None:
    log.warning(
        "A 16-bit photo has no value above %d, so it is read as %d-bit data, as are any others "
        "like it. Save the photos with 8 bits to choose their brightness yourself.",
        (1 << bits) - 1,
        bits,
    )
