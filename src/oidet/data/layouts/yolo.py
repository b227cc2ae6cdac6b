"""YOLO: a `data.yaml` that names the classes and the splits, photos in `images`, and a label file
for each at the same place in `labels`."""

import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from oidet.annotations import Annotations, Boxes, as_bytes, require_text
from oidet.classes import MAX_CLASSES, Classes
from oidet.console import track
from oidet.data.folders import as_spelt, by_split, common_folder, files_below, plain, role_of
from oidet.data.image_names import SUFFIXES, without_suffix
from oidet.data.layouts.base import Layout
from oidet.errors import InputError, some
from oidet.problem import LEFT_OUT, UNLABELLED, UNREAD, Problem, nothing_usable
from oidet.tables.text_files import read_lines, read_yaml

SHARED = "Photos that are in training too"
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
MAX_BYTES = 16 << 20
_COMMENT = re.compile("#(?![A-Z/]{3})")  # but not a spreadsheet's #REF! or #N/A
_NO_LABELS = r"(?i)(^|/)(classes|README[^/]*)\.txt$"


class YOLO(Layout):
    """The root is the folder of a `data.yaml` or a `classes.txt`, or else the YAML file itself."""

    name = "yolo"
    looks_for = (
        "YOLO's data.yaml or classes.txt (with labels/ beside images/, or each label file beside "
        "its photo)"
    )
    finds_splits = True

    def files(self, root: Path, split: str) -> list[Path]:
        description = _describe(root)
        if not description:
            return [root / "data.yaml"]
        places = _places(description, split)
        if absent := [place for place in places if not _holds_something(place)]:
            return absent
        labels = [path for path in _labels(description, places).values() if path]
        if not labels:
            return [Path(re.sub(r"(.*)\bimages\b", r"\1labels", str(places[0]))) / "*.txt"]
        return [description.source, *filter(Path.is_file, places), *labels]

    def read(self, root: Path, split: str) -> Annotations:
        description = _describe(root)
        if not description:
            raise InputError(f"{root} has no data.yaml.")
        annotations = _read_labels(description, split)
        if not len(annotations.box_class):
            raise InputError(f"The label files of the split {split} in {root} are all empty.")
        problems = list(annotations.problems)
        for key in sorted(description.splits.keys() - {split, *self.splits(root)}):
            if role_of(key) == "validation":
                detail = f"`{key}` in {description.source} has no photos of its own"
                problems.append(Problem(UNREAD, "", detail))
        return annotations.changed(problems=(*problems, *_doubts(description, split)))

    def photo_folder(self, split: str) -> str:
        return f"images/{split}"

    def photos_in(self, root: Path, split: str) -> str:
        description = _describe(root)
        if not description:
            return self.photo_folder(split)
        folder = _photo_folder(description, _places(description, split))
        if root.is_dir() and folder.is_relative_to(_absolute(root)):
            folder = folder.relative_to(_absolute(root))
        return folder.as_posix()

    def splits(self, root: Path) -> list[str]:
        description = _describe(root)
        if not description:
            return []
        places = {split: _places(description, split) for split in description.splits}
        found = [split for split in places if any(map(_holds_something, places[split]))]
        # Many files name the training photos again, only because `val` has to be given.
        return [s for s in found if s == "train" or places[s] != places.get("train")] or ["train"]

    def advice(self, root: Path, missing: list[Path]) -> list[str]:
        description = _describe(root)
        if not description:
            return ["A classes.txt or an obj.names will do in place of the data.yaml."]
        splits = (f"{split}: {some(paths)}" for split, paths in description.splits.items())
        return [f"The splits of {description.source} are {some(splits, separator='; ')}."]


class Description(NamedTuple):
    """What a `data.yaml` says."""

    source: Path
    classes: Classes
    splits: dict[str, list[str]]
    """Each split's folders of photos, or files that list photos, as they are written."""
    base: str = ""
    """The folder that those paths start from."""
    keypoints: bool = False


def _describe(root: Path) -> Description | None:
    if root.is_file():
        return _read_description(root)
    named = [root / name for name in sorted(files_below(root, {".yaml", ".yml"}, 0))]
    usual = [path for path in named if path.stem.lower() in ("data", "dataset")]
    found = usual or list(filter(_lists_classes, named))
    if len(found) > 1:
        raise InputError(f"{some(found)} each describe a dataset. Give one as dataset.root.")
    if found:
        description = _read_description(found[0])
        return description if description.splits else description._replace(splits=_splits(root))
    texts = files_below(root, {".txt", ".names", ".labels"}, 2)
    lists = [file for file in sorted(texts) if posixpath.basename(file).lower() in NAME_FILES]
    splits = _splits(root) if lists else {}
    if not splits:
        return None
    if len({_read_names(root / file) for file in lists}) > 1:
        raise InputError(f"{root}: {some(lists)} list different classes. Make them agree.")
    return Description(root / lists[0], _read_names(root / lists[0]), splits, str(_absolute(root)))


def _lists_classes(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 20).replace(b"\0", b"")  # UTF-16 counts, so that it is refused
    return bool(re.search(rb"(?m)^(\xef\xbb\xbf|\xff\xfe)?(names|nc) *:", start))


def _read_description(path: Path) -> Description:
    data = read_yaml(path)
    data = {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}
    data = {key: value for key, value in data.items() if value not in ("", "null", "~", "None")}
    splits = {key: data[key] for key in SPLIT_KEYS if data.get(key)}
    splits = {key: value if isinstance(value, list) else [value] for key, value in splits.items()}
    paths = [data.get("path", ""), *(entry for entries in splits.values() for entry in entries)]
    if not all(isinstance(entry, str) for entry in paths):
        raise InputError(f"{path}: `path` must be a path, and each split a path or a list of them.")
    return Description(path, _classes(path, data), splits, paths[0], "kpt_shape" in data)


def _classes(path: Path, data: dict[str, Any]) -> Classes:
    names, count = data.get("names"), str(data.get("nc", ""))
    if isinstance(names, str) and (path.parent / names).is_file():
        names = list(_read_names(path.parent / names).names)
    elif isinstance(names, dict):
        if set(names) != {str(i) for i in range(len(names))}:
            raise InputError(f"{path}: `names` must be numbered from 0, without gaps.")
        names = [names[str(i)] for i in range(len(names))]
    elif names is None and count.isdecimal() and len(count) < 9 and int(count) <= MAX_CLASSES:
        names = [str(i) for i in range(int(count))]
    if not (names and isinstance(names, list) and all(isinstance(n, str) and n for n in names)):
        raise InputError(f"{path} needs `names`, a list of the classes such as [cat, dog].")
    if count and count != str(len(names)):
        raise InputError(f"{path}: `nc` is {count}, but `names` lists {len(names)} classes.")
    return _listed(names)


def _read_names(path: Path) -> Classes:
    """A `classes.txt` or `obj.names`, in which a line's place is the class's number."""
    lines = read_lines(path, MAX_BYTES)
    if not lines:
        raise InputError(f"{path} lists no classes.")
    for place, (number, _) in enumerate(lines, 1):
        if number != place:
            raise InputError(
                f"{path}, line {place} is empty, so the numbers of the classes after it are in "
                "doubt. Remove the line, or give it a name."
            )
    return _listed([name for _, name in lines])


def _listed(names: Sequence[str]) -> Classes:
    names = [" ".join(name.split()) for name in names]
    uses = Counter(names)
    ids = (f"{name}#{i}" if uses[name] > 1 else name for i, name in enumerate(names))
    return Classes(tuple(ids), tuple(names))


def _splits(root: Path) -> dict[str, list[str]]:
    """Where nothing names the splits: lists such as `train.txt`, or else the photos' folders."""
    texts = {without_suffix(file, {".txt"}): file for file in files_below(root, {".txt"}, 0)}
    lists = {name: [file] for name, file in texts.items() if name.lower() in SPLIT_KEYS}
    if lists:
        return lists
    groups = by_split(files_below(root, SUFFIXES))
    splits = {}
    for split, photos in groups.items():
        folder = common_folder(photos)
        if _label_files(root / folder) and (role_of(split) or len(groups) == 1):
            splits[split] = [folder]
    return splits


def _places(description: Description, split: str) -> list[Path]:
    """A split is a key of the description, or else the path of a folder or a list."""
    entries = description.splits.get(split, [split])
    places = [_located(description, entry) for entry in entries]
    if len(set(places)) < len(set(map(PurePosixPath, entries))):
        raise InputError(
            f"{description.source}: some of {some(entries)} lead to the same place, since they are "
            "not where it says. Correct the paths."
        )
    return [as_spelt(p / "images") if as_spelt(p / "labels").is_dir() else p for p in places]


def _located(description: Description, entry: str) -> Path:
    home = description.source.parent
    path = PurePosixPath(entry.strip().replace("\\", "/"))
    inside = _absolute(home.joinpath(*(part for part in path.parts if part != "..")))
    found = _candidates(description, path)
    twofold = inside in found[1:] and inside.resolve() != found[0].resolve()
    if twofold and not description.base and path.parts[:1] == ("..",):
        raise InputError(
            f"{description.source}: {entry} may be {found[0]} or, as Roboflow means it, {inside}. "
            "Write the whole path there."
        )
    return found[0] if found else inside


def _candidates(description: Description, path: PurePosixPath) -> list[Path]:
    """Paths are often those of the machine that wrote them, or start with a `..` that Roboflow
    adds. So their leading folders are dropped until the rest is found beside the description."""
    home = description.source.parent
    base = description.base.replace("\\", "/")
    least = 1 if path.suffix or role_of(path.name) or not role_of(str(path)) else 2
    tails = [Path(*path.parts[i:]) for i in range(len(path.parts) - least + 1)]
    written = os.path.expanduser(PurePosixPath(base, path))  # noqa: PTH111 (which never raises)
    places = [home / written, *(home / tail for tail in tails)]
    places += [home / above / PurePosixPath(base).name / path for above in ("", "datasets")]
    return list(filter(_holds_something, dict.fromkeys(as_spelt(_absolute(p)) for p in places)))


def _holds_something(place: Path) -> bool:
    """Labels count without their photos, which may be in shards or not needed."""
    return (
        place.is_file()
        or any(files_below(place, SUFFIXES))
        or any(files_below(_beside(place), {".txt"}))
    )


def _doubts(description: Description, split: str) -> Iterator[Problem]:
    """What is read as the description says, though that may not be what its author wants."""

    def photos_of(name: str) -> set[str]:
        places = filter(Path.exists, _places(description, name))
        return {photo for place in places for photo in _photos(description, place)}

    home = _absolute(description.source.parent)
    for entry in description.splits.get(split, []):
        first, *others = _candidates(description, PurePosixPath(entry.replace("\\", "/"))) or [home]
        own = [p for p in others if p.is_relative_to(home) and p.resolve() != first.resolve()]
        if own and not first.is_relative_to(home):
            yield Problem(UNREAD, "", f"{own[0]}, since {description.source.name} says {first}")
    if role_of(split) == "validation" and "train" in description.splits:
        for photo in sorted(photos_of("train") & photos_of(split)):
            yield Problem(SHARED, "", photo)


def _photo_folder(description: Description, places: list[Path]) -> Path:
    inside = [_photos(description, p) if p.is_file() else [f"{p.as_posix()}/"] for p in places]
    return Path(common_folder(file for files in inside for file in files) or places[0].parent)


def _photos(description: Description, place: Path) -> list[str]:
    """The whole paths of the photos in a folder, or in a list."""
    if not place.is_file():
        photos = list(files_below(place, SUFFIXES))
        stems = set(map(without_suffix, photos))
        if not photos or _beside(place) != place:
            photos += [f"{stem}.jpg" for stem in _paired(_label_files(place), stems).keys() - stems]
        return [f"{place.as_posix()}/{file}" for file in photos]
    listed = (line.replace("\\", "/") for _, line in read_lines(place))
    lines = [posixpath.split(line) for line in listed if not line.startswith("# ")]
    if not lines:
        raise InputError(f"{place} lists no photos.")
    whole = {}
    for folder in {folder for folder, _ in lines}:
        path = place.parent / folder
        whole[folder] = _absolute(
            path if path.is_dir() else _located(description, folder)
        ).as_posix()
    return [f"{whole[folder]}/{name}" for folder, name in lines]


def _labels(description: Description, places: list[Path]) -> dict[str, Path | None]:
    """For each photo's path from the split's folder, its label file if there is one."""
    photos = sorted({file for place in places for file in _photos(description, place)})
    top = _photo_folder(description, places).as_posix()
    stems: dict[str, dict[str, str]] = {}
    for photo in photos:
        folder, name = posixpath.split(photo)
        stems.setdefault(folder, {})[photo] = posixpath.splitext(name)[0]
    known: dict[str, Path | None] = {}
    for folder, own in stems.items():
        labels = _paired(_label_files(Path(folder), 0), set(own.values()))
        known |= {photo: labels.get(stem) for photo, stem in own.items()}
    return {photo.removeprefix(top).lstrip("/"): known[photo] for photo in photos}


def _paired(labels: dict[str, Path], stems: set[str]) -> dict[str, Path]:
    """Gives `IMG.jpg` the file `img.txt` or `IMG.jpg.txt`, if it has none of its own."""
    lacking = {plain(stem): stem for stem in sorted(stems - labels.keys())}
    paired = {}
    for stem, path in sorted(labels.items()):
        if stem not in stems:
            stem = lacking.pop(plain(without_suffix(stem)), stem)
        paired[stem] = path
    return paired


def _label_files(folder: Path, depth: int = 16) -> dict[str, Path]:
    """The label files for a folder of photos, by their path without its suffix."""
    home = _beside(folder)
    files = (f for f in files_below(home, {".txt"}, depth) if not re.search(_NO_LABELS, f))
    return {without_suffix(file, {".txt"}): home / file for file in files}


def _beside(folder: Path) -> Path:
    """The folder of labels that belongs to a folder of photos, or else that folder itself.
    labelImg saves the labels beside the photos."""
    parts = list(folder.parts)
    for i in reversed(range(len(parts))):
        if parts[i].lower() in ("images", "jpegimages", "imgs", "img", "photos"):
            labels = as_spelt(Path(*parts[:i], "labels", *parts[i + 1 :]))
            if labels.is_dir():
                return labels
    return folder


def _absolute(path: Path) -> Path:
    """Links are not followed, since `images` is often one, and `labels` lies beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _read_labels(description: Description, split: str) -> Annotations:
    """A photo without a label file shows no object."""
    labels = _labels(description, _places(description, split))
    kept: dict[str, str] = {}
    rows, problems = [], []
    for file, path in track(labels.items(), "Reading labels", len(labels)):
        image_id = file.removesuffix(PurePosixPath(file).suffix)
        try:
            require_text(file)
            if image_id in kept:
                raise InputError(f"{file} would share its label file with {kept[image_id]}")
            lines = read_lines(path, MAX_BYTES) if path else []
        except InputError as error:
            problems.append(Problem(LEFT_OUT, image_id, str(error)))
            continue
        if not path:
            problems.append(Problem(UNLABELLED, image_id, f"{file}, taken to show no object"))
        for number, line in lines:
            if _COMMENT.match(line):
                continue
            try:
                label, corners, spare = _object(line, description)
            except InputError as error:
                problems.append(Problem(LEFT_OUT, image_id, f"{path}, line {number}: {error}"))
                continue
            rows.append((len(kept), label, corners, 0))
            if spare:
                detail = f"{path}, line {number}: a sixth value, such as a score or track"
                problems.append(Problem(UNREAD, image_id, detail))
        kept[image_id] = file
    if not rows and any(problem.kind == LEFT_OUT for problem in problems):
        raise nothing_usable(description.source, problems)
    ids, files = as_bytes(list(kept)), as_bytes(list(kept.values()))
    return Annotations.from_rows(
        description.classes, ids, Boxes.of(rows), files=files, problems=problems
    )


def _object(line: str, description: Description) -> tuple[int, list[float], bool]:
    """The class, the corners, and whether the line has one value more than a box."""
    cells = line.replace('"', "").replace(";", " ").replace(", ", " ").split()
    cells = [cell.replace(",", ".") for cell in cells] if len(cells) > 1 else cells[0].split(",")
    try:
        label, *values = map(float, cells)
    except ValueError:
        raise InputError(f"{line[:60]!r} is not a class number and coordinates") from None
    count = len(description.classes)
    if not (label.is_integer() and 0 <= label < count):
        raise InputError(
            f"there is no class {label:g}; {description.source.name} has 0 to {count - 1}"
        )
    if description.keypoints:
        values = values[:4]
    if not all(map(math.isfinite, values)):
        raise InputError("a coordinate is not a finite number")
    if len(values) in (4, 5):
        x, y, width, height = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise InputError(f"{len(values)} coordinates are neither a box (4) nor a polygon's pairs")
    if min(corners) < -0.5 or max(corners) > 1.5:
        raise InputError("coordinates must be fractions from 0 to 1, not pixels")
    return int(label), corners, len(values) == 5
