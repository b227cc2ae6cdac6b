"""Decoding photos as cameras and tools leave them."""

import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, features

from oidet.data.folders import entries_below, files_below
from oidet.data.image_names import SUFFIXES
from oidet.photos import decoding

PIXELS = cv2.GaussianBlur(
    np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8), (3, 3), 0
)
LOSSY = {"JPEG": {"quality": 100}, "AVIF": {"quality": 100}}
JPEGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


def saved(kind, **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, kind, **options)
    return file.getvalue()


def by_opencv(suffix, pixels):
    return cv2.imencode(suffix, pixels)[1].tobytes()


@pytest.mark.parametrize("options", JPEGS)
def test_a_jpeg_without_its_end_marker_is_whole(options):
    data = saved("JPEG", **options)
    for cut in (1, 2):
        assert (decoding.decode(data[:-cut]) == decoding.decode(data)).all()


@pytest.mark.parametrize("options", JPEGS)
def test_a_truncated_jpeg_is_reported(options):
    data = saved("JPEG", **options)
    last_scan = data.rindex(b"\xff\xda")
    for end in [0, 1, 30, len(data) // 2, *range(last_scan + 2, len(data) - 4)]:
        with pytest.raises(decoding.UnreadablePhoto, match="damaged"):
            decoding.decode(data[:end])


def test_what_only_one_library_reads():
    png = saved("PNG", dpi=(72, 72))
    at = png.index(b"pHYs") + 13
    bad_checksum = png[:at] + b"\0\0\0\0" + png[at + 4 :]
    for data in (png[:-12], bad_checksum, saved("TGA")):
        assert (decoding.decode(data) == PIXELS).all()
        assert decoding.size(io.BytesIO(data), exif=True) == (48, 32)
    with pytest.raises(decoding.UnreadablePhoto, match="truncated"):
        decoding.decode(png[:-200])


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", *["AVIF"] * bool(features.check("avif"))])
def test_every_format_turns_alike(kind, turn):
    exif = Image.Exif()
    exif[274] = turn
    png, data = saved("PNG", exif=exif), saved(kind, exif=exif, **LOSSY.get(kind, {}))
    for turned in (True, False):
        pixels = decoding.decode(data, exif=turned)
        assert decoding.size(io.BytesIO(data), exif=turned) == pixels.shape[1::-1]
        assert abs(pixels.astype(int) - decoding.decode(png, exif=turned)).mean() < 12
    assert decoding.size(io.BytesIO(data)) == (48, 32)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_deep_photos_keep_their_brightness(suffix, bits, monkeypatch):
    told = []
    monkeypatch.setattr(decoding, "_warn_of_depth", told.append)
    deep = PIXELS.astype(np.uint16) << (bits - 8)
    assert abs(decoding.decode(by_opencv(suffix, deep[..., ::-1])).astype(int) - PIXELS).max() <= 1
    assert abs(decoding.decode(by_opencv(suffix, deep[..., 0])) - 1.0 * PIXELS[..., :1]).max() <= 1
    assert told == [bits] * 2 * (bits < 16)
    assert (decoding.decode(by_opencv(suffix, PIXELS[..., ::-1] // 8)) == PIXELS // 8).all()


@pytest.mark.parametrize(
    ("data", "need"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC.*convert it to JPEG"),
        (by_opencv(".tif", PIXELS[..., 0] / np.float32(255)), "float32.*8 or 16 bits"),
        (by_opencv(".tif", PIXELS / np.float32(255)), "float32.*8 or 16 bits"),
        (by_opencv(".tif", PIXELS[..., 0].astype(np.int32)), "int32.*8 or 16 bits"),
    ],
    ids=["heic", "grey floats", "colour floats", "32 bits"],
)
def test_sound_files_that_cannot_be_read_say_what_they_need(data, need):
    with pytest.raises(decoding.UnreadablePhoto, match=need):
        decoding.decode(data)


def test_a_folders_files_are_found_through_links_but_not_loops():
    wanted = ["top/a.JFIF", "top/b.jpg/c.png", "top/linked/d.jpg"]
    for name in [*wanted[:2], "far/d.jpg", "top/.cache/e.jpg", "top/._a.jpg", "top/notes.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("top/linked").symlink_to("../far")
    Path("top/loop").symlink_to(".")
    assert sorted(f"top/{file}" for file in files_below(Path("top"), SUFFIXES)) == wanted
    Path("top/again").symlink_to("b.jpg")
    closed = {name for name, folder in entries_below(Path("top"), once=True) if folder}
    assert closed == {".cache", "again", "loop"}
