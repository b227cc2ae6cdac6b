"""JSON files from users."""

import json
from pathlib import Path
from typing import Any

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
