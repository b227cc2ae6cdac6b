"""The classes of a dataset or a model, and their hierarchy."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from oidet.errors import InputError
from oidet.ragged import Ragged, offsets_of

MAX_CLASSES = 32_000  # class indices are int16


def spelling(text: str) -> str:
    """What is left of an id or a name when letter case and word separators are set aside, and
    whether an accent is stored apart from its letter, as macOS does."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("_", " ").split())


def respellings(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ in nothing but their spelling."""
    return [group for group in _by_spelling(names) if len(group) > 1]


def _by_spelling(names: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[spelling(name)].append(name)
    return [groups[key] for key in sorted(groups)]


@dataclass(frozen=True)
class Classes:
    ids: tuple[str, ...]
    names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...] = ()
    """(child, parent) indices. A class may have several parents."""
    numbers: tuple[int, ...] = ()
    """COCO's category ids, where the data came with them."""
    frequencies: tuple[str, ...] = ()
    """For LVIS alone: each class's `r`, `c` or `f`, or nothing where its file does not say."""

    def __post_init__(self) -> None:
        if len(self.ids) > MAX_CLASSES:
            raise InputError(f"There are {len(self.ids):,} classes; the limit is {MAX_CLASSES:,}.")

    @classmethod
    def named(cls, names: Iterable[str], *, exact: bool = False) -> "Classes":
        """Classes that are known by name alone. The first of several spellings stands for all,
        unless `exact` makes each a class of its own."""
        groups = _by_spelling(names)
        ids = tuple(name for group in groups for name in (group if exact else group[:1]))
        return cls(ids, ids)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Classes":
        return cls(
            tuple(plain["ids"]),
            tuple(plain["names"]),
            tuple((child, parent) for child, parent in plain["edges"]),
            tuple(plain["numbers"]),
            tuple(plain.get("frequencies", ())),
        )

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    def __len__(self) -> int:
        return len(self.ids)

    def candidates(self, text: str) -> list[int]:
        """The classes that `text` may mean: by id, else by name, else by either's spelling."""
        by_id, by_name, by_spelling = self._lookups
        return by_id.get(text) or by_name.get(text) or by_spelling.get(spelling(text), [])

    def find(self, text: str) -> int:
        found = self.candidates(text)
        if len(found) > 1:
            ids = " and ".join(self.ids[i] for i in found)
            raise InputError(f"the name {text!r} belongs to both {ids}; use the id")
        if not found:
            close = get_close_matches(text[:200], self.names, 1, 0.75)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise InputError(f"unknown class {text!r}, not among the {len(self)} listed{hint}")
        return found[0]

    def indices_in(self, other: "Classes", *, by_name: bool = False) -> np.ndarray:
        """Each class's index in `other` by id, or -1. With `by_name`, a name will do too."""
        index = np.full(len(self), -1, np.int16)
        own_ids = set(self.ids)
        for i, (class_id, name) in enumerate(zip(self.ids, self.names, strict=True)):
            found = other.candidates(class_id)
            if by_name:
                found = found or other.candidates(name)
            else:
                found = [j for j in found if spelling(other.ids[j]) == spelling(class_id)]
            if len(found) != 1:
                continue
            # Where Q and q are both classes here, the other's Q is not also our q.
            theirs = other.ids[found[0]]
            if theirs == class_id or theirs not in own_ids:
                index[i] = found[0]
        return index

    def paired_with(self, other: "Classes") -> np.ndarray:
        """Each class's index in `other`, or -1. Ids are paired first. Of the classes that are then
        left on both sides, two are paired if they alone have their name."""
        index = self.indices_in(other)
        left: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for i in np.flatnonzero(index < 0).tolist():
            left[spelling(self.names[i])][0].append(i)
        for i in np.setdiff1d(np.arange(len(other)), index).tolist():
            left[spelling(other.names[i])][1].append(i)
        for ours, theirs in left.values():
            if len(ours) == len(theirs) == 1:
                index[ours] = theirs
        return index

    @cached_property
    def ancestors(self) -> Ragged:
        """For each class, itself and then all classes above it."""
        return self._reach(self.edges)

    @cached_property
    def descendants(self) -> Ragged:
        """For each class, itself and then all classes below it."""
        return self._reach([(parent, child) for child, parent in self.edges])

    def with_edges(self, edges: Iterable[tuple[int, int]]) -> "Classes":
        """With this hierarchy. A cycle is refused now, while the caller can name its file."""
        linked = replace(self, edges=tuple(edges))
        linked._reach(linked.edges)
        return linked

    def with_descendants(self, wanted: Sequence[str]) -> np.ndarray:
        """Sorted indices of the classes with these ids or names, and of all below them."""
        return np.unique(self.descendants.expand(np.array([self.find(w) for w in wanted]))[1])

    def subset(self, keep: np.ndarray) -> "Classes":
        new = {old: i for i, old in enumerate(keep.tolist())}
        return Classes(
            tuple(self.ids[i] for i in new),
            tuple(self.names[i] for i in new),
            tuple((new[a], new[b]) for a, b in self.edges if a in new and b in new),
            tuple(self.numbers[i] for i in new if self.numbers),
            tuple(self.frequencies[i] for i in new if self.frequencies),
        )

    @cached_property
    def _lookups(self) -> tuple[dict[str, list[int]], ...]:
        by_id, by_name, by_spelling = defaultdict(list), defaultdict(list), defaultdict(list)
        for i, (class_id, name) in enumerate(zip(self.ids, self.names, strict=True)):
            by_id[class_id].append(i)
            by_name[name].append(i)
            for key in {spelling(class_id), spelling(name)}:
                by_spelling[key].append(i)
        return by_id, by_name, by_spelling

    def _reach(self, edges: Iterable[tuple[int, int]]) -> Ragged:
        links: dict[int, list[int]] = {i: [] for i in range(len(self))}
        for source, target in edges:
            links[source].append(target)
        reached: dict[int, set[int]] = defaultdict(set)
        try:
            for i in TopologicalSorter(links).static_order():
                reached[i] = set(links[i]).union(*(reached[j] for j in links[i]))
        except CycleError as error:
            loop = " > ".join(self.names[i] for i in error.args[1])
            raise InputError(f"the hierarchy has a cycle: {loop}") from None
        pairs = [(i, j) for i in links for j in (i, *sorted(reached[i]))]
        owner, items = np.array(pairs, np.int16).reshape(-1, 2).T
        return Ragged(offsets_of(owner, len(self)), items.copy())
