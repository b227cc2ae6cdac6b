"""`--help` for the commands that take Hydra settings. Hydra's own would list every setting, and
explain none."""

import textwrap
from typing import NamedTuple

from oidet.cli.config import CONF

WIDTH, INDENT = 100, 26


class Usage(NamedTuple):
    purpose: str
    examples: dict[str, str]
    """What to do, and the command that does it."""
    settings: dict[str, str]
    """Each main setting and its meaning. A group's options are added from its folder."""
    page: str


DATA = {
    "dataset": "the data's format. auto recognises it, and toy is a small synthetic set.",
    "dataset.root": "the dataset's folder",
}
DEVICES = {
    "trainer.devices": "the number of GPUs on each machine; default: 1",
    "trainer.precision": "32 or bf16",
}

USAGE = {
    "train": Usage(
        "Train a detector, score it on the validation photos, and write a report. If a run is "
        "interrupted, the same command resumes it. In a clone, `python train.py` does the same.",
        {
            "Try it on the toy set": "oidet train",
            "Train on your own YOLO, COCO or VOC folder; this needs the transformers extra": (
                "oidet train dataset=auto dataset.root=my-data recipe=finetune run_dir=runs/mine"
            ),
            "Compare three methods for the long tail, over three seeds": (
                "oidet train -m method=group,class_aware,seesaw seed=0,1,2 run_dir=runs/sweep"
            ),
            "Repeat a published Open Images run on 8 GPUs": (
                "oidet train experiment=faster_rcnn_challenge2019_class_aware trainer.devices=8"
            ),
        },
        {
            **DATA,
            "recipe": "the backbone, photo size, optimiser and schedule. Use finetune for your own "
            "photos; default: published on Open Images, and otherwise quick.",
            "model": "the detector; default: faster_rcnn.",
            "model.backbone": "resnet50, resnet18, vgg16, tiny, timm:NAME or hf:NAME",
            "model.head": "Faster R-CNN's second stage: standard, probe or tsd",
            "augmentation": "flip, multi_scale, jitter, ssd, none, or a list: '[jitter,flip]'",
            "sampler": "how training photos are drawn. group shuffles them as usual, and "
            "class_aware, the default, shows every class equally often.",
            "loss": "the classification loss; default: standard, the model's own.",
            "method": "a sampler with a loss or other settings, under one name for sweeps.",
            "init_from": "weights to start from: a checkpoint, hf:NAME or a published experiment",
            "global_batch": "photos in each optimiser step, over all devices",
            "micro_batch": "photos whose losses count together; lower it if memory runs out",
            "micro_batches_per_pass": "how many may share a forward pass; default: 4 on a large "
            "GPU, and otherwise 1",
            "compile": "true runs torch.compile on the dense parts of the training step",
            "recipe.lr": "the learning rate",
            "recipe.epochs": "the schedule's length, in passes over the data",
            "recipe.min_steps": "the schedule's least length, in steps",
            "trainer.max_steps": "stop after this many steps, without shortening the schedule",
            **DEVICES,
            "seed": "default: 0",
            "run_dir": "where the checkpoints, metrics.json and report.html go; default: a folder "
            "below runs/, named after the settings",
            "logger": "where losses and mAP are logged; default: local.",
            "experiment": "a named set of settings, such as a published run's.",
        },
        "training",
    ),
    "eval": Usage(
        "Run a checkpoint over a split of a dataset, score its detections, and write a report.",
        {
            "Score it on the test split of the data that it was trained on": (
                "oidet eval checkpoint=runs/mine split=test"
            ),
            "Score it on other data": (
                "oidet eval checkpoint=mine.ckpt dataset=auto dataset.root=other-data"
            ),
            "Write a Kaggle submission": (
                "oidet eval checkpoint=mine.ckpt split=challenge2018 submission=true"
            ),
        },
        {
            "checkpoint": "the weights: a file, a run, hf:NAME or a published experiment; required",
            "dataset": "the data's format; default: the data that the checkpoint was trained on.",
            "dataset.root": DATA["dataset.root"],
            "split": "the part of the dataset to score; default: the one for validation",
            "submission": "true writes submission.csv in Kaggle's form, and scores nothing",
            "model.score_threshold": "drop detections that score less; default: the checkpoint's",
            "model.max_detections": "the most to keep on each photo; default: the checkpoint's",
            "model.soft_nms": "true lowers the scores of overlapping detections, and keeps them",
            "model.flip": "true averages the detections with those of the mirrored photo",
            "model.norcal": "an exponent that lowers the scores of frequent classes; auto chooses "
            "it on training photos",
            "micro_batch": "photos in each forward pass; default: 4",
            **DEVICES,
            "trust_code": "true lets the checkpoint import and run your own classes",
            "run_dir": "where metrics.json, predictions.csv and report.html go",
        },
        "training",
    ),
    "plan": Usage(
        "Rehearse a few steps of a run, and say how much time, memory and disk the whole will "
        "take. It takes the settings of `oidet train`, and never writes to the run directory.",
        {"Plan Open Images on 8 GPUs": "oidet plan dataset=oi_v6 trainer.devices=8"},
        {
            **DATA,
            "trainer.devices": "the GPUs that the run will have on each machine",
            "trainer.num_nodes": "the machines that it will have",
        },
        "reproducing",
    ),
    "check": Usage(
        "Read a dataset, show its photos as training will see them, and say what is wrong with "
        "it. It takes the settings of `oidet train` for the data, the model and the augmentation.",
        {
            "Check your own folder, as recipe=finetune would see it": (
                "oidet check dataset=auto dataset.root=my-data recipe=finetune"
            ),
            "See what an augmentation does": "oidet check augmentation=jitter",
            "Check only the annotations of Open Images": "oidet check dataset=oi_v6 photos=false",
        },
        {
            **DATA,
            "photos": "false skips decoding every photo, which is the slow part",
            "out": "the folder for the findings; default: runs/check-DATASET",
        },
        "data",
    ),
    "pack": Usage(
        "Copy a dataset's photos into a few large tar files, called shards, for disks that are "
        "slow with many small files. Then train with dataset.shards=FOLDER.",
        {"Pack Open Images": "oidet pack dataset=oi_v6 out=/scratch/shards"},
        {
            **DATA,
            "out": "the folder for the shards; default: shards/ in the dataset's folder",
            "splits": "a list such as '[train,test]'; default: training and validation",
            "shard_gb": "the size of each shard; default: 4",
        },
        "data",
    ),
}

FLAGS = {
    "--cfg job": "print all settings with their values, and run nothing",
    "--config-dir DIR": "also look for config files in this folder",
    "-m": "sweep: run once for each combination of values, given as SETTING=A,B",
}


def usage(command: str) -> str:
    purpose, examples, settings, page = USAGE[command]
    flags = [flag for flag in FLAGS if flag != "-m" or command in ("train", "eval")]
    sections = [
        [f"usage: oidet {command} [SETTING=VALUE ...]"],
        textwrap.wrap(purpose, WIDTH),
        ["examples:", *(f"  # {job}\n  {line}" for job, line in examples.items())],
        ["main settings:", *(_row(key, text + _options(key)) for key, text in settings.items())],
        ["options:", *(_row(flag, FLAGS[flag]) for flag in flags)],
        [f"The manual has the rest, in docs/{page}.md."],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _options(group: str) -> str:
    names = sorted(path.stem for path in (CONF / group).glob("*.yaml"))
    return f" One of: {', '.join(names)}" if names else ""


def _row(name: str, text: str) -> str:
    start = f"  {name}".ljust(INDENT)
    return textwrap.fill(text, WIDTH, initial_indent=start, subsequent_indent=" " * INDENT)
