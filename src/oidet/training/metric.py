"""The scoring core as a torchmetrics Metric."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from oidet.annotations import Annotations, Detections, as_bytes
from oidet.errors import InputError
from oidet.evaluator import warn_without_labels
from oidet.formats.columns import SLACK
from oidet.scoring.matching import Matches, match
from oidet.scoring.protocols import choose_protocol
from oidet.scoring.result import Result, summarise

_FIELDS = {"image": "i4", "label": "i2", "score": "f8", "hit": "?"}
_RECORD = np.dtype(list(_FIELDS.items()))
_VISIT = -1
"""The label of the record that opens an image's matches."""


class OpenImagesMAP(Metric):
    """Hierarchical, group-of mAP over the images seen, against `oidet.read_truth(...)`.

    `compute()` gives the mAP and `result()` every class's figures. An image that is seen twice,
    as when a sampler pads the ranks' shares, counts once.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    records: list[Tensor]
    _expects_labels = True

    def __init__(
        self,
        truth: Annotations,
        protocol: str = "official",
        iou: float = 0.5,
        expand_predictions: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dist_sync_fn": _gather, **kwargs})
        self.truth, self.protocol = truth, choose_protocol(protocol, iou, expand_predictions)
        self.add_state("records", [], dist_reduce_fx="cat")
        self.reset()
        if self._expects_labels:
            warn_without_labels(truth, self.protocol)

    def reset(self) -> None:
        super().reset()
        # A rank that saw nothing must still offer a tensor of the right type.
        self.records.append(torch.zeros(0, dtype=torch.uint8, device=self.device))

    def update(self, predictions: Sequence[Mapping[str, Any]]) -> None:
        """Each image is a mapping, also when nothing was found on it, of `image_id`, `boxes`
        ((N, 4) xmin, ymin, xmax, ymax as fractions), `scores`, and `labels` (indices into
        `truth.classes.ids`). Images that the truth lacks are ignored."""
        located = self.truth.locate(as_bytes([str(entry["image_id"]) for entry in predictions]))
        images, first = np.unique(located, return_index=True)
        images, first = images[images >= 0], first[images >= 0]
        found = [self._checked(predictions[i], located[i]) for i in first]
        matches = match(self.truth, Detections.join(found), self.protocol)
        records = np.zeros(len(images) + len(matches.image), _RECORD)
        records["image"][: len(images)], records["label"] = images, _VISIT
        for name in _FIELDS:
            records[name][len(images) :] = getattr(matches, name)
        packed = records[np.argsort(records["image"], kind="stable")].view(np.uint8)
        self.records.append(torch.from_numpy(packed).to(self.device))

    def compute(self) -> Tensor:
        return torch.tensor(self._summary().mAP, dtype=torch.float64)

    def result(self) -> Result:
        """Like `compute`, this must be called on every rank."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._summary()

    def _summary(self) -> Result:
        records = dim_zero_cat(self.records).cpu().numpy().view(_RECORD)
        opens = records["label"] == _VISIT
        images, first = np.unique(records["image"][opens], return_index=True)
        records = records[np.isin(opens.cumsum() - 1, first) & ~opens]
        records = records[np.argsort(records["image"], kind="stable")]
        columns = {name: records[name].copy() for name in _FIELDS}
        matches = Matches(**columns, row=np.arange(len(records)))
        return summarise(self.truth, matches, self.protocol, images)

    def _checked(self, entry: Mapping[str, Any], image: int) -> Detections:
        boxes, scores, labels = (
            torch.as_tensor(entry[key], dtype=None if key == "labels" else torch.float64)
            .detach()
            .cpu()
            .numpy()
            for key in ("boxes", "scores", "labels")
        )
        fault, classes = "", len(self.truth.classes)
        if (boxes.size and boxes.shape[1:] != (4,)) or not len(boxes) == len(scores) == len(labels):
            fault = "boxes must be (N, 4), with N scores and N labels"
        elif not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            fault = "a box or a score is not finite"
        elif ((boxes < -SLACK) | (boxes > 1 + SLACK)).any():
            fault = "boxes must be fractions of the image's width and height, not pixels"
        elif boxes.size and (boxes[:, :2] > boxes[:, 2:]).any():
            fault = "corners must be in the order xmin, ymin, xmax, ymax"
        elif ((labels < 0) | (labels >= classes)).any():
            fault = f"labels must be from 0 to {classes - 1}"
        if fault:
            raise InputError(f"Predictions for the image {entry['image_id']}: {fault}.")
        images = np.full(len(scores), image, np.int32)
        return Detections(images, labels.astype(np.int16), scores, boxes.reshape(-1, 4))


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    """NCCL gathers only what is on a GPU."""
    on_gpu = torch.distributed.get_backend(group) == "nccl"
    return gather_all_tensors(state.cuda() if on_gpu else state.cpu(), group)
