"""Makes a shadow: a copy of a model with placeholders for tensors, and a loader bound to it.

The loader runs on the copy, so the live model never changes, not even its attributes. A loader is
any callable, so it is copied too, with each closure, global and object that leads to the model.
"""

import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.capture import placeholder
from kuberefit.inference.capture.operators import area_of
from kuberefit.inference.capture.reach import (
    HOOKS,
    Change,
    Reach,
    Shape,
    Watch,
    contents,
    global_names,
    in_parts,
    shape_of,
    slot_values,
)
from kuberefit.inference.capture.trace import Area, Trace, constant_of, is_plain
from kuberefit.inference.guard import BlockedForward

_CONTAINERS = (Shape.DICT, Shape.LIST, Shape.SET, Shape.CELL)
_VALUES = (type(None), int, float, str, bytes, torch.dtype, torch.device, torch.Size, np.ndarray)
_DESCRIBED_DEPTH = 6
_GONE = object()


class _Held:
    """Stands for an object by its id, which stays its own since it is kept alive."""

    def __init__(self, thing: object) -> None:
        self._thing = thing

    def __repr__(self) -> str:
        return f"object {id(self._thing)}"


class Shadow:
    """Holds the copies of a model and its loader, and tells what the loader has changed."""

    def __init__(
        self,
        model: torch.nn.Module,
        load: Callable[..., Any],
        live: Iterable[Tensor],
        trace: Trace,
        private: bool,
    ) -> None:
        """With `private`, it also copies what the loader may change outside the model."""
        reach = Reach(model, load)
        self._trace = trace
        self._copies: dict[int, Any] = {}
        self._unfilled: list[tuple[Any, Any, Shape]] = []
        self._stand_ins: list[tuple[placeholder.Placeholder, Area]] = []
        self._keyed: list[tuple[Any, list[Any]]] = []
        # By the id of a copy of a function's globals, the real ones.
        self._scopes: dict[int, dict[str, Any]] = {}
        self._owned, self._instead = reach.owned, reach.instead
        # A scripted module holds its tensors where the walk does not go.
        found = reach.owned | {id(tensor): tensor for tensor in live}
        self.tensors = [t for t in found.values() if isinstance(t, Tensor) and is_plain(t)]
        for tensor in self.tensors:
            trace.own(tensor)
        trace.untouchable = {
            key
            for key, thing in reach.owned.items()
            if isinstance(thing, torch.nn.Module)
            or (isinstance(thing, Tensor) and not is_plain(thing))
        }
        views = [k for k, v in reach.outside.items() if isinstance(v, Tensor) and trace.find(v)]
        self._copied = around = {*reach.owned, *views, *reach.leading_to([*reach.owned, *views])}
        if private:
            mutable = [k for k, v in reach.outside.items() if shape_of(type(v)) in _CONTAINERS]
            self._copied = {*around, *mutable, *reach.leading_to(mutable)}
        # What the loader may consult. It is noted first, so that no change can slip in unseen.
        self.owned = in_parts(() if private else reach.owned.values())
        self.outside = in_parts(() if private else reach.outside.values(), tables=True)
        self.model: torch.nn.Module = self._copy(model)
        self.load: Callable[..., Any] = self._copy(load)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        for holder, entries in self._keyed:  # a key can be hashed only once it is filled
            holder.clear()
            holder.update(entries)
        self._own = Watch(made for key, made in self._copies.items() if key in around)
        self._reach = reach  # ids stay theirs only while they live

    def changes(self, bookkeeping: Container[str]) -> dict[tuple[int, str | None], object]:
        """Describe the state of the model's that the loader has changed, as an install must too.

        A key is the id of a live object, with its attribute or else None.
        """
        changes = {(change.holder, change.attribute) for change in self._own.changes()}
        for key, made in self._copies.items() if changes else ():
            if not isinstance(made, torch.nn.Module) or key not in self._owned:
                continue
            state, before = vars(made), vars(self._owned[key])
            for name, value in state.items():
                if name in bookkeeping or (name not in before and _is_cached(made, name)):
                    changes -= {(id(state), name), (id(value), None)}
        if not changes:
            return {}
        live = {id(made): key for key, made in self._copies.items()}
        states = {id(vars(m)): key for key, m in self._copies.items() if hasattr(m, "__dict__")}
        found: dict[tuple[int, str | None], object] = {}
        for holder, attribute in changes:
            made = self._copies[key := (states if holder in states else live)[holder]]
            if attribute is not None:
                now = vars(made).get(attribute, _GONE)
            elif (shape := shape_of(type(made))) in (Shape.SET, Shape.ARRAY, None):
                now = made.copy()
            else:
                now = list(contents(made, shape))
            found[key, attribute] = self._describe(now, live, depth=0)
        return found

    def _describe(self, value: Any, live: dict[int, int], depth: int) -> object:
        """Put areas for placeholders, and ids for live objects. A new object equals no other."""
        if isinstance(value, Tensor) and id(value) not in live:
            return area_of(self._trace, value) or constant_of(value)
        if isinstance(value, Tensor | torch.nn.Module) and id(value) in live:
            return "live", live[id(value)]
        if type(value) in (list, tuple, dict, set) and depth < _DESCRIBED_DEPTH:
            items = value.items() if type(value) is dict else value
            own = [self._describe(item, live, depth + 1) for item in items]
            return type(value), sorted(own, key=repr) if type(value) is set else own
        return value if isinstance(value, _VALUES) else ("live", live.get(id(value), _Held(value)))

    def notes(self) -> set[Change]:
        """Return what the loader has changed outside the model, and watch on from there."""
        if changes := {change for watch in self.outside for change in watch.changes()}:
            self.outside = in_parts(self._reach.outside.values(), tables=True)
        return changes

    def live_globals(self, scope: dict[str, Any]) -> dict[str, Any]:
        return self._scopes.get(id(scope), scope)

    @property
    def watched(self) -> set[int]:
        """The ids of the live objects that `owned` and `outside` watch."""
        return {*self._owned, *self._reach.outside}

    def rebound(self) -> Iterator[Area]:
        """Yield what each `tensor.data = ...` was given."""
        return (t._area for t, own in self._stand_ins if t._area is not own)

    def _copy(self, thing: Any) -> Any:
        key = id(thing)
        if key not in self._copied:
            return thing
        if key not in self._copies:
            shape = shape_of(type(thing))
            assert shape is not None
            self._copies[key] = made = self._make(thing, shape)
            if made is not thing:
                self._unfilled.append((thing, made, shape))
        return self._copies[key]

    def _key(self, key: Any) -> Any:
        if type(key) is int and key in self._owned:
            return id(self._copy(self._owned[key]))
        return self._copy(key)

    def _make(self, thing: Any, shape: Shape) -> Any:
        """Copy one object. What can change starts empty and is filled later, to allow cycles."""
        copy = self._copy
        match shape:
            case Shape.DICT | Shape.LIST | Shape.SET | Shape.ARRAY:
                return thing.copy()
            case Shape.MODULE:
                return object.__new__(type(thing))
            case Shape.INSTANCE:
                if type(thing) is types.SimpleNamespace:
                    return types.SimpleNamespace()
                stateless = not getattr(thing, "__dict__", None) and not slot_values(thing)
                return thing if stateless else object.__new__(type(thing))  # it may be a sentinel
            case Shape.TENSOR:
                return self._tensor(thing)
            case Shape.TUPLE:
                return getattr(type(thing), "_make", tuple)([copy(item) for item in thing])
            case Shape.CELL:
                return types.CellType()
            case Shape.FUNCTION:
                scope = thing.__globals__
                if any(id(scope.get(n)) in self._copied for n in global_names(thing.__code__)):
                    scope = dict(scope)
                    self._scopes[id(scope)] = thing.__globals__
                return types.FunctionType(thing.__code__, scope, closure=copy(thing.__closure__))
            case Shape.METHOD:
                if isinstance(thing, types.MethodType):
                    return types.MethodType(copy(thing.__func__), copy(thing.__self__))
                owner = copy(thing.__self__)
                return thing if owner is thing.__self__ else getattr(owner, thing.__name__)
            case Shape.PARTIAL:
                keywords = {name: copy(value) for name, value in thing.keywords.items()}
                return partial(copy(thing.func), *copy(thing.args), **keywords)
            case Shape.WEAK:
                target = copy(thing())
                return thing if target is thing() else weakref.ref(target)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            inner = {name: getattr(tensor, name) for name in names}
            inner |= {name: self._copy(v) for name, v in inner.items() if isinstance(v, Tensor)}
            wrap = type(tensor).__tensor_unflatten__  # type: ignore[attr-defined]
            return wrap(inner, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]
        if not self._trace.find(tensor):  # not plain, or another model's
            return tensor
        made = placeholder.stand_in(self._trace, tensor)
        self._stand_ins.append((made, made._area))
        return made

    def _fill(self, thing: Any, made: Any, shape: Shape) -> None:
        copy, copied = self._copy, self._copied
        match shape:
            case Shape.DICT if made:
                self._keyed.append((made, [(self._key(k), copy(v)) for k, v in made.items()]))
            case Shape.SET if made:
                self._keyed.append((made, [self._key(key) for key in made]))
            case Shape.LIST if made:
                items = [copy(item) for item in made]
                made.clear()
                made.extend(items)
            case Shape.CELL:
                made.cell_contents = copy(thing.cell_contents)
            case Shape.FUNCTION:
                made.__defaults__ = copy(thing.__defaults__)
                made.__kwdefaults__ = copy(thing.__kwdefaults__)
                vars(made).update(vars(thing))
                if (scope := made.__globals__) is not thing.__globals__:
                    named = global_names(thing.__code__) & scope.keys()
                    scope.update({name: copy(scope[name]) for name in named})
            case Shape.MODULE | Shape.INSTANCE | Shape.TENSOR:
                state = getattr(made, "__dict__", {})
                for name, value in list(getattr(thing, "__dict__", {}).items()):
                    value = self._instead.get(id(value), value)
                    if type(value) is BlockedForward and (value := value.displaced) is None:
                        continue
                    if id(value) in copied:
                        value = copy(value)
                    elif type(value) is OrderedDict and name in HOOKS:
                        value = OrderedDict()
                    state[name] = value
                for slot, value in slot_values(thing).items() if shape is not Shape.TENSOR else ():
                    slot.__set__(made, copy(value))


def _is_cached(module: torch.nn.Module, name: str) -> bool:
    """Whether it is a cached_property, which appears when first read, in the live model too."""
    return isinstance(getattr(type(module), name, None), cached_property)
