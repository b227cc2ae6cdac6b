"""A job's settings, which note what is read so that the rest can be refused."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from oidet.cli import config as hydra_config
from oidet.cli.factories import Maker, built, is_factory, parameters
from oidet.cli.recipes import dataset_standing_for, model_standing_for
from oidet.cli.sweeps import parse
from oidet.errors import InputError
from oidet.jobs.identity import Config, leaves, within
from oidet.parts import PARTIAL, TARGET, describe, locate, own_factory, own_names, targets_in

log = logging.getLogger(__name__)

_ABSENT = object()
_SUPPLIED = ("classes", "counts", "backbone", "loss")


class Settings:
    """`values` are resolved. `objects` are parts given in Python, which replace their settings."""

    def __init__(self, values: Config, objects: Mapping[str, Any] | None = None) -> None:
        self.values, self.objects = values, dict(objects or {})
        self.read: set[str] = {"sweep"}
        self.given: list[str] = []
        self.defaults: Config = {}
        self.composed: DictConfig | None = None
        if objects:
            values["objects"] = describe(self.objects)
            self.read.add("objects")

    @classmethod
    def of_job(cls, name: str, composed: DictConfig) -> "Settings":
        """Within a task that Hydra runs."""
        return cls._composed(name, composed, HydraConfig.get(), {})

    @classmethod
    def compose(
        cls, name: str, overrides: Collection[str], config_dir: Any = None, **objects: Any
    ) -> "Settings":
        overrides = list(overrides)
        if config_dir is not None:
            if not (folder := Path(config_dir).resolve()).is_dir():
                raise InputError(f"config_dir={config_dir} is not a folder.")
            overrides.append(f"hydra.searchpath=['file://{folder.as_posix()}']")
        with hydra_config.hydra_ready():
            about = hydra.compose(name, overrides, return_hydra_config=True).hydra
            return cls._composed(name, hydra.compose(name, overrides), about, objects)

    @classmethod
    def _composed(cls, name: str, composed: DictConfig, about: Any, objects: Config) -> "Settings":
        choices, values = dict(about.runtime.choices), hydra_config.resolved(composed)
        given = [override.key_or_group for override in parse(about.overrides.task)]
        search = [text for text in about.overrides.hydra if text.startswith("hydra.searchpath")]
        defaults, names = hydra_config.defaults(name, choices, search), {}
        if name in ("train", "check"):
            names["dataset"] = dataset_standing_for(values, objects, choices["dataset"], given)
            names["model"] = model_standing_for(values, objects, given)
        if chosen := [f"{group}={choice}" for group, choice in names.items() if choice]:
            kept = [x for x in about.overrides.task if not names.get(x.partition("=")[0])]
            call = (about.job.config_name, [*kept, *chosen, *search])
            dataset, composed = composed.dataset, hydra.compose(*call)
            composed.dataset = dataset
            choices = hydra.compose(*call, return_hydra_config=True).hydra.runtime.choices
            defaults = hydra_config.defaults(name, choices, search) | {
                "dataset": defaults["dataset"]
            }
        settings = cls(hydra_config.resolved(composed), objects)
        settings.composed, settings.given, settings.defaults = (
            composed,
            given,
            dict(leaves(defaults)),
        )
        return settings

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        if (value := self.peek(key, _ABSENT)) is _ABSENT:
            raise InputError(f"Set {key}=...")
        return value

    def peek(self, key: str, default: Any = None) -> Any:
        """Look without reading."""
        value: Any = self.values
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                return default
            value = value[name]
        return value

    def flag(self, key: str) -> bool:
        if not isinstance(value := self[key], bool):
            raise InputError(f"{key} is {value!r}; it must be true or false.")
        return value

    def replaced(self, key: str) -> bool:
        """Whether the part at `key` is a user's own."""
        return key.rpartition(".")[2] in self.objects or self.peek(f"{key}.{TARGET}") is not None

    def source(self, key: str, package: str | None) -> Any:
        """The part at `key` as it was given in Python, as a `_target_`, or by one of our names."""
        if (given := self.objects.get(key.rpartition(".")[2])) is not None:
            return given
        if self.replaced(key):
            self.read |= {f"{key}.{PARTIAL}", f"{key}._convert_"}
            return locate(str(self[f"{key}.{TARGET}"]))
        if package is None:
            raise InputError(f"{key} needs a _target_, the import path of a class or a function.")
        name = self[f"{key}.name" if isinstance(self.peek(key), dict) else key]
        if (factory := own_factory(package, name)) is None:
            raise InputError(
                f"{key} is {name!r}; choose one of {own_names(package)}, or give a _target_."
            )
        return factory

    def takes(self, key: str, package: str) -> set[str]:
        """The arguments that the part at `key` has yet to be given."""
        source = self.source(key, package)
        return (
            set(parameters(source)[0]) - set(partial(source).keywords)
            if is_factory(source)
            else set()
        )

    def maker(
        self,
        key: str,
        package: str | None,
        base: type,
        offered: Config | None = None,
        skip: Collection[str] = (),
    ) -> Maker:
        """What builds the part at `key`. It gets those of the `offered` arguments that it takes
        and that no setting gives."""
        source, offered = self.source(key, package), offered or {}
        if is_factory(source):
            source = self.bind(source, key, [*skip, *(x for x in offered if x in _SUPPLIED)])
        return Maker(key, source, base, offered)

    def bind(
        self, factory: Callable[..., Any], key: str, skip: Collection[str] = ()
    ) -> partial[Any]:
        """`factory` with the settings below `key` that it has parameters for. If it takes any
        keyword, it gets all that are not merely our defaults for some other part."""
        named, open_ended = parameters(factory)
        fixed, node, arguments = getattr(factory, "keywords", {}), self.peek(key), {}
        for name, value in node.items() if isinstance(node, dict) else ():
            setting = f"{key}.{name}"
            ours = self.defaults.get(setting, _ABSENT) == value
            wanted = name in named and not (name == "name" and ours and value)  # one of our names
            extra = open_ended and not ours and setting not in self.read
            if (wanted or extra) and name not in (*skip, *fixed):
                is_flag = name in named and isinstance(named[name].default, bool)
                arguments[name] = self.flag(setting) if is_flag else built(self[setting])
        if isinstance(factory, partial):  # which Python does not always flatten
            return partial(factory.func, *factory.args, **fixed, **arguments)
        return partial(factory, **arguments)

    def refuse_unread(self, advice: Mapping[str, str] | None = None) -> None:
        """Refuse every setting that nothing reads or interpolates, unless it is our own default.
        `advice` has a sentence for the groups that this caller never reads."""
        if self.composed is None:  # a further rank, which was handed only what rank 0 has read
            return
        known, sweep = hydra_config.known_settings(), self.values.get("sweep") or {}
        swept, faults = sweep.get("keys", ()), []
        for key, value in self._unread().items():
            group = key.partition(".")[0]
            chosen = key == f"{group}.name" and group in self.given and group != "model"
            is_default = key in known and self.defaults.get(key, _ABSENT) == value and not chosen
            if (is_default and key not in self.given) or self._interpolated(key):
                continue
            if is_default and not targets_in(self.values):  # as when all of a config is passed in
                log.warning("This run has no use for %s=%s, which is the default.", key, value)
                continue
            if (
                key in known
                and key not in swept
                and any((hydra_config.CONF / k).is_dir() for k in swept)
            ):
                log.warning("This job of the sweep has no use for %s=%s.", key, value)
            elif advice and group in advice:
                faults.append(f"Nothing reads {key}={value}. {advice[group]}")
            elif key in known:
                faults.append(f"{key}={value} has no effect with the parts that this run uses.")
            else:
                real = [name for name, _ in leaves(self.values) if within(name, self.read)]
                hint = hydra_config.nearest(key, dict.fromkeys([*real, *known]))
                faults.append(f"Nothing reads the setting {key}.{hint}")
        if faults:
            raise InputError("\n".join(faults))

    def used(self) -> Config:
        """The values that were read, and no others."""

        def pruned(values: Config, prefix: str) -> Config:
            return {
                key: value if f"{prefix}{key}" in self.read else pruned(value, f"{prefix}{key}.")
                for key, value in values.items()
                if f"{prefix}{key}" in self.read or isinstance(value, dict)
            }

        return pruned(self.values, "")

    def _unread(self) -> Config:
        unread = {key: value for key, value in leaves(self.values) if not within(key, self.read)}
        return {key: value for key, value in unread.items() if value != {}}

    def _interpolated(self, key: str) -> bool:
        """Whether a setting that is read would change with this one."""
        assert self.composed is not None
        changed = copy.deepcopy(self.composed)
        try:
            OmegaConf.update(changed, key, "changed", merge=False)
            before, after = (
                dict(leaves(hydra_config.resolved(x))) for x in (self.composed, changed)
            )
        except OmegaConfBaseException:
            return True
        return any(after.get(k) != v for k, v in before.items() if within(k, self.read))
