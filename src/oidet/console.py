"""The terminal: messages, tables and progress bars. Users' text is never read as markup."""

import io
import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

T = TypeVar("T")


def console(*, stderr: bool = False) -> Console:
    """A console that never reads users' text as markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 160
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def track(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """`items`, with a progress bar."""
    from rich import progress

    errors = console(stderr=True)
    return progress.track(
        items, description, total, console=errors, transient=True, disable=not errors.is_terminal
    )


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", *, left: int = 1
) -> None:
    """The first `left` columns are text; the rest are figures, set to the right."""
    out = console()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(name, justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_shown(str(cell), out.encoding) for cell in row))
    out.print(f"\n{title}" if title else "", style="bold", soft_wrap=True)
    out.print(table)


def _shown(text: str, encoding: str) -> str:
    """As it will be printed, so that the columns line up."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.1f}"


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to stay below the text."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


def show_messages(level: int = logging.INFO) -> None:
    """Send oidet's log to standard error, as plain sentences. Letters that standard output's
    encoding lacks are escaped from then on, as they are on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _ToStandardError()
    handler.setFormatter(_Plain())
    log = logging.getLogger("oidet")
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)
