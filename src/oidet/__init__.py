"""Object detection on Open Images and other long-tailed data.

The names in `__all__` are the public API. Each is imported on first use, so scoring never
loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oidet.annotations import Annotations
    from oidet.api import build, mistakes, train
    from oidet.boxes import ioa, iou, to_centres, to_corners
    from oidet.data.dataset import Dataset
    from oidet.data.layouts.base import Layout
    from oidet.detectors.backbones.base import Backbone
    from oidet.detectors.backbones.pyramid import Pyramid
    from oidet.detectors.detector import Detector
    from oidet.detectors.heads.base import Head, Predictor
    from oidet.detectors.inputs import InputSize, Normalise
    from oidet.detectors.losses.base import Assigned, ClassLoss
    from oidet.detectors.losses.softmax import Softmax
    from oidet.detectors.networks.base import Network
    from oidet.detectors.networks.faster_rcnn import FasterRCNN
    from oidet.detectors.networks.retinanet import RetinaNet
    from oidet.detectors.networks.ssd import SSD
    from oidet.detectors.ops.selection import Found
    from oidet.errors import InputError
    from oidet.predictions.score import read_truth, score
    from oidet.reports.mistakes import Mistakes
    from oidet.sampling.base import Sampler
    from oidet.scoring.result import ClassResult, Result
    from oidet.training.data import DetectionData
    from oidet.training.metric import OpenImagesMAP
    from oidet.training.module import DetectionModule
    from oidet.weights.checkpoint import load

_HOMES = {
    "annotations": ("Annotations",),
    "boxes": ("ioa", "iou", "to_centres", "to_corners"),
    "api": ("build", "mistakes", "train"),
    "data.dataset": ("Dataset",),
    "data.layouts.base": ("Layout",),
    "detectors.backbones.base": ("Backbone",),
    "detectors.backbones.pyramid": ("Pyramid",),
    "detectors.detector": ("Detector",),
    "detectors.heads.base": ("Head", "Predictor"),
    "detectors.inputs": ("InputSize", "Normalise"),
    "weights.checkpoint": ("load",),
    "detectors.losses.base": ("Assigned", "ClassLoss"),
    "detectors.losses.softmax": ("Softmax",),
    "detectors.networks.base": ("Network",),
    "detectors.networks.faster_rcnn": ("FasterRCNN",),
    "detectors.networks.retinanet": ("RetinaNet",),
    "detectors.networks.ssd": ("SSD",),
    "detectors.ops.selection": ("Found",),
    "errors": ("InputError",),
    "predictions.score": ("read_truth", "score"),
    "reports.mistakes": ("Mistakes",),
    "sampling.base": ("Sampler",),
    "scoring.result": ("ClassResult", "Result"),
    "training.data": ("DetectionData",),
    "training.metric": ("OpenImagesMAP",),
    "training.module": ("DetectionModule",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"oidet.{module}"), name)
    raise AttributeError(f"module 'oidet' has no attribute {name!r}")
