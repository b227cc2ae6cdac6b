"""Class lists, and Google's nested hierarchy."""

import csv
import json
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oidet.classes import Classes
from oidet.errors import InputError, some
from oidet.tables.reader import Column, Source, Table, read_table
from oidet.tables.text_files import read_json, read_yaml

MAX_DEPTH = 100
MAX_ENTRIES = 1_000_000
HierarchySource: TypeAlias = str | PathLike[str] | Mapping[str, Any]

_ID = Column("LabelName", aliases=("mid", "label", "class id", "label id", "id", "class", "code"))
_NAME = Column("DisplayName", aliases=("name", "class name", "description"))
_NUMBER = Column("Number", aliases=("index",), required=False, may_be_empty=True)


class Tree(NamedTuple):
    source: str
    links: list[tuple[str, str | None]]
    """(class, parent) as the file spells them. Classes below the root have no parent."""


def read_classes(source: Source) -> Classes:
    return read_class_list(source)[0]


def read_class_list(source: Source) -> tuple[Classes, bool]:
    """Ids and names, or names alone; and whether a third column numbers them, as in TSD's
    `cls-label-description.csv`. If so, that is their order."""
    table = read_table(source, "classes", (_ID, _NAME, _NUMBER), header_optional=True)
    ids = table.text[_ID.name].rows()
    names = table.text.get(_NAME.name, table.text[_ID.name]).rows()
    if not ids:
        raise InputError(f"{table.name} lists no classes.")
    if len(repeats := np.flatnonzero(table.text[_ID.name].codes != np.arange(len(ids)))):
        raise table.refusal(repeats[0], f"the class {ids[repeats[0]]!r} is listed twice")
    numbered = _numbered_order(table)
    order = numbered or range(len(ids))
    return Classes(tuple(ids[i] for i in order), tuple(names[i] for i in order)), bool(numbered)


def _numbered_order(table: Table) -> list[int]:
    cells = table.text[_NUMBER.name].rows() if _NUMBER.name in table.text else []
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    for place, row in enumerate(order, int(0 not in numbers)):
        if numbers[row] != place:
            cause = f"the third column must number the classes, but has {cells[row]} for {place}"
            raise table.refusal(row, cause)
    return order


def read_tree(source: HierarchySource) -> Tree:
    """Google's form, in which `Subcategory` is followed, never `Part`, and the root is skipped; or
    plain nesting, such as `{"animal": ["cat", {"dog": ["pug"]}]}`, in JSON or YAML."""
    name = "hierarchy" if isinstance(source, Mapping) else str(source)
    tree = Tree(name, [])

    def fields(node: Any) -> tuple[str, list[Any]]:
        keys = {str(k).casefold(): v for k, v in node.items()} if isinstance(node, Mapping) else {}
        label, children = keys.get("labelname"), keys.get("subcategory") or []
        if not isinstance(label, str) or not isinstance(children, list):
            raise InputError(
                f"{name}: each entry needs a LabelName and may have a Subcategory list, "
                f"but one is {str(node)[:80]}"
            )
        return label.strip(), children

    def walk(children: list[Any], parent: str | None, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if len(tree.links) > MAX_ENTRIES:
            raise InputError(f"{name} has more than the limit of {MAX_ENTRIES:,} entries.")
        for label, below in map(fields, children):
            tree.links.append((label, parent))
            walk(below, label, depth + 1)

    data = source if isinstance(source, Mapping) else _read_nested(Path(source))
    if not isinstance(data, Mapping) or "labelname" not in (str(k).casefold() for k in data):
        data = {"LabelName": "", "Subcategory": _as_googles(name, data, [MAX_ENTRIES])}
    walk(fields(data)[1], None, 0)
    if not tree.links:
        raise InputError(f"{name} has no classes: its root needs a Subcategory list.")
    return tree


def _read_nested(path: Path) -> Any:
    return read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)


def _as_googles(source: str, node: Any, room: list[int], depth: int = 0) -> list[dict[str, Any]]:
    """`room` counts the entries down, since YAML's aliases can make millions of a few lines."""
    room[0] -= 1
    if room[0] < 0 or depth > MAX_DEPTH:
        raise InputError(
            f"{source} is over the limit of {MAX_ENTRIES:,} entries or {MAX_DEPTH} levels."
        )
    if isinstance(node, list):
        return [entry for item in node for entry in _as_googles(source, item, room, depth + 1)]
    if not isinstance(node, Mapping):
        return [] if node in (None, "") else [{"LabelName": str(node)}]
    if "labelname" in (str(key).casefold() for key in node):
        return [dict(node)]
    if "subcategory" in (str(key).casefold() for key in node):
        raise InputError(f"{source}: an entry with a Subcategory list needs a LabelName.")
    return [
        {"LabelName": str(name), "Subcategory": _as_googles(source, below, room, depth + 1)}
        for name, below in node.items()
    ]


def with_parents(classes: Classes, tree: Tree) -> Classes:
    """Like `with_hierarchy`, but classes that only the tree names are added."""
    labels = [label for label, _ in tree.links]
    new = Classes.named(label for label in labels if not classes.candidates(label)).ids
    if not any(map(classes.candidates, labels)):
        raise InputError(
            f"{tree.source} names none of the dataset's classes: {some(classes.names)}."
        )
    first = max(classes.numbers, default=0) + 1
    numbers = classes.numbers and (*classes.numbers, *range(first, first + len(new)))
    bands = classes.frequencies and classes.frequencies + ("",) * len(new)
    return with_hierarchy(Classes(classes.ids + new, classes.names + new, (), numbers, bands), tree)


def with_hierarchy(classes: Classes, tree: Tree) -> Classes:
    try:
        index = {label: classes.find(label) for label, _ in tree.links}
        edges = {(index[child], index[parent]) for child, parent in tree.links if parent}
        linked = replace(classes, edges=tuple(sorted(edges)))
        linked.ancestors  # noqa: B018 - finds cycles while the file can still be named
    except InputError as error:
        raise InputError(f"{tree.source}: {error}.") from None
    return linked


def write_classes(path: Path, classes: Classes) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            zip(classes.ids, classes.names, strict=True)
        )


def write_hierarchy(path: Path, classes: Classes) -> None:
    def node(i: int) -> dict[str, Any]:
        below = [node(child) for child, parent in classes.edges if parent == i]
        return {"LabelName": classes.ids[i]} | ({"Subcategory": below} if below else {})

    tops = sorted(set(range(len(classes))) - {child for child, _ in classes.edges})
    root = {"LabelName": "/m/0bl9f", "Subcategory": [node(i) for i in tops]}
    path.write_text(json.dumps(root, indent=1), encoding="utf-8")
