"""Every setting. The refusals, `--help`, the manual's list and a run's identity all come from here.

A new setting needs an entry, and the code that uses it. Give it a default that keeps today's
behaviour: at its default it is left out of a run's identity, so that stored runs still resume.
"""

from functools import cache, partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from oidet.schema.setting import TRAINING, Need, Option, Role, Setting, Unset

MAX_SIDE = 8192
RECIPE, REQUIRED, LIGHTNING = Unset.RECIPE, Unset.REQUIRED, Unset.LIGHTNING
EXTENT, CIRCUMSTANCE, START = Role.EXTENT, Role.CIRCUMSTANCE, Role.START
EVAL, RUNNING, EVERY = ("eval",), (*TRAINING, "eval"), (*TRAINING, "eval", "pack")


def number(low: float, high: float | None = None) -> Any:
    return Annotated[float, Meta(ge=low, le=high)]


def whole(low: int, high: int | None = None) -> Any:
    return Annotated[int, Meta(ge=low, le=high)]


def described(kind: Any, words: str, **limits: Any) -> Any:
    return Annotated[kind, Meta(description=words, **limits)]


COUNT, NATURAL, SHARE, AMOUNT = whole(1), whole(0), number(0, 1), number(0)
POSITIVE: Any = Annotated[float, Meta(gt=0)]
AUTO: Any = Literal["auto"]
PATH = described(str, "a path, in quotes if a YAML file would take it for a number", min_length=1)
PATHS = described(
    Annotated[str, Meta(min_length=1)] | Annotated[list[str], Meta(min_length=1)],
    "a path, in quotes if a YAML file would take it for a number, or a list of paths",
)
NAME = described(str | int, "a name")
NAMES = described(list[str | int] | str | int, "a name or a list of names")
OWN = described(dict, "a _target_ with its arguments")
TRANSFORM: Any = Literal["flip", "multi_scale", "jitter", "ssd", "copy_paste", "none"]
AUGMENTATION = described(
    TRANSFORM | dict | list[TRANSFORM | dict],
    "flip, multi_scale, jitter, ssd, copy_paste, none, a _target_, or a list of these",
)
HEAD = described(
    Literal["standard", "probe", "hybrid", "tsd"] | dict,
    "standard, probe, hybrid, tsd or a _target_",
)
BACKBONE = described(
    Annotated[str, Meta(pattern=r"^(resnet50|resnet18|vgg16|tiny|(timm|hf):.+)$")] | dict,
    "resnet50, resnet18, vgg16, tiny, timm:NAME, hf:NAME or a _target_",
)
PRECISION = described(
    Literal[32, 16, "32", "16", "32-true", "bf16", "bf16-mixed", "16-mixed", "auto"],
    "32, bf16, 16 or auto",
)
SIDE, NORCAL = whole(32, MAX_SIDE), number(0, 2) | AUTO | None
TILE_OR_0 = whole(0, MAX_SIDE) | None
LIMIT = described(Annotated[int, Meta(ge=-1)] | None, "a whole number of 1 or more, or null")
EPOCHS = described(list[Annotated[float, Meta(ge=0)]], "a list of epochs, such as [8,11]")
SEED = described(Annotated[int, Meta(ge=0, le=2**63 - 1)], "a whole number from 0 to 2⁶³ − 1")
BATCHES = NATURAL | SHARE | None
DEVICES = described(
    Annotated[int, Meta(ge=-1)] | list[Annotated[int, Meta(ge=0)]] | AUTO | None,
    "a number of devices, a list of their indices, or auto for all",
)

PYRAMIDS, TWO_STAGE = ("faster_rcnn", "retinanet", "ssd"), ("faster_rcnn",)
REPEATING = ("repeat_factor", "instance_repeat_factor")

data = partial(Setting, commands=EVERY, role=EXTENT)
trainer = partial(Setting, commands=RUNNING, need=Need.TRAINER, role=EXTENT)
lightning = partial(trainer, default=LIGHTNING)
evaluation = partial(Setting, commands=EVAL)
fitted = partial(Setting, fitted=True)

# fmt: off
SECTIONS: dict[str, list[Setting]] = {}

SECTIONS["The run"] = [
    Setting("method", Option, None, "A sampler with a loss or other settings, under one name for "
            "sweeps. It replaces what an experiment sets.", main=True),
    Setting("experiment", Option, None, "A named set of settings, such as a published run's.",
            main=True),
    Setting("seed", SEED, 0, "The random seed.", main=True),
    Setting("init_from", PATH | None, None, "Weights to start from: a checkpoint, a run directory, "
            "`hf:NAME` or a published experiment.", main=True,
            elsewhere=("weights", "pretrained", "load_from")),
    trainer("run_dir", PATH | None, None, "Where the results go. By default a folder below `runs/` "
            "is named after the settings. The same command resumes the run there.", role=START,
            main=True, elsewhere=("name", "project", "work_dir", "output_dir", "resume")),
    trainer("checkpoint_minutes", AMOUNT, 15, "The time between checkpoints.", role=CIRCUMSTANCE,
            commands=TRAINING, elsewhere=("save_period",)),
    trainer("resume_lr_scale", number(1e-6, 1e6) | None, None, "After a divergence, 0.5 goes on "
            "from the checkpoint at half the learning rate.", role=START, commands=TRAINING),
    trainer("accept_changed_photos", bool, False, "Go on with a run, and score it again, although "
            "its photos have changed. `metrics.json` records this.", role=START, commands=TRAINING),
    Setting("trust_code", bool, False, "Let a checkpoint, or a run's `config.yaml`, import and run "
            "the classes that it names.", START, RUNNING),
    Setting("published", described(dict, "a mapping") | None, None, "The figure that was published "
            "for an experiment. A run shows it unless the experiment was changed.", EXTENT),
    Setting("published.mAP", SHARE, Unset.NOTHING, "That figure, as a fraction.", EXTENT),
    Setting("published.protocol", str, Unset.NOTHING, "Its protocol, if not `mmdet`.", EXTENT),
    Setting("published.by", str, Unset.NOTHING, "Who published it, if not MMDetection.", EXTENT),
]

SECTIONS["The data"] = [
    data("dataset", Option, "toy", "The data's format. With `dataset.root` alone it is `auto`, "
         "which recognises the format. `toy` is a small synthetic set.", main=True,
         commands=(*TRAINING, "pack")),
    data("dataset", Option, "toy", "The data's format. Without it, `eval` takes the data that the "
         "checkpoint was trained on.", main=True, commands=EVAL),
    data("dataset.root", PATHS, REQUIRED, "The dataset's folder, or a list of folders whose "
         "datasets are merged. Some formats have a default.", main=True,
         elsewhere=("data", "data_root", "data_dir", "data_path")),
    data("dataset.labels", PATH | None, None, "A table of the classes that each photo was checked "
         "for, with the columns `ImageID`, `LabelName` and `Confidence`."),
    data("dataset.train_split", NAME, "train", "The split to train on. For COCO it may be the path "
         "of a JSON file, and for YOLO that of a folder or a list."),
    data("dataset.val_split", NAME, "validation", "The split to score on. `held_out` takes one "
         "from the training split."),
    data("dataset.train_photos", PATH | None, None, "The folder of the training photos, if oidet "
         "does not find it."),
    data("dataset.val_photos", PATH | None, None, "Likewise for the validation photos."),
    data("dataset.val_fraction", number(0.001, 0.9), 0.2, "The share of the photos in `held_out`."),
    data("dataset.split_seed", NATURAL, 0, "The seed that chooses them."),
    data("dataset.val_list", PATH | None, None, "A file of their ids, in place of that choice."),
    data("dataset.classes", NAMES | None, None, "Keep only these classes and those below them, and "
         "train on the photos that show one."),
    data("dataset.hierarchy", PATH | None, None, "A JSON or YAML file with a tree of the classes."),
    data("dataset.exact_names", bool, False, "Keep class names apart that differ only in letter "
         "case, underscores or spaces."),
    data("dataset.exif", bool, True, "Turn photos as their EXIF data says.", role=Role.RESULT),
    data("dataset.check_sizes", bool, True, "Skip photos of another shape than their annotations "
         "state.", role=Role.RESULT),
    data("dataset.check_overlap", bool, True, "Refuse to train if validation photos are in the "
         "training split too.", role=CIRCUMSTANCE),
    data("dataset.partial", bool, False, "Use only the images whose photos are there, as when the "
         "annotations are of a whole dataset and the photos of a part."),
    data("dataset.bit_depth", whole(8, 16) | None, None, "The bits of data in 16-bit photos, such "
         "as 12. By default it is the least that holds the training photos.", role=Role.RESULT),
    data("dataset.shards", PATH | None, None, "Read the photos from this folder, which "
         "`oidet pack` has written.", role=CIRCUMSTANCE),
    data("dataset.cache", PATH | None, None, "The folder of oidet's cache. By default it is "
         "`$OIDET_CACHE`, or else `~/.cache/oidet`.", role=START),
    Setting("group_of", Literal["keep", "ignore", "drop"], "keep", "What becomes of a box around a "
            "crowd: one object, a region without loss, or nothing. On COCO it is `ignore`."),
    Setting("max_unreadable", NATURAL, 100, "The different training photos that may be skipped.",
            CIRCUMSTANCE),
    Setting("workers", NATURAL | None, None, "The loader's processes for each device. By default "
            "they are the spare cores, but at most 8.", START, RUNNING, elsewhere=("num_workers",)),
]

SECTIONS["The model"] = [
    Setting("model", Option, "faster_rcnn", "The detector.", main=True),
    Setting("model.backbone", BACKBONE, RECIPE, "The network that turns a photo into feature maps.",
            need=Need.BACKBONE, main=True),
    Setting("model.backbone_weights", PATH, RECIPE, "Its pretrained weights: a file, a URL, "
            "`hf:REPOSITORY`, `pretrained` for its own, or `none`.", need=Need.BACKBONE_WEIGHTS),
    Setting("model.frozen", bool, RECIPE, "Fix the whole of a backbone from timm or transformers, "
            "and of our ResNets the first stage and BatchNorm's statistics.", need=Need.FREEZING,
            elsewhere=("freeze",)),
    Setting("model.backbone_layers", whole(1, 12), 2, "The layers of a vision transformer whose "
            "output the pyramid gets.", need=Need.LIBRARY_BACKBONE),
    fitted("model.tile", SIDE | None, None, "Cut each photo into tiles of so many of its pixels, "
           "which are then scaled as photos are.", main=True, elsewhere=("slice", "sahi")),
    fitted("model.short_side", SIDE, RECIPE, "Photos are scaled until their shorter side has so "
            "many pixels.", parts=PYRAMIDS, main=True,
            elsewhere=("imgsz", "img", "img_size", "image_size")),
    fitted("model.long_side", SIDE | None, RECIPE, "But their longer side has at most so many. "
            "`null` stretches them to a square.", parts=("faster_rcnn", "retinanet")),
    fitted("model.window", SIDE | None, None, "Train on random windows of the backbone's features, "
           "with so many pixels to a side, which are zoomed and mirrored.", parts=TWO_STAGE),
    Setting("model.channels", COUNT, RECIPE, "The feature pyramid's channels.", parts=PYRAMIDS,
            need=Need.PYRAMID),
    Setting("model.deep_pyramid", bool, False, "Give the pyramid over a vision transformer more "
            "layers.", parts=TWO_STAGE, need=Need.LIBRARY_BACKBONE),
    fitted("model.first_level", whole(2, 4), RECIPE, "Its finest level has a stride of 2 to this "
            "power.", parts=PYRAMIDS, need=Need.PYRAMID),
    fitted("model.anchor_scale", number(0.1), RECIPE, "An anchor's side, in strides of its level.",
            parts=PYRAMIDS, need=Need.PYRAMID),
    Setting("model.rpn", Literal["standard", "aligned"], "standard", "The first stage, which "
            "proposes boxes. `aligned` learns from every cell, and has a say in the scores.",
            parts=TWO_STAGE),
    Setting("model.head", HEAD | None, None, "The second stage. `null` is `standard`.",
            parts=TWO_STAGE, main=True),
    Setting("model.head.margin", SHARE, 0.3, "By how much its two branches must beat the standard "
            "head.", parts=("tsd",)),
    Setting("model.head.dropout", number(0, 0.99), 0.3, "The dropout before its class layer.",
            parts=("probe", "hybrid")),
    Setting("model.hidden", COUNT, RECIPE, "The width of the head's layers.", parts=TWO_STAGE),
    Setting("model.anchor_samples", COUNT, RECIPE, "The anchors of each photo that the first stage "
            "trains on.", parts=TWO_STAGE, need=Need.STANDARD_RPN),
    fitted("model.proposals", COUNT, RECIPE, "The boxes that it passes on.", parts=TWO_STAGE),
    fitted("model.roi_samples", COUNT, RECIPE, "Those that the head trains on.", parts=TWO_STAGE),
    Setting("model.head_convs", whole(0, 4), RECIPE, "The depth of each tower.",
            parts=("retinanet",)),
    Setting("model.weights", PATH | None, Unset.NOTHING, "The detector, as `hf:NAME` or "
            "`hf:NAME@REVISION` on the Hugging Face hub, or as `hf:FOLDER`.",
            parts=("transformers",)),
    Setting("model.short_side", SIDE | None, RECIPE, "The photos' shorter side. `null` is the "
            "model's own.", parts=("transformers",)),
    Setting("model.long_side", SIDE | None, RECIPE, "The most that the longer side may be. `null` "
            "keeps the model's own rule.", parts=("transformers",)),
    Setting("model.score_threshold", SHARE, RECIPE, "Detections that score less are dropped.",
            elsewhere=("conf", "score_thr")),
    fitted("model.max_detections", COUNT | None, None, "The most to keep on a photo, or on each of "
           "its tiles. `null` is 300 on LVIS, and otherwise the model's own number.",
           elsewhere=("max_det",)),
    Setting("model.soft_nms", bool, False, "Lower the score of a detection that overlaps a better "
            "one, in place of removing it.", need=Need.OUR_SCORING),
    Setting("model.flip", bool, False, "Average the detections with the mirrored photo's."),
    Setting("model.norcal", NORCAL, None, "NorCal's exponent, which lowers the scores of frequent "
            "classes. `auto` chooses it on training photos.", need=Need.OUR_SCORING),
]

SECTIONS["Sampling and augmentation"] = [
    Setting("sampler", Option, "class_aware", "How training photos are drawn. `group` shuffles "
            "them as usual, and `class_aware` shows every class equally often.", main=True),
    Setting("sampler.images_per_visit", COUNT, 1, "The photos that a class gives in its turn.",
            parts=("class_aware", "class_aware_oltr")),
    Setting("sampler.reduce", number(0.01), 4, "An epoch has classes × the largest class's photos "
            "÷ this many draws.", parts=("class_aware_oltr",)),
    Setting("sampler.threshold", SHARE, "${recipe.repeat_threshold}", "Classes with a smaller "
            "share of the photos are repeated.", parts=REPEATING),
    Setting("sampler.exponent", SHARE, 0.7, "0 is uniform, and 1 is fully class-balanced.",
            parts=("soft_balance",)),
    Setting("augmentation", AUGMENTATION | None, None, "The random changes to the training photos. "
            "`null` is the recipe's.", main=True, elsewhere=("augment", "mosaic", "fliplr")),
    Setting("augmentation.low", number(0.05, 4), 0.6, "The least scale.", parts=("multi_scale",)),
    Setting("augmentation.high", number(0.05, 4), 1, "The greatest.", parts=("multi_scale",)),
    Setting("augmentation.low", number(0.05, 4), 0.5, "The least zoom.", parts=("jitter",)),
    Setting("augmentation.high", number(0.05, 4), 2, "The greatest.", parts=("jitter",)),
    Setting("augmentation.visible", SHARE, 0.25, "A box of which a smaller share is left has no "
            "loss.", parts=("jitter",)),
    Setting("augmentation.objects", whole(1, 100), 2, "The most to paste into a picture.",
            parts=("copy_paste",)),
]

SECTIONS["The loss"] = [
    Setting("loss", Option, "standard", "The classification loss. `standard` is the model's own: "
            "focal for RetinaNet, and softmax for the others.", need=Need.CLASS_LOSS, main=True),
    Setting("loss.alpha", SHARE, 0.25, "The weight of the positives.", parts=("focal", "efl")),
    Setting("loss.gamma", AMOUNT, 2, "The power that weighs easy examples down.", parts=("focal",)),
    Setting("loss.gamma", number(0.01), 2, "That power for a frequent class.", parts=("efl",)),
    Setting("loss.scale", AMOUNT, 8, "A rare class's is up to this much higher.", parts=("efl",)),
    Setting("loss.mu", AMOUNT, 0.8, "The ratio of positive to negative gradient below which a "
            "class is helped.", parts=("eqlv2",)),
    Setting("loss.gamma", AMOUNT, 12, "How abruptly the weights change there.", parts=("eqlv2",)),
    Setting("loss.alpha", AMOUNT, 4, "A helped class's positives weigh up to 1 plus this.",
            parts=("eqlv2",)),
    Setting("loss.p", AMOUNT, 0.8, "How much a rarer class is spared.", parts=("seesaw",)),
    Setting("loss.q", AMOUNT, 2, "How much a wrong class that outscores the true one costs.",
            parts=("seesaw",)),
    Setting("loss.temperature", number(1), 20, "The scale of the cosine classifier's logits.",
            parts=("seesaw",)),
    Setting("loss.unchecked", SHARE | None, None, "The weight of a class that nobody looked for, "
            "against the background's 1. `null` goes by their number.", parts=("marginal",)),
    Setting("loss.sampled_classes", NATURAL, "${recipe.sampled_classes}", "The unverified classes "
            "that count as negatives on each photo. Unless it is set, it is at most a tenth of the "
            "classes.", parts=("federated",)),
]

SECTIONS["The recipe"] = [
    Setting("recipe", Option, None, "The backbone, photo size, optimiser and schedule. By default "
            "it is `finetune` on your own data, `published` on Open Images and `quick` on the toy "
            "set.", EXTENT, main=True),
    Setting("recipe.epochs", NATURAL, RECIPE, "The schedule's length, in passes over the data.",
            main=True, elsewhere=("epochs", "max_epochs", "num_epochs")),
    fitted("recipe.min_steps", NATURAL, RECIPE, "Its least length, in steps.", main=True,
            elsewhere=("steps", "max_iter")),
    Setting("recipe.repeats", COUNT, RECIPE, "How often one pass goes through the data."),
    Setting("recipe.optimizer", Literal["sgd", "adamw", "muon"], RECIPE, "The optimiser. `muon` is "
            "Muon for convolutions, and AdamW for the other weights.", need=Need.RECIPES_OPTIMIZER),
    Setting("recipe.lr", AMOUNT, RECIPE, "The learning rate, at the recipe's global batch.",
            need=Need.RECIPES_OPTIMIZER, main=True, elsewhere=("lr0", "learning_rate", "base_lr")),
    Setting("recipe.weight_decay", AMOUNT, RECIPE, "It applies to every tensor that trains.",
            need=Need.RECIPES_OPTIMIZER),
    Setting("recipe.warmup_steps", NATURAL, RECIPE, "The steps in which the rate rises.",
            need=Need.RECIPES_SCHEDULE, elsewhere=("warmup_epochs", "warmup_iters")),
    Setting("recipe.warmup_start", AMOUNT, RECIPE, "The share of the rate that it starts from.",
            need=Need.WARM_UP),
    Setting("recipe.max_warmup", SHARE | AUTO | None, "auto", "The warm-up takes at most this "
            "share of the schedule. `auto` is 0.15, or no limit if you set `recipe.warmup_steps`.",
            need=Need.WARM_UP),
    Setting("recipe.decay_epochs", EPOCHS | None, RECIPE, "After each of these the rate falls "
            "tenfold. `null` is a cosine.",
            need=Need.RECIPES_SCHEDULE, elsewhere=("milestones", "cos_lr")),
    Setting("recipe.decay_span", POSITIVE | AUTO | None, "auto", "The number of epochs that those "
            "are meant for. In a schedule of another length they move in proportion. `auto` is the "
            "recipe's own length, or `null`, which fixes them, if you set `recipe.decay_epochs`.",
            need=Need.MILESTONES),
    Setting("recipe.clip_norm", AMOUNT | None, RECIPE, "The limit on the gradient's norm."),
    Setting("recipe.global_batch", COUNT, RECIPE, "The batch that the recipe's rate and steps are "
            "meant for. To train with another, set `global_batch`.", EXTENT),
    Setting("recipe.micro_batch", COUNT, RECIPE, "The default of `micro_batch`.", EXTENT,
            need=Need.RECIPES_MICRO_BATCH),
    Setting("recipe.augmentation", AUGMENTATION, RECIPE, "The default of `augmentation`.",
            need=Need.RECIPES_AUGMENTATION),
    Setting("recipe.repeat_threshold", SHARE, RECIPE, "The default of `sampler.threshold`.",
            need=Need.REPEAT_FACTORS),
    Setting("recipe.sampled_classes", NATURAL, RECIPE, "The default of `loss.sampled_classes`.",
            need=Need.FEDERATED),
]

SECTIONS["The training step"] = [
    Setting("global_batch", COUNT, "${recipe.global_batch}", "The photos in one optimiser step, "
            "over all devices. The recipe's rate and steps are scaled to it.", main=True,
            elsewhere=("batch", "batch_size")),
    Setting("micro_batch", COUNT | None, None, "The photos whose losses are normalised together. "
            "Lower it if memory runs out. `null` is the recipe's.", main=True),
    Setting("micro_batches_per_pass", COUNT | AUTO, "auto", "How many micro-batches of one shape "
            "may share a forward pass. `auto` is up to 4 on a large GPU, and otherwise 1.",
            EXTENT),
    trainer("tf32", bool, False, "Let an NVIDIA GPU do float32 matrix products in TF32, as it does "
            "convolutions. That is faster, and keeps 10 bits of each factor.", role=Role.RESULT),
    Setting("compile", bool, False, "Run `torch.compile` on the dense parts.", START),
    Setting("backbone_lr_scale", AMOUNT, 1, "The backbone learns at this multiple of the rate.",
            need=Need.TRAINED_BACKBONE),
    Setting("layer_decay", SHARE, 1, "Each of its layers learns at this multiple of the next one's "
            "rate.", need=Need.TRAINED_BACKBONE),
    Setting("feature_cache_gb", AMOUNT, 10, "The disk for a frozen backbone's output on a CPU. 0 "
            "keeps none.", CIRCUMSTANCE, need=Need.CACHED_FEATURES),
    Setting("ema", SHARE | None, None, "A decay such as 0.999 scores and keeps a running average "
            "of the weights."),
    Setting("retrain_classifier", SHARE, 0, "The last share of the steps, in which only a new "
            "classifier trains."),
    Setting("optimizer", OWN | None, None, "An optimiser in place of `recipe.optimizer`."),
    Setting("parameter_groups", OWN | None, None, "A function from the network to its groups."),
    Setting("schedule", OWN | None, None, "A schedule in place of the recipe's."),
    trainer("callbacks", described(dict[str, dict | None], "callbacks by name, as in "
            "callbacks.stop._target_=..."), {}, "Lightning callbacks.", role=Role.RESULT),
]

SECTIONS["The Trainer"] = [
    trainer("trainer.accelerator", Literal["auto", "cpu", "cuda", "gpu", "mps"], "auto", "`auto` "
            "is an NVIDIA GPU if there is one, and otherwise the CPU. `mps`, Apple's GPU, is "
            "untried.", role=START, elsewhere=("device",)),
    trainer("trainer.devices", DEVICES, None, "The GPUs on each machine. By default they are the "
            "launcher's tasks there, those that SLURM granted a lone task, or 1.", role=START,
            main=True, elsewhere=("device", "gpus", "num_gpus")),
    trainer("trainer.num_nodes", COUNT | None, None, "The machines. By default they are the "
            "launcher's, or 1.", role=START, elsewhere=("nodes",)),
    trainer("trainer.precision", PRECISION, "auto", "`auto` is bf16 on a GPU that has it, and "
            "otherwise 32. A resumed run keeps what it began with.", role=Role.RESULT,
            commands=TRAINING, main=True, elsewhere=("amp", "half", "fp16")),
    trainer("trainer.precision", PRECISION, 32, "The precision of the forward pass.",
            role=Role.RESULT, commands=EVAL, main=True, elsewhere=("amp", "half", "fp16")),
    trainer("trainer.max_steps", LIMIT, None, "Stop after this many steps, without "
            "shortening the schedule.", commands=TRAINING, main=True),
    trainer("trainer.max_epochs", LIMIT, None, "Likewise, in the sampler's epochs.",
            commands=TRAINING),
    Setting("trainer.limit_val_batches", BATCHES, None, "Score only this many batches, counted "
            "over all devices, or this share of them. 0 skips scoring.", EXTENT, RUNNING),
    Setting("validation_loss", bool, False, "Report the losses on the validation photos too.",
            EXTENT, RUNNING),
    trainer("trainer.check_val_every_n_epoch", COUNT | AUTO | None, "auto", "The epochs between "
            "validations. `auto` is each epoch, but at least 200 steps and 1,600 photos apart.",
            commands=TRAINING),
    trainer("trainer.log_every_n_steps", COUNT, 20, "The steps between rows of the log.",
            role=CIRCUMSTANCE, commands=TRAINING),
    lightning("trainer.val_check_interval", COUNT | SHARE, help="Validate after so many steps, or "
              "this share of an epoch.", commands=TRAINING),
    lightning("trainer.num_sanity_val_steps", whole(-1), help="Validation batches before the first "
              "step. Here the default is 0.", commands=TRAINING),
    lightning("trainer.min_steps", NATURAL | None, help="No callback stops the run before so many "
              "steps.", commands=TRAINING),
    lightning("trainer.min_epochs", NATURAL | None, help="Likewise, in epochs.", commands=TRAINING),
    lightning("trainer.fast_dev_run", bool | NATURAL, help="Try a few steps, and save nothing.",
              commands=TRAINING),
    lightning("trainer.gradient_clip_val", AMOUNT | None, help="Lightning's clipping, which needs "
              "`recipe.clip_norm=null`.", role=Role.RESULT, commands=TRAINING),
    lightning("trainer.gradient_clip_algorithm", Literal["norm", "value"], help="What it limits.",
              role=Role.RESULT, commands=TRAINING, need=Need.CLIPPING),
    lightning("trainer.strategy", Literal["auto", "ddp", "ddp_find_unused_parameters_true"],
              help="The last is for a network that does not use all its weights in each step."),
    lightning("trainer.deterministic", bool | Literal["warn"], help="Use deterministic kernels."),
    lightning("trainer.benchmark", bool, help="Let cuDNN try its kernels for each shape."),
    lightning("trainer.detect_anomaly", bool, help="Find where a gradient stops being finite."),
    lightning("trainer.inference_mode", bool, help="Validate under `torch.inference_mode`."),
    lightning("trainer.profiler", Literal["simple", "advanced", "pytorch"], help="A profiler."),
    lightning("trainer.enable_progress_bar", bool, help="Here it is on only in a terminal."),
    lightning("trainer.enable_model_summary", bool, help="Here it is off by default."),
]

SECTIONS["Logging"] = [
    trainer("logger", Option, "local", "Where the losses and the mAP are logged, beside the run's "
            "`history.jsonl`.", role=START, main=True),
    trainer("logger.project", NAME, "oidet", "The W&B project.", role=START, parts=("wandb",)),
    trainer("logger.entity", NAME | None, None, "Its user or team.", role=START, parts=("wandb",)),
    trainer("logger.group", NAME | None, None, "The run's group. By default it has the runs that "
            "differ only in their seed.", role=START, parts=("wandb",)),
    trainer("logger.tags", NAMES, [], "Its tags.", role=START, parts=("wandb",)),
]

SECTIONS["Only for oidet eval"] = [
    evaluation("checkpoint", PATH, REQUIRED, "The weights: a file, a run directory, `hf:NAME` or a "
               "published experiment. A sweep's folder stands for all its runs.", main=True,
               elsewhere=("model", "weights", "ckpt_path")),
    evaluation("split", NAME | None, None, "The split to score, by default the one for validation.",
               main=True),
    evaluation("submission", bool, False, "Predict on every photo of the split and write "
               "`submission.csv` for Kaggle, without scoring.", main=True),
    evaluation("micro_batch", COUNT, 4, "The photos in each forward pass.", main=True,
               elsewhere=("batch", "batch_size")),
    evaluation("model.score_threshold", SHARE | None, None, "Detections that score less are "
               "dropped. Here and below, `null` keeps the checkpoint's.", main=True,
               elsewhere=("conf", "score_thr")),
    evaluation("model.max_detections", COUNT | None, None, "The most to keep on a photo, or on "
               "each of its tiles.", main=True, elsewhere=("max_det",)),
    evaluation("model.tile", TILE_OR_0, None, "Cut each photo into tiles of so many "
               "of its pixels. 0 is none, and `auto` goes by the sizes of the split's boxes.",
               main=True, fitted=True, elsewhere=("slice", "sahi")),
    evaluation("model.short_side", SIDE | None, None, "The shorter side at which the network sees "
               "a photo or a tile.", main=True, elsewhere=("imgsz", "img_size", "image_size")),
    evaluation("model.long_side", SIDE | None, None, "The most that the longer side may be. By "
               "default it follows the shorter one."),
    evaluation("feature_cache_gb", AMOUNT, 10, "The disk for a frozen backbone's output on a CPU, "
               "which training shares. 0 keeps none.", role=CIRCUMSTANCE),
    evaluation("model.soft_nms", bool | None, None, "Lower the scores of overlapping detections, "
               "and keep them.", main=True),
    evaluation("model.flip", bool | None, None, "Average the detections with the mirrored photo's.",
               main=True, elsewhere=("augment",)),
    evaluation("model.norcal", NORCAL, None, "NorCal's exponent. `auto` chooses it on training "
               "photos.", main=True),
]

SECTIONS["Only for oidet check"] = [
    Setting("photos", bool, True, "`false` skips decoding every photo, which is the slow part.",
            commands=("check",), main=True),
    Setting("out", PATH | None, None, "The folder for the findings, by default "
            "`runs/check-DATASET`.", commands=("check",), main=True),
]

SECTIONS["Only for oidet pack"] = [
    Setting("out", PATH | None, None, "The folder for the shards, by default `shards/` in the "
            "dataset's folder.", commands=("pack",), main=True),
    Setting("splits", NAMES | None, None, "The splits to pack, by default those for training and "
            "validation.", commands=("pack",), main=True),
    Setting("shard_gb", number(1e-6), 4, "The size of each shard.", commands=("pack",), main=True),
]
# fmt: on

SETTINGS = [setting for section in SECTIONS.values() for setting in section]
GROUPS = tuple(dict.fromkeys(setting.key for setting in SETTINGS if setting.type is Option))
FITTED = tuple(dict.fromkeys(setting.key for setting in SETTINGS if setting.fitted))

NOT_FOR_THE_TRAINER = {
    "accumulate_grad_batches": "a batch is a whole step already; set global_batch and micro_batch",
    "overfit_batches": "set dataset.val_split to the training split",
    "limit_train_batches": "the sampler decides an epoch's length; set trainer.max_steps",
    "sync_batchnorm": "results would depend on the number of devices; set model.frozen=true",
    "max_time": "have the scheduler send a signal, on which the run saves and stops",
    "default_root_dir": "set run_dir",
    "logger": "set logger",
    "callbacks": "set callbacks",
    "enable_checkpointing": "set checkpoint_minutes",
}
"""Lightning's arguments that oidet manages itself or that would train wrongly, and what to do."""


@cache
def entries(key: str) -> list[Setting]:
    """A key has several if its meaning depends on the command or on the part."""
    return [setting for setting in SETTINGS if setting.key == key]


def find(key: str, command: str = "train", part: str | None = None) -> Setting | None:
    """`part` is the name of the part that the key is an argument of, if it is one of ours."""
    for setting in entries(key):
        if command in setting.commands and (not setting.parts or part in setting.parts):
            return setting
    return None


def require(prefix: str = "", /, **arguments: object) -> None:
    """Hold the arguments of a public class to the types of the settings of the same names."""
    for name, value in arguments.items():
        entries(prefix + name)[0].check(value)
