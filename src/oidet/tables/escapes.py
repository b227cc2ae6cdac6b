"""Text that a spreadsheet would run as a formula. It is written with a leading apostrophe, which
keeps it text, and reading a table takes that apostrophe off again."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_START = r"[=+\-@\t\r]"
_ANY = re.compile(rf"'*{_START}")
_HARMFUL = rf"^('+{_START}|[=@\t\r]|[+-][\w./-]*[^\w./-])"
"""A plain name such as `-4f2a.jpg` can call nothing. It stays as it is in files that other
programs join on their names."""


def inert(cell: object) -> object:
    """A cell of a table that is meant for people."""
    return f"'{cell}" if isinstance(cell, str) and _ANY.match(cell) else cell


def is_harmful(text: str) -> bool:
    return bool(re.match(_HARMFUL, text, re.ASCII))


def harmless(table: pa.Table) -> pa.Table:
    """A table that is meant for programs too."""
    columns = [
        pc.replace_substring_regex(x.cast(pa.string()), _HARMFUL, r"'\1") if _is_text(x.type) else x
        for x in table.columns
    ]
    return pa.table(columns, table.column_names)


def restored(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, rf"^'('*{_START})", r"\1")


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind.value_type if pa.types.is_dictionary(kind) else kind)
