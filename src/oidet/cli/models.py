"""`oidet import` and `oidet export`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from oidet.cli.outputs import require_writable
from oidet.errors import InputError
from oidet.formats import class_files, tsd

if TYPE_CHECKING:
    import numpy as np

    from oidet.detectors.io.checkpoint import Checkpoint
    from oidet.detectors.sources import Photo

log = logging.getLogger(__name__)

WEIGHTS_HELP = "a checkpoint, a run directory, hf:NAME, or the name of a published experiment"


def import_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet import", description="Convert an MMDetection checkpoint.")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="FILE.pth")
    add("--classes", type=Path, required=True, help="Google's list, or cls-label-description.csv")
    add("--hierarchy", type=Path, help="Google's JSON, or TSD's class_label_tree.np")
    add("--out", type=Path, required=True, metavar="FILE.ckpt")
    args = parser.parse_args(arguments)

    from oidet.config.compose import settings_of
    from oidet.config.model import ModelFactory
    from oidet.detectors.io import checkpoint, mmdetection

    require_writable(args.out, args.checkpoint)
    classes, numbered = class_files.read_class_list(args.classes)
    if args.hierarchy and args.hierarchy.suffix in (".np", ".npy"):
        if not numbered:
            raise InputError(f"{args.hierarchy} needs cls-label-description.csv as --classes.")
        classes = tsd.read_tsd_classes(args.classes, args.hierarchy)
    elif args.hierarchy:
        classes = class_files.with_hierarchy(classes, class_files.read_tree(args.hierarchy))
    foreign = mmdetection.read_foreign(args.checkpoint)
    classes = mmdetection.class_order(foreign, classes, str(args.classes), numbered=numbered)
    dataset = "oi_challenge2019" if len(classes) == 500 else "oi_v6"
    settings = settings_of("train", [f"dataset={dataset}", f"model={foreign.model}"])
    detector = mmdetection.convert(foreign, ModelFactory(settings)(classes, []))
    checkpoint.save(detector, args.out)
    if not args.hierarchy:
        log.warning("Without --hierarchy, `oidet predict --format kaggle` cannot add ancestors.")
    about = f"{foreign.model}, {len(classes)} classes, score threshold {detector.score_threshold}"
    log.info("Wrote %s: %s.", args.out, about)


def export_command(arguments: list[str]) -> None:
    parser = ArgumentParser(
        "oidet export", description="Write a model as ONNX, or as a light checkpoint for sharing."
    )
    add = parser.add_argument
    add("checkpoint", help=WEIGHTS_HELP)
    add("--out", type=Path, metavar="FILE", help="FILE.onnx or FILE.ckpt; default: ONNX beside it")
    add("--score-threshold", type=float, help="default: the checkpoint's")
    add(
        "--check", type=Path, nargs="+", metavar="PHOTOS", help="compare ONNX with PyTorch on these"
    )
    add_trust(parser)
    args = parser.parse_args(arguments)

    from oidet.detectors.io.checkpoint import Checkpoint, is_name, save_light

    source = Path(args.checkpoint)
    if is_name(args.checkpoint) and not args.out:
        raise InputError("Give --out FILE.onnx or --out FILE.ckpt.")
    out = args.out or source.with_suffix(".onnx")
    light = out.suffix.lower() == ".ckpt"
    if light and args.check:
        raise InputError("--check is for ONNX. A light checkpoint has the very same weights.")
    require_writable(out, source, *source.glob("checkpoints/*"), source / "last.ckpt")
    saved = Checkpoint.open(args.checkpoint)
    if light:
        save_light(saved, out, args.score_threshold)
    else:
        _write_onnx(saved, out, args)
    log.info("Wrote %s (%.1f MB).", out, out.stat().st_size / 1e6)


def _write_onnx(saved: "Checkpoint", out: Path, args: Namespace) -> None:
    from oidet.detectors.io.export import export
    from oidet.detectors.sources import gather

    photos = map(_pixels, gather(args.check)[0]) if args.check else None
    if saved.about["test"]["soft_nms"] or saved.about["test"]["flip"]:
        log.warning("The ONNX graph uses plain NMS on one view: no soft-NMS, no flip averaging.")
    detector = saved.detector(trust_code=args.trust_code, score_threshold=args.score_threshold)
    difference = export(detector, out, photos)
    if not difference.in_pytorch:
        log.warning(
            "The graph runs, but the model finds nothing in the pictures that it was checked on. "
            "To compare detections, give --check with photos of its classes."
        )
    else:
        log.log(logging.INFO if difference.share == 1 else logging.WARNING, "%s", difference)


def _pixels(photo: "Photo") -> "np.ndarray":
    from oidet.formats.photos import reason

    try:
        return photo.load(True)
    except OSError as error:
        raise InputError(f"--check cannot read {photo.name}: {reason(error)}.") from None


def add_trust(parser: ArgumentParser) -> None:
    about = "let the checkpoint import and run the user's classes that it was trained with"
    parser.add_argument("--trust-code", action="store_true", help=about)
