"""Pascal VOC: a list of ids for each split, and an XML file for each image."""

import math
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from oidet.annotations import DIFFICULT, Annotations, Boxes, as_bytes
from oidet.classes import Classes
from oidet.errors import InputError
from oidet.formats.photos import SUFFIXES
from oidet.formats.shards import require_inside
from oidet.formats.table import Column, read_table

MAX_DEPTH = 32
MAX_BYTES = 16 << 20
_ID = Column("ImageID")


class _Object(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool


def read_split(path: Path) -> list[str]:
    ids = read_table(path, "split", (_ID,), header_optional=True).text[_ID.name].values
    if not ids:
        raise InputError(f"{path} lists no images.")
    if ids[0].endswith((" -1", " 0", " 1")):
        raise InputError(f"{path} is one class's list. Use a whole split, and dataset.classes.")
    return list(dict.fromkeys(require_inside(i.removesuffix(".jpg")) for i in ids))


def read_voc(folder: Path, ids: list[str]) -> Annotations:
    files, objects = zip(*(_read_image(folder / f"{i}.xml", i) for i in ids), strict=True)
    rows = [entry for entries in objects for entry in entries]
    classes = Classes.named(row.name for row in rows)
    boxes = Boxes(
        np.repeat(np.arange(len(ids)), [len(entries) for entries in objects]),
        np.array([classes.find(row.name) for row in rows], int),
        np.array([row.corners for row in rows], float).reshape(-1, 4),
        np.array([row.difficult * DIFFICULT for row in rows], int),
    )
    return Annotations.from_rows(classes, as_bytes(ids), boxes, files=as_bytes(files))


def _read_image(path: Path, image_id: str) -> tuple[str, list[_Object]]:
    root = _parse(path)

    def number(element: Element, tag: str) -> float:
        text = element.findtext(tag, "").strip()
        try:
            if math.isfinite(value := float(text.replace(",", "."))):
                return value
        except ValueError:
            pass
        raise InputError(f"{path}: <{tag}> is {repr(text) if text else 'missing'}, not a number.")

    width, height = number(root, "size/width"), number(root, "size/height")
    if min(width, height) <= 0:
        raise InputError(f"{path}: <size> is {width:g} × {height:g}; give the photo's real size.")
    objects = []
    for entry in root.findall("object"):
        name = entry.findtext("name", "").strip()
        difficult = entry.findtext("difficult", "").strip().lower()
        if not name:
            raise InputError(f"{path}: an <object> has no <name>.")
        if difficult not in ("", "0", "1", "false", "true", "unspecified"):
            raise InputError(f"{path}: <difficult> is {difficult!r}; it must be 0 or 1.")
        x1, y1, x2, y2 = (
            number(entry, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        if max(x2, y2) <= 1 and (x2 % 1 or y2 % 1):
            raise InputError(f"{path}: a <bndbox> looks like fractions; VOC's are in pixels.")
        # VOC's corners count from 1 and include their last pixel.
        corners = [(x1 - 1) / width, (y1 - 1) / height, x2 / width, y2 / height]
        objects.append(_Object(name, corners, difficult in ("1", "true")))
    # <filename> often outlives a renaming, so it only lends its suffix, and only if it agrees.
    stated = PureWindowsPath(root.findtext("filename", "").strip())
    agrees = stated.stem == path.stem and stated.suffix.lower() in SUFFIXES
    return image_id + (stated.suffix if agrees else ".jpg"), objects


def _parse(path: Path) -> Element:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 16 MB for one image's annotations.")
    depth = 0
    try:
        with path.open("rb") as file:
            for event, element in iterparse(file, ("start", "end")):
                element.tag = element.tag.rpartition("}")[2].lower()
                depth += 1 if event == "start" else -1
                if depth > MAX_DEPTH:
                    raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH}.")
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which oidet does not expand.") from None
    except InputError:
        raise
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid UTF-8 XML, or is truncated: {error}.") from None
    return element
