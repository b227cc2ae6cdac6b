"""The recipes' optimisers, and their learning rate as a pure function of the step."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from oidet.detectors.networks.base import Network
from oidet.errors import InputError, some


class Schedule(Protocol):
    """Gives the factor on every parameter group's own learning rate at a step, which counts from
    0. `pass_steps` are the steps of one pass over the dataset."""

    def __call__(self, step: int, total_steps: int, pass_steps: int) -> float: ...


@dataclass(frozen=True)
class WarmUpAndDecay:
    warmup_steps: int
    warmup_start: float
    decay_epochs: Sequence[float] | None
    """After each of these passes the rate falls tenfold. Without them it follows a cosine."""

    def __call__(self, step: int, total_steps: int, pass_steps: int) -> float:
        warmed = min(step / self.warmup_steps, 1) if self.warmup_steps else 1
        if self.decay_epochs is None:
            decay = 0.01 + 0.99 * (1 + math.cos(math.pi * step / total_steps)) / 2
        else:
            decay = 0.1 ** sum(step >= round(epoch * pass_steps) for epoch in self.decay_epochs)
        return decay * (self.warmup_start + (1 - self.warmup_start) * warmed)


class StepSchedule(torch.optim.lr_scheduler.LambdaLR):
    """Its one function reads the Trainer's step, so there is no state to restore."""

    def catch_up(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * self.lr_lambdas[0](0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def optimizer_for(
    network: Network,
    make: Callable[[Any], torch.optim.Optimizer],
    parameter_groups: Callable[[Network], Iterable[Any]] | None,
) -> torch.optim.Optimizer:
    """One that holds every weight that trains, with each group's `lr_scale` applied."""
    trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
    groups = parameter_groups(network) if parameter_groups else trained.values()
    try:
        optimizer = make(list(groups))
    except ValueError as error:  # PyTorch's answer to a wrong argument
        raise InputError(f"optimizer: {error}") from None
    for group in optimizer.param_groups:
        if "lr_scale" in group:
            group["lr"] = group["lr"] * group.pop("lr_scale")
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if left := [name for name, p in trained.items() if p not in held]:
        raise InputError(
            f"No parameter group holds {some(left, 3)}. To freeze weights, set their "
            "requires_grad to False."
        )
    return optimizer


def recipe_optimizer(
    parameters: Iterable[Any], kind: str, lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Weight decay applies to every tensor that trains, biases and BatchNorm included."""
    groups = [x | {"params": list(x["params"])} if isinstance(x, dict) else x for x in parameters]
    tensors = [p for x in groups for p in (x["params"] if isinstance(x, dict) else [x])]
    # On a GPU, Lightning would not unscale float16 gradients for a fused step before clipping.
    fused = all(tensor.is_cpu for tensor in tensors) or None
    if kind == "sgd":
        return torch.optim.SGD(groups, lr, 0.9, weight_decay=weight_decay, fused=fused)
    return torch.optim.AdamW(groups, lr, weight_decay=weight_decay, fused=fused)
