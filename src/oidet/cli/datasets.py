"""`oidet download`, `oidet check` and `oidet pack`."""

import logging
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from oidet.annotations import Annotations
from oidet.classes import Classes
from oidet.cli.config import CONF, compose, resolved, run_with_hydra
from oidet.cli.dataset_settings import dataset_of
from oidet.cli.settings import Settings
from oidet.data import download
from oidet.data.fetch import Fetcher
from oidet.data.subset import Selection
from oidet.errors import InputError, require_number
from oidet.parts import label, own_parts
from oidet.sampling.base import SAMPLERS, Sampler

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
    run_with_hydra("check", _check, arguments)


def pack_command(arguments: list[str]) -> None:
    run_with_hydra("pack", _pack, arguments)


def samplers_for(recipe: dict[str, Any]) -> list[Sampler]:
    """Every sampler, as training under this recipe would configure it."""
    names = sorted(own_parts(SAMPLERS), key=lambda name: name != "group")
    recipe = compose("train")["recipe"] | recipe  # a recipe may lack what other samplers read
    files = (OmegaConf.load(CONF / "sampler" / f"{name}.yaml") for name in names)
    each = (Settings(resolved(DictConfig({"recipe": recipe, "sampler": x}))) for x in files)
    return [settings.maker("sampler", SAMPLERS, Sampler)() for settings in each]


def _check(composed: DictConfig) -> None:
    from oidet.cli.assembly import Assembly
    from oidet.reports.check import check
    from oidet.training.batches import Pipeline

    settings = Settings.of_job("check", composed)
    assembly, out, photos = Assembly(settings), Path(str(settings["out"])), settings.flag("photos")
    groups = ("trainer", "callbacks", "logger", "run_dir", "checkpoint_minutes", "resume_lr_scale")
    settings.refuse_unread(dict.fromkeys(groups, "`oidet check` trains nothing; leave it out."))
    data, dataset = assembly.data, assembly.data.dataset

    def pipeline_of(split: Annotations) -> Pipeline:
        """Only a network knows the size of its input, which does not depend on its classes."""
        size = assembly.model(Classes.named("ab"), [1, 1]).network.input_size
        return Pipeline(split, dataset.photos(training=True), size, data.group_of, data.transforms)

    usual = samplers_for(settings.values["recipe"])
    samplers = {label(sampler): sampler for sampler in (*usual, data.sampler)}
    if broken := check(dataset, list(samplers.values()), pipeline_of, out, photos=photos):
        raise InputError(
            f"{broken:,} photos are missing or broken, or do not fit their boxes; "
            f"see {out / 'problems.csv'}."
        )


def _pack(composed: DictConfig) -> None:
    from oidet.data.pack import pack

    settings = Settings.of_job("pack", composed)
    require_number("shard_gb", settings["shard_gb"], 1e-6)
    dataset, out = dataset_of(settings), Path(str(settings["out"])).expanduser()
    splits = settings["splits"] or [dataset.train_split, dataset.val_split]
    settings.refuse_unread()
    names = [str(split) for split in (splits if isinstance(splits, list) else [splits])]
    pack(dataset, names, out, int(settings["shard_gb"] * 1e9))
