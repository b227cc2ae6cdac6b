"""From the settings under `model` and `loss` to a detector."""

from inspect import isclass
from typing import Any

from oidet.classes import Classes
from oidet.cli.settings import Settings
from oidet.detectors.backbones.base import BACKBONES, OWN_WEIGHTS, Backbone
from oidet.detectors.backbones.library import LibraryBackbone
from oidet.detectors.detector import TEST_TIME, Detector
from oidet.detectors.heads.base import HEADS, Head
from oidet.detectors.io.checkpoint import Checkpoint
from oidet.detectors.losses.base import LOSSES, ClassLoss
from oidet.detectors.networks.base import NETWORKS, Network
from oidet.detectors.networks.transformers import Transformers
from oidet.errors import InputError


class ModelFactory:
    """Reads the model's settings at once, and builds it once the classes are known."""

    def __init__(self, settings: Settings) -> None:
        self.options = settings.bind(Detector, "model", ("network", "classes")).keywords
        takes = settings.takes("model", NETWORKS)
        self.backbone = self.loss = self.head = None
        self.backbone_weights, fixes = "none", ()
        if "backbone" in takes:
            shared = settings.takes("model.backbone", BACKBONES) & {"frozen"}
            defaults = {key: settings.flag(f"model.{key}") for key in shared}
            self.backbone = settings.maker("model.backbone", BACKBONES, Backbone, defaults)
            fixes = getattr(self.backbone.kind, "fixes", ())
            if hasattr(self.backbone.kind, "load_pretrained"):
                self.backbone_weights = _backbone_weights(settings, self.backbone.kind)
        if settings.replaced("loss") or settings["loss.name"] != "standard":
            self.loss = settings.maker("loss", LOSSES, ClassLoss, {"classes": 0, "counts": ()})
        if "head" in takes and (settings.replaced("model.head") or settings.peek("model.head")):
            self.head = settings.maker("model.head", HEADS, Head)
        for key in ("backbone", "loss", "head"):
            if key not in takes and (key in settings.objects or getattr(self, key)):
                raise InputError(f"This model takes no `{key}`, so the one given has no effect.")
        later = dict.fromkeys(["classes", "backbone", "loss"])
        skip = (*fixes, *TEST_TIME, "backbone_weights", "head", "norcal")
        self.network = settings.maker("model", NETWORKS, Network, later, skip)
        self.weights = self.architecture_from = None
        kind = self.network.kind
        if "weights" in takes and isclass(kind) and issubclass(kind, Transformers):
            self.weights = settings["model.weights"]
            self.architecture_from = None if self.weights else settings["init_from"]
            if not (self.weights or self.architecture_from):
                raise InputError("Set model.weights, such as hf:facebook/detr-resnet-50.")

    @property
    def backbone_is_fixed(self) -> bool:
        """Whether none of it trains. Our ResNets freeze only their first stage."""
        if self.weights or self.architecture_from:
            return bool(self.network.source.keywords.get("frozen"))
        maker = self.backbone
        if not (maker and isclass(maker.kind) and issubclass(maker.kind, LibraryBackbone)):
            return False
        if isinstance(maker.source, LibraryBackbone):
            return maker.source.frozen
        return bool((maker.offered | maker.source.keywords).get("frozen"))

    def __call__(self, classes: Classes, counts: list[int]) -> Detector:
        backbone = self.backbone and self.backbone()
        loss = self.loss and self.loss(classes=len(classes), counts=counts)
        more = {"head": self.head()} if self.head else {}
        if self.architecture_from:
            start = Checkpoint.open(str(self.architecture_from))
            if "architecture" not in start.about["network"]:
                raise InputError(f"{start.path} needs model={start.model_name}.")
            more["architecture"] = start.about["network"]["architecture"]
        network = self.network(classes=len(classes), backbone=backbone, loss=loss, **more)
        return Detector(network, classes, **self.options)


def _backbone_weights(settings: Settings, kind: Any) -> str:
    """A recipe's weights are for the recipe's backbone. One from a library brings its own."""
    key = "model.backbone_weights"
    is_recipes = key not in settings.given and settings[key] == settings.defaults.get(key)
    other = settings.peek("model.backbone") != settings.defaults.get("model.backbone")
    if (
        hasattr(kind, "pretrained")
        and is_recipes
        and (other or settings.replaced("model.backbone"))
    ):
        settings.values["model"]["backbone_weights"] = OWN_WEIGHTS
    return str(settings[key])
