"""`oidet download`, `oidet check` and `oidet pack`."""

import logging
from argparse import ArgumentParser
from pathlib import Path

from oidet.annotations import Annotations
from oidet.config.dataset import dataset_of
from oidet.config.running import run_one
from oidet.config.settings import Settings
from oidet.data import download
from oidet.data.fetch import Fetcher
from oidet.data.subset import Selection
from oidet.errors import InputError, require_number
from oidet.parts import label, own_parts
from oidet.sampling.base import SAMPLERS, Sampler
from oidet.schema.catalogue import find

log = logging.getLogger(__name__)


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
    add("--annotations-url", default=download.ANNOTATIONS_URL, metavar="URL")
    add("--photos-url", default=download.PHOTOS_URL, metavar="URL")
    add("--no-checksums", action="store_true", help="for a mirror whose files are not Google's own")
    args = parser.parse_args(arguments)
    require_number("--workers", args.workers, 1, 512)
    require_number("--retries", args.retries, 0, 100)
    require_number("--timeout", args.timeout, 0.01, 3600)
    if args.max_photos is not None:
        require_number("--max-photos", args.max_photos, 1)
    splits = args.splits or ([] if args.kaggle_ids else ["train", "validation"])
    job = download.Download(
        args.dataset,
        args.root,
        list(dict.fromkeys(splits)),
        Selection(sorted(args.classes), args.max_photos),
        Fetcher(args.retries, args.timeout),
        args.annotations_url,
        args.photos_url,
        args.workers,
        photos=not args.no_photos,
        checksums=not args.no_checksums,
        kaggle_ids=download.read_kaggle_ids(args.kaggle_ids) if args.kaggle_ids else (),
    )
    job.announce()
    if not args.dry_run:
        job.run()


def check_command(arguments: list[str]) -> None:
    run_one("check", arguments, _check)


def pack_command(arguments: list[str]) -> None:
    run_one("pack", arguments, _pack)


def samplers_for(settings: Settings) -> list[Sampler]:
    """Every sampler of ours, as training under this recipe would configure it."""
    threshold, samplers = settings.get("recipe.repeat_threshold"), []
    for name, kind in sorted(own_parts(SAMPLERS).items(), key=lambda item: item[0] != "group"):
        repeats = threshold is not None and find("sampler.threshold", part=name)
        samplers.append(kind(threshold) if repeats else kind())
    return samplers


def _check(settings: Settings) -> None:
    from oidet.cli.launching import announce
    from oidet.config.assembly import Assembly
    from oidet.reports.check import check
    from oidet.training.batches import Pipeline

    announce(settings)
    assembly = Assembly(settings)
    data, dataset = assembly.data, assembly.data.dataset
    name = settings.part("dataset") or dataset.name
    out = Path(settings["out"] or f"runs/check-{name}").expanduser()

    def pipeline_of(split: Annotations) -> Pipeline:
        if dataset.shards:
            dataset.photo_digest(split, training=True)
            dataset.photo_digest(dataset.validation(), training=False)
        photos, size = dataset.photos(training=True), assembly.model.input_size()
        return Pipeline(split, photos, size, data.group_of, data.transforms)

    samplers = {label(sampler): sampler for sampler in (*samplers_for(settings), data.sampler)}
    if broken := check(dataset, [*samplers.values()], pipeline_of, out, photos=settings["photos"]):
        raise InputError(
            f"{broken:,} photos are missing or broken, or do not fit their boxes; "
            f"see {out / 'problems.csv'}."
        )


def _pack(settings: Settings) -> None:
    from oidet.data.pack import pack

    dataset = dataset_of(settings)
    out = Path(settings["out"] or f"{settings['dataset.root']}/shards").expanduser()
    splits = settings["splits"] or [dataset.train_split, dataset.val_split]
    names = [str(split) for split in (splits if isinstance(splits, list) else [splits])]
    pack(dataset, names, out, int(settings["shard_gb"] * 1e9))
