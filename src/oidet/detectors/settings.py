"""Everything that decides what a detector computes. Checkpoints store it as plain values."""

from dataclasses import dataclass

from oidet.errors import InputError, require_choice, require_count, require_number

MODELS = ("faster_rcnn", "retinanet", "ssd")
BACKBONES = ("resnet50", "resnet18", "tiny", "vgg16")
TEST_TIME = ("score_threshold", "soft_nms", "flip")
"""Settings that may change after training."""
MAX_SIDE = 8192


@dataclass(frozen=True)
class ModelSettings:
    """The defaults are those of the published runs."""

    name: str
    backbone: str = "resnet50"
    frozen: bool = True
    """Fix a ResNet's stem, its first stage and all its BatchNorm statistics."""
    short_side: int = 800
    long_side: int = 1024
    """Photos are scaled to fit both. SSD stretches them to a square of `short_side`."""
    channels: int = 256
    first_level: int = 2
    """The finest pyramid level, whose stride is 2 to this power."""
    anchor_scale: float = 8
    """The smallest anchor of a level, in strides."""
    head_convs: int = 4
    """RetinaNet: convolutions in each tower."""
    hidden: int = 1024
    """Faster R-CNN: the width of the box head."""
    anchor_samples: int = 256
    proposals: int = 1000
    roi_samples: int = 512
    federated: bool = False
    score_threshold: float = 0.05
    soft_nms: bool = False
    flip: bool = False

    def __post_init__(self) -> None:
        require_choice("model", self.name, MODELS)
        require_choice("model.backbone", self.backbone, BACKBONES)
        require_number("model.score_threshold", self.score_threshold, 0, 1)
        require_number("model.anchor_scale", self.anchor_scale, 0.1)
        require_number("model.first_level", self.first_level, 2, 4)
        require_number("model.head_convs", self.head_convs, 0, 4)
        for key in ("short_side", "long_side"):
            require_number(f"model.{key}", getattr(self, key), 32, MAX_SIDE)
        for key in ("channels", "hidden", "anchor_samples", "proposals", "roi_samples"):
            require_count(f"model.{key}", getattr(self, key))
        if self.backbone == "vgg16" and (self.name, self.short_side) != ("ssd", 300):
            raise InputError("model.backbone=vgg16 is for model=ssd at model.short_side=300 only.")
        if self.federated and self.name == "ssd":
            raise InputError("loss=federated is for model=faster_rcnn and model=retinanet only.")

    @property
    def pad_to(self) -> int:
        return 1 if self.name == "ssd" else 32

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which the network sees a photo."""
        if self.name == "ssd":
            return self.short_side, self.short_side
        scale = min(self.long_side / max(width, height), self.short_side / min(width, height))
        return max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))
