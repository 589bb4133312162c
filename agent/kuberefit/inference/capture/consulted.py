"""Finds the state that a loader can read, from the names in the code that it ran.

`reach` walks what a model and a loader hold. This adds what they only name: a class's attribute, a
module's variable, the environment. It also tells which of the model's attributes the loader cannot
read, so that those which a forward pass keeps changing can be let be.
"""

import os
import sys
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from kuberefit.inference.capture.reach import (
    Change,
    Probe,
    Shape,
    Watch,
    contents,
    entries,
    in_parts,
    is_ours,
    is_watched_array,
    is_watched_tensor,
    shape_of,
    slot_values,
)
from kuberefit.inference.capture.trace import is_plain

# The code that has run, with its globals.
Executed = dict[types.CodeType, dict[str, Any]]

_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "kuberefit"})
# What torch reads of a module on the loader's behalf.
_REGISTRIES = frozenset({"_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"})
_ENVIRONMENT = frozenset({"environ", "environb", "getenv"})
_READS_FILES = frozenset({"open", "read_text", "read_bytes", "listdir", "iterdir", "scandir"})
_LOOKS_FOR_FILES = frozenset({"exists", "isfile", "is_file", "isdir", "is_dir", "stat"})
_VALUES = (type(None), bool, int, float, complex, bytes)
_PROBES_IN_A_WATCH = 64


@contextmanager
def recording(executed: Executed | None) -> Iterator[None]:
    """Note each function that this thread calls, but for those of an import."""
    if executed is None:
        yield
        return

    importing = False

    def note(frame: types.FrameType, event: str, argument: object) -> Any:
        nonlocal importing
        if event == "return":
            importing = False
        elif event == "call" and not importing:
            if frame.f_code.co_name != "<module>":
                executed[frame.f_code] = frame.f_globals
                return None
            # Only this frame is followed to its end.
            importing, frame.f_trace_lines = True, False
            return note
        return None if event == "call" else note

    outer = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(outer)


class Consulted:
    """Walks from the loader and the model along the names in the loader's code.

    `watched` has the ids of the objects that other watches cover.
    """

    def __init__(self, executed: Executed, roots: Iterable[object], watched: Container[int]):
        own = {
            code: scope
            for code, scope in executed.items()
            if not _is_library(scope.get("__name__"))
        }
        self._code, self._watched = own.keys(), watched
        # Whether it is known that only kuberefit's and torch's code has run.
        self.only_libraries = bool(executed) and not own
        called = {name for code in own for name in code.co_names}
        self._texts = {text for code in own for text in code.co_consts if type(text) is str}
        self._names = called | self._texts | _REGISTRIES
        self._computes_names = "getattr" in called
        self._reads_all = not called.isdisjoint(("vars", "__dict__"))
        # No watch notices a file's change, so only another dry run can.
        self.reads_files = not called.isdisjoint(_READS_FILES)
        self.looks_for_files = not called.isdisjoint(_LOOKS_FOR_FILES)
        self._reached: dict[int, object] = {}
        self._probes: list[Probe] = []
        self._unwatched: list[object] = []
        if not called.isdisjoint(_ENVIRONMENT):
            self._probes.append((os.environb, lambda now: [*chain(*now.items())]))
        pending = deque(roots)
        for scope in {id(scope): scope for scope in own.values()}.values():
            names = {name for code, its in own.items() if its is scope for name in code.co_names}
            pending += self._namespace(scope, names)
        while pending:
            if type(thing := pending.popleft()) is str:
                self._texts.add(thing)
            elif type(thing) not in _VALUES and id(thing) not in self._reached:
                self._reached[id(thing)] = thing
                pending += self._visit(thing)
        starts = range(0, len(self._probes), _PROBES_IN_A_WATCH)
        self.watches = in_parts(self._unwatched, tables=True)
        self.watches += [Watch((), probes=self._probes[n : n + _PROBES_IN_A_WATCH]) for n in starts]

    def reaches_unwatched_values(self, model: Container[int]) -> bool:
        """Whether a table may come from a tensor, an array or a buffer that no watch compares.

        `model` has the identities of the model's own storages, of which the trace has taken note.
        """

        def is_unwatched(thing: Any) -> bool:
            if (shape := shape_of(type(thing))) is Shape.ARRAY:
                return not is_watched_array(thing)
            if shape is None:
                return _is_writable_buffer(thing)
            own = shape is not Shape.TENSOR or not is_plain(thing)
            return not (own or thing.untyped_storage()._cdata in model or is_watched_tensor(thing))

        return any(map(is_unwatched, self._reached.values()))

    def can_read(self, change: Change) -> bool:
        if (name := change.attribute) is None:
            return change.holder in self._reached
        built = self._computes_names and any(len(t) > 2 and t in name for t in self._texts)
        return name in self._names or self._reads_all or built

    def _visit(self, thing: Any) -> Iterable[object]:
        """Watch an object unless that is done, and return what the loader can reach from it."""
        # isinstance() would ask a proxy for its class, and a lazy one would then load.
        if issubclass(kind := type(thing), types.ModuleType):
            state = _state_of(thing)
            return () if _is_library(state.get("__name__")) else self._namespace(state, self._names)
        if issubclass(kind, type):
            own = () if _is_library(thing.__module__) else self._namespace(vars(thing), self._names)
            return [*own, *thing.__bases__]
        if is_ours(kind):
            return ()
        shape, is_new = shape_of(kind), id(thing) not in self._watched
        if shape is Shape.FUNCTION:
            ran = thing.__code__ in self._code
            return (thing.__closure__, thing.__defaults__, thing.__kwdefaults__) if ran else ()
        if shape not in (None, Shape.MODULE, Shape.INSTANCE):
            self._unwatched += [thing] * is_new
            return [*contents(thing, shape), kind]
        found: list[object] = [kind]
        if issubclass(kind, dict | list | set):
            self._probes.append((thing, entries))
            found += entries(thing)
        if shape is Shape.INSTANCE and (slotted := slot_values(thing)):
            self._unwatched += [thing] * is_new
            found += [value for slot, value in slotted.items() if slot.__name__ in self._names]
        state = _state_of(thing)
        if is_new and state:
            return [*found, *self._namespace(state, self._names)]
        return [*found, *(state.get(name) for name in self._names.intersection(list(state)))]

    def _namespace(self, state: Mapping[str, object], names: set[str]) -> list[object]:
        """Watch the named entries, and the count of all, which shows one that is added."""
        read: Callable[[Any], list[Any]] = partial(_named, list(names.intersection(list(state))))
        self._reached[id(state)] = state
        self._probes.append((state, read))
        return read(state)


def _named(names: list[str], state: Mapping[str, object]) -> list[object]:
    return [len(state), *map(state.get, names)]


def _state_of(thing: object) -> dict[str, object]:
    """Return an object's attributes, without running a `__getattr__` of its own."""
    try:
        state = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return state if isinstance(state, dict) else {}


def _is_writable_buffer(thing: Any) -> bool:
    try:
        with memoryview(thing) as view:
            return not view.readonly
    except (TypeError, ValueError):
        return False


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
