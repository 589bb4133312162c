"""Notices, cheaply, when Python state has changed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.capture.isolation.reach import Shape, cell_contents, shape_of, slot_values
from kuberefit.capture.tracing.trace import is_plain, is_table

# A watch of this many entries takes about a tenth of a millisecond.
PART_ENTRIES = 4096


class Change(NamedTuple):
    holder: int
    # The attribute's name, or None for anything else about the holder.
    attribute: str | None
    # Whether entries changed in place, as an expert map's do. A log or a counter is not like that.
    rewritten: bool


class Watch:
    """Holds what each of `things` holds now. With `tables`, small integer tensors' values too."""

    def __init__(self, things: Iterable[Any], tables: bool = False) -> None:
        self._states: list[dict[str, Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._others: list[tuple[Any, Callable[[Any], list[Any]]]] = []
        for thing in things:
            match shape_of(type(thing)):
                case Shape.DICT:
                    self._dicts.append(thing)
                case Shape.LIST | Shape.SET:
                    self._sequences.append(thing)
                case Shape.MODULE | Shape.INSTANCE | Shape.TENSOR as shape:
                    self._states.append(getattr(thing, "__dict__", {}))
                    if shape is Shape.INSTANCE and slot_values(thing):
                        self._others.append((thing, _slots))
                    if shape is Shape.TENSOR and tables and _is_table(thing):
                        self._others.append((thing, _tensor))
                case Shape.ARRAY if thing.dtype.kind in "biu" and is_table(
                    torch.bool, thing.nbytes
                ):
                    self._others.append((thing, _array))
                case Shape.CELL:
                    self._others.append((thing, cell_contents))
        self._ignored: set[Change] = set()
        mappings = [*self._states, *self._dicts]
        self._empty = [each for each in (*mappings, *self._sequences) if not each]
        self._mappings = [each for each in mappings if each]
        self._iterables = [each for each in (*self._dicts, *self._sequences) if each]
        self._sizes, self._flat = self._sizes_now(), list(self._flatten())
        self.entries = len(self._flat)
        self._then = [
            [holder.copy() for holder in holders]
            for holders in (self._states, self._dicts, self._sequences)
        ]
        self._read = [read(thing) for thing, read in self._others]

    def ignore(self, changes: Iterable[Change]) -> None:
        self._ignored.update(changes)

    def changes(self) -> set[Change]:
        found = {
            Change(id(thing), None, read in (_array, _tensor) or _are_tables(then))
            for (thing, read), then in zip(self._others, self._read, strict=True)
            if not _same(read(thing), then)
        }
        same = not any(self._empty) and self._sizes_now() == self._sizes
        if not (same and all(map(is_, self._flatten(), self._flat))):
            found.update(self._differences())
        return found - self._ignored

    def _sizes_now(self) -> list[int]:
        return list(map(len, chain(self._mappings, self._iterables)))

    def _flatten(self) -> Iterator[Any]:
        return chain.from_iterable(chain(map(dict.values, self._mappings), self._iterables))

    def _differences(self) -> Iterable[Change]:
        states, dicts, sequences = self._then
        for state, then in zip(self._states, states, strict=True):
            now = state.copy()
            if now.keys() != then.keys() or not all(map(is_, now.values(), then.values())):
                for name in now.keys() | then.keys():
                    pair = [now.get(name, self), then.get(name, self)]
                    if not _same(pair[:1], pair[1:]):
                        yield Change(id(state), name, _are_tables(pair))
        for holder, then in zip([*self._dicts, *self._sequences], dicts + sequences, strict=True):
            if not _same(_entries(holder.copy()), _entries(then)):
                yield Change(id(holder), None, len(holder) == len(then))


def in_parts(things: Iterable[Any], tables: bool = False) -> list[Watch]:
    """Watches of about PART_ENTRIES each, but for those of a single large container."""
    parts: list[list[Any]] = [[]]
    room = PART_ENTRIES
    for thing in things:
        size = 1 + _entries_in(thing)
        if size > room:
            parts.append([])
            room = PART_ENTRIES
        parts[-1].append(thing)
        room -= size
    return [Watch(part, tables) for part in parts if part]


def _entries_in(thing: Any) -> int:
    match shape_of(type(thing)):
        case Shape.DICT:
            return 2 * len(thing)
        case Shape.LIST | Shape.SET:
            return len(thing)
        case Shape.MODULE | Shape.INSTANCE | Shape.TENSOR:
            return len(getattr(thing, "__dict__", ()))
    return 0


def _same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(
        a is b or (type(a) is type(b) and type(a) in (int, float, str, bytes) and a == b)
        for a, b in zip(now, then, strict=True)
    )


def _are_tables(values: list[Any]) -> bool:
    return all(
        isinstance(value, list | tuple | dict | np.ndarray) or _is_table(value) for value in values
    )


def _is_table(value: Any) -> bool:
    if not isinstance(value, Tensor) or not is_plain(value) or value.is_meta:
        return False
    return is_table(value.dtype, value.nbytes)


def _entries(holder: Any) -> list[Any]:
    if isinstance(holder, set):
        return sorted(holder, key=id)
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _slots(thing: Any) -> list[Any]:
    return list(slot_values(thing).values())


def _array(array: Any) -> list[Any]:
    return [array.tobytes()]


def _tensor(tensor: Tensor) -> list[Any]:
    return [tensor.numpy(force=True).tobytes()]
