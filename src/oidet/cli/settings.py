"""`--help` for the commands that take settings, and `oidet settings`. Both come from the schema."""

import json
import textwrap
from argparse import ArgumentParser
from typing import NamedTuple

from oidet.config.files import our_options
from oidet.errors import InputError
from oidet.schema.catalogue import SECTIONS, SETTINGS
from oidet.schema.setting import Need, Option, Setting, Unset

WIDTH, INDENT = 100, 26


class Usage(NamedTuple):
    purpose: str
    examples: dict[str, str]
    """What to do, and the command that does it."""
    page: str


USAGE = {
    "train": Usage(
        "Train a detector, score it on the validation photos, and write a report. If a run is "
        "interrupted, the same command resumes it. In a clone, `python train.py` does the same.",
        {
            "Try it on the toy set": "oidet train",
            "Train on your own YOLO, COCO or VOC folder": (
                "oidet train dataset.root=my-data run_dir=runs/mine"
            ),
            "Make that run again, with another seed": "oidet train runs/mine/config.yaml seed=1",
            "Compare three methods for the long tail, over three seeds": (
                "oidet train -m method=group,class_aware,seesaw seed=0,1,2 run_dir=runs/sweep"
            ),
            "Repeat a published Open Images run on 8 GPUs": (
                "oidet train experiment=faster_rcnn_challenge2019_class_aware trainer.devices=8"
            ),
        },
        "training",
    ),
    "eval": Usage(
        "Run a checkpoint over a split of a dataset, score its detections, and write a report.",
        {
            "Score it on the test split of the data that it was trained on": (
                "oidet eval checkpoint=runs/mine split=test"
            ),
            "Score it on other data": "oidet eval checkpoint=mine.ckpt dataset.root=other-data",
            "Write a Kaggle submission": (
                "oidet eval checkpoint=mine.ckpt split=challenge2018 submission=true"
            ),
        },
        "training",
    ),
    "plan": Usage(
        "Rehearse a few steps of a run, and say how much time, memory and disk the whole will "
        "take. It takes the settings of `oidet train`, with the devices and nodes that the run "
        "will have, and never writes to the run directory.",
        {"Plan Open Images on 8 GPUs": "oidet plan dataset=oi_v6 trainer.devices=8"},
        "reproducing",
    ),
    "check": Usage(
        "Read a dataset, show its photos as training will see them, and say what is wrong with "
        "it. It takes the settings of `oidet train` for the data, the model and the augmentation.",
        {
            "Check your own folder": "oidet check dataset.root=my-data",
            "See what an augmentation does": "oidet check augmentation=jitter",
            "Check only the annotations of Open Images": "oidet check dataset=oi_v6 photos=false",
        },
        "data",
    ),
    "pack": Usage(
        "Copy a dataset's photos into a few large tar files, called shards, for disks that are "
        "slow with many small files. Then train with dataset.shards=FOLDER.",
        {"Pack Open Images": "oidet pack dataset=oi_v6 out=/scratch/shards"},
        "data",
    ),
}

FLAGS = {
    "--cfg job": "print all settings with their values, and run nothing",
    "--config-dir DIR": "also look for config files in this folder",
    "-m": "sweep: run once for each combination of values, given as SETTING=A,B",
}


def usage(command: str) -> str:
    purpose, examples, page = USAGE[command]
    flags = [flag for flag in FLAGS if flag != "-m" or command in ("train", "eval")]
    takes = "train" if command == "plan" else command
    main = [x for x in SETTINGS if x.main and takes in x.commands]
    main = [x for x in main if command != "check" or x.need is not Need.TRAINER]
    again = "" if command in ("eval", "pack") else " [RUN/config.yaml]"
    sections = [
        [f"usage: oidet {command}{again} [SETTING=VALUE ...]"],
        textwrap.wrap(purpose, WIDTH),
        ["examples:", *(f"  # {job}\n  {line}" for job, line in examples.items())],
        ["main settings:", *(_row(x.key, _in_short(x)) for x in main)],
        ["options:", *(_row(flag, FLAGS[flag]) for flag in flags)],
        [f"`oidet settings` lists every setting. The manual has the rest, in docs/{page}.md."],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def settings_command(arguments: list[str]) -> None:
    parser = ArgumentParser("oidet settings", description="List every setting, and what it does.")
    parser.add_argument("word", nargs="?", default="", help="only those that mention this")
    word, shown = parser.parse_args(arguments).word.lower(), []
    for title, section in SECTIONS.items():
        found = [x for x in section if word in " ".join([x.key, x.help, *x.elsewhere]).lower()]
        rows = [
            _row(x.key, f"{meaning(x)} It takes {allowed(x)}. Default: {default(x)}.")
            for x in found
        ]
        shown += ["\n".join([f"{title}:", *rows])] if rows else []
    if not shown:
        raise InputError(f"No setting mentions {word!r}.")
    print("\n\n".join(shown))


def settings_tables() -> str:
    """Every setting, as Markdown for the manual."""
    lines = []
    for title, section in SECTIONS.items():
        lines += [
            f"## {title}",
            "",
            "| Setting | Meaning | Values | Default | Kind |",
            "|---" * 5 + "|",
        ]
        for x in section:
            cells = [f"`{x.key}`", meaning(x), allowed(x), default(x, "`"), x.role.value]
            lines.append(f"| {' | '.join(cells)} |".replace(" _target_", " `_target_`"))
        lines.append("")
    return "\n".join(lines)


def meaning(setting: Setting) -> str:
    sentences = [f"For {', '.join(setting.parts)}."] if setting.parts else []
    sentences.append(setting.help)
    if setting.need and setting.need is not Need.TRAINER:
        sentences.append(f"It applies only {setting.need.value}.")
    return " ".join(sentences)


def allowed(setting: Setting) -> str:
    if setting.type is Option:
        return f"one of {', '.join(our_options(setting.key))}"
    return setting.allowed


def default(setting: Setting, mark: str = "") -> str:
    value = setting.default
    if isinstance(value, Unset):
        return value.value
    text = value.strip("${}") if isinstance(value, str) else json.dumps(value)
    return f"{mark}{text}{mark}"


def _in_short(setting: Setting) -> str:
    text = setting.help
    if setting.type is Option or (not setting.takes_text and setting.accepts({})):
        text += f" It takes {allowed(setting)}."
    if setting.default is not None:
        text += f" Default: {default(setting)}."
    return text


def _row(name: str, text: str) -> str:
    start = f"  {name} ".ljust(INDENT)
    plain = text.replace("`", "")
    return textwrap.fill(plain, WIDTH, initial_indent=start, subsequent_indent=" " * INDENT)
