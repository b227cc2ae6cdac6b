"""Results as tables: on the terminal, as JSON and as CSV."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from oidet.console import console, percent, print_table
from oidet.files import replacing
from oidet.scoring.frequency import Frequencies
from oidet.scoring.protocols import suited_protocols
from oidet.tables.escapes import inert

SHOWN = 5


def headline(metrics: dict[str, Any]) -> str:
    counts = f"{len(metrics['classes']):,} classes, {metrics['images']:,} images"
    name, rules = "mAP", "IoU 0.5 to 0.95"
    if not _many_thresholds(metrics):
        name = "AP50" if "coco_AP" in metrics else "mAP"
        rules = f"IoU {metrics['iou']:g}"
        if metrics["expand_predictions"] and metrics.get("has_hierarchy", True):
            rules += ", predictions copied to ancestors"
    return (
        f"{name} {100 * metrics['mAP']:.2f} under the {metrics['protocol']} protocol "
        f"({rules}; {counts})"
    )


def shown_bands(metrics: dict[str, Any]) -> dict[str, float]:
    """The mAP of rare, common and frequent classes, if the data has such classes."""
    if not metrics.get("bands"):
        return {}
    ids = [entry["id"] for entry in metrics["classes"]]
    return metrics["bands"] if Frequencies.recorded(metrics).distinct_bands(ids) else {}


def shown_protocols(metrics: dict[str, Any]) -> dict[str, float]:
    """The mAP under each protocol that suits the data. An older run's file may hold others."""
    suited = suited_protocols(metrics["protocol"], has_hierarchy=bool(metrics.get("has_hierarchy")))
    return {name: mAP for name, mAP in metrics.get("protocols", {}).items() if name in suited}


def print_summary(metrics: dict[str, Any], *, every_class: bool = False) -> None:
    """`metrics` is the content of a `metrics.json`."""
    if "mAP" not in metrics:
        return
    classes = sorted(metrics["classes"], key=lambda entry: -entry["ap"])
    rows = [_row(entry) for entry in classes]
    title = "Classes, from best to worst"
    if not every_class and len(rows) > 2 * SHOWN + 1:
        rows[SHOWN:-SHOWN] = [[f"… {len(rows) - 2 * SHOWN} more"]]
        title = "Best and worst classes"
    if _many_thresholds(metrics):
        title += " (recall and F1 at IoU 0.5)"
    print_table(["Class", "AP", "Boxes", "Recall", "Best F1", "at score", "P", "R"], rows, title)
    lines = ["Recall is at any score. P and R are precision and recall at the best F1's score.", ""]
    bands, protocols = shown_bands(metrics), shown_protocols(metrics)
    if bands and "lvis" not in metrics:  # which has them as APr to APf
        lines.append(f"By {metrics['frequencies_from']} frequency: {_pairs(bands)}")
    if len(protocols) > 1:
        lines.append(f"By protocol: {_pairs(protocols)}")
    by_cost = sorted(metrics.get("mistake_costs", {}).items(), key=lambda item: -item[1])
    if costs := {kind: cost for kind, cost in by_cost if cost >= 0.0005}:
        figure = "AP50" if _many_thresholds(metrics) else "mAP"
        lines.append(f"{figure} to gain by mending one kind of mistake: {_pairs(costs)}")
    if losses := metrics.get("losses"):
        lines.append(f"Validation loss: {sum(losses.values()):.4f}")
    if unreadable := metrics.get("unreadable"):
        lines.append(f"Unreadable photos, counted as misses: {len(unreadable)}")
    if skipped := metrics.get("training", {}).get("unreadable"):
        lines.append(f"Unreadable training photos, skipped: {len(skipped)}")
    for change in metrics.get("training", {}).get("lr_changes", ()):
        lines.append("Learning rate scaled by {scale:g} from step {step:,} on".format(**change))
    for step in metrics.get("training", {}).get("photo_changes", ()):
        lines.append(f"The photos were changed after step {step:,}")
    if "norcal" in metrics:
        lines.append(f"NorCal's exponent: {metrics['norcal']:g}")
    if "coco_AP" in metrics:
        lines.append(f"COCO's AP (IoU 0.5 to 0.95): {percent(metrics['coco_AP'])}")
    if "coco" in metrics:
        for kind in ("AP", "AR"):
            lines.append(_pairs({k: v for k, v in metrics["coco"].items() if k.startswith(kind)}))
    if "lvis" in metrics:
        fixed = "AP-fixed, which is meant for predictions without a limit on each photo"
        lines += [_pairs(metrics["lvis"]), f"{fixed}:", f"  {_pairs(metrics['lvis_fixed'])}"]
    if published := metrics.get("published"):
        figure = f"{percent(published['mAP'])} ({published['protocol']})"
        lines.append(
            f"Published by {published.get('by', 'MMDetection')} for the full run: {figure}"
        )
    out = console()
    out.print("\n".join(lines), soft_wrap=True)
    out.print(headline(metrics), style="bold", soft_wrap=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For spreadsheets: text that one would take for a formula gets a leading apostrophe."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *(map(inert, row) for row in rows)])


def write_class_csv(path: Path, metrics: dict[str, Any]) -> None:
    keys = ["id", "name", "ap", "boxes", "recall"]
    keys += ["best_f1", "best_threshold", "best_precision", "best_recall"]
    if "lvis" in metrics:
        keys += ["ap_fixed", "frequency"]
    rows = ([metrics["protocol"], metrics["iou"], *map(c.get, keys)] for c in metrics["classes"])
    write_csv(path, ["protocol", "iou", *keys], rows)


def _many_thresholds(metrics: dict[str, Any]) -> bool:
    return "coco" in metrics or "lvis" in metrics


def _row(entry: dict[str, Any]) -> list[str]:
    threshold = entry["best_threshold"]
    return [
        entry["name"],
        percent(entry["ap"]),
        f"{entry['boxes']:,}",
        percent(entry["recall"]),
        percent(entry["best_f1"]),
        "–" if threshold is None else f"{threshold:.3f}",
        percent(entry["best_precision"]),
        percent(entry["best_recall"]),
    ]


def _pairs(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {percent(value)}" for name, value in figures.items())
