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

from oidet.formats import delimited

BLOCK_BYTES = 8 << 20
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


def blocks(path: Path) -> Iterator[bytes]:
    """Runs of entries, each entry with a comma before it. A cut that falls inside an entry leaves a
    block that `entries` does not accept."""
    with delimited.opened(path) as stream:
        rest = stream.read(4096)
        if not (start := _START.match(rest)):
            raise Irregular
        between = _BETWEEN.search(rest)
        rest = (between[1] if between else b",") + rest[start.end() :]
        while more := memoryview(stream.read_buffer(BLOCK_BYTES)):
            if last := _LAST_END.match(more):
                yield rest + more[: last.end()]
                rest = bytes(more[last.end() :])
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
    their plain values. None unless the entries differ in nothing but their values."""
    try:
        head = block[1:_MAX_ENTRY_BYTES].decode("latin-1").lstrip()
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


def _spans(block: bytes, width: int) -> np.ndarray | None:
    """(value, entry, 2): where each value starts and ends, if all that lies between the values is
    the same in every entry."""
    commas = np.flatnonzero(np.frombuffer(block, np.uint8) == ord(",")).astype(np.int32)
    if not width or len(commas) % width or commas[0]:
        return None
    edges = np.append(commas, np.int32(len(block)))
    cells = block[1 : edges[width]].split(b",")
    before = [b"," + _BEFORE_VALUE.findall(cell)[0] for cell in cells]
    after = [cell[len(cell.rstrip(b"]} \t\r\n")) :] for cell in cells]
    spans = np.empty((width, len(commas) // width, 2), np.int32)
    for i, own in enumerate(spans):
        own[:, 0] = commas[i::width] + len(before[i])
        own[:, 1] = edges[i + 1 :: width] - len(after[i])
        if (own[:, 0] >= own[:, 1]).any():
            return None
    for i, own in enumerate(spans):
        # The text from the value before. The block's very first value has none before it.
        text, ends = after[i - 1] + before[i], own[0 if i else 1 :, 0]
        every = np.ndarray(len(block) - len(text) + 1, f"V{len(text)}", block, strides=(1,))
        if every[ends - len(text)].tobytes() != text * len(ends):
            return None
    return spans if block.endswith(after[-1]) else None


def _cut(block: bytes, spans: np.ndarray) -> pa.Array:
    """The text of each span, without a copy. Arrow's texts lie end to end, so the gaps between
    the spans are there too, as nulls."""
    buffers = (b"\x55" * (len(spans) // 4 + 1), spans, block)
    return pa.Array.from_buffers(pa.binary(), spans.size - 1, list(map(pa.py_buffer, buffers)))


def _kept(cells: pa.Array, kind: str) -> np.ndarray:
    """The numbers that came of `_cut`'s texts, without its nulls."""
    return np.frombuffer(cells.buffers()[1], kind, len(cells))[::2]


def _coded(cells: pa.Array) -> Coded:
    distinct = cells.dictionary_encode()
    values = entries(b"," + b",".join(distinct.dictionary.to_pylist()))
    if len(values) != len(distinct.dictionary):
        raise Irregular
    return Coded(_kept(distinct.indices, "i4"), values)
