"""Figures. They use matplotlib without pyplot, so they need no screen and keep no global state."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oidet.atomic import replacing
from oidet.reports.comparison import Comparison


def long_tail(names: Sequence[str], images: np.ndarray, shown: Mapping[str, np.ndarray]) -> Figure:
    """Each class's images, and the share of the drawn images in which each sampler shows it."""
    order = np.argsort(-images, kind="stable")[: np.count_nonzero(images)]
    ranks = np.arange(1, len(order) + 1)
    figure = Figure((12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.bar(ranks, images[order], width=1 if len(order) > 60 else 0.8)
    left.set(title="The long tail", ylabel="Training images with a box of the class", yscale="log")
    for (sampler, shares), style in zip(shown.items(), cycle(["-", "-", "--", ":"])):
        right.plot(ranks, 100 * shares[order], style, label=sampler, linewidth=1.3)
    right.set(
        title="What each sampler shows", ylabel="% of drawn images with the class", yscale="log"
    )
    right.legend(frameon=False, fontsize="small")
    for axes in (left, right):
        step = -(-len(order) // 30)
        labels = [_literal(names[label]) for label in order[::step]]
        axes.set_xticks(
            ranks[::step], labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=8
        )
        axes.set_xlabel(f"{len(order)} classes, from frequent to rare")
        _tidy(axes)
    return figure


def side_by_side(comparison: Comparison) -> Figure:
    figure = Figure((12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    runs, groups = len(comparison.names), list(comparison.groups)
    for run, name in enumerate(comparison.names):
        places = np.arange(len(groups)) + (run - (runs - 1) / 2) * 0.8 / runs
        means = [100 * comparison.mean(run, group) for group in groups]
        bars = left.bar(places, means, 0.8 / runs, label=_literal(name, 60))
        left.bar_label(bars, fmt="%.1f", fontsize=8)
        if run:
            change = 100 * (comparison.aps[run] - comparison.aps[0])
            right.scatter(np.maximum(comparison.boxes, 1), change, 14, f"C{run}", alpha=0.7)
    left.set_xticks(range(len(groups)), groups)
    left.set(title=f"mAP under the {comparison.protocol} protocol", ylabel="mAP", ylim=(0, 105))
    figure.legend(loc="outside lower center", ncols=min(runs, 3), frameon=False)
    right.axhline(0, color="C0", linewidth=1)
    right.set(
        title=f"Each class against {_literal(comparison.names[0], 40)}",
        xlabel=f"Boxes in {comparison.frequencies_from}",
        ylabel="Change in AP, in points",
        xscale="log",
    )
    for axes in (left, right):
        _tidy(axes)
    return figure


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def _literal(text: str, length: int = 24) -> str:
    """matplotlib would read text between dollar signs as mathematics."""
    return (text if len(text) <= length else text[: length - 1] + "…").replace("$", r"\$")


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_formatter("{x:,.10g}")
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
