"""JSON files: reading users', and writing results."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from oidet.atomic import write_text
from oidet.errors import InputError
from oidet.formats.delimited import opened


def read_json(path: Path) -> Any:
    with opened(path) as stream:
        try:
            return json.loads(stream.read())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, row {error.lineno}: not valid JSON, or truncated "
                f"({error.msg}, column {error.colno})."
            ) from None
        except UnicodeDecodeError:
            raise
        except ValueError as error:  # a number of thousands of digits
            raise InputError(f"{path} cannot be read: {error}") from None
        except RecursionError:
            raise InputError(f"{path} is nested absurdly deep.") from None


def read_json_lines(path: Path) -> list[Any]:
    """The lines of one of our logs, less any that a kill or a full disk has cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def write_json(path: Path, metrics: dict[str, Any]) -> None:
    """JSON with a line for each key and each class."""
    lines = []
    for key, value in metrics.items():
        text = json.dumps(value)
        if key == "classes" and value:
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        lines.append(f" {json.dumps(key)}: {text}")
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
