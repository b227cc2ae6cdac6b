"""Photos a second from one loader worker, with each published model's augmentation."""

import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
from measuring import ratios, save, with_range
from photo_workload import annotate, draw_photos

from oidet.config.assembly import Assembly
from oidet.config.compose import settings_of
from oidet.console import print_table
from oidet.data.photo_source import PhotoSource
from oidet.training.batches import Pipeline, TrainingBatches
from oidet.training.loaders import Loader

MODELS = ("faster_rcnn", "ssd")  # RetinaNet's loader is Faster R-CNN's
PHOTOS, WARMUP = 256, 2


def batches_of(model: str, photos: PhotoSource) -> TrainingBatches:
    run = Assembly(settings_of("train", ["dataset=oi_v6", f"model={model}"]))
    split, size = annotate(photos), run.data.batching.micro_batch
    with torch.device("meta"):
        input_size = run.model(split.classes, []).network.input_size
    order = np.resize(np.arange(len(split)), (WARMUP + PHOTOS // size, 1, size))
    pipeline = Pipeline(split, photos, input_size, "keep", run.data.transforms)
    return TrainingBatches(pipeline, order, 0, 0)


def rate(batches: TrainingBatches) -> float:
    arrivals = [time.perf_counter() for _ in Loader(lambda: batches, len(batches), 1)]
    return PHOTOS / (arrivals[-1] - arrivals[WARMUP - 1])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; default: draw some")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if not args.photos:
            draw_photos(Path(scratch))
        photos = PhotoSource(args.photos or Path(scratch))
        work = [batches_of(model, photos) for model in MODELS]
        rounds = [[rate(batches) for batches in work] for _ in range(args.repeats)]
    rates = dict(zip(MODELS, zip(*rounds, strict=True), strict=True))
    rows = [
        [model, with_range(own, 0), ratios(own, rates[MODELS[0]], 2)]
        for model, own in rates.items()
    ]
    header = ["Model", "Photos/s", "Of the first"]
    print_table(header, rows, f"Median and range of {args.repeats} runs")
    save(args.json, rates)


if __name__ == "__main__":
    main()
