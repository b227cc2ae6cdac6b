"""`oidet score --run`: the boxes, images and protocol that a finished run was scored with."""

import logging
from argparse import Namespace
from pathlib import Path

import numpy as np

from oidet.annotations import Annotations
from oidet.config.dataset import dataset_of
from oidet.config.settings import Settings
from oidet.data.dataset import Dataset
from oidet.data.recognising import LAYOUTS
from oidet.data.truth import Truth
from oidet.errors import InputError
from oidet.parts import OPAQUE, import_path, own_parts, rebuild, require_trust
from oidet.runs import RunDirectory
from oidet.scoring.protocols import OPEN_IMAGES

log = logging.getLogger(__name__)


def take_defaults(args: Namespace) -> None:
    for name in ("labels", "hierarchy", "classes", "split", "exact_names"):
        if getattr(args, name):
            raise InputError(f"Leave out --{name.replace('_', '-')}: the run has its own setting.")
    metrics = RunDirectory(args.run).metrics()
    if "mAP" not in metrics:
        raise InputError(f"{args.run} was not scored, so it has no true boxes. Give --boxes alone.")
    args.protocol = args.protocol or metrics["protocol"]
    if not args.predictions:
        args.predictions = args.run / "predictions.csv"
        if args.expand_predictions is None and args.protocol in OPEN_IMAGES:
            own = metrics["protocol"] in OPEN_IMAGES
            args.expand_predictions = metrics["expand_predictions"] if own else True


def truth_of_run(path: Path, root: Path | None, trust_code: bool) -> Truth:
    """`root` takes the place of the run's `dataset.root`, for data that has moved."""
    run = RunDirectory(path)
    dataset, scored = _dataset(run, root, trust_code), run.metrics()["validation"]
    split: Annotations = dataset.validation()
    if split.fingerprint != scored["digest"]:
        log.warning("The annotations have changed since the run, so its figure may differ.")
    elif scored["images"] < len(split):  # limit_val_batches keeps the first images
        split = split.of_images(np.arange(scored["images"]))
    return Truth(split, dataset.exhaustive, photos=lambda: dataset.photos(training=False))


def _dataset(run: RunDirectory, root: Path | None, trust_code: bool) -> Dataset:
    config = run.settings()
    values, given = config.get("dataset", {}), config.get("objects", {}).get("dataset", {})
    if whole := given.get(OPAQUE) == import_path(Dataset):  # it was made in Python
        values, given = {key: value for key, value in given.items() if key != OPAQUE}, {}
    require_trust([values, given], run.path, trust_code)
    values |= {"root": str(root)} if root else {}
    if not Path(str(values["root"])).expanduser().exists():
        raise InputError(
            f"The run's dataset.root={values['root']} does not exist from here. Give the dataset's "
            "folder as --boxes too."
        )
    if whole:
        return Dataset(**rebuild(values, own_parts(LAYOUTS)))
    objects = {"dataset": rebuild(given, own_parts(LAYOUTS))} if given else {}
    saved = {"dataset": values}
    return dataset_of(Settings("eval", saved, carried=["dataset"], objects=objects))
