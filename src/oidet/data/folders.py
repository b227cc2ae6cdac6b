"""Looking through a dataset's folders, and what their names say about splits."""

import os
import posixpath
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from oidet.data.image_names import SUFFIXES

WHOLE = "all"
"""The one split of a dataset that names none."""

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}


def entries_below(
    folder: Path, depth: int = 16, *, once: bool = False
) -> Iterator[tuple[str, bool]]:
    """Paths from `folder`, with slashes and in no set order, and whether each is a folder. Those
    are the folders that are not entered: hidden ones, those that cannot be listed, those below
    `depth` others, links that loop and, with `once`, links to one that was entered already."""
    if not folder.is_dir():
        return
    pending = deque([("", depth)])
    seen = set()
    while pending:
        below, left = pending.pop()
        real = os.path.realpath(folder / below) if once else below
        if below and (real in seen or not os.access(folder / below, os.R_OK | os.X_OK)):
            yield below[:-1], True
            continue
        seen.add(real)
        with os.scandir(folder / below) as entries:
            for entry in entries:
                name, link = below + entry.name, entry.is_symlink()
                if not (Path(entry) if link else entry).is_dir():
                    yield name, False
                elif not left or is_hidden(name) or (link and _leads_back(Path(entry))):
                    yield name, True
                elif link:  # it waits, so that a folder goes by its own name
                    pending.appendleft((f"{name}/", left - 1))
                else:
                    pending.append((f"{name}/", left - 1))


def files_below(folder: Path, suffixes: Collection[str], depth: int = 16) -> Iterator[str]:
    """The files of `entries_below` that have one of `suffixes` and are not hidden."""
    for name, is_folder in entries_below(folder, depth):
        if not is_folder and name[name.rfind(".") :].lower() in suffixes and not is_hidden(name):
            yield name


def is_hidden(path: str) -> bool:
    """By its last part. The leavings of archivers count."""
    name = path.rpartition("/")[2]
    return name.startswith(".") or name == "__MACOSX"


def has_photos(folder: Path, depth: int = 16) -> bool:
    return any(files_below(folder, SUFFIXES, depth))


def plain(name: str) -> str:
    """As Windows and macOS compare names. The latter stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def as_spelt(path: Path) -> Path:
    """`path`, or else the only one that differs from it as `plain` allows."""
    if os.path.lexists(path) or path.parent == path:
        return path
    parent = as_spelt(path.parent)
    if os.path.lexists(parent / path.name):
        return parent / path.name
    alike = [p for p in parent.glob("*") if plain(p.name) == plain(path.name)]
    return alike[0] if len(alike) == 1 else path


def common_folder(files: Iterable[str]) -> str:
    return posixpath.commonpath(list({posixpath.dirname(file) for file in files}) or [""])


def role_of(split: str) -> str | None:
    """Which of train, validation, test and trainval a name such as `instances_val2017.json` says.
    Of several parts of a path, the last that says any counts."""
    for part in reversed(split.split("/")):
        words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower())
        roles = {_ROLES[word] for word in words if word in _ROLES}
        if roles:
            return roles.pop() if len(roles) == 1 else "trainval"
    return None


def by_split(files: Iterable[str]) -> dict[str, list[str]]:
    """Files by the first folder on their path that is named after a split. If no folder is, they
    are all one split; otherwise those in no such folder are the split `other`."""
    groups: dict[str, list[str]] = {}
    splits: dict[str, str] = {}
    for file in sorted(files):
        folder = posixpath.dirname(file)
        if folder not in splits:
            splits[folder] = next(filter(role_of, folder.split("/")), "other")
        groups.setdefault(splits[folder], []).append(file)
    return {WHOLE: groups["other"]} if list(groups) == ["other"] else groups


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(parent.resolve() == target for parent in link.absolute().parents)
