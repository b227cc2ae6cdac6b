"""Reading one of Google's tables without its bad rows.

The table reader is fast because it takes whole blocks, and so it stops at the first fault. Only
then is the file gone through row by row.
"""

import csv
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from oidet.classes import Classes
from oidet.errors import InputError
from oidet.problem import LEFT_OUT, Problem
from oidet.tables import delimited
from oidet.tables.columns import SLACK
from oidet.tables.reader import name_key

T = TypeVar("T")

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def without_bad_rows(
    read: Callable[[Path], T], path: Path, classes: Classes, problems: list[Problem]
) -> T:
    """`read` the boxes or labels in `path`. If that fails for the sake of some rows, they are added
    to `problems`, and the others are read. A fault of the whole file is still refused."""
    try:
        return read(path)
    except InputError as error:
        refusal = error
    with TemporaryDirectory() as folder, suppress(InputError):
        copy = Path(folder, path.stem + ".csv")
        if bad := _copy_good_rows(path, copy, classes):
            problems += bad
            return read(copy)
    raise refusal


def _copy_good_rows(path: Path, copy: Path, classes: Classes) -> list[Problem]:
    """The bad rows, or none if leaving them out is no remedy."""
    lines = delimited.first_lines(path)
    file = delimited.with_header(
        path, lines, lambda row: {"imageid", "labelname"} <= {*map(name_key, row)}
    )
    if not file:
        return []
    keys = list(map(name_key, file.header))
    bad = []
    good = 0
    cause = None
    with copy.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(file.header)
        for line, cells in file.rows(strict=True):
            row = dict(zip(keys, (cell.strip(delimited.PADDING) for cell in cells), strict=False))
            if len(cells) == len(keys):
                cause = _fault(row, classes)
            else:
                cause = f"{len(cells)} values, not {len(keys)}"
            if cause:
                bad.append(
                    Problem(LEFT_OUT, row.get("imageid", ""), f"{path}, row {line}: {cause}")
                )
            else:
                writer.writerow(cells)
                good += 1
    truncated = cause and not file.ends_with_line_break()
    return [] if truncated or not good or len(bad) > max(good, 20) else bad


def _fault(row: dict[str, str], classes: Classes) -> str | None:
    if not row["imageid"] or not row["labelname"]:
        return "the image id or the class is missing"
    if "xmin" not in row:  # a file of labels, whose other classes are ignored as it is read
        valid = _number(row.get("confidence", "")) in (0, 1)
        return None if valid else "Confidence must be 0 or 1"
    if len(classes.candidates(row["labelname"])) != 1:
        return f"unknown class {row['labelname'][:60]!r}"
    for key in _CORNERS:
        text = row.get(key, "")
        if not -SLACK <= _number(text) <= 1 + SLACK:
            return f"{key} is {text[:40]!r}, not a fraction from 0 to 1"
    for key in ("isgroupof", "isdifficult"):
        if _number(row.get(key) or "0") not in (-1, 0, 1):
            return f"{key} is {row[key][:40]!r}; it must be 0 or 1"
    return None


def _number(text: str) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text.replace(",", ".")))
    except ValueError:
        return math.nan
