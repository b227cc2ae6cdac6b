"""From settings to objects. Nothing past this file sees a setting."""

import logging
import math
from collections.abc import Callable
from functools import partial
from inspect import isclass, isroutine
from pathlib import Path
from typing import Any

from oidet.cli.dataset_settings import dataset_of
from oidet.cli.factories import built, parameters
from oidet.cli.model_factory import ModelFactory
from oidet.cli.settings import Settings
from oidet.data.store import default_cache
from oidet.detectors.backbones.feature_cache import FeatureCache
from oidet.detectors.backbones.library import LibraryBackbone
from oidet.detectors.io.checkpoint import Checkpoint, start_from
from oidet.errors import InputError, require_choice, require_count, require_number
from oidet.parts import PARTIAL, TARGET, locate, own_parts
from oidet.sampling.base import SAMPLERS, Sampler
from oidet.training.backbone_rates import BackboneRates
from oidet.training.data import DetectionData
from oidet.training.module import DetectionModule
from oidet.training.schedule import WarmUpAndDecay, recipe_optimizer
from oidet.training.seeding import seed_globals
from oidet.training.transforms.base import TRANSFORMS
from oidet.training.transforms.flip import Flip

log = logging.getLogger(__name__)


class Assembly:
    """Reads and checks all that training needs, without touching the data or the weights."""

    def __init__(self, settings: Settings, workers: int = 0) -> None:
        require_count("seed", settings["seed"], 0)
        seed_globals(settings["seed"])  # arguments that are objects are built as they are read
        self.settings, self.model = settings, ModelFactory(settings)
        self.init_from, self.scaled = settings["init_from"], dict[str, Any]()
        if settings["retrain_classifier"] == 1 and not self.init_from:
            raise InputError(
                "retrain_classifier=1 trains nothing but the classifier, so it needs init_from. "
                "`oidet retrain RUN` sets both."
            )
        settings.read |= {"recipe.name", "published"}
        require_count("global_batch", batch := settings["global_batch"])
        if settings["micro_batch"] is None:
            settings.values["micro_batch"] = math.gcd(batch, settings["recipe.micro_batch"])
        self.data = DetectionData(
            dataset_of(settings),
            settings.maker("sampler", SAMPLERS, Sampler)(),
            self._augmentation(),
            repeats=settings["recipe.repeats"],
            workers=workers if settings["workers"] is None else settings["workers"],
            limit_val_batches=settings["trainer.limit_val_batches"],
            **{key: settings[key] for key in _DATA_SETTINGS},
        )
        self.feature_cache = self._feature_cache()
        self.module = partial(
            DetectionModule,
            optimizer=self._optimizer(),
            parameter_groups=self._function("parameter_groups") or self._backbone_rates(),
            schedule=self._function("schedule") or self._recipe_schedule(),
            epochs=settings["recipe.epochs"],
            min_steps=self._scaled("min_steps", lambda steps, ratio: round(steps / ratio)),
            clip_norm=settings["recipe.clip_norm"],
            ema=settings["ema"],
            retrain_classifier=settings["retrain_classifier"],
            norcal=settings["model.norcal"],
            compile=settings.flag("compile"),
        )

    def build(self) -> tuple[DetectionModule, DetectionData]:
        """Indexes the data. The module has random weights until `load_initial_weights`."""
        classes, counts = self.data.classes, self.data.class_counts
        recipe, batch = self.settings.values["recipe"], self.data.batching.global_batch
        if changes := [
            f"{k} {v:g} for {recipe[k]:g}" for k, v in self.scaled.items() if v != recipe[k]
        ]:
            log.info(
                f"global_batch is {batch}, not the recipe's {recipe['global_batch']}, so the "
                f"recipe is scaled: {', '.join(changes)}."
            )
        seed_globals(self.data.seed)
        module = self.module(self.model(classes, counts))
        for part in module.modules():
            if isinstance(part, LibraryBackbone):
                part.cache = self.feature_cache
        return module, self.data

    def load_initial_weights(self, module: DetectionModule) -> None:
        if self.init_from:
            if "model.backbone_weights" in self.settings.given:
                log.warning(
                    "init_from has the backbone too, so model.backbone_weights is not used."
                )
            start_from(module.detector, Checkpoint.open(str(self.init_from)))
        elif self.model.weights:
            start_from(module.detector, Checkpoint.open(self.model.weights))
        elif self.model.backbone_weights.lower() != "none":
            module.detector.load_backbone(self.model.backbone_weights)
        elif self.model.backbone and isinstance(module.parameter_groups, BackboneRates):
            log.warning(
                "The backbone starts from random weights, but has a learning rate of its own. "
                "backbone_lr_scale=1 layer_decay=1 gives it the full rate."
            )
        if module.average:
            module.average.load_state_dict(module.detector.state_dict())

    def _augmentation(self) -> Any:
        settings = self.settings
        chosen = settings.objects.get("augmentation")
        if not isinstance(chosen, list | tuple):
            if settings.replaced("augmentation"):
                return self._function("augmentation")
            chosen = settings["augmentation"]
            chosen = settings["recipe.augmentation"] if chosen is None else chosen
        steps = list(map(_listed, chosen if isinstance(chosen, list | tuple) else [chosen]))
        for name in filter(lambda step: isinstance(step, str), steps):
            require_choice("augmentation", name, ["none", *own_parts(TRANSFORMS)])
        own = {
            name: settings.bind(kind, "model")()
            for name, kind in own_parts(TRANSFORMS).items()
            if name in steps
        }
        return [own.get(step, step) if isinstance(step, str) else step for step in steps]

    def _feature_cache(self) -> FeatureCache | None:
        """Worth its disk only if a frozen backbone sees the same pictures again and again."""
        folder = self.data.dataset.cache
        repeats = all(type(transform) is Flip for transform in self.data.transforms)
        if not (self.model.backbone and self.model.backbone_is_fixed and repeats):
            return None
        require_number("feature_cache_gb", limit := self.settings["feature_cache_gb"], 0)
        root = Path(folder).expanduser() if folder else default_cache()
        return FeatureCache(root / "features", limit) if limit else None

    def _backbone_rates(self) -> BackboneRates | None:
        whole = self.model.weights or self.model.architecture_from
        if not (self.model.backbone or whole) or self.model.backbone_is_fixed:
            return None
        rates = BackboneRates(self.settings["backbone_lr_scale"], self.settings["layer_decay"])
        return None if rates == BackboneRates() else rates

    def _optimizer(self) -> Callable[..., Any]:
        settings = self.settings
        if settings.replaced("optimizer") or settings["optimizer"]:
            return settings.bind(settings.source("optimizer", None), "optimizer")
        require_choice("recipe.optimizer", kind := settings["recipe.optimizer"], ("sgd", "adamw"))
        require_number("recipe.weight_decay", settings["recipe.weight_decay"], 0)
        # SGD's rate follows the batch, and AdamW's its square root.
        rate = self._scaled("lr", lambda lr, x: lr * (x if kind == "sgd" else math.sqrt(x)))
        return partial(
            recipe_optimizer, kind=kind, lr=rate, weight_decay=settings["recipe.weight_decay"]
        )

    def _recipe_schedule(self) -> WarmUpAndDecay:
        settings = self.settings
        steps = self._scaled("warmup_steps", lambda steps, ratio: round(steps / ratio))
        return WarmUpAndDecay(
            steps, settings["recipe.warmup_start"], settings["recipe.decay_epochs"]
        )

    def _scaled(self, key: str, rule: Callable[[Any, float], Any]) -> Any:
        """A recipe's value for another global batch than the recipe's own."""
        require_number(f"recipe.{key}", value := self.settings[f"recipe.{key}"], 0)
        ratio = self.settings["global_batch"] / self.settings["recipe.global_batch"]
        self.scaled[key] = value if ratio == 1 else rule(value, ratio)
        return self.scaled[key]

    def _function(self, key: str) -> Any:
        """A part that is called later. A class is built, and a function gets keywords."""
        settings = self.settings
        if key in settings.objects:
            return (
                settings.objects[key]() if isclass(settings.objects[key]) else settings.objects[key]
            )
        if not (settings.replaced(key) or settings[key]):
            return None
        call = settings.bind(settings.source(key, None), key)
        uncalled = settings.peek(f"{key}.{PARTIAL}") or isroutine(call.func)
        return call if uncalled else settings.maker(key, None, object)()


def _listed(step: Any) -> Any:
    """One entry of a list of augmentations. One of ours may be its `name` with its arguments."""
    if isinstance(step, dict) and TARGET not in step:
        arguments, own = dict(step), own_parts(TRANSFORMS)
        require_choice("An augmentation's name", name := arguments.pop("name", None), own)
        takes = parameters(own[name])[0]
        if unknown := [key for key in arguments if key not in takes]:
            raise InputError(
                f"The augmentation {name} has no argument {unknown[0]}; it takes "
                f"{', '.join(takes) or 'none'}."
            )
        return own[name](**arguments)
    is_function = isinstance(step, dict) and isroutine(locate(str(step.get(TARGET))))
    return built(step | {PARTIAL: True} if is_function else step() if isclass(step) else step)


_DATA_SETTINGS = (
    "global_batch",
    "micro_batch",
    "micro_batches_per_pass",
    "seed",
    "group_of",
    "max_unreadable",
    "validation_loss",
)
