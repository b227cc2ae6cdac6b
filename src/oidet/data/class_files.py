"""Class lists, and Google's nested hierarchy."""

import csv
import json
from collections.abc import Mapping
from itertools import count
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
    repeats = np.flatnonzero(table.text[_ID.name].codes != np.arange(len(ids)))
    if len(repeats):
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
    for place, row in enumerate(order, start=0 if 0 in numbers else 1):
        if numbers[row] != place:
            cause = f"the third column must number the classes, but has {cells[row]} for {place}"
            raise table.refusal(row, cause)
    return order


def read_tree(source: HierarchySource) -> Tree:
    """Google's form, in which `Subcategory` is followed, never `Part`, and the root is skipped; or
    plain nesting, such as `{"animal": ["cat", {"dog": ["pug"]}]}`, in JSON or YAML."""
    name = "hierarchy" if isinstance(source, Mapping) else str(source)
    links: list[tuple[str, str | None]] = []
    visits = count(1)  # YAML's aliases can make millions of entries of a few lines

    def require_room(depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if next(visits) > MAX_ENTRIES:
            raise InputError(f"{name} has more than the limit of {MAX_ENTRIES:,} entries.")

    def walk_googles(node: Any, parent: str | None, depth: int) -> None:
        require_room(depth)
        label, children = _google_entry(name, node)
        links.append((label, parent))
        for child in children:
            walk_googles(child, label, depth + 1)

    def walk_plain(node: Any, parent: str | None, depth: int) -> None:
        require_room(depth)
        if isinstance(node, list):
            for item in node:
                walk_plain(item, parent, depth + 1)
        elif "labelname" in _keys(node):
            walk_googles(node, parent, depth)
        elif "subcategory" in _keys(node):
            raise InputError(f"{name}: an entry with a Subcategory list needs a LabelName.")
        elif isinstance(node, Mapping):
            for label, below in node.items():
                links.append((str(label).strip(), parent))
                walk_plain(below, str(label).strip(), depth + 1)
        elif node not in (None, ""):
            links.append((str(node).strip(), parent))

    data = source if isinstance(source, Mapping) else _read_nested(Path(source))
    if "labelname" in _keys(data):
        for child in _google_entry(name, data)[1]:
            walk_googles(child, None, 1)
    else:
        walk_plain(data, None, 0)
    if not links:
        raise InputError(f"{name} has no classes: its root needs a Subcategory list.")
    return Tree(name, links)


def _read_nested(path: Path) -> Any:
    return read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)


def _keys(node: Any) -> dict[str, Any]:
    """A mapping with its keys in lower case. Anything else has none."""
    return {str(k).casefold(): v for k, v in node.items()} if isinstance(node, Mapping) else {}


def _google_entry(source: str, node: Any) -> tuple[str, list[Any]]:
    keys = _keys(node)
    label, children = keys.get("labelname"), keys.get("subcategory") or []
    if not isinstance(label, str) or not isinstance(children, list):
        raise InputError(
            f"{source}: each entry needs a LabelName and may have a Subcategory list, "
            f"but one is {str(node)[:80]}"
        )
    return label.strip(), children


def with_parents(classes: Classes, tree: Tree) -> Classes:
    """Like `with_hierarchy`, but classes that only the tree names are added."""
    labels = [label for label, _ in tree.links]
    new = Classes.named(label for label in labels if not classes.candidates(label)).ids
    if not any(map(classes.candidates, labels)):
        raise InputError(
            f"{tree.source} names none of the dataset's classes: {some(classes.names)}."
        )
    numbers, bands = classes.numbers, classes.frequencies
    if numbers:
        numbers += tuple(range(max(numbers) + 1, max(numbers) + 1 + len(new)))
    if bands:
        bands += ("",) * len(new)
    return with_hierarchy(Classes(classes.ids + new, classes.names + new, (), numbers, bands), tree)


def with_hierarchy(classes: Classes, tree: Tree) -> Classes:
    try:
        index = {label: classes.find(label) for label, _ in tree.links}
        edges = {(index[child], index[parent]) for child, parent in tree.links if parent}
        return classes.with_edges(sorted(edges))
    except InputError as error:
        raise InputError(f"{tree.source}: {error}.") from None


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
