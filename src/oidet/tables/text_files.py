"""Small text files: JSON, YAML, and lists with one entry on each line."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from oidet.errors import InputError
from oidet.files import write_text
from oidet.tables.delimited import PADDING, opened

MAX_BYTES = 256 << 20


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
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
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


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Raises an `InputError` whose message has no full stop, so that it can go into a list."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_lines(path: Path, limit: int = MAX_BYTES) -> list[tuple[int, str]]:
    """Each line that holds something, with its number. A spreadsheet pads lines with separators,
    and quotes those that contain one."""
    lines = (line.strip(PADDING + ",;") for line in read_text(path, limit).split("\n"))
    return [(number, _unquoted(line)) for number, line in enumerate(lines, 1) if line.strip('",;')]


def read_yaml(path: Path) -> Any:
    """With every value as text, so that class names such as `no` and `010` stay as they are."""
    import yaml  # which `oidet score` seldom needs

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """PyYAML would keep the last of a repeated key's values without a word."""
            mapping = super().construct_mapping(node, deep)
            for key, value in node.value:
                if self.construct_object(value) != mapping[self.construct_object(key)]:
                    row = key.start_mark.line + 1
                    raise InputError(f"{path}, row {row}: `{key.value}` is given twice; keep one.")
            return mapping

    try:
        return yaml.load(read_text(path, 16 << 20), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _unquoted(line: str) -> str:
    quoted = line[0] == line[-1] == '"' and '"' not in line[1:-1].replace('""', "")
    return line[1:-1].replace('""', '"').strip() if quoted else line
