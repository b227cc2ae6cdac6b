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

BLOCK_BYTES = 4 << 20
_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[(?=\s*\{)")
_LAST_GAP = re.compile(rb"(?s).*\}(?=\s*,\s*\{)")
_DISTINCT = pa.dictionary(pa.int32(), pa.binary())
_AS_TABLE = bytes.maketrans(b":}{[]\n\r", b",\n" + b"\t" * 5)
"""Arrow passes over tabs around a number. JSON allows none in a string, so a string that this has
changed does not pass for another."""


class Irregular(Exception):
    """The file is no list of objects, or was cut inside one. It has to be parsed whole."""


class Coded(NamedTuple):
    """Entry i has `values[codes[i]]`."""

    codes: np.ndarray
    values: list[Any]


def blocks(path: Path) -> Iterator[bytes]:
    """Runs of entries, each run with a comma before it. A cut that falls inside an entry leaves a
    block that `entries` does not accept."""
    with delimited.opened(path) as stream:
        rest = stream.read(4096)
        if not (start := _START.match(rest)):
            raise Irregular
        rest = b"," + rest[start.end() :]
        while more := memoryview(stream.read_buffer(BLOCK_BYTES)):
            if gap := _LAST_GAP.match(more):
                yield rest + more[: gap.end()]
                rest = bytes(more[gap.end() :])
            elif len(rest := rest + more) > delimited.MAX_LINE_BYTES:
                raise Irregular
        if not (rest := rest.rstrip()).endswith(b"]"):
            raise Irregular
        yield rest[:-1].rstrip()


def entries(block: bytes) -> list[Any]:
    try:
        return json.loads(b"[%b]" % block.lstrip()[1:])
    except (ValueError, RecursionError):
        raise Irregular from None


def columns(
    block: bytes, numbers: Collection[str], coded: Collection[str]
) -> tuple[dict[str, list[np.ndarray]], dict[str, Coded]] | None:
    """For the keys in `numbers`, a column for each number of the value, and for those in `coded`
    their plain values. None unless every entry has the keys of the first, in the same order."""
    try:
        (first,) = entries(block[: block.find(b"}") + 1])
        # A row is a blank cell before the entry's comma, then each key and the cells of its value.
        keys, values, width = [], {}, 1
        for key, value in first.items():
            keys.append(width)
            values[key] = range(width + 1, width + 1 + (len(value) if type(value) is list else 1))
            width = values[key].stop
        wanted = {key: values[key] for key in (*numbers, *coded) if key in first}
        if any(type(first.get(key)) is list for key in coded) or not block.endswith(b"}"):
            return None
        types = dict.fromkeys(keys, pa.binary())
        for key, cells in wanted.items():
            types |= dict.fromkeys(cells, pa.float64() if key in numbers else _DISTINCT)
        table = _read(block.translate(_AS_TABLE), width, types)
        if not all(map(_all_alike, (table[cell] for cell in keys))):
            return None
        return (
            {k: [np.from_dlpack(table[i]) for i in c] for k, c in wanted.items() if k in numbers},
            {key: _coded(table[cells[0]]) for key, cells in wanted.items() if key in coded},
        )
    except (ValueError, AttributeError, Irregular):
        return None


def _all_alike(cells: pa.Array) -> bool:
    """A file's first entry may have other space before it than the rest."""
    return len({cell.strip() for cell in cells[:2].to_pylist()}) == 1 and cells[2:].equals(
        cells[1:-1]
    )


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
    values = entries(b"," + b",".join(cells.dictionary.to_pylist()))
    if len(values) != len(cells.dictionary):
        raise Irregular
    return Coded(np.from_dlpack(cells.indices), values)
