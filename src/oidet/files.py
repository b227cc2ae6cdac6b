"""Writing files and folders, which appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oidet.errors import InputError


def partial(target: Path) -> Path:
    """Where `target` is built. The name is fixed, so the next try replaces a killed one's."""
    return target.with_name(f".partial-{target.name}")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write; it takes the place of `target` once the block has succeeded."""
    if target.exists() and not target.is_file():  # such as /dev/stdout
        yield target
        return
    target = target.resolve() if target.is_symlink() else target
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = partial(target)
    try:
        yield draft
        _flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def build_once(target: Path, build: Callable[[Path], None]) -> None:
    """Have `build` fill the folder `target`, unless it is filled already.

    Of several processes one builds and the rest wait on a file lock, which has no time limit and
    is released if its holder is killed.
    """
    from filelock import FileLock  # imports asyncio, which `oidet score` should not pay for

    def built() -> bool:
        return target.is_dir() and any(target.iterdir())

    if built():
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if built():
            return
        draft = partial(target)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            build(draft)
            for file in filter(Path.is_file, draft.iterdir()):
                _flush(file)
            draft.replace(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def require_writable(out: Path, *inputs: Path | None) -> None:
    """Refuse a file that `atomic.replacing` could not write, or that is one of the `inputs`."""
    if out.is_dir():
        raise InputError(f"{out} is a folder; name a file to write.")
    if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is one of the inputs; name another file.")
    if out.exists() and not out.is_file():  # such as /dev/stdout
        return
    draft = partial(out.resolve() if out.is_symlink() else out)
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        draft.unlink()
    except OSError as error:
        cause = "a part of its path is a file" if error.errno == errno.EEXIST else error.strerror
        raise InputError(f"{out} cannot be written: {cause}.") from None
