"""Weights & Biases. Whatever goes wrong here is a warning, never the end of a run."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

from oidet.atomic import write_text
from oidet.reports.findings import Findings
from oidet.scoring.result import CURVE_RECALLS

log = logging.getLogger(__name__)

START_SECONDS = 60
PHOTOS, CURVES = 12, 12


@dataclass(frozen=True)
class TrackingSettings:
    project: str
    entity: str | None
    group: str
    name: str
    job_type: str
    tags: Sequence[str]
    references: dict[str, float]
    """Published mAP by sampler, for this model and dataset."""


class Tracking:
    """Does nothing until it is started."""

    def __init__(self) -> None:
        self.run: Any = None
        self.references: dict[str, float] = {}
        self.failures: set[str] = set()

    def start(self, settings: TrackingSettings, folder: Path, config: dict[str, Any]) -> None:
        """The W&B run's id is kept in `folder`, so that a resumed job continues it."""
        self.references = {f"published/{name}": mAP for name, mAP in settings.references.items()}
        mode = os.environ.get("WANDB_MODE") or ("online" if _has_credentials() else "offline")
        for attempt in dict.fromkeys([mode, "offline"]):
            with self._guard(f"start {attempt}"):
                import wandb

                if not (record := folder / "wandb-id.txt").exists():
                    write_text(record, secrets.token_hex(6))
                self.run = wandb.init(
                    id=record.read_text().strip(),
                    resume="allow" if attempt == "online" else None,
                    dir=folder,
                    config=config,
                    project=settings.project,
                    entity=settings.entity,
                    group=settings.group,
                    name=settings.name,
                    job_type=settings.job_type,
                    tags=list(settings.tags),
                    settings=wandb.Settings.model_validate({
                        "mode": attempt,
                        "init_timeout": START_SECONDS,
                        "console": "off",
                        "silent": attempt != "online",
                    }),
                )  # fmt: skip
                # W&B's own step cannot go back, but a resumed run's can.
                self.run.define_metric("*", step_metric="step")
                if attempt == "offline":
                    log.info("W&B is offline. To upload: wandb sync %s/wandb/offline-run-*", folder)
                return

    def log(self, row: dict[str, float]) -> None:
        if self.run:
            with self._guard("log"):
                self.run.log(row | (self.references if "val/mAP" in row else {}))

    def show(self, findings: Findings, metrics: dict[str, Any]) -> None:
        """The class table, precision-recall curves and photos with their boxes."""
        if not self.run or not metrics["classes"]:
            return
        with self._guard("log the results"):
            import wandb

            entries = sorted(metrics["classes"], key=lambda entry: -entry["training_boxes"])
            columns = [key for key in entries[0] if key != "precision_envelope"]
            spread = entries[:: -(-len(entries) // CURVES)]
            curves = wandb.plot.line_series(
                CURVE_RECALLS.tolist(),
                [entry["precision_envelope"] for entry in spread],
                [entry["name"] for entry in spread],
                "Precision, from frequent to rare classes",
                "Recall",
            )
            rows: list[Any] = [[entry[key] for key in columns] for entry in entries]
            images = findings.images[:: -(-len(findings.images) // PHOTOS)]
            self.run.log({
                "val/classes": wandb.Table(columns=columns, data=rows),
                "val/precision_recall": curves,
                "val/photos": [photo for i in images if (photo := _photo(findings, i))],
            })  # fmt: skip

    def finish(self, *, failed: bool = False) -> None:
        """Without this, W&B would merge the jobs of a sweep into one run."""
        if self.run:
            with self._guard("finish"):
                import wandb

                self.run.finish(exit_code=int(failed))
                wandb.teardown()
            self.run = None

    @contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self.failures:
                log.warning("W&B failed to %s, and the run goes on: %s", action, error)
            self.failures.add(action)


def _has_credentials() -> bool:
    from requests.utils import get_netrc_auth

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    return bool(get_netrc_auth(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")))


def _photo(findings: Findings, image: int) -> Any:
    import wandb

    if (pixels := findings.photo(image)) is None:
        return None
    truth, found = findings.truth, findings.detections.take(findings.detections.image == image)
    rows, names = truth.box_rows(image), dict(enumerate(truth.classes.names))

    def layer(corners: Any, labels: Any, scores: Any) -> dict[str, Any]:
        boxes = [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
                "class_id": label,
                "box_caption": names[label],
                "scores": {"score": score},
            }
            for box, label, score in zip(corners.tolist(), labels.tolist(), scores, strict=False)
        ]
        return {"box_data": boxes, "class_labels": names}

    layers = {
        "predictions": layer(found.corners, found.label, found.score[:20].tolist()),
        "truth": layer(truth.box_corners[rows], truth.box_class[rows], repeat(1.0)),
    }
    return wandb.Image(pixels, boxes=layers, caption=truth.image_id(image), file_type="jpg")
