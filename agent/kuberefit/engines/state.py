"""Finds all that a module's post-load step may have made, wherever the step has put it.

A step leaves tensors in its module, but also in the quantisation method, in a kernel's object, in a
wrapper or in a closure. If one of those kept a copy of a weight, the engine would serve from the
copy while patches went to the weight. So each is known by its path from the module, and is put back
at the address that the same path led to before.
"""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import InstallFailed
from kuberefit.inference.capture.addresses import Noted, put_back
from kuberefit.inference.capture.slots import REGISTRIES, TensorSlot, fits, layout_of
from kuberefit.inference.capture.trace import is_plain
from kuberefit.net.protocol import some

_MAX_DEPTH, _MAX_ENTRIES = 10, 2048
_NUMBERS = (bool, int, float, str, bytes, Enum, torch.dtype, type(None))
# Other threads use the standard library's objects, such as loggers and queues.
_CLOSED = sys.stdlib_module_names - {"builtins", "collections", "functools", "types"}
_ABSENT = object()


class Link(NamedTuple):
    """A reference from a mapping or a sequence to an object."""

    holder: Any
    key: Any
    value: object

    def holds(self) -> bool:
        try:
            return self.holder[self.key] is self.value
        except LookupError:
            return False


class _Fields(MutableMapping[str, Any]):
    """The attributes of an object that has no dict for them."""

    def __init__(self, owner: object, names: Collection[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # The second is an empty cell's.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(name in self for name in self._names)


@cache
def _slots_of(kind: type) -> list[str]:
    own = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [key for each in own for key, it in each.items() if type(it) is MemberDescriptorType]


def _holders(value: Any) -> list[Any]:
    """Return the mappings and sequences in which an object has others."""
    if isinstance(value, dict | list | tuple):
        return [value] if len(value) <= _MAX_ENTRIES else []
    if isinstance(value, nn.Module):
        return [value._parameters, value._buffers, value._modules, vars(value)]
    if isinstance(value, FunctionType):
        return [value.__closure__ or (), value.__defaults__ or ()]
    if isinstance(value, CellType):
        return [_Fields(value, ["cell_contents"])]
    if isinstance(value, MethodType):
        return [(value.__self__,)]
    if isinstance(value, partial):
        return [(value.func, *value.args), value.keywords]
    if isinstance(value, type | ModuleType) or type(value).__module__.partition(".")[0] in _CLOSED:
        return []
    own = [vars(value)] if type(value).__dictoffset__ else []
    kind: type = type(value)
    return [*own, _Fields(value, names)] if (names := _slots_of(kind)) else own


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(holder) if isinstance(holder, list | tuple) else holder.items())


def _walk(module: nn.Module, stop: Collection[int]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield each object with its holders, under the shortest path, and the first of those."""
    seen, waiting = {id(module)}, deque[tuple[str, Any, int]]([("", module, 0)])
    while waiting:
        path, owner, depth = waiting.popleft()
        holders = _holders(owner)
        yield path, owner, holders
        children = {
            f"{path}{key}.": value
            for holder in (holders if depth < _MAX_DEPTH else ())
            for key, value in _entries(holder)
            if not isinstance(value, _NUMBERS)
            and key not in REGISTRIES
            # A parameter's loader leads back to the module and to the reload's own state.
            and not (isinstance(owner, Tensor) and callable(value))
        }
        for name in sorted(children):
            if id(value := children[name]) not in seen and id(value) not in stop:
                seen.add(id(value))
                waiting.append((name, value, depth + 1))


class Bounds:
    """Has the objects that belong to no one module: other layers, and what several can reach."""

    def __init__(self, model: nn.Module, modules: Collection[nn.Module]) -> None:
        # By id. It keeps them alive, so that no other object gets that id.
        self.objects: dict[int, object] = {id(module): module for module in modules}
        for module in model.modules() if modules else ():
            if next(module.parameters(), None) is not None:
                self.objects[id(module)] = module
        owned: dict[int, object] = {}
        for module in modules:
            for _, value, holders in _walk(module, self.objects):
                if id(value) in owned:
                    self.objects[id(value)] = value
                    holders.clear()
                owned[id(value)] = value


class ModuleState:
    """The tensors and numbers that a module leads to at one moment, by their paths."""

    def __init__(self, module: nn.Module, bounds: Bounds) -> None:
        self.slots: dict[str, TensorSlot] = {}
        self.numbers: dict[str, object] = {}
        self.types: dict[str, type] = {}
        self._saved = []
        for path, owner, holders in _walk(module, bounds.objects):
            self.types[path] = type(owner)
            for holder in holders:
                self._saved.append((path, holder, entries := _entries(holder)))
                for key, value in entries:
                    name = f"{path}{key}"
                    if isinstance(value, _NUMBERS):
                        self.numbers[name] = value
                    elif isinstance(value, Tensor) and is_plain(value) and not value.is_meta:
                        settable = {} if isinstance(holder, tuple) else holder
                        parameter = holder is module._parameters
                        self.slots[name] = TensorSlot(name, settable, key, value, parameter)
        with torch._C.DisableTorchFunction():
            self.noted = {name: Noted.of(slot) for name, slot in self.slots.items()}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: noted.memory for name, noted in self.noted.items()}

    def links_to(self, names: Collection[str]) -> list[Link]:
        """Return the references that lead from the module to the holders of those tensors."""
        return [
            Link(holder, key, value)
            for path, holder, entries in self._saved
            if any(name.startswith(path) for name in names)
            for key, value in entries
            if any(name.startswith(f"{path}{key}.") for name in names)
        ]

    def restore(self) -> None:
        """Make every object refer to what it did. The values of tensors stay as they are now."""
        with torch._C.DisableTorchFunction():
            for slot, memory, layout in self.noted.values():
                if layout_of(slot.tensor) != layout:
                    slot.tensor.data = memory
        for _, holder, entries in self._saved:
            if isinstance(holder, list):
                holder[:] = (value for _, value in entries)
            elif not isinstance(holder, tuple):
                for key in holder.keys() - dict(entries).keys():
                    del holder[key]
                for key, value in entries:
                    if holder.get(key, _ABSENT) is not value:
                        holder[key] = value

    def take_values_of(self, later: "ModuleState") -> None:
        """Copy each tensor that has moved since into its old memory, and leave it there.

        One that no longer fits is left alone, since a later hook may give it its last form.
        """
        with torch._C.DisableTorchFunction():
            fitting = [
                noted
                for name, noted in self.noted.items()
                if name in later.slots and fits(later.slots[name].tensor, noted.memory)
            ]
            if lost := put_back(fitting, later.slots):
                raise InstallFailed(
                    f"A post-load step has given different values to {some(lost)} and to a tensor "
                    "whose memory it had shared, so they cannot both keep their addresses."
                )


@contextmanager
def states_kept(modules: Iterable[nn.Module], bounds: Bounds) -> Iterator[None]:
    """Keep those modules' tensors at their addresses. After an error, all is as it was."""
    states = {module: ModuleState(module, bounds) for module in modules}
    try:
        yield
        for module, state in states.items():
            state.take_values_of(ModuleState(module, bounds))
    except BaseException:
        for state in states.values():
            state.restore()
        raise
