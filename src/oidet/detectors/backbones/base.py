"""The interface of a backbone."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from oidet.detectors.base import ModelPart
from oidet.detectors.inputs import MEAN, STD

BACKBONES = "oidet.detectors.backbones"
OWN_WEIGHTS = "pretrained"


class Backbone(ModelPart):
    """Turns a batch of normalised photos into feature maps, the finest first.

    A backbone that can start from `model.backbone_weights` also has a method
    `load_pretrained(weights)`, which takes the file's tensors by name. One that knows where
    its own are returns them from `pretrained()`.
    """

    channels: Sequence[int]
    strides: Sequence[int]
    """For each map: its channels, and the pixels of the photo that one cell spans."""
    mean: Sequence[float] = MEAN
    std: Sequence[float] = STD
    """How RGB pixels from 0 to 255 are normalised for it."""
    plain = False
    """Whether all maps have stride 16, as a vision transformer's do. A pyramid is made of them."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From (B, 3, H, W) to a (B, channels, H ÷ stride, W ÷ stride) for each map. A
        (B, channels, 1, 1) summary of each photo, such as a class token, may follow the maps."""
