"""A running average of a detector's weights."""

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from oidet.detectors.detector import Detector


def update_average(average: Detector, live: Detector, decay: float, age: int) -> None:
    """While its `age` in steps is low, so is the decay, and the initial weights are soon gone."""
    update = get_ema_multi_avg_fn(min(decay, (1 + age) / (10 + age)))
    update(_floats(average), _floats(live), age)
    for kept, latest in zip(_statistics(average), _statistics(live), strict=True):
        kept.copy_(latest)


def _statistics(detector: Detector) -> list[Tensor]:
    """The class losses' state. It sums over the whole run, so an average would only lag."""
    return [buffer for loss in detector.class_losses for buffer in loss.buffers()]


def _floats(detector: Detector) -> list[Tensor]:
    return [tensor for tensor in detector.state_dict().values() if tensor.is_floating_point()]
