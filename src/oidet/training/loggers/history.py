"""`history.jsonl`, which every run keeps."""

import json
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from oidet.files import write_text
from oidet.tables.text_files import read_json_lines


class History(Logger):
    name, version = "lightning", 0  # Lightning's own callbacks write below a folder of this name

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.kept: list[tuple[int | None, set[str]]] = []

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def rows(self) -> list[dict[str, Any]]:
        return read_json_lines(self.path)

    def rewind(self, step: int) -> None:
        """Forget what an earlier attempt wrote after the checkpoint that this one starts from."""
        if rows := self.rows():
            write_text(self.path, "".join(f"{json.dumps(x)}\n" for x in rows if x["step"] <= step))
            self.kept = [(step, set(row)) for row in rows if row["step"] == step]

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if (step, set(row)) not in self.kept:  # a validation that was made again
            self.kept = [*self.kept[-9:], (step, set(row))]
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in `config.yaml`."""
