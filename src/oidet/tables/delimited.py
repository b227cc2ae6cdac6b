"""Delimited text as people save it: finding the header, and cutting the rest into blocks."""

import csv
import io
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from oidet.errors import InputError

DELIMITERS = ",;\t| "
PADDING = " \t\r\n\xa0\ufeff"
TITLE_LINES = 50
BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20


@contextmanager
def opened(path: Path) -> Iterator[pa.NativeFile]:
    """The file's bytes, decompressed if its name says so. Failures become an `InputError`."""
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}.")
    try:
        with pa.input_stream(path, compression="detect") as stream:
            yield stream
    except UnicodeDecodeError:
        raise not_text(path) from None
    except (OSError, csv.Error) as error:
        raise InputError(
            f"{path} cannot be read; it may be truncated or damaged: {error}"
        ) from None


def not_text(source: object) -> InputError:
    return InputError(f"{source} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').")


@dataclass(frozen=True)
class Delimited:
    path: Path
    delimiter: str
    header: tuple[str, ...]
    """Without a header row, one empty name for each column."""
    skipped_bytes: int
    skipped_lines: int

    def blocks(self) -> Iterator[memoryview]:
        """The data, in pieces that end with a line. Arrow's allocator reuses their memory, where
        `bytes` would fault in new pages for each."""
        with opened(self.path) as stream:
            stream.read(self.skipped_bytes)
            rest = b""
            while len(rest) <= MAX_LINE_BYTES:
                block = memoryview(pa.allocate_buffer(max(2 * len(rest), BLOCK_BYTES))).cast("B")
                block[: len(rest)] = rest
                read = stream.readinto(block[len(rest) :])
                block = block[: len(rest) + read]
                end = _after_last_line(block) if read else len(block)
                rest = bytes(block[end:])
                if end:
                    yield block[:end]
                if not read:
                    return
        raise InputError(f"{self.path} has a line longer than the limit of 64 MB.")

    def rows(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each data row with its line number. Slow; this is how a message finds its row."""
        csv.field_size_limit(MAX_LINE_BYTES)
        with opened(self.path) as stream:
            stream.read(self.skipped_bytes)
            text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
            reader = csv.reader(text, delimiter=self.delimiter, strict=strict)
            line = 1
            try:
                for cells in reader:
                    if (
                        _filled(cells)
                        and tuple(cell.strip(PADDING) for cell in cells) != self.header
                    ):
                        yield self.skipped_lines + line, cells
                    line = reader.line_num + 1
            except csv.Error:
                place = f"{self.path}, row {self.skipped_lines + line}"
                raise InputError(
                    f"{place}: a quote is not closed, or the file is truncated."
                ) from None

    def require_closed_quotes(self, block: bytes, rows: int) -> None:
        """An open quote in the last column would swallow the rows after it unnoticed."""
        if b'"' in block and (block.count(b'"') % 2 or len(block.splitlines()) > rows):
            text = io.StringIO(block.decode(), newline="")
            try:
                deque(csv.reader(text, delimiter=self.delimiter, strict=True), 0)
            except csv.Error:
                deque(self.rows(strict=True), 0)

    def line_of(self, row: int) -> int:
        return next(islice(self.rows(), row, None))[0]

    def ends_with_line_break(self) -> bool:
        """Compressed files count as ending well: their truncation is found when they are read."""
        with self.path.open("rb") as file:
            file.seek(-1, io.SEEK_END)
            return file.read() in b"\r\n" or self.path.suffix in {".gz", ".bz2", ".zst", ".lz4"}


def first_lines(path: Path) -> list[str]:
    """Enough of the file's start to find its header. Encoded again, the lines keep their size."""
    with opened(path) as stream:
        lines = stream.read(1 << 20).splitlines(keepends=True)
        if lines and lines[0].startswith((b"PK\x03", b"\x1f\x8b")):
            raise InputError(f"{path} is a workbook or an archive. Give plain CSV, or a .gz file.")
        whole = lines[:-1] if stream.read(1) else lines
        if b"\0" in b"".join(whole[:2]):
            raise not_text(path)
        return [line.decode() for line in whole[: 2 * TITLE_LINES]]


def cells_of(line: str, delimiter: str) -> list[str]:
    text = line.lstrip("\ufeff")[:100_000]
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    return [cell.strip() for cell in cells]


def trimmed(cells: pa.Array) -> pa.Array:
    """Without the spaces around a value, the quotes that a space hid from the parser, or the
    byte-order mark of a file that was appended."""
    cells = pc.utf8_trim(cells, PADDING)
    quoted = pc.any(pc.starts_with(cells, '"')).as_py()
    return pc.replace_substring_regex(cells, '^"(.*)"$', r"\1") if quoted else cells


def with_header(
    path: Path, lines: list[str], is_header: Callable[[list[str]], bool]
) -> Delimited | None:
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        for delimiter in DELIMITERS:
            cells = cells_of(line, delimiter)
            if is_header(cells):
                skipped = len("".join(lines[:number]).encode())
                return Delimited(path, delimiter, tuple(cells), skipped, number)
    return None


def without_header(path: Path, lines: list[str]) -> Delimited:
    """Take the delimiter that parts the most lines. Lines above the first of those are a title."""
    filled = [line for line in lines if line.strip()]
    parted = {d: [x for x in filled if _filled(cells_of(x, d)) > 1] for d in DELIMITERS.strip(" ")}
    delimiter = max(parted, key=lambda d: len(parted[d]))
    if 2 * len(parted[delimiter]) < len(filled):
        delimiter, width, title = "\t", 1, 0
    else:
        widths = Counter(len(cells_of(line, delimiter)) for line in parted[delimiter])
        width = widths.most_common(1)[0][0]
        title = lines.index(parted[delimiter][0])
    mark = 3 if not title and lines[0].startswith("\ufeff") else 0
    return Delimited(
        path, delimiter, ("",) * width, mark + len("".join(lines[:title]).encode()), title
    )


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _after_last_line(block: memoryview) -> int:
    for start in (max(0, len(block) - 4096), 0):
        tail = bytes(block[start:])
        if end := (tail.rfind(b"\n") + 1) or (tail.rfind(b"\r") + 1):
            return start + end
    return 0
