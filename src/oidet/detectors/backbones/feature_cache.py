"""A frozen backbone's output for each picture, kept on disk so that it is computed once."""

import hashlib
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

log = logging.getLogger(__name__)


class FeatureCache:
    """A file's name is a digest of the backbone and of the pixels, so an entry cannot be stale, and
    runs may share the folder. Nothing is added once the folder holds `limit_gb` gigabytes."""

    def __init__(self, folder: Path, limit_gb: float) -> None:
        self.folder, self.limit_gb = folder, limit_gb
        self.full = False

    @cached_property
    def used(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))

    def maps(
        self, backbone: str, pixels: Tensor, compute: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """What `compute` gives for one picture. `backbone` is a digest of what computes it."""
        precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = hashlib.sha256(f"{backbone} {precision} {list(pixels.shape)}".encode())
        key.update(pixels.permute(0, 2, 3, 1).contiguous().numpy().data)
        path = self.folder / f"{key.hexdigest()[:32]}.safetensors"
        with suppress(FileNotFoundError, safetensors.SafetensorError):  # or cut off by a crash
            saved = safetensors.torch.load(path.read_bytes())
            return [saved[str(i)].permute(0, 3, 1, 2) for i in range(len(saved))]
        maps = compute(pixels)
        if not self.full:
            self._keep(path, maps)
        return maps

    def _keep(self, path: Path, maps: list[Tensor]) -> None:
        rows = {str(i): x.permute(0, 2, 3, 1).contiguous().clone() for i, x in enumerate(maps)}
        content = safetensors.torch.save(rows)
        if self.used + len(content) > self.limit_gb * 1e9:
            return self._stop(f"it has reached feature_cache_gb={self.limit_gb:g}")
        draft = path.with_name(f".partial-{uuid.uuid4().hex}")  # another run may write it too
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(path)
            self.used += len(content)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            self._stop(f"it cannot be written ({error.strerror})")

    def _stop(self, why: str) -> None:
        self.full = True
        log.warning(
            f"No more of the backbone's features are kept in {self.folder}, since {why}. The "
            "results stay the same, but training is slower. That folder can be deleted at any time."
        )


def digest_of(tensors: list[Tensor], description: object) -> str:
    digest = hashlib.sha256(f"{description} {torch.__version__}".encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
