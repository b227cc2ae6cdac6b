"""Nested settings, and the dotted keys that name them."""

from collections.abc import Collection, Iterator
from typing import Any

Config = dict[str, Any]


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting under its dotted name."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def lineage(key: str) -> list[str]:
    """`a.b.c`, `a.b` and `a`. One of Hydra's groups, such as `hydra/launcher`, counts likewise."""
    names = key.replace("/", ".").split(".")
    return [".".join(names[:depth]) for depth in range(len(names), 0, -1)]


def within(key: str, groups: Collection[str]) -> bool:
    """Whether `key` is one of these settings, or lies below one."""
    return any(name in groups for name in lineage(key))


def lookup(config: Config, key: str, default: Any = None) -> Any:
    value: Any = config
    for name in key.split("."):
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


def nested(key: str, value: Any) -> Config:
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def merged(below: Config, *layers: Config) -> Config:
    """A copy of `below`, with each of the layers laid over it in turn."""
    result: Config = {}
    for layer in (below, *layers):
        for key, value in layer.items():
            under = result.get(key)
            if isinstance(value, dict):
                result[key] = merged(under if isinstance(under, dict) else {}, value)
            else:
                result[key] = value
    return result


def without(config: Config, keys: Collection[str], prefix: str = "") -> Config:
    """A copy that lacks these settings, and all below them."""
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in config.items()
        if f"{prefix}{key}" not in keys
    }
