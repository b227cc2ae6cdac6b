"""A long JSON list of objects, a block at a time.

Python's parser needs a gigabyte and several seconds for each million detections. But a program
writes every entry alike, so with its punctuation turned into commas and line breaks such a list is
a table, which Arrow reads on several threads. A block of any other kind goes to Python's parser.
"""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from oidet.formats import delimited

_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[(?=\s*\{)")
_LAST_GAP = re.compile(rb"(?s).*\}\s*,(?=\s*\{)")
_AS_TABLE = bytes.maketrans(b":[]{}\n\r\t", b",,,,\n   ")


class Irregular(Exception):
    """The file is no list of objects, or was cut inside one. It has to be parsed whole."""


class Coded(NamedTuple):
    """Entry i has `values[codes[i]]`."""

    codes: np.ndarray
    values: list[Any]


def blocks(path: Path) -> Iterator[bytes]:
    """Runs of entries, without the commas between the runs or the list's brackets. A cut that
    falls inside an entry leaves a block that neither `entries` nor `columns` accepts."""
    with delimited.opened(path) as stream:
        rest = stream.read(delimited.BLOCK_BYTES)
        if not (start := _START.match(rest)):
            raise Irregular
        rest = rest[start.end() :]
        while more := stream.read(delimited.BLOCK_BYTES):
            if gap := _LAST_GAP.match(rest):
                yield rest[: gap.end() - 1]
                rest = rest[gap.end() :]
            elif len(rest) > delimited.MAX_LINE_BYTES:
                raise Irregular
            rest += more
        if not (rest := rest.rstrip()).endswith(b"]"):
            raise Irregular
        yield rest[:-1]


def entries(block: bytes) -> list[Any]:
    try:
        return json.loads(b"[%b]" % block)
    except (ValueError, RecursionError):
        raise Irregular from None


def columns(
    block: bytes, numbers: Collection[str], coded: Collection[str]
) -> tuple[dict[str, list[np.ndarray]], dict[str, Coded]] | None:
    """For the keys in `numbers`, a column for each number of the value, and for those in `coded`
    their plain values. None unless every entry has the keys of the first, in the same order."""
    block = block.rstrip()
    head = block[: block.find(b"}") + 1]
    try:
        first = json.loads(head)
    except (ValueError, RecursionError):
        return None
    # A row begins with two blank cells, which the comma and the brace before its first key make.
    key_cells, value_cells, width = [], {}, 2
    for key, value in first.items():
        key_cells.append(width)
        is_list = isinstance(value, list)
        start = width + 1 + is_list
        value_cells[key] = range(start, start + (len(value) if is_list else 1))
        width = value_cells[key].stop + is_list
    if head.translate(_AS_TABLE).count(b",") + 2 != width or not block.endswith(b"}"):
        return None
    if any(isinstance(first.get(key), list) for key in coded):
        return None
    wanted = {key: value_cells[key] for key in (*numbers, *coded) if key in first}
    types = dict.fromkeys(key_cells, pa.binary())
    for key, cells in wanted.items():
        kind = pa.float64() if key in numbers else pa.dictionary(pa.int32(), pa.binary())
        types |= dict.fromkeys(cells, kind)
    try:
        table = _read(b"," + block.translate(_AS_TABLE), width, types)
        if not all(table[cell][1:].equals(table[cell][:-1]) for cell in key_cells):
            return None
        return (
            {k: [np.from_dlpack(table[i]) for i in c] for k, c in wanted.items() if k in numbers},
            {key: _coded(table[cells[0]]) for key, cells in wanted.items() if key in coded},
        )
    except (ValueError, Irregular):
        return None


def _read(text: bytes, width: int, types: dict[int, pa.DataType]) -> dict[int, pa.Array]:
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=len(text) + 1
        ),
        pyarrow.csv.ParseOptions(quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types={str(cell): kind for cell, kind in types.items()},
            include_columns=list(map(str, types)),
            null_values=[],
        ),
    )
    return {cell: column.chunk(0) for cell, column in zip(types, table.columns, strict=True)}


def _coded(cells: pa.DictionaryArray) -> Coded:
    values = entries(b",".join(cells.dictionary.to_pylist()))
    if len(values) != len(cells.dictionary):
        raise Irregular
    return Coded(np.from_dlpack(cells.indices), values)
