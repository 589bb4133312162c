"""Finds the Python objects that make up a model, and notices cheaply when they have changed.

The model may be serving meanwhile, so each container is copied in one step before it is read.
"""

import sys
import types
import weakref
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache, partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.capture import slots
from kuberefit.inference.capture.trace import TABLE_BYTES, is_plain, is_table

# How many plain objects deep a module's own state goes, and how far a path to the model is sought.
OWNED_DEPTH = 2
SOUGHT_DEPTH = 8
_NUMBERS_AND_TEXT = frozenset({type(None), bool, int, float, complex, str, bytes})
HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hook" in name)
# A model may hold its Receiver or its Publisher, which own threads and sockets.
_OURS = tuple(
    f"kuberefit.{name}"
    for name in ("inference.", "trainer.rank", "agent.", "receiver", "publisher", "client")
)
# A watch of this many entries takes about a tenth of a millisecond.
PART_ENTRIES = 4096


class Shape(Enum):
    """How an object holds others."""

    DICT = auto()
    LIST = auto()
    SET = auto()
    TUPLE = auto()
    ARRAY = auto()
    TENSOR = auto()
    MODULE = auto()
    INSTANCE = auto()
    FUNCTION = auto()
    CELL = auto()
    METHOD = auto()
    PARTIAL = auto()
    WEAK = auto()


_EXACT = {
    **dict.fromkeys([dict, OrderedDict, defaultdict], Shape.DICT),
    **dict.fromkeys([list, deque], Shape.LIST),
    **dict.fromkeys([types.SimpleNamespace, UserDict, UserList], Shape.INSTANCE),
    **dict.fromkeys([types.MethodType, types.BuiltinMethodType], Shape.METHOD),
    set: Shape.SET,
    np.ndarray: Shape.ARRAY,
    types.FunctionType: Shape.FUNCTION,
    types.CellType: Shape.CELL,
    partial: Shape.PARTIAL,
    weakref.ref: Shape.WEAK,
}


def _shape_of(cls: type) -> Shape | None:
    """Classify a type. None is for what is shared: values, classes, and state outside Python."""
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, Tensor):
        return Shape.TENSOR
    if issubclass(cls, torch.nn.Module):
        return Shape.MODULE
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return Shape.TUPLE
    package = str(cls.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or hasattr(cls, "__del__") or issubclass(cls, Enum):
        return None
    if is_ours(cls):
        return None
    try:
        object.__new__(cls)
    except TypeError:
        return None
    return Shape.INSTANCE


def is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith(_OURS)


def _slots_of(cls: type) -> tuple[Any, ...]:
    own = (base for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(s for b in own for s in vars(b).values() if type(s) is types.MemberDescriptorType)


shape_of: Callable[[Any], Shape | None] = cache(_shape_of)
slots_of: Callable[[Any], tuple[Any, ...]] = cache(_slots_of)


def slot_values(thing: object) -> dict[Any, Any]:
    values = {}
    for slot in slots_of(type(thing)):
        with suppress(AttributeError):  # It has not been set.
            values[slot] = slot.__get__(thing)
    return values


@cache
def global_names(code: types.CodeType) -> frozenset[str]:
    inner = (global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def contents(thing: Any, shape: Shape) -> Iterable[Any]:
    """List what `thing` holds, in one step wherever the serving thread could change that."""
    match shape:
        case Shape.DICT:
            return [*thing.values(), *thing]
        case Shape.LIST | Shape.SET | Shape.TUPLE:
            return list(thing)
        case Shape.MODULE:
            return [v for k, v in list(vars(thing).items()) if k not in HOOKS or v]
        case Shape.TENSOR | Shape.INSTANCE:
            state = list(getattr(thing, "__dict__", {}).values())
            return [*state, *slot_values(thing).values()] if slots_of(type(thing)) else state
        case Shape.FUNCTION:
            scope = thing.__globals__
            named = [scope[name] for name in global_names(thing.__code__) if name in scope]
            # A library's functions lead everywhere, and never to a model.
            near = [v for v in named if getattr(v, "__globals__", scope) is scope]
            return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *near]
        case Shape.CELL:
            return cell_contents(thing)
        case Shape.METHOD:
            return [thing.__self__, getattr(thing, "__func__", None)]
        case Shape.PARTIAL:
            return [thing.func, thing.args, thing.keywords]
        case Shape.WEAK:
            return [thing()]
    return []


def cell_contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable is not bound yet
        return []


def _is_constant(cls: Any) -> bool:
    """Whether the class hashes by value, so that its objects do not change and need no copy."""
    return cls.__hash__ not in (None, object.__hash__)


class Reach:
    """Walks a model and a loader. `owned` is the model's own state, and `outside` the rest."""

    def __init__(self, model: torch.nn.Module, load: object) -> None:
        self.owned: dict[int, Any] = {}
        self.outside: dict[int, Any] = {}
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        # By the id of a module's parameters, what counts in their place: FSDP2's shards.
        self.instead: dict[int, Any] = {
            id(module._parameters): module._parameters
            | {name: keeper.sharded_param for name, keeper in keepers.items()}
            for module, keepers in slots.fsdp_keepers(model).items()
        }
        self._walk_outside([load, *self._walk_owned(model)])

    def leading_to(self, targets: Iterable[int]) -> set[int]:
        """Find the outside objects from which any of `targets` can be reached."""
        found: set[int] = set()
        pending = [target for target in targets if target in self._holders]
        while pending:
            fresh = set(self._holders.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found

    def _walk_owned(self, model: torch.nn.Module) -> list[Any]:
        """Fill `owned`, and return the objects at which the model's own state ends."""
        beyond, owned = [], self.owned
        pending = deque([(model, Shape.MODULE, 0)])
        owned[id(model)] = model
        while pending:
            thing, shape, depth = pending.popleft()
            depth = 0 if shape is Shape.MODULE else depth + (shape is Shape.INSTANCE)
            for inner in contents(thing, shape):
                item = self.instead.get(id(inner), inner) if self.instead else inner
                cls = type(item)
                if cls in _NUMBERS_AND_TEXT or id(item) in owned or not (kind := shape_of(cls)):
                    continue
                foreign = depth == OWNED_DEPTH or _is_constant(cls)
                if kind is Shape.FUNCTION or (kind is Shape.INSTANCE and foreign):
                    beyond.append(item)
                elif kind is not Shape.ARRAY or item.nbytes <= TABLE_BYTES:
                    owned[id(item)] = item
                    pending.append((item, kind, depth))
        return beyond

    def _walk_outside(self, starts: list[Any]) -> None:
        pending = deque((start, 0, 0) for start in starts)
        while pending:
            thing, holder, depth = pending.popleft()
            if not (shape := shape_of(type(thing))):
                continue
            if holder:
                self._holders[id(thing)].append(holder)
            if id(thing) in self.owned or id(thing) in self.outside:
                continue
            self.outside[id(thing)] = thing
            if shape in (Shape.DICT, Shape.SET):
                for key in self.owned.keys() & [k for k in list(thing) if type(k) is int]:
                    self._holders[key].append(id(thing))  # it is keyed by id(parameter)
            depth += shape in (Shape.INSTANCE, Shape.FUNCTION)
            if depth <= SOUGHT_DEPTH:
                inner = (v for v in contents(thing, shape) if type(v) not in _NUMBERS_AND_TEXT)
                pending += ((item, id(thing), depth) for item in inner)


class Change(NamedTuple):
    holder: int
    # The attribute's name, or None for anything else about the holder.
    attribute: str | None
    # Whether entries changed in place, as an expert map's do. A log or a counter is not like that.
    rewritten: bool


# An object, and a function that lists what must stay the same in it.
Probe = tuple[Any, Callable[[Any], list[Any]]]


class Watch:
    """Notices changes in what `things` hold. With `tables`, also in tensors that can steer."""

    def __init__(
        self, things: Iterable[Any], tables: bool = False, probes: Iterable[Probe] = ()
    ) -> None:
        self._states: list[dict[str, Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Any] = []
        self._others = list(probes)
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
                    if shape is Shape.TENSOR and tables and is_watched_tensor(thing):
                        self._others.append((thing, _tensor))
                case Shape.ARRAY if is_watched_array(thing):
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
            if not _same(entries(holder.copy()), entries(then)):
                yield Change(id(holder), None, len(holder) == len(then))


def in_parts(things: Iterable[Any], tables: bool = False) -> list[Watch]:
    """Make watches of about PART_ENTRIES each. A single large container is not divided."""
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


def is_watched_tensor(tensor: Tensor) -> bool:
    return _is_table(tensor) or (is_plain(tensor) and not tensor.is_meta and tensor.numel() == 1)


def is_watched_array(array: Any) -> bool:
    return bool(array.size == 1 or (array.dtype.kind in "biu" and array.nbytes <= TABLE_BYTES))


def entries(holder: Any) -> list[Any]:
    if isinstance(holder, set):
        return sorted(holder, key=id)
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _slots(thing: Any) -> list[Any]:
    return list(slot_values(thing).values())


def _array(array: Any) -> list[Any]:
    return [array.tobytes()]


def _tensor(tensor: Tensor) -> list[Any]:
    return [tensor.item() if tensor.numel() == 1 else tensor.numpy(force=True).tobytes()]
