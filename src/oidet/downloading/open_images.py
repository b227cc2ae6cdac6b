"""Fetching Open Images: whole splits, or a subset that is a complete small dataset."""

import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from rich import progress

from oidet.classes import Classes
from oidet.console import console, track
from oidet.data import class_files
from oidet.data.layouts.open_images import Challenge2019, GoogleFiles, OpenImages, google_files
from oidet.downloading.fetch import Fetcher, FetchError, Refused, Stated, require_md5
from oidet.downloading.subset import Selection, copy_rows
from oidet.errors import InputError, some
from oidet.files import replacing, write_text
from oidet.photos import decoding
from oidet.tables.columns import IMAGE, image_ids
from oidet.tables.reader import read_table
from oidet.tables.text_files import read_json

log = logging.getLogger(__name__)

ANNOTATIONS_URL = "https://storage.googleapis.com/openimages"
PHOTOS_URL = "https://open-images-dataset.s3.amazonaws.com"
PHOTO_COUNTS = {"train": 1_743_042, "validation": 41_620, "test": 125_436}
PHOTO_BYTES = 294_000
"""The mean over the training split."""
KAGGLE_SPLIT, KAGGLE_PHOTO_BYTES = "challenge2018", 100_000
"""The folder of both Challenges' test photos, which are not v6's test split, and their mean."""
GIVE_UP_AFTER = 200
"""Failures in a row, which mean that the server or the network is gone."""

_RELEASES = {"oidv6": "v6", "bbox_labels": "2018_04", "challenge": "challenge_2019", "": "v5"}

# Bytes and MD5, as a third party recorded them in July 2020.
KNOWN = {
    "oidv6-train-annotations-bbox.csv": (2258447590, "3c3e70cfaba5757ea5c2604b19cac3b2"),
    "validation-annotations-bbox.csv": (25105048, "c5e8200df129ea6867e913e8b21fcab9"),
    "test-annotations-bbox.csv": (77484237, "1cc058a7003b4e73d47642276e9b123b"),
    "train-annotations-human-imagelabels-boxable.csv": (
        376764810,
        "f2709ae3f91391549c56d45a4a5ffec6",
    ),
    "validation-annotations-human-imagelabels-boxable.csv": (
        10649275,
        "2e129f40a209e65dfe4342ed0e7bd5f2",
    ),
    "test-annotations-human-imagelabels-boxable.csv": (
        32055857,
        "207ed0ce2755ad5a689c8eb6eeb039bf",
    ),
    "class-descriptions-boxable.csv": (12011, "9846fd22fd2e68b45e3f3810a4c2a32a"),
}


@dataclass(frozen=True)
class Download:
    name: str
    root: Path
    splits: list[str]
    selection: Selection
    fetcher: Fetcher
    annotations_url: str = ANNOTATIONS_URL
    photos_url: str = PHOTOS_URL
    workers: int = 32
    photos: bool = True
    checksums: bool = True
    kaggle_ids: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.name == "oi_challenge2019" and "test" in self.splits:
            raise InputError(
                "The Challenge has no public annotations for its test split. For its photos, "
                "give Kaggle's list instead: --kaggle-ids sample_submission.csv."
            )
        if self.kaggle_ids and (self.selection or not self.photos):
            raise InputError(
                "--kaggle-ids fetches every photo listed, so it cannot go with --classes, "
                "--max-photos or --no-photos. Run two commands."
            )
        for url in (self.annotations_url, self.photos_url):
            if not url.startswith(("http://", "https://")):
                raise InputError(f"The address {url!r} must begin with http:// or https://.")

    @property
    def originals(self) -> Path:
        """The root for Google's own files. A subset keeps them aside."""
        return self.root / "originals" if self.selection else self.root

    def announce(self) -> None:
        """State the size before anything is fetched. The Challenge's is below v6's."""
        lines = []
        for split in self.splits:
            files = google_files("oi_v6", self.root, split)
            size = sum(KNOWN[path.name][0] for path in (files.boxes, files.labels))
            count = min(PHOTO_COUNTS[split], self.selection.max_photos or PHOTO_COUNTS[split])
            line = f"  {split}: up to {_size(size)} of annotations"
            if self.photos:
                line += f" and {count:,} photos (about {_size(count * PHOTO_BYTES)})"
            lines.append(line)
        if self.kaggle_ids:
            count = len(self.kaggle_ids)
            about = _size(count * KAGGLE_PHOTO_BYTES)
            lines.append(f"  {KAGGLE_SPLIT}: {count:,} photos (about {about})")
        log.info("\n".join([f"{self.name} into {self.root}:", *lines]))

    def run(self) -> None:
        """The system frees the root's lock when its holder ends, however that happens."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / "download-lock", timeout=0):
                wanted = self._prepare_splits() if self.splits else {}
                if self.kaggle_ids:
                    wanted[KAGGLE_SPLIT] = list(self.kaggle_ids)
                if self.photos:
                    self._fetch_photos(wanted)
        except Timeout:
            raise InputError(
                f"Another download is writing to {self.root}. Let it end, or stop it, and run "
                "this command again."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"There is no room left in {self.root} ({error.strerror}). Make room; the same "
                "command resumes."
            ) from None
        dataset = f"dataset={self.name} dataset.root={self.root}"
        if self.splits:
            log.info("Done. To train: python train.py %s", dataset)
        else:
            log.info(
                "Done. To submit: oidet eval checkpoint=... %s split=%s", dataset, KAGGLE_SPLIT
            )

    def classes(self) -> Classes:
        """Fetch the class list and the hierarchy, and nothing else."""
        files = google_files(self.name, self.originals, self.splits[0])
        for path in (files.classes, files.hierarchy):
            self._fetch_annotations(path)
        tree = class_files.read_tree(files.hierarchy)
        return class_files.with_hierarchy(class_files.read_classes(files.classes), tree)

    def _prepare_splits(self) -> dict[str, list[str]]:
        record = self._record()
        self.selection.kept_classes(self.classes())  # a misspelt class should not cost gigabytes
        return {split: self._prepare(split, record) for split in self.splits}

    def _record(self) -> Path:
        """A root holds the whole dataset or one subset, and one never overwrites the other."""
        files = [google_files(self.name, self.root, split) for split in self.splits]
        record = files[0].boxes.with_name("subset.json")
        if record.exists():
            before = read_json(record)["selection"]
            if before != json.loads(json.dumps(asdict(self.selection))):
                raise InputError(f"{self.root} holds another subset, {before}. Use another --root.")
        elif self.selection and any(path.exists() for group in files for path in group):
            raise InputError(
                f"A subset would replace the files in {self.root}. Use another --root."
            )
        return record

    def _prepare(self, split: str, record: Path) -> list[str]:
        """Fetch a split's annotations, cut the subset, and return the ids of the photos needed."""
        files = google_files(self.name, self.originals, split)
        for path in (files.boxes, files.labels):
            self._fetch_annotations(path)
        if not self.photos and not self.selection:
            return []
        labelled = split != "train" and not self.selection  # scoring covers label-only images too
        layout = Challenge2019 if self.name == "oi_challenge2019" else OpenImages
        annotations = layout(labels=labelled).read(self.originals, split)
        images = self.selection.images(annotations) if self.selection else range(len(annotations))
        ids = [annotations.image_id(image) for image in images]
        if not ids:
            raise InputError(f"The split {split} has no box of {some(self.selection.classes)}.")
        _require_file_names(files.boxes, ids)
        if self.selection:
            write_text(record, json.dumps({"format": 1, "selection": asdict(self.selection)}))
            classes = annotations.classes.subset(self.selection.kept_classes(annotations.classes))
            _write_subset(files, google_files(self.name, self.root, split), ids, classes)
        return ids

    def _fetch_annotations(self, path: Path) -> None:
        release = next(folder for start, folder in _RELEASES.items() if path.name.startswith(start))
        url = f"{self.annotations_url.rstrip('/')}/{release}/{path.name}"
        md5 = KNOWN[path.name][1] if self.checksums and path.name in KNOWN else None
        errors = console(stderr=True)
        columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
        with progress.Progress(*columns, console=errors, disable=not errors.is_terminal) as bar:
            task = bar.add_task(path.name, total=None, visible=not path.exists())
            try:
                self.fetcher.fetch(
                    url,
                    path,
                    lambda draft, stated: require_annotations(draft, path, stated, md5),
                    lambda done, total: bar.update(task, completed=done, total=total),
                    lasting=True,
                )
            except FetchError as error:
                hint = "If this mirror's files differ on purpose, add --no-checksums."
                again = hint if "MD5" in str(error) else "The same command resumes."
                raise InputError(f"Cannot fetch {error}. {again}") from None

    def _fetch_photos(self, wanted: dict[str, list[str]]) -> None:
        folders = {split: self.root / OpenImages().photo_folder(split) for split in wanted}

        def fetch(photo: tuple[str, str]) -> FetchError | None:
            split, image_id = photo
            url = f"{self.photos_url.rstrip('/')}/{split}/{image_id}.jpg"
            try:
                self.fetcher.fetch(url, folders[split] / f"{image_id}.jpg", require_photo)
            except FetchError as error:
                return error
            return None

        lacking = _lacking(wanted, folders)
        size = sum(KAGGLE_PHOTO_BYTES if s == KAGGLE_SPLIT else PHOTO_BYTES for s, _ in lacking)
        there = sum(map(len, wanted.values())) - len(lacking)
        log.info(f"Fetching {len(lacking):,} photos, about {_size(size)}; {there:,} are there.")
        folder = next(iter(folders.values()))  # it may be a link to another disk than the root's
        free = shutil.disk_usage(folder).free
        if size > free:
            raise InputError(f"{folder} has only {_size(free)} free. Make room, or change --root.")
        failures = []
        in_a_row = 0
        with self.fetcher.side_by_side(fetch, lacking, self.workers) as results:
            for error in track(results, "Photos", len(lacking)):
                if error is None:
                    in_a_row = 0
                    continue
                failures.append(error)
                in_a_row += 1
                if in_a_row >= GIVE_UP_AFTER:
                    break
        if failures:
            gone = sum(isinstance(error, Refused) for error in failures)
            raise InputError(
                f"{len(failures):,} photos could not be fetched, and the server refused {gone:,} "
                f"of them: {some(failures, 3)}. The same command fetches what is missing."
            )


def read_kaggle_ids(path: Path) -> list[str]:
    """The photos that a submission, such as Kaggle's sample, has rows for."""
    ids = [i.decode() for i in image_ids(read_table(path, "ids", (IMAGE,))).tolist()]
    if not ids:
        raise InputError(f"{path} lists no photos. Give Kaggle's sample_submission.csv.")
    _require_file_names(path, ids)
    return ids


def _require_file_names(source: Path, ids: list[str]) -> None:
    if odd := [i for i in ids if not re.fullmatch(r"\w[\w.-]*", i, re.ASCII)]:
        raise InputError(f"{source} has the image id {odd[0]!r}, which is no file name.")


def _lacking(wanted: dict[str, list[str]], folders: dict[str, Path]) -> list[tuple[str, str]]:
    """Those that an earlier run passed over come last, or failing in a row they would end this."""
    passed_over: list[tuple[str, str]] = []
    untried: list[tuple[str, str]] = []
    for split, ids in wanted.items():
        folders[split].mkdir(parents=True, exist_ok=True)
        there = {path.name for path in folders[split].iterdir()}
        for image_id in ids:
            if f"{image_id}.jpg" in there:
                passed_over += untried
                untried = []
            else:
                untried.append((split, image_id))
    return untried + passed_over


def _write_subset(
    source: GoogleFiles, target: GoogleFiles, ids: list[str], classes: Classes
) -> None:
    """Files that are there stay, so that running the command again leaves a store valid."""
    for original, cut in ((source.boxes, target.boxes), (source.labels, target.labels)):
        if not cut.exists():
            copy_rows(original, cut, set(ids), set(classes.ids))
    for path, write in (
        (target.classes, class_files.write_classes),
        (target.hierarchy, class_files.write_hierarchy),
    ):
        if not path.exists():
            with replacing(path) as draft:
                write(draft, classes)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def require_annotations(draft: Path, target: Path, stated: Stated, md5: str | None) -> None:
    require_md5(draft, md5)
    with draft.open("rb") as file:
        if file.read(1024).lstrip()[:1] in (b"", b"<"):
            raise OSError("the answer is empty or a web page")
        file.seek(-1, os.SEEK_END)
        ends_a_row = file.read() in b"\r\n"
    if target.suffix == ".json":
        try:
            read_json(draft)
        except InputError:
            raise OSError("the answer is cut off, or is not JSON") from None
    elif not (md5 or stated.md5 or stated.size):
        if not ends_a_row:
            raise OSError("the server states no length, and the answer ends in the middle of a row")
        log.warning(
            "The server states neither the length nor a checksum of %s. Two answers ended after "
            "the same row, which is taken for the last.",
            target.name,
        )


def require_photo(path: Path, _: Stated) -> None:
    decoding.decode(path.read_bytes())
