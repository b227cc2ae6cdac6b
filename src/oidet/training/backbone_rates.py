"""Lower learning rates for a pretrained backbone, so that fine-tuning does not erase it."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import nn

from oidet.detectors.backbones.base import Backbone
from oidet.detectors.networks.transformers import Transformers


@dataclass(frozen=True)
class BackboneRates:
    """Parameter groups in which the backbone's last layer learns at `scale` times the rate of the
    rest, and each earlier layer at `decay` times the rate of the next."""

    scale: float = 1
    decay: float = 1

    def __call__(self, network: nn.Module) -> list[dict[str, Any]]:
        own = (x for x in network.modules() if isinstance(x, Backbone))
        backbone = network.backbone if isinstance(network, Transformers) else next(own)
        inside = set(backbone.parameters())
        rest = [p for p in network.parameters() if p.requires_grad and p not in inside]
        groups: list[dict[str, Any]] = [{"params": rest}]
        for depth, layer in enumerate(reversed(layers_of(backbone))):
            groups.append({"params": layer, "lr_scale": self.scale * self.decay**depth})
        return groups


def layers_of(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """The weights that train, from the input on. A layer is a numbered block, such as `layer3.1` or
    `encoder.layer.7`, or a run of weights between those, such as the stem."""

    def block(entry: tuple[str, nn.Parameter]) -> str:
        return numbered[0] if (numbered := re.match(r".*?\.\d+\.", entry[0])) else ""

    trained = [(name, p) for name, p in backbone.named_parameters() if p.requires_grad]
    return [[p for _, p in layer] for _, layer in groupby(trained, block)]
