"""A detector as one ONNX graph, from a photo of any size to its detections."""

import json
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oidet.atomic import replacing
from oidet.detectors.detector import Detector
from oidet.detectors.inputs import Images
from oidet.detectors.io.export_check import Difference, compare, made_up_photos
from oidet.detectors.ops.resize import resize_as_opencv
from oidet.detectors.ops.selection import suppress
from oidet.errors import InputError
from oidet.parts import label

FORMAT = 1
OPSET = 18
LEAST_SHARE = 0.5
"""Rounding changes a few close calls. A graph with fewer matches than this is a wrong one."""


class _Graph(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.network, self.score_threshold = detector.network, detector.score_threshold

    def forward(self, photo: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rule = self.network.input_size
        sides = torch._shape_as_tensor(photo)[:2].double()
        if rule.long_side is None:
            size = torch.tensor([rule.short_side] * 2)
        else:
            scale = torch.minimum(rule.long_side / sides.max(), rule.short_side / sides.min())
            size = (sides * scale + 0.5).floor().long().clamp(min=1)
        padding = (rule.pad_to - size % rule.pad_to) % rule.pad_to
        traced: Any = [*size, *padding]  # tensors in place of ints keep the sizes open
        height, width, below, right = traced
        pixels = F.pad(resize_as_opencv(photo, height, width).float(), [0, 0, 0, right, 0, below])
        images = Images(pixels[None], size.flip(0)[None])
        (found,) = self.network.candidates(images, self.score_threshold)
        boxes, scores, labels = suppress(found, self.network.nms_iou, self.network.max_detections)
        return boxes * (sides / size).flip(0).repeat(2).float(), scores, labels


def export(
    detector: Detector, path: Path, photos: Iterable[np.ndarray] | None = None
) -> Difference:
    """The graph takes `photo`, (height, width, 3) RGB uint8, and gives `boxes` in its pixels,
    `scores`, and `labels` that index the `class_ids` and `class_names` in its metadata.

    It is then run on `photos`, or on made-up ones. A graph that fails there is not kept.
    """
    network = detector.network
    if network.not_exported:
        raise InputError(
            f"oidet cannot write model={label(network)} as ONNX. {network.not_exported}"
        )
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Export needs the `onnx` extra: pip install onnx onnxruntime")
    plain = Detector(network, detector.classes, score_threshold=detector.score_threshold).eval()
    with replacing(path) as draft:
        try:
            _write(plain, draft)
            difference = compare(plain, draft, made_up_photos() if photos is None else photos)
        except (InputError, OSError):
            raise
        except Exception as error:  # the exporter and the runtime have errors of their own
            cause = str(error).strip().partition("\n")[0][:400]
            raise InputError(
                f"This model cannot be exported, and nothing was written: {cause}"
            ) from None
        if difference.share < LEAST_SHARE:
            raise InputError(
                f"This model cannot be exported, and nothing was written. {difference} Its code "
                "probably depends on the photo's size in a way that tracing does not record."
            )
    return difference


def _write(detector: Detector, path: Path) -> None:
    import onnx

    example = torch.randint(256, (150, 210, 3), dtype=torch.uint8, generator=torch.Generator())
    outputs = ["boxes", "scores", "labels"]
    torch.onnx.register_custom_op_symbolic("aten::_upsample_bicubic2d_aa", _smooth_bicubic, OPSET)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's, about constants that are meant to be
        torch.onnx.export(
            _Graph(detector).eval(),
            (example,),
            path,
            input_names=["photo"],
            output_names=outputs,
            dynamic_axes={"photo": {0: "height", 1: "width"}, **{o: {0: "found"} for o in outputs}},
            opset_version=OPSET,
            dynamo=False,  # torchvision registers NMS and RoIAlign with the tracing exporter
        )
    model = onnx.load(path)
    about = {
        "oidet_format": FORMAT,
        "class_ids": detector.classes.ids,
        "class_names": detector.classes.names,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    onnx.save(model, path)


def _smooth_bicubic(graph: Any, maps: Any, size: Any, *_: Any) -> Any:
    """Vision transformers fit their position embeddings to a photo with an antialiased bicubic
    resize, which ONNX has and PyTorch's exporter does not know."""
    size = graph.op("Cast", size, to_i=7)  # int64
    leading = graph.op("Constant", value_t=torch.tensor([0, 1]))
    sizes = graph.op("Concat", graph.op("Gather", graph.op("Shape", maps), leading), size, axis_i=0)
    unused = graph.op("prim::Constant")
    unused.setType(torch._C.OptionalType.ofTensor())
    rule = {"mode_s": "cubic", "antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    return graph.op("Resize", maps, unused, unused, sizes, **rule)
