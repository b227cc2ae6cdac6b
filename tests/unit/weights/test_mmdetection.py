"""MMDetection 3's checkpoints, which hold NumPy's and mmengine's objects beside the weights."""

import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from oidet.detectors.pretrained import read_tensors
from oidet.errors import InputError
from oidet.weights.mmdetection import read_foreign

WEIGHTS = {"bbox_head.retina_cls.bias": torch.arange(18.0)}


class HistoryBuffer:
    """Pickles as mmengine's does: arrays, and its own methods."""

    __module__ = "mmengine.logging.history_buffer"

    def __init__(self, values):
        self.log, self.methods = np.array(values), {"mean": HistoryBuffer.mean}

    def mean(self):
        raise AssertionError("never called")

    mean.__module__ = __module__


def save(classes=("Cat", "Dog"), zipped=True, **more):
    meta = {"dataset_meta": {"classes": classes, "RELATION_MATRIX": np.eye(2)}, "seed": np.int64(1)}
    log = {"log_scalars": {"train/loss": HistoryBuffer([0.5, 0.25]), "val/time": HistoryBuffer([])}}
    content = {"meta": meta, "state_dict": WEIGHTS, "message_hub": log, **more}
    module = ModuleType(HistoryBuffer.__module__)
    module.HistoryBuffer = HistoryBuffer
    with pytest.MonkeyPatch.context() as patch:
        for name in ("mmengine", HistoryBuffer.__module__):
            patch.setitem(sys.modules, name, module)
        torch.save(content, path := Path("in.pth"), _use_new_zipfile_serialization=zipped)
    return path


@pytest.mark.parametrize("numpy", [1, 2])
def test_arrays_and_the_log_are_passed_over(numpy):
    path = save(zipped=numpy == 2)
    if numpy == 1:
        assert b"numpy._core" in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    foreign = read_foreign(path)
    assert (foreign.model, foreign.names) == ("retinanet", ("Cat", "Dog"))
    torch.testing.assert_close(foreign.weights, WEIGHTS)
    with pytest.raises(InputError, match="pickled Python object"):
        read_tensors(path)  # the stand-ins do not outlast the import


def test_any_other_object_is_still_refused():
    with pytest.raises(InputError, match=r"pickled Python object \(pathlib"):
        read_foreign(save(work_dir=Path("work")))


@pytest.mark.parametrize("classes", [np.array(["Cat", "Dog"]), [np.str_("Cat"), np.str_("Dog")]])
def test_class_names_are_never_lost_to_a_stand_in(classes):
    with pytest.raises(InputError, match="plain list"):
        read_foreign(save(classes))
