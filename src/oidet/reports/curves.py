"""A run's loss and mAP against its steps, laid out for the page."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

POINTS = 200
"""A longer curve is averaged down to this many."""


class Chart(NamedTuple):
    """Places run from 0 to 1, rightwards and upwards."""

    title: str
    lines: dict[str, list[list[float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(history: Sequence[dict[str, Any]], bands: Sequence[str]) -> list[Chart]:
    """Those that have a line of two points or more."""
    losses = {"training": "train/loss", "validation": "val/loss"}
    scores = {"all": "val/mAP"} | {band: f"val/mAP_{band}" for band in bands}
    both = _chart("Loss", history, losses, 1), _chart("Validation mAP", history, scores, 100)
    return [chart for chart in both if chart]


def _chart(
    title: str, history: Sequence[dict[str, Any]], keys: dict[str, str], scale: float
) -> Chart | None:
    lines = {}
    for name, key in keys.items():
        by_step = {
            r["step"]: scale * r[key] for r in history if math.isfinite(r.get(key, math.nan))
        }
        if len(by_step) > 1:
            parts = np.array_split(sorted(by_step.items()), min(POINTS, len(by_step)))
            lines[name] = np.array([part.mean(axis=0) for part in parts])
    if not lines:
        return None
    from matplotlib.ticker import MaxNLocator

    points = np.vstack(list(lines.values()))
    steps = MaxNLocator(5, steps=[1, 2, 5, 10], integer=True).tick_values(0, points[:, 0].max())
    values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(
        min(0, points[:, 1].min()), max(points[:, 1].max(), 1e-3)
    )
    low, span = np.array([0, values[0]]), np.array([points[:, 0].max(), np.ptp(values)])
    return Chart(
        title,
        {name: ((line - low) / span).tolist() for name, line in lines.items()},
        [(step / span[0], f"{step:,.0f}") for step in steps if step <= span[0]],
        [((value - low[1]) / span[1], f"{value:g}") for value in values],
    )
