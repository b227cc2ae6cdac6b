"""A long JSON list of objects, a block at a time.

Python's parser needs about a gigabyte and several seconds for each million detections. But a
program writes every entry alike, so that each value lies at a known distance from the commas around
it. Arrow converts such values a column at a time. Any other block goes to Python's parser.
"""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oidet.tables import delimited

_MAX_ENTRY_BYTES = 1 << 16
_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*(?=\{)")
_BETWEEN = re.compile(rb"\}\s*(,\s*)\{")
_LAST_END = re.compile(rb"(?s).*\}(?=\s*,\s*\{)")
_BEFORE_VALUE = re.compile(rb'(?:[\s\[{]|"[^"]*"\s*:)*')


class Irregular(Exception):
    """The file is no list of objects, or was cut inside one. It has to be parsed whole."""


class Coded(NamedTuple):
    """Entry i has `values[codes[i]]`."""

    codes: np.ndarray
    values: list[Any]


def blocks(path: Path) -> Iterator[memoryview]:
    """Runs of entries, each entry with a comma before it. A cut that falls inside an entry leaves a
    block that `entries` does not accept."""
    with delimited.opened(path) as stream:
        head = stream.read(4096)
        if not (start := _START.match(head)):
            raise Irregular
        between = _BETWEEN.search(head)
        head = (between[1] if between else b",") + head[start.end() :]
        held = None
        for block in delimited.whole_blocks(stream, _after_last_entry, head):
            if block is None:
                raise Irregular
            yield from [held] if held else []
            held = block
        if not (last := bytes(held or b"").rstrip()).endswith(b"]"):
            raise Irregular
        yield memoryview(last[:-1].rstrip())


def _after_last_entry(block: memoryview) -> int:
    return last.end() if (last := _LAST_END.match(block)) else 0


def entries(block: bytes | memoryview) -> list[Any]:
    try:
        return json.loads(b"[%b]" % bytes(block).lstrip()[1:])
    except (ValueError, RecursionError):
        raise Irregular from None


def columns(
    block: memoryview, numbers: Collection[str], coded: Collection[str]
) -> tuple[dict[str, list[np.ndarray]], dict[str, Coded]] | None:
    """For the keys in `numbers`, a column for each number of the value, and for those in `coded`
    their plain values. None unless the entries differ in nothing but their values."""
    try:
        head = str(block[1:_MAX_ENTRY_BYTES], "latin-1").lstrip()
        first, places, width = json.JSONDecoder().raw_decode(head)[0], {}, 0
        for key, value in first.items():
            places[key] = range(width, width := width + _cells(value))
        if (spans := _spans(block, width)) is None:
            return None
        if any(isinstance(first.get(key), list | dict) for key in coded):
            return None
        return (
            {
                key: [_kept(_cut(block, spans[i]).cast(pa.float64()), "f8") for i in places[key]]
                for key in numbers
                if key in first and not isinstance(first[key], dict)
            },
            {key: _coded(_cut(block, spans[places[key][0]])) for key in coded if key in first},
        )
    except (ValueError, AttributeError, RecursionError, Irregular):
        return None


def _cells(value: Any) -> int:
    """Into how many pieces its commas part a value."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(_cells, inner)) or 1


def _spans(block: memoryview, width: int) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """For each value, where it starts and ends in each entry, if all that lies between the values
    is the same in every entry."""
    commas = np.flatnonzero(np.frombuffer(block, np.uint8) == ord(","))
    if not width or len(commas) % width or commas[0]:
        return None
    edges = list(commas.reshape(-1, width).T.astype(np.int32, order="C"))
    edges.append(np.append(edges[0][1:], np.int32(len(block))))
    cells = bytes(block[1 : edges[width][0]]).split(b",")
    before = [b"," + _BEFORE_VALUE.findall(cell)[0] for cell in cells]
    after = [cell[len(cell.rstrip(b"]} \t\r\n")) :] for cell in cells]
    spans = [(edges[i] + len(before[i]), edges[i + 1] - len(after[i])) for i in range(width)]
    if any((starts >= ends).any() for starts, ends in spans):
        return None
    for i, (_, ends) in enumerate(spans):
        # The text up to the next value. The block's very last value has none after it.
        text, ends = after[i] + before[(i + 1) % width], ends if i + 1 < width else ends[:-1]
        every = np.ndarray(len(block) - len(text) + 1, f"V{len(text)}", block, strides=(1,))
        if every[ends].tobytes() != text * len(ends):
            return None
    return spans if block[spans[-1][1][-1] :] == after[-1] else None


def _cut(block: memoryview, spans: tuple[np.ndarray, np.ndarray]) -> pa.Array:
    """The text of each span, without a copy. Arrow's texts lie end to end, so the gaps between
    the spans are there too, as nulls."""
    offsets = np.stack(spans, axis=1)
    buffers = (b"\x55" * (len(offsets) // 4 + 1), offsets, block)
    return pa.Array.from_buffers(pa.binary(), offsets.size - 1, list(map(pa.py_buffer, buffers)))


def _kept(cells: pa.Array, kind: str) -> np.ndarray:
    """The numbers that came of `_cut`'s texts, without its nulls."""
    return np.frombuffer(cells.buffers()[1], kind, len(cells))[::2]


def _coded(cells: pa.Array) -> Coded:
    distinct = cells.dictionary_encode()
    values = entries(b"," + b",".join(distinct.dictionary.to_pylist()))
    if len(values) != len(distinct.dictionary):
        raise Irregular
    return Coded(_kept(distinct.indices, "i4"), values)
