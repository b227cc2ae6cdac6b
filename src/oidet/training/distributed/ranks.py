"""What the ranks, one process for each device, tell each other."""

from typing import TypeVar

import torch.distributed as dist

from oidet.errors import InputError

T = TypeVar("T")


class Halted(InputError):
    """All ranks have found that training cannot go on."""


class Stopped(SystemExit):
    """The run has stopped on a signal, with nothing left unsaved."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def connected() -> bool:
    return dist.is_available() and dist.is_initialized()


def from_all_ranks(value: T) -> list[T]:
    values = [value]
    if connected():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values
