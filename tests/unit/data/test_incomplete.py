"""`dataset.labels`, a layout's `checked`, and merged datasets."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from exports import boxes_of, coco, expected, photo, voc, write, yolo
from helpers import metrics

import oidet
from oidet.annotations import GROUP
from oidet.config.compose import settings_of
from oidet.training.targets import checked_classes

TRAIN, VAL = ["p2", "p3", "p4", "p6"], ["p8", "p9"]  # fox; hen; no; hen. Then fox; hen
HEADER = "ImageID,LabelName,Confidence\n"
ROWS = "p2,fox,1\np2,no,0\np3,fox,0\n"
CHECKED = {"p2": {"fox", "no"}, "p3": {"hen", "fox"}, "p4": {"no"}, "p6": {"hen"}}


def farm(root="farm", train=TRAIN, val=VAL, names="hen, 'no', fox"):
    yolo(f"{root}/images/train", f"{root}/labels/train", train)
    yolo(f"{root}/images/val", f"{root}/labels/val", val)
    write(f"{root}/data.yaml", f"train: images/train\nval: images/val\nnames: [{names}]\n")
    return root


def labelled(content, **options):
    return oidet.Dataset("auto", "farm", labels=str(write("checked.csv", content)), **options)


def checked(dataset, split):
    table = checked_classes(split, range(len(split)), dataset.is_exhaustive(split))
    return {split.image_id(i): set(np.array(split.classes.names)[x]) for i, x in enumerate(table)}


@pytest.mark.parametrize(
    "content",
    [
        HEADER + ROWS,
        (HEADER + ROWS).replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        ("My labels\n\n" + HEADER.lower() + ROWS + ",,\n").replace(",", "\t"),
        HEADER + "p2.jpg,Fox,1\ntrain/p2,NO,0\np3,fox,0\n",
        "ImageID,Source,LabelName,Confidence\np2,v,fox,1\np2,v,no,0\np3,v,fox,0\n",
    ],
)
def test_labels_say_what_was_checked_and_a_split_without_any_is_complete(content, caplog):
    farm()
    dataset = labelled(content)
    assert checked(dataset, dataset.training()) == CHECKED
    assert boxes_of(dataset.training()) == expected(TRAIN)
    assert (dataset.exhaustive, dataset.protocol) == (True, "voc")
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING]


def test_validation_is_scored_only_on_what_was_checked():
    farm()
    dataset = labelled(HEADER + ROWS + "p8,hen,0\n")
    assert checked(dataset, dataset.validation()) == {"p8": {"fox", "hen"}, "p9": {"hen"}}
    assert dataset.protocol == "official"
    held = labelled(HEADER + ROWS, val_split="held_out", val_list=str(write("held.txt", "p2")))
    assert (checked(held, held.validation()), held.protocol) == ({"p2": CHECKED["p2"]}, "official")


def test_a_changed_file_is_read_again_and_classes_may_be_chosen():
    farm()
    labelled(HEADER + ROWS).training()
    dataset = labelled(HEADER + "p4,fox,0\np4,hen,0\n", classes=["fox", "no"])
    assert checked(dataset, dataset.training())["p4"] == {"fox", "no"}


def test_cocos_numbers_name_photos_too():
    coco("farm/train2017", "farm/annotations/instances_train2017.json", TRAIN)
    dataset = labelled(HEADER + "50,no,0\n", train_split="train2017", val_split="train2017")
    assert checked(dataset, dataset.training())["p2"] == {"fox", "no"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("q1,fox,0\n", "names no photo of this dataset"),
        ("p2,foxes,0\n", "did you mean 'fox'"),
        ("p2,fox,0.7\n", "must be 0 or 1"),
        ("p6,fox,0\n", "Write the split before the id, as in train/p6"),
        ("p2,fox,1\nP3,fox,0\n", "ids must be spelt alike"),
    ],
)
def test_what_is_unclear_is_refused(rows, message):
    farm(val=["p6", "p9"])
    with pytest.raises(oidet.InputError, match=message):
        labelled(HEADER + rows).training()


def test_what_is_not_used_or_contradicts_the_boxes_is_named(caplog):
    farm()
    labelled(HEADER + "p2,fox,0\np2,hen,1\np3,wolf,0\nq7,fox,0\n").training()
    for words in ("'wolf'", "q7", "fox on p2 is absent, but", "hen on p2 is present, but"):
        assert words in caplog.text


class Partly(oidet.Layout):
    exhaustive = False

    def files(self, root, split):
        return [root / "a.jpg"]

    def photo_folder(self, split):
        return "."

    def read(self, root, split):
        box = (0.1, 0.1, 0.5, 0.5)
        return oidet.Annotations.from_photos(
            {"a.jpg": [("hen", box)], "b.jpg": []},
            crowds={"b.jpg": [("fox", box)]},
            checked={"a.jpg": ["hen", "owl"]},
        )


class Forgetful(Partly):
    exhaustive = True


def test_a_layout_gives_labels_and_crowds():
    photo("own/a.jpg"), photo("own/b.jpg")
    dataset = oidet.Dataset(Partly(), "own")
    assert checked(dataset, dataset.training()) == {"a": {"hen", "owl"}, "b": {"fox"}}
    assert dataset.training().box_flags.tolist() == [0, GROUP]
    assert settings_of("train", [], dataset=dataset)["loss.name"] == "marginal"
    with pytest.raises(oidet.InputError, match="exhaustive = False"):
        oidet.Dataset(Forgetful(), "own").training()


def test_merged_classes_go_by_name_and_each_photo_is_checked_for_its_datasets(caplog):
    caplog.set_level(logging.INFO)
    farm(train=["p2", "p6"], names="Hen, unused, owl")
    voc("voc/JPEGImages", "voc/Annotations", ["p2", "p6", "p8"])
    write("voc/ImageSets/Main/train.txt", "p2\np6"), write("voc/ImageSets/Main/val.txt", "p8")
    dataset = oidet.Dataset("auto", ["farm", Path("voc")])
    split = dataset.training()
    assert split.classes.names == ("fox", "Hen", "owl", "unused")
    assert checked(dataset, split) == {
        f"{name}/{stem}": {"Hen", own}
        for name, own in (("farm", "owl"), ("voc", "fox"))
        for stem in ("p2", "p6")
    }
    assert [split.classes.names[i] for i in split.box_class] == ["owl", "Hen", "fox", "Hen"]
    assert all(dataset.photos(training=True).has(split.file(i)) for i in range(4))
    assert "merged by name are Hen = hen; only farm has owl; only voc has fox" in caplog.text
    assert (len(dataset.validation()), dataset.protocol) == (3, "official")
    held = replace(dataset, val_split="held_out", val_list=str(write("held.txt", "voc/p6")))
    assert (len(held.training()), len(held.validation())) == (3, 1)
    write("farm/labels/train/p2.txt", "0 0.5 0.5 0.2 0.2\n")
    assert "owl" not in checked(dataset, dataset.training())["farm/p2"]


def test_merged_datasets_with_the_same_classes_are_complete():
    dataset = oidet.Dataset("auto", [farm("a/farm"), farm("b/farm")])
    assert dataset.is_exhaustive(dataset.training()) and dataset.protocol == "voc"
    assert dataset.training().image_id(0) == "a/farm/p2"
    with pytest.raises(oidet.InputError, match="twice"):
        oidet.Dataset("auto", ["a/farm", "a/../a/farm"])


@pytest.mark.parametrize(
    ("words", "loss"),
    [
        ("", "standard"),
        ("dataset.labels=x.csv", "marginal"),
        ("dataset.labels=x.csv sampler=group", "marginal"),
        ("dataset.labels=x.csv model=retinanet", "federated"),
        ("dataset.labels=x.csv loss=seesaw", "seesaw"),
        ("dataset.labels=x.csv method=class_aware", "standard"),
        ("dataset.labels=x.csv recipe=quick", "standard"),
        ("dataset.root=[farm,other]", "marginal"),
    ],
)
def test_the_method_is_finetunes_default_where_labels_are_incomplete(words, loss):
    farm(), farm("other")
    assert settings_of("train", ["dataset.root=farm", *words.split()])["loss.name"] == loss


@pytest.mark.slow
def test_a_run_on_merged_data_is_checked_scored_packed_and_made_again(oidet_command, refusal):
    farm(), farm("my other", names="hen, owl, wolf")
    data = "dataset.root=[farm,my other]"
    tiny = [data, "recipe=quick", "model.backbone=tiny", "model.backbone_weights=none", "workers=0"]
    tiny += ["model.short_side=64", "trainer.max_steps=2", "global_batch=2"]
    assert "only my other has owl" in oidet_command("check", data, "out=out")
    oidet_command("pack", data, "out=shards")
    assert "learns objects without a box" in oidet_command("train", *tiny, "run_dir=plain")
    oidet_command(
        "train", "plain", "method=incomplete_labels", "dataset.shards=shards", "run_dir=run"
    )
    assert metrics("run")["protocol"] == "official"
    assert "official" in oidet_command("score", "--run", "run")
    oidet_command("eval", "checkpoint=run", "run_dir=again", "workers=0")
    assert metrics("again")["validation"] == metrics("run")["validation"]
    oidet_command("eval", "checkpoint=run", "dataset.root=farm", "run_dir=one", "workers=0")
    assert metrics("one")["protocol"] == "voc"
    assert "cannot follow" in refusal("train", *tiny, "loss=federated", "augmentation=copy_paste")
    assert "another loss" in refusal("train", *tiny, "loss=seesaw", "method=incomplete_labels")
    oidet_command("train", *tiny, "loss=federated", "run_dir=few")
    assert "sampled_classes: 0" in Path("few/config.yaml").read_text()
