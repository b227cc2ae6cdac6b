"""Parts are the pieces that a user can replace, such as a network, a loss or a sampler.

A part remembers the arguments that it was built with, and notices attributes that are set on it
afterwards. So it can be described in plain values, for a run's identity or a checkpoint, and built
again from them.
"""

import hashlib
import pkgutil
import sys
from abc import ABCMeta
from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache, partial
from importlib import import_module
from inspect import (
    Signature,
    getattr_static,
    getclosurevars,
    isfunction,
    ismethod,
    ismodule,
    isroutine,
    signature,
)
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ClassVar, Self

from oidet.errors import InputError, some

OURS, TARGET, PARTIAL, OPAQUE = "_part_", "_target_", "_partial_", "_object_"
"""The keys that mark a description: one of our parts by name, anything else by its import path,
that thing left uncalled, and an object that cannot be built again."""
CHANGED = "_changed_"
"""In a part's description, the attributes that were set after its constructor had ended."""
DESCRIPTION = "_oidet_description"
"""The attribute in which any object may hold the settings that it was built from."""


class _PartType(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        part = super().__call__(*args, **kwargs)
        vars(part)["_as_built"] = _attributes(part)
        return part

    @property
    def __signature__(cls) -> Signature:
        """The constructor's, which `__call__` would hide from `help` and from editors."""
        return signature(partial(cls.__init__, None))  # type: ignore[misc]


class Part(metaclass=_PartType):
    name: ClassVar[str]
    """The short name of one of oidet's own parts. A user's part needs none."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        vars(part)["_origin"] = partial(cls, *args, **kwargs)
        return part


@cache
def own_parts(package: str) -> dict[str, Any]:
    """The named classes in one of our packages, so that adding one takes no more than a file."""
    files = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    modules = [import_module(file.name) for file in files]
    classes = (x for module in modules for x in vars(module).values() if isinstance(x, type))
    return {n: x for x in classes if (n := short_name(x)) and x.__module__.startswith(package)}


def named(package: str, setting: str, part: Any) -> Any:
    """`part` itself or, if it is a short name, our part of that name with its defaults."""
    if not isinstance(part, str):
        return part
    if (factory := own_factory(package, part)) is None:
        raise InputError(f"{setting} is {part!r}; choose one of {own_names(package)}.")
    return factory()


def own_factory(package: str, name: object) -> Any:
    """Our part of that name, or None. A part that takes a `source` is named with it, after a
    colon, as in `timm:resnet18`."""
    prefix, _, source = str(name).partition(":")
    kind = own_parts(package).get(prefix)
    if kind is None or _takes_source(kind) != bool(source):
        return None
    return partial(kind, source=source) if source else kind


def own_names(package: str) -> str:
    own = own_parts(package)
    return ", ".join(f"{name}:NAME" if _takes_source(own[name]) else name for name in own)


def short_name(kind: Any) -> str | None:
    """None for a user's class, even one that inherits from ours."""
    ours = (
        isinstance(kind, type) and issubclass(kind, Part) and kind.__module__.startswith("oidet.")
    )
    return vars(kind).get("name") if ours else None


def label(part: object) -> str:
    """What messages and folder names call a part."""
    return short_name(type(part)) or type(part).__name__


def make(factory: Callable[..., Any], **arguments: Any) -> Any:
    """Call `factory`. If that is a function, it stands for the part that it returns, since it may
    have changed the part in ways that the part's own arguments do not tell."""
    made = factory(**arguments)
    if isinstance(made, Part) and type(made) is not factory:
        vars(made).update(_origin=partial(factory, **arguments), _as_built=_attributes(made))
    return made


def remember(part: Part, **arguments: Any) -> None:
    """Add to the arguments that `part` is described by. A constructor does this with what it has
    downloaded, so that a checkpoint can build the part again without the network."""
    origin = vars(part)["_origin"]
    takes = signature(type(part).__init__).parameters
    is_open = any(p.kind is p.VAR_KEYWORD for p in takes.values())
    vars(part)["_origin"] = partial(
        origin, **{name: value for name, value in arguments.items() if is_open or name in takes}
    )


def describe(value: Any, depth: int = 0) -> Any:
    """`value` in numbers, text, lists and dicts."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # an array or a tensor
        return (
            f"weights {list(value.shape)}" if depth and hasattr(value, "grad") else value.tolist()
        )
    if DESCRIPTION in getattr(value, "__dict__", ()):
        return vars(value)[DESCRIPTION]
    if isinstance(value, set | frozenset):
        return sorted(describe(list(value), depth), key=str)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, list | tuple):
        return [describe(item, depth) for item in value]
    if isinstance(value, dict):
        return {str(key): describe(item, depth) for key, item in value.items()}
    if isinstance(value, Part):
        call, changes = _describe_call(vars(value)["_origin"], depth), _changes(value)
        return call | {CHANGED: changes} if changes else call
    bound = value if isinstance(value, partial) else None
    if ismethod(inner := bound.func if bound else value) or (
        isfunction(inner) and "<" in inner.__qualname__
    ):
        held = _closed_over(inner) | ({"args": bound.args, **bound.keywords} if bound else {})
        return {OPAQUE: import_path(inner)} | (describe(held, depth + 1) if depth < 3 else {})
    if isinstance(value, partial | type) or isroutine(value):
        return _describe_call(bound or partial(value), depth) | {PARTIAL: True}
    held = getattr(value, "__dict__", {}) if depth < 3 and not ismodule(value) else {}
    if held and is_dataclass(value):  # whatever else it holds follows from its fields
        held = {field.name: getattr(value, field.name, None) for field in fields(value)}
    return {OPAQUE: import_path(type(value))} | describe(held, depth + 1)


def rebuild(description: Any, own: dict[str, Any]) -> Any:
    """The inverse of `describe`. This imports whatever is named, so see `require_trust` first."""
    if isinstance(description, list):
        return [rebuild(item, own) for item in description]
    if not isinstance(description, dict):
        return description
    if OPAQUE in description:
        raise InputError(f"A {description[OPAQUE]} was given as an object, and was not saved.")
    arguments = {key: rebuild(value, own) for key, value in description.items()}
    if OURS in arguments:
        if (name := arguments.pop(OURS)) not in own:
            raise InputError(f"This version has no part named {name!r}; upgrade oidet.")
        factory = own[name]
    elif TARGET in arguments:
        factory = locate(arguments.pop(TARGET))
    else:
        return arguments
    if arguments.pop(PARTIAL, False):
        return partial(factory, **arguments)
    changes = arguments.pop(CHANGED, {})
    made = make(factory, **arguments)
    for name, value in changes.items():
        if not isinstance(made, Part) or name not in _attributes(made):
            raise InputError(f"{label(made)} has no attribute {name!r} to restore.")
        old = getattr(made, name)
        setattr(made, name, replace(old, **value) if isinstance(value, dict) else value)
    return made


def locate(path: str) -> Any:
    if "" not in sys.path:  # a user's modules are found in the current folder, as by `python -m`
        sys.path.append("")
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be imported: {error}. Run from the folder that holds it, or install it."
        ) from None


def targets_in(description: Any) -> list[str]:
    """The import paths that a description names."""
    if isinstance(description, list | tuple):
        return [target for item in description for target in targets_in(item)]
    if not isinstance(description, dict):
        return []
    own = [str(description[key]) for key in (TARGET, OPAQUE) if key in description]
    return own + targets_in(list(description.values()))


def require_trust(description: Any, source: object, trust_code: bool) -> None:
    if not trust_code and (targets := dict.fromkeys(targets_in(description))):
        raise InputError(
            f"{source} names code that is not oidet's: {some(targets)}. Loading it imports and "
            "runs that code. If you trust the file, add --trust-code (to `oidet eval`: "
            "trust_code=true; in Python: trust_code=True)."
        )


def code_digest(description: Any) -> dict[str, str]:
    """For each package that a description names, a digest of its source. An installed library is
    known by its version, and code without a file, such as a notebook's, cannot be known."""
    packages = {target.partition(".")[0] for target in targets_in(description)} - {"oidet"}
    return {package: package_digest(package) for package in sorted(packages)}


def package_digest(package: str) -> str:
    module = sys.modules.get(package) or import_module(package)
    file = Path(getattr(module, "__file__", None) or "")
    if "site-packages" in file.parts and hasattr(module, "__version__"):
        return str(module.__version__)
    files = [f for folder in getattr(module, "__path__", ()) for f in Path(folder).rglob("*.py")]
    sources = [path.read_bytes() for path in sorted(files) or [file] if path.is_file()]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12] if sources else "unknown"


def import_path(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def _attributes(part: Part) -> dict[str, Any]:
    """Those that act as settings: plain values, a network's `input_size`, and its `loss`."""
    names = {name for holder in (part, *type(part).__mro__) for name in vars(holder)}
    found: dict[str, Any] = {}
    for name in sorted(names - {"training"}):
        value = getattr_static(part, name)
        if not name.startswith("_") and (value is None or type(value) in (bool, int, float, str)):
            found[name] = value
    if is_dataclass(size := getattr(part, "input_size", None)) and not isinstance(size, type):
        found["input_size"] = asdict(size)
    if isinstance(loss := getattr(part, "loss", None), Part):
        found["loss"] = describe(loss)
    return found


def _changes(part: Part) -> dict[str, Any]:
    before = vars(part).get("_as_built", {})
    return {k: v for k, v in _attributes(part).items() if k in before and before[k] != v}


def _takes_source(kind: type) -> bool:
    return "source" in signature(kind.__init__).parameters  # type: ignore[misc]


def _closed_over(function: Any) -> dict[str, Any]:
    """What tells apart two lambdas, local functions or bound methods of one name."""
    code, outer = function.__code__, getclosurevars(function)
    constants = [x for x in code.co_consts if not isinstance(x, type(code))]
    text = repr((code.co_code, code.co_names, describe(constants)))
    plain = {k: v for k, v in outer.globals.items() if not callable(v) and not ismodule(v)}
    return {
        "code": hashlib.sha256(text.encode()).hexdigest()[:12],
        "defaults": [function.__defaults__, function.__kwdefaults__],
        "self": getattr(function, "__self__", None),
        "variables": plain | dict(outer.nonlocals),
    }


def _describe_call(call: partial[Any], depth: int) -> dict[str, Any]:
    name = short_name(call.func)
    arguments = dict(call.keywords)
    if call.args or name:  # our defaults are written out, so that they are free to change
        takes = call.func.__init__ if isinstance(call.func, type) else call.func  # type: ignore[misc]
        parameters = list(signature(takes).parameters.values())[isinstance(call.func, type) :]
        arguments |= {p.name: value for p, value in zip(parameters, call.args, strict=False)}
        arguments = {p.name: p.default for p in parameters if p.default is not p.empty} | arguments
    return ({OURS: name} if name else {TARGET: import_path(call.func)}) | describe(arguments, depth)
