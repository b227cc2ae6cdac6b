"""`oidet download`."""

from argparse import ArgumentParser
from pathlib import Path

from oidet.downloading import open_images
from oidet.downloading.fetch import Fetcher
from oidet.downloading.subset import Selection
from oidet.errors import require_number


def download_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet download", description="Fetch Open Images, or a subset of it.")
    add = parser.add_argument
    add("dataset", choices=("oi_v6", "oi_challenge2019"))
    add("--root", type=Path, default="data/OpenImages", help="default: data/OpenImages")
    add(
        "--splits",
        nargs="+",
        choices=("train", "validation", "test"),
        help="default: train validation, or none with --kaggle-ids",
    )
    add(
        "--kaggle-ids",
        type=Path,
        metavar="CSV",
        help="fetch the Challenge's test photos, which Kaggle's sample_submission.csv lists",
    )
    add("--classes", nargs="+", default=[], metavar="CLASS", help="ids or names, with descendants")
    add("--max-photos", type=int, metavar="N", help="at most this many for each split")
    add("--no-photos", action="store_true", help="annotations only")
    add("--dry-run", action="store_true", help="state the size, and fetch nothing")
    add("--workers", type=int, default=32, help="parallel requests; default: 32")
    add("--retries", type=int, default=5, help="tries in a row that may bring nothing; default: 5")
    add("--timeout", type=float, default=30, help="seconds of silence before a retry; default: 30")
    add("--annotations-url", default=open_images.ANNOTATIONS_URL, metavar="URL")
    add("--photos-url", default=open_images.PHOTOS_URL, metavar="URL")
    add("--no-checksums", action="store_true", help="for a mirror whose files are not Google's own")
    args = parser.parse_args(arguments)
    require_number("--workers", args.workers, 1, 512)
    require_number("--retries", args.retries, 0, 100)
    require_number("--timeout", args.timeout, 0.01, 3600)
    if args.max_photos is not None:
        require_number("--max-photos", args.max_photos, 1)
    default_splits = [] if args.kaggle_ids else ["train", "validation"]
    job = open_images.Download(
        args.dataset,
        args.root,
        list(dict.fromkeys(args.splits or default_splits)),
        Selection(sorted(args.classes), args.max_photos),
        Fetcher(args.retries, args.timeout),
        args.annotations_url,
        args.photos_url,
        args.workers,
        photos=not args.no_photos,
        checksums=not args.no_checksums,
        kaggle_ids=open_images.read_kaggle_ids(args.kaggle_ids) if args.kaggle_ids else (),
    )
    job.announce()
    if not args.dry_run:
        job.run()
