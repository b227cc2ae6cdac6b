"""The ordinary head: two layers that the class and the box share."""

from torchvision.models.detection.faster_rcnn import TwoMLPHead

from oidet.detectors.backbones.pyramid import xavier
from oidet.detectors.heads.base import Head, HeadOutput, Predictor, Regions
from oidet.detectors.losses.base import ClassLoss
from oidet.detectors.ops.roi_align import SIZE


class StandardHead(Head):
    name = "standard"
    shares_passes = True

    def build(self, channels: int, hidden: int, classes: int, loss: ClassLoss) -> None:
        self.box_head = TwoMLPHead(channels * SIZE**2, hidden)
        self.box_predictor = Predictor(hidden, classes, loss)
        xavier(self.box_head)
        self.box_predictor.start_small(loss.bias)

    def forward(self, regions: Regions) -> HeadOutput:
        hidden = self.box_head(regions.pooled())
        return self.box_predictor(hidden, hidden, regions.boxes)
