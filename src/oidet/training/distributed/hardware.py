"""The command's Trainer: devices, nodes and precision, settled against the launcher's."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_fabric.plugins import TorchCheckpointIO
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_utilities import apply_to_collection
from pytorch_lightning.strategies import DDPStrategy
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from oidet.console import console
from oidet.errors import InputError, require_count, some
from oidet.threads import CORES
from oidet.training.callbacks.progress import ProgressBar
from oidet.training.distributed.launchers import Launch, LaunchEnvironment
from oidet.training.distributed.ranks import connected
from oidet.weights.checkpoint import write

log = logging.getLogger(__name__)


_UNUSED_PARAMETERS = "ddp_find_unused_parameters_true"


@dataclass(frozen=True)
class Hardware:
    """`arguments` are Lightning's, with devices, nodes and precision settled."""

    arguments: dict[str, Any]
    per_node: int
    launch: Launch | None

    @classmethod
    def settle(cls, given: dict[str, Any]) -> "Hardware":
        arguments, launch = dict(given), Launch.detect()
        if arguments["accelerator"] == "auto":
            arguments["accelerator"] = _usable_accelerator()
        on_gpu = arguments["accelerator"] in ("cuda", "gpu")
        devices = arguments["devices"]
        if devices is None or devices in ("auto", -1):
            everything = torch.cuda.device_count() if on_gpu and devices else 1
            devices = launch.per_node if launch else everything
        per_node = len(devices) if isinstance(devices, list) else devices
        nodes = arguments["num_nodes"] or (launch.nodes if launch else 1)
        require_count("trainer.devices", per_node)
        if launch and (per_node, nodes) != (launch.per_node, launch.nodes):
            raise InputError(
                f"trainer.devices={per_node} and trainer.num_nodes={nodes}, but {launch.launcher} "
                f"started {launch.per_node} task(s) on each of {launch.nodes} node(s). Start one "
                "task for each device."
            )
        if nodes > 1 and not launch:
            raise InputError(f"trainer.num_nodes={nodes} needs a launcher: torchrun or srun.")
        precision = precision_named(arguments["precision"])
        if precision == "auto":
            has_bf16 = on_gpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
            precision = "bf16-mixed" if has_bf16 else "32"
        if (granted := int(os.environ.get("SLURM_CPUS_PER_TASK", 0))) > CORES:
            log.warning(
                "SLURM granted %d cores for each task, but srun passed on %d, so loading will be "
                "slow. Before srun, export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK.",
                granted,
                CORES,
            )
        arguments |= {"devices": devices, "num_nodes": nodes, "precision": precision}
        return cls(arguments, per_node, launch)

    def at(self, precision: int | str) -> "Hardware":
        """The same in another precision, unless that is "auto"."""
        if precision == "auto":
            return self
        return replace(self, arguments=self.arguments | {"precision": precision_named(precision)})

    @property
    def devices(self) -> int:
        return self.per_node * self.arguments["num_nodes"]

    def __str__(self) -> str:
        kind, precision = self.arguments["accelerator"], self.arguments["precision"]
        name = torch.cuda.get_device_name() if kind in ("cuda", "gpu") else kind.upper()
        return f"{self.devices} × {name} in {'float32' if precision == '32' else precision}"

    @property
    def spare_cores(self) -> int:
        """For each device's loader. On a CPU, the cores are better spent on the model."""
        own = min(CORES, int(os.environ.get("SLURM_CPUS_PER_TASK", CORES // self.per_node)))
        return min(8, own // 4 if self.arguments["accelerator"] == "cpu" else max(1, own - 1))

    def trainer(
        self, callbacks: Sequence[pl.Callback], *, share_buffers: bool = False, **arguments: Any
    ) -> pl.Trainer:
        """`share_buffers` copies rank 0's buffers to all ranks before each step. Our own parts do
        not need that collective, but a user's state would otherwise drift apart unsaved."""
        plugins: list[Any] = [_AtomicCheckpoints()]
        if self.launch and self.launch.launcher != "torchrun":
            plugins.append(LaunchEnvironment(self.launch))
        defaults: dict[str, Any] = {
            "enable_model_summary": False,
            "enable_progress_bar": console().is_terminal,
            "num_sanity_val_steps": 0,
        }
        settings = defaults | self.arguments | arguments
        has_bar = any(isinstance(x, pl.callbacks.ProgressBar) for x in callbacks)
        if has_bar or settings["enable_progress_bar"]:
            settings["enable_progress_bar"] = True
            callbacks = callbacks if has_bar else [*callbacks, ProgressBar()]
        ddp = TwoTimeoutsDDP(
            broadcast_buffers=share_buffers,
            find_unused_parameters=settings.get("strategy") == _UNUSED_PARAMETERS,
        )
        settings["strategy"] = ddp if self.devices > 1 else "auto"
        try:
            return pl.Trainer(callbacks=list(callbacks), plugins=plugins, **settings)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise InputError(f"trainer: {error}") from None


def precision_named(precision: int | str) -> str:
    """Lightning's name for it, with one spelling for each."""
    names = {"bf16": "bf16-mixed", "16": "16-mixed", "32-true": "32"}
    return names.get(str(precision), str(precision))


def _usable_accelerator() -> str:
    """Apple's GPU is never chosen, since nobody has tried it. Ask for it as `mps`."""
    if torch.cuda.is_available():
        return "cuda"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if not hidden and (program := shutil.which("nvidia-smi")):
        listed = subprocess.run([program, "-L"], capture_output=True, text=True, check=False).stdout
        if listed.startswith("GPU"):
            built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
            raise InputError(
                f"This machine has {listed.partition(' (')[0]}, but PyTorch {torch.__version__}, "
                f"built for {built}, cannot use it. Install a PyTorch for the CUDA version that "
                "nvidia-smi shows, or set trainer.accelerator=cpu."
            )
    return "cpu"


class _AtomicCheckpoints(TorchCheckpointIO):
    """Lightning's own drafts go to the temporary folder, and a move from there is a copy."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        others = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        write(checkpoint | apply_to_collection(others, np.generic, np.generic.item), Path(path))
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise InputError(
                f"The state of a callback, optimiser or other part holds {some(unsafe)}, so the "
                "run could not resume. Let it save only tensors, numbers, text, lists and dicts."
            )


MEETING = timedelta(hours=2)
"""Long enough for a node that is still indexing the dataset on its own disk."""
STEP = timedelta(minutes=10)
"""Once all have met, a rank that is silent for this long has hung."""


class TwoTimeoutsDDP(DDPStrategy):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(timeout=MEETING, gradient_as_bucket_view=True, **arguments)

    def setup_distributed(self) -> None:
        if connected():  # from a sweep's earlier job
            _set_timeout(MEETING)
        super().setup_distributed()
        self.barrier()
        _set_timeout(STEP)

    def _setup_model(self, model: Module) -> DistributedDataParallel:
        """Lightning builds it on a side stream, and then every GPU rank warns of AccumulateGrad."""
        devices = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=devices, **self._ddp_kwargs)


def _set_timeout(timeout: timedelta) -> None:
    """The function is private in older versions of PyTorch."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout)
