"""MMDetection's checkpoints of the three published models, as oidet detectors."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oidet.classes import Classes
from oidet.detectors.backbones.vgg import vgg_key
from oidet.detectors.detector import Detector
from oidet.detectors.pretrained import misfits, read_tensors
from oidet.errors import InputError, some

log = logging.getLogger(__name__)


# For each model: the bias of a class layer, its rows for each class, and its background classes.
_SIGNATURES = {
    "faster_rcnn": ("roi_head.bbox_head.fc_cls.bias", 1, 1),
    "retinanet": ("bbox_head.retina_cls.bias", 9, 0),
    "ssd": ("bbox_head.cls_convs.0.0.bias", 4, 1),
}
_PYRAMID = {
    r"backbone": "backbone.body",
    r"neck.lateral_convs.(\d).conv": r"backbone.fpn.inner_blocks.\1.0",
    r"neck.fpn_convs.(\d).conv": r"backbone.fpn.layer_blocks.\1.0",
}
_RENAMES = {
    "faster_rcnn": {
        **_PYRAMID,
        r"rpn_head.rpn_conv": "rpn.head.conv.0.0",
        r"rpn_head.rpn_cls": "rpn.head.cls_logits",
        r"rpn_head.rpn_reg": "rpn.head.bbox_pred",
        r"roi_head.bbox_head.shared_fcs.0": "roi_heads.box_head.fc6",
        r"roi_head.bbox_head.shared_fcs.1": "roi_heads.box_head.fc7",
        r"roi_head.bbox_head.fc_cls": "roi_heads.box_predictor.cls_score",
        r"roi_head.bbox_head.fc_reg": "roi_heads.box_predictor.bbox_pred",
    },
    "retinanet": {
        r"neck.fpn_convs.3.conv": "backbone.fpn.extra_blocks.p6",
        r"neck.fpn_convs.4.conv": "backbone.fpn.extra_blocks.p7",
        **_PYRAMID,
        r"bbox_head.cls_convs.(\d).conv": r"head.classification_head.conv.\1.0",
        r"bbox_head.reg_convs.(\d).conv": r"head.regression_head.conv.\1.0",
        r"bbox_head.retina_cls": "head.classification_head.cls_logits",
        r"bbox_head.retina_reg": "head.regression_head.bbox_reg",
    },
    "ssd": {
        r"bbox_head.cls_convs.(\d).0": r"head.classification_head.module_list.\1",
        r"bbox_head.reg_convs.(\d).0": r"head.regression_head.module_list.\1",
    },
}
# MMDetection's Challenge list has two names twice. Going by their neighbours in that list, which
# is sorted by frequency, these ids come first. This is inferred, not confirmed.
_LIKELY_FIRST = ("/m/020lf", "/m/0cvnqh")


@dataclass(frozen=True)
class Foreign:
    path: Path
    model: str
    class_count: int
    names: Sequence[str]
    weights: dict[str, Tensor]


def read_foreign(path: Path) -> Foreign:
    with standing_in():
        content = read_tensors(path)
    if "oidet" in content:
        raise InputError(f"{path} is an oidet checkpoint already.")
    weights = {
        str(k).removeprefix("module."): v for k, v in content.get("state_dict", content).items()
    }
    meta = content.get("meta") or {}
    names = meta.get("CLASSES") or meta.get("dataset_meta", {}).get("classes") or ()
    if isinstance(names, StandIn) or any(isinstance(name, StandIn) for name in names):
        raise InputError(f"{path} has NumPy's strings as class names. Save them as a plain list.")
    for model, (key, rows, background) in _SIGNATURES.items():
        if key in weights:
            return Foreign(path, model, len(weights[key]) // rows - background, names, weights)
    raise InputError(
        f"{path} is none of MMDetection's Faster R-CNN, RetinaNet and SSD300. Its parts are "
        f"{some(dict.fromkeys(key.split('.')[0] for key in weights)) or 'none'}."
    )


def class_order(foreign: Foreign, listed: Classes, source: str, *, numbered: bool) -> Classes:
    """`listed` in the checkpoint's order. A `numbered` list states that order itself."""
    if len(listed) != foreign.class_count:
        raise InputError(
            f"{foreign.path} has {foreign.class_count} classes, but {source} lists {len(listed)}."
        )
    if len(foreign.names) != len(listed):
        if not numbered and len(listed) == 500:
            raise InputError(
                f"{foreign.path} has no class names, and Google's Challenge list is not in "
                "MMDetection's order. Give TSD's cls-label-description.csv as --classes."
            )
        if not numbered:
            log.warning("%s has no class names; assuming the order of %s.", foreign.path, source)
        return listed
    options = [listed.candidates(str(name)) for name in foreign.names]
    in_place = np.array([place in found for place, found in enumerate(options)])
    unknown = [name for name, found in zip(foreign.names, options, strict=True) if not found]
    # Google renamed a few classes between releases. Where all others are in place, so are they.
    if in_place.mean() > 0.9 and (numbered or in_place.sum() + len(unknown) == len(listed)):
        order, assumed = list(range(len(listed))), np.flatnonzero(~in_place).tolist()
    elif unknown or numbered:
        differing = unknown or [
            foreign.names[place] for place in np.flatnonzero(~in_place).tolist()
        ]
        raise InputError(
            f"{source} is not the class list of {foreign.path}: see {some(differing)}."
        )
    else:
        order, assumed = _by_name(foreign, listed, options, source)
    for place in assumed:
        i = order[place]
        pair = f"{foreign.names[place]!r}, is {listed.ids[i]} ({listed.names[i]})"
        log.warning("Assuming that the checkpoint's class %d, %s.", place, pair)
    return listed.subset(np.array(order))


def _by_name(
    foreign: Foreign, listed: Classes, options: list[list[int]], source: str
) -> tuple[list[int], list[int]]:
    order, seen = [], Counter[int]()
    for name, found in zip(foreign.names, options, strict=True):
        if seen[found[0]] == len(found):
            raise InputError(f"{foreign.path} has the class {name!r} more often than {source}.")
        order.append(
            sorted(found, key=lambda i: listed.ids[i] not in _LIKELY_FIRST)[seen[found[0]]]
        )
        seen[found[0]] += 1
    return order, [place for place, found in enumerate(options) if len(found) > 1]


def convert(foreign: Foreign, detector: Detector) -> Detector:
    """Fill the published model's `detector` with the weights."""
    classes, own = detector.classes, detector.network.state_dict()
    weights = {_renamed(key, foreign.model): value for key, value in foreign.weights.items()}
    for layer, rows in detector.network.class_rows(len(classes)).items():
        for key in (f"{layer}.weight", f"{layer}.bias"):
            if key in weights and len(rows) > len(classes):
                weights[key] = _background_first(weights[key], layer, len(classes))
    if wrong := misfits(own, weights):
        raise InputError(
            f"{foreign.path} resembles {foreign.model} but has another architecture than the "
            f"published model: {wrong}."
        )
    detector.network.load_state_dict(own | weights)
    return detector


def _background_first(rows: Tensor, layer: str, classes: int) -> Tensor:
    """MMDetection puts the background last, and gives it no box."""
    if layer.endswith("bbox_pred"):
        return torch.cat([torch.zeros_like(rows[:4]), rows])
    if len(rows) % (classes + 1):
        return rows
    return rows.unflatten(0, (-1, classes + 1)).roll(1, dims=1).flatten(0, 1)


def _renamed(key: str, model: str) -> str:
    if model == "ssd":
        if re.fullmatch(r"backbone\.features\.\d+\.\w+", key):
            return "backbone." + vgg_key(key.removeprefix("backbone."))
        if extra := re.fullmatch(r"neck\.extra_layers\.(\d)\.(\d)\.conv\.(\w+)", key):
            return f"backbone.extra.{int(extra[1]) + 1}.{2 * int(extra[2])}.{extra[3]}"
        if key == "neck.l2_norm.weight":
            return "backbone.scale_weight"
    for pattern, name in _RENAMES[model].items():
        if found := re.match(pattern + r"(?=\.)", key):
            return found.expand(name) + key[found.end() :]
    return key


NAMES = (
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "mmengine.logging.history_buffer.HistoryBuffer",
    # A HistoryBuffer saves its own methods, each as `getattr(HistoryBuffer, "mean")`.
    "builtins.getattr",
    # An empty array's content is saved as `bytes()`.
    "builtins.bytes",
)


class StandIn:
    """Takes any arguments and any state, and keeps none."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def standing_in() -> AbstractContextManager[None]:
    """Inside this, `torch.load(weights_only=True)` reads each of `NAMES` as a `StandIn`."""
    return torch.serialization.safe_globals([(StandIn, name) for name in NAMES])
