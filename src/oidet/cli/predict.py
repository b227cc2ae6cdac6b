"""`oidet predict`."""

import logging
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from oidet.annotations import Annotations, Detections
from oidet.classes import Classes
from oidet.cli.options import WEIGHTS_HELP, add_trust
from oidet.data.image_names import ImageNames
from oidet.data.layouts.coco import read_coco
from oidet.data.layouts.lvis import labelled_like_lvis
from oidet.detectors.predicting import Predictions, predict
from oidet.detectors.sources import Photo, gather, refuse_drawing_over
from oidet.errors import InputError, some
from oidet.files import require_writable
from oidet.photos.decoding import reason
from oidet.photos.drawing import THRESHOLD, draw_detections, save_drawing
from oidet.predictions import forms
from oidet.predictions.coco_results import write_results
from oidet.predictions.truth import is_dataset, open_split

log = logging.getLogger(__name__)


def predict_command(arguments: list[str]) -> None:
    args = _parse(arguments)
    photos, left_out = gather(args.photos)
    skipped = sum(map(len, left_out.values()))
    if args.out:
        weights = [Path(args.checkpoint), *Path(args.checkpoint).glob("checkpoints/*")]
        require_writable(args.out, *weights, args.ids, *(photo.path for photo in photos))
    if args.draw:
        refuse_drawing_over(photos, args.draw)
    listed = None
    if args.ids:
        chosen, listed = _listed_in(args.ids, args.split, photos)
        photos, skipped = chosen, skipped + len(photos) - len(chosen)

    from oidet.weights.checkpoint import load

    changes = {key: getattr(args, key) for key in ("score_threshold", "soft_nms", "flip", "norcal")}
    detector = load(args.checkpoint, args.device, trust_code=args.trust_code, **changes)
    drawn = []

    def draw(photo: Photo, pixels: np.ndarray, found: Detections) -> None:
        sure = found.take(found.score >= args.draw_threshold)
        try:
            picture = draw_detections(pixels, sure, detector.classes)
            drawn.append(save_drawing(picture, args.draw, photo.id))
        except OSError as error:
            log.warning("The drawing of %s cannot be written: %s.", photo.name, reason(error))

    on_photo = draw if args.draw else None
    found = predict(detector, photos, batch=args.batch, exif=args.exif, on_photo=on_photo)
    done = []
    if args.out:
        _write(args, found, listed, expand=not detector.predicts_ancestors)
        rows = len(found.detections.score)
        done.append(f"{rows:,} detections for {len(photos):,} photos to {args.out}")
    if args.draw:
        done.append(f"{len(drawn):,} drawings to {args.draw}")
    counts = {"unreadable": len(found.unreadable), "left out": skipped}
    notes = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    log.info("Wrote %s%s.", ", and ".join(done), notes)


def exponent(text: str) -> float | str:
    return text if text == "auto" else float(text)


def _parse(arguments: list[str]) -> Namespace:
    parser = ArgumentParser("oidet predict", description="Detect objects in photos.")
    add = parser.add_argument
    add("checkpoint", help=WEIGHTS_HELP)
    add("photos", type=Path, nargs="+", metavar="PHOTO_OR_FOLDER")
    add("--out", type=Path, metavar="FILE", help="write the detections")
    add("--format", choices=("csv", "kaggle", "coco"), default="csv", help="default: csv")
    add("--paths", action="store_true", help="add each photo's path")
    add("--pixels", action="store_true", help="give corners in pixels, and each photo's size")
    add("--ids", type=Path, metavar="DATASET", help="for coco: take image and category ids from it")
    add("--split", help="of the dataset in --ids; default: the one for validation")
    add("--draw", type=Path, metavar="DIR", help="write pictures with the boxes drawn")
    add("--draw-threshold", type=float, default=THRESHOLD, help="least score drawn; default: 0.3")
    add("--device", help="default: cuda if there is one, else cpu")
    add("--batch", type=int, default=1, help="photos at a time; default: 1")
    about = "the least score to keep; default: the checkpoint's, which is low because AP needs it"
    add("--score-threshold", type=float, help=about)
    add("--soft-nms", action=BooleanOptionalAction, help="class-wise linear soft-NMS")
    add("--flip", action=BooleanOptionalAction, help="average with the mirror image")
    about = "lower the scores of frequent classes by this exponent; auto chooses on training photos"
    add("--norcal", type=exponent, metavar="NUMBER|auto", help=about)
    add("--exif", action=BooleanOptionalAction, default=True, help="apply EXIF orientation")
    add_trust(parser)
    args = parser.parse_args(arguments)
    shapes_the_file = args.paths or args.pixels or args.format != "csv"
    for wrong, remedy in (
        (not args.out and not args.draw, "Give --out FILE, --draw DIR, or both."),
        (not args.out and shapes_the_file, "--format, --paths and --pixels need --out FILE."),
        (args.ids and args.format != "coco", "--ids needs --format coco."),
        (args.split and not args.ids, "--split needs --ids."),
        (
            args.format == "kaggle" and (args.paths or args.pixels),
            "A Kaggle submission has no place for --paths or --pixels.",
        ),
    ):
        if wrong:
            raise InputError(remedy)
    suffix = args.out.suffix.lower() if args.out else ""
    if suffix in (".gz", ".xlsx", ".parquet") or (suffix == ".json" and args.format != "coco"):
        kind = "plain JSON" if args.format == "coco" else "plain CSV"
        log.warning("%s will be %s, whatever its suffix says; see --format.", args.out, kind)
    return args


Listed = tuple[Annotations, np.ndarray]
"""A dataset, and the index in it of each photo."""


def _listed_in(path: Path, split: str | None, photos: list[Photo]) -> tuple[list[Photo], Listed]:
    """The photos that the dataset lists. COCO's evaluator refuses results for any other."""
    if not is_dataset(path):
        raise InputError(f"--ids {path} must be a COCO JSON file, a data.yaml or a dataset folder.")
    lone_file = path.suffix.lower() == ".json" and not split
    if lone_file:
        dataset = read_coco(path, boxless=True, lvis=labelled_like_lvis(path))
    else:
        dataset = open_split(path, split)
    whole = [replace(photo, source=photo.source.absolute()).name for photo in photos]
    index = ImageNames(dataset).by_name(whole)
    if (index < 0).all():
        example = f"it lists files such as {dataset.file(0)}"
        raise InputError(f"{path} has none of these photos: {example}. Is it the right split?")
    if (uses := np.bincount(index[index >= 0])).max() > 1:
        twice = some(p.name for p, i in zip(photos, index, strict=True) if i == uses.argmax())
        raise InputError(f"{twice} would all be {dataset.file(uses.argmax())} of {path}.")
    if others := [photo.name for photo, i in zip(photos, index, strict=True) if i < 0]:
        log.warning("Left out photos that %s lacks (%d): %s.", path, len(others), some(others, 3))
    return [p for p, i in zip(photos, index, strict=True) if i >= 0], (dataset, index[index >= 0])


def _write(args: Namespace, found: Predictions, listed: Listed | None, *, expand: bool) -> None:
    if args.format == "csv":
        return forms.write_table(args.out, found.table(paths=args.paths, pixels=args.pixels))
    if args.format == "kaggle":
        detections, ids = found.detections, found.ids
        return forms.write_kaggle(args.out, detections, ids, found.classes, expand=expand)
    sizes, classes = found.sizes, found.classes
    images: list[dict[str, object]]
    if listed:
        dataset, index = listed
        images, classes = (
            [{"image_id": dataset.source_id(i)} for i in index],
            _numbered(classes, dataset),
        )
        if len(dataset.sizes):  # its boxes are in the stated size, even if the photos were scaled
            sizes = np.where(dataset.sizes[index] > 0, dataset.sizes[index], sizes)
    else:
        images = _named_after_files(found)
    for image, photo in zip(images, found.photos, strict=True):
        image |= {"path": photo.name} if args.paths else {}
    write_results(args.out, found.detections, images, sizes, classes)


def _named_after_files(found: Predictions) -> list[dict[str, object]]:
    log.warning(
        "Each image_id is guessed from its file's name, which is right only where files are named "
        "after their ids, as COCO's own are. --ids instances.json takes a dataset's own ids."
    )
    ids = found.ids
    numeric = all(map(str.isdecimal, ids)) and len(set(map(int, ids))) == len(ids)
    files = (PurePosixPath(p.id).parent / PurePosixPath(p.name).name for p in found.photos)
    return [
        {"image_id": int(image_id) if numeric else image_id, "file_name": str(file)}
        for image_id, file in zip(ids, files, strict=True)
    ]


def _numbered(classes: Classes, dataset: Annotations) -> Classes:
    """With the dataset's category ids. A class that it lacks gets one that it does not use."""
    theirs = dataset.classes.numbers or range(1, len(dataset.classes) + 1)
    index = classes.indices_in(dataset.classes, by_name=True).tolist()
    if lacking := [name for name, i in zip(classes.names, index, strict=True) if i < 0]:
        log.warning("The dataset lacks these classes, so they get new ids: %s.", some(lacking))
    spare = max(theirs, default=0) + 1
    numbers = (theirs[i] if i >= 0 else spare + own for own, i in enumerate(index))
    return replace(classes, numbers=tuple(numbers))
