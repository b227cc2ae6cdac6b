"""Photos in plain tar files, with an index for random access.

A folder holds `shard-NNNNN.tar`, `index.npy` (name, shard, offset and size, sorted by name) and
`shards.json` (the format version and each shard's size).
"""

import io
import json
import tarfile
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from tokenize import TokenError

import numpy as np

from oidet.errors import InputError

FORMAT = 1
MANIFEST, INDEX = "shards.json", "index.npy"
FIELDS = ("name", "shard", "offset", "size")


def require_inside(name: str) -> str:
    """Refuse a name that, joined to a folder, could lead out of it."""
    parts = PurePosixPath(name).parts
    if not parts or parts[0].startswith("/") or ".." in parts or set(name) & set("\\\0:"):
        raise InputError(f"The photo name {name!r} could lead outside its folder; correct it.")
    return name


def write_shards(folder: Path, photos: Iterable[tuple[str, bytes]], shard_bytes: int) -> None:
    entries: list[tuple[bytes, int, int, int]] = []
    remaining = iter(photos)
    photo = next(remaining, None)
    shards = 0
    while photo:
        with tarfile.open(_shard(folder, shards), "w") as tar:
            while photo and tar.offset < shard_bytes:
                name, data = photo
                member = tarfile.TarInfo(require_inside(name))
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
                padding = -len(data) % tarfile.BLOCKSIZE
                start = tar.offset - padding - len(data)
                entries.append((name.encode(), shards, start, len(data)))
                photo = next(remaining, None)
        shards += 1
    entries.sort()
    width = max((len(entry[0]) for entry in entries), default=1)
    layout = list(zip(FIELDS, (f"S{width}", "<u4", "<u8", "<u8"), strict=True))
    np.save(folder / INDEX, np.array(entries, layout))
    sizes = [_shard(folder, number).stat().st_size for number in range(shards)]
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "shard_bytes": sizes}))


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} has no {MANIFEST}. Write shards with `oidet pack`.")
        sizes = self._shard_sizes()
        for number, size in enumerate(sizes):
            shard = _shard(folder, number)
            if not shard.is_file() or shard.stat().st_size != size:
                raise _damaged(shard, f"missing or truncated; it should have {size:,} bytes")
        if not self._index_fits(sizes):
            raise _damaged(folder / INDEX, "missing, cut off or damaged")

    def __getstate__(self) -> dict[str, Path]:
        return {"folder": self.folder}

    @cached_property
    def index(self) -> np.ndarray:
        return np.load(self.folder / INDEX, mmap_mode="r")

    def read(self, name: str) -> bytes:
        # `np.searchsorted` would copy the whole strided column on every call.
        names, key = self.index["name"], name.encode()
        at = bisect_left(names, key)
        if at == len(names) or names[at] != key:
            raise FileNotFoundError(name)
        _, shard, offset, size = self.index[at].tolist()
        with _shard(self.folder, shard).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def sizes(self, names: list[str], absent: int) -> np.ndarray:
        """The bytes of each photo, or `absent`."""
        wanted = np.array([name.encode() for name in names], "S")
        at = np.searchsorted(self._names, wanted).clip(max=len(self._names) - 1)
        sizes = self.index["size"][at].astype(np.int64)
        return np.where(self._names[at] == wanted, sizes, absent)

    @cached_property
    def _names(self) -> np.ndarray:
        return np.ascontiguousarray(self.index["name"])

    def names(self, prefix: str) -> list[str]:
        """The rest of each name that begins with `prefix`."""
        names = self.index["name"]
        chosen = names[np.strings.startswith(names, prefix.encode())]
        return [name.decode().removeprefix(prefix) for name in chosen]

    def _shard_sizes(self) -> list[int]:
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            version = manifest["format"]
            if version == FORMAT:
                return [int(size) for size in manifest["shard_bytes"]]
        except (ValueError, KeyError, TypeError):
            raise _damaged(self.folder / MANIFEST, "cut off or damaged") from None
        raise InputError(f"{self.folder} has shard format {version}; upgrade oidet.")

    def _index_fits(self, sizes: list[int]) -> bool:
        """Whether names ascend and photos lie in their shards. A zeroed block breaks both."""
        try:
            names, shard, offset, size = (self.index[key] for key in FIELDS)
            inside = (offset > 0) & (offset + size <= np.array(sizes)[shard])
        except (FileNotFoundError, ValueError, EOFError, IndexError, TokenError):
            return False
        return bool(inside.all() and all(names[:1]) and (names[:-1] < names[1:]).all())


def _damaged(file: Path, state: str) -> InputError:
    return InputError(
        f"{file} is {state}. Copy it again from where the shards were written, or write new ones "
        "with `oidet pack`."
    )


def _shard(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05}.tar"
