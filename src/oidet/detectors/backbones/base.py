"""The interface of a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from oidet.detectors.inputs import MEAN, STD
from oidet.parts import Part

BACKBONES = "oidet.detectors.backbones"
OWN_WEIGHTS = "pretrained"


class Backbone(Part, nn.Module, ABC):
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
    fixes: Sequence[str] = ()
    """A network's settings that have no effect with this backbone."""
    plain = False
    """Whether all maps have stride 16, as a vision transformer's do. A pyramid is made of them."""
    summarises = False
    """Whether a (B, channels, 1, 1) summary of each photo follows the maps, as a class token."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From (B, 3, H, W) to a (B, channels, H ÷ stride, W ÷ stride) for each map."""
