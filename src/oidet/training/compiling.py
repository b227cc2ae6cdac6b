"""`torch.compile` for a network's dense parts, whose shapes follow from the batch's shape alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from oidet.errors import InputError
from oidet.parts import label


class Compiled:
    """Compiles the methods that the network's modules name in `dense_parts`.

    A method is compiled for the first shape that it meets. Once a side has changed, it is compiled
    again with that side left open, so there are a few graphs however many shapes follow.
    """

    def __init__(self, network: nn.Module) -> None:
        self.methods: list[tuple[nn.Module, str, Any]] = [
            (module, name, torch.compile(getattr(module, name)))
            for module in network.modules()
            for name in getattr(module, "dense_parts", ())
        ]
        if not self.methods:
            raise InputError(
                f"compile=true would have no effect, since {label(network)} names no methods in "
                "`dense_parts`."
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside it the network is as it was, so validation scores what `oidet eval` would."""
        for module, name, method in self.methods:
            setattr(module, name, method)
        try:
            yield
        finally:
            for module, name, _ in self.methods:
                delattr(module, name)
