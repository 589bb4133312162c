"""A tensor with a shape and no data, which records what is done with it.

It is a subclass and not a mode, because a mode sees only its own thread. Every operator reaches
`__torch_dispatch__`. The few that loaders call for each tensor are also written out in Python,
which is several times as fast, and spares the second that torch's first dispatch takes to import.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kuberefit.inference.capture import operators
from kuberefit.inference.capture.trace import (
    Area,
    MemoryKind,
    Trace,
    TracedTensor,
    bytes_of,
    over,
)
from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.views import View

_wrapper = Tensor._make_wrapper_subclass
_VIEWS = {"as_strided", "chunk", "expand", "permute", "select", "split", "squeeze", "t"}
_VIEWS |= {"transpose", "unbind", "unflatten", "unsqueeze", "view"}


class Placeholder(TracedTensor):
    """Stands for an area of a trace, and records there what is done with it."""

    __slots__ = ()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return operators.dispatch(func, args, kwargs or {})

    def _sibling(self, area: Area, device: torch.device) -> Tensor:
        return make(self._trace, area, device)

    @staticmethod
    def _for_model(trace: Trace, live: Tensor) -> Tensor:
        return stand_in(trace, live)

    def _at(self, view: View) -> Placeholder:
        memory, _, dtype = self._area
        return make(self._trace, Area(memory, view, dtype), self._device)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._area.view.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._area.view.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._area.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    @property
    def data(self) -> Tensor:
        return self._at(self._area.view)

    @data.setter
    def data(self, value: Tensor) -> None:
        if self._trace.finished:
            self.copy_(value)
            return
        with torch._C.DisableTorchFunction():
            area = operators.area_of(self._trace, value) or self._trace.adopt(value)
            torch._C.TensorBase.data.__set__(self, make(self._trace, area, self._device))  # type: ignore[attr-defined]
        self._area = area

    def narrow(self, dim: Any, start: Any, length: Any) -> Tensor:
        view = self._area.view
        plain = type(dim) is type(start) is type(length) is int and 0 <= dim < len(view.shape)
        if plain and 0 <= start <= start + length <= view.shape[dim]:
            return self._at(view.narrow(dim, start, length))
        return super().narrow(dim, start, length)

    def __getitem__(self, index: Any) -> Tensor:
        view = _indexed(self._area.view, index if type(index) is tuple else (index,))
        return super().__getitem__(index) if view is None else self._at(view)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        trace = self._trace
        if isinstance(other, Placeholder) and other._trace is trace and not trace.finished:
            operators.copy(trace, self._area, other._area)
            return self
        return super().copy_(other, non_blocking)

    def fill_(self, value: Any) -> Tensor:
        if self._trace.finished or isinstance(value, Tensor):
            return super().fill_(value)
        operators.fill(self._trace, self._area, value)
        return self

    def zero_(self) -> Tensor:
        return self.fill_(0)

    def item(self) -> Any:
        if self._trace.finished or self._trace.known(self._area):
            return self._real("reads a value").item()
        if self._trace.guess is None and self.numel() == 1 and self.dtype != torch.bool:
            # Arithmetic on the number stays in the trace. Only a branch on it needs the value.
            return operators.number(self)
        if self._trace.answers and self.numel() == 1:
            return bool(self)
        return self._real("reads a value").item()

    def tolist(self) -> Any:
        return self._real("reads values").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._lend("uses NumPy").numpy(force=force)

    def __array__(self, dtype: Any = None) -> Any:
        return self._lend("uses NumPy").__array__(dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._lend("hands a tensor to another library").__dlpack__(**options)

    def data_ptr(self) -> int:
        return self._lend("takes a tensor's address").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._lend("takes a tensor's storage").untyped_storage()

    def _real(self, what: str) -> Tensor:
        with torch._C.DisableTorchFunction():
            return operators.values(self, what)

    def _lend(self, what: str) -> Tensor:
        """Return real memory, for code that no trace can follow. It is never the live model's."""
        trace, (memory, view, dtype) = self._trace, self._area
        with torch._C.DisableTorchFunction():
            if trace.finished:
                return operators.values(self, what)
            if memory not in trace.lent:
                table = trace.known(self._area)
                if not table:
                    trace.unknown(what)
                if memory.storage is None:
                    nbytes = 0 if view.empty else view.end * dtype.itemsize
                    own = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
                    trace.kept.append(own)
                    return over(own.untyped_storage(), view, dtype)
                trace.lend(memory, bytes_of(memory.storage) if table else None)
            return over(trace.lent[memory].untyped_storage(), view, dtype)

    def _may_be_a_number(self) -> bool:
        return (
            self._trace.numbers and self._area.memory.kind is MemoryKind.SCRATCH and not self.ndim
        )

    def __hash__(self) -> int:
        if self._may_be_a_number():
            self._trace.unknown("looks something up by a value")
        return id(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._may_be_a_number() and not self.dtype.is_floating_point:
            return str(self._trace.unknown("may make a name of a value"))
        return f"Placeholder({self.dtype}, {list(self.shape)})"


def _in_place(name: str) -> Callable[..., Tensor]:
    def method(self: Placeholder, *args: Any, **kwargs: Any) -> Tensor:
        self.data = getattr(self, name)(*args, **kwargs)
        return self

    return method


def _viewing(name: str) -> Callable[..., Any]:
    plain = getattr(Tensor, name)

    def method(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            with torch._C.DisableTorchFunction():
                return operators.view(self, lambda meta: plain(meta, *args, **kwargs))
        return plain(self, *args, **kwargs)

    return method


for _name in _VIEWS:
    setattr(Placeholder, _name, _viewing(_name))
for _name in ("t", "transpose", "squeeze", "unsqueeze"):
    setattr(Placeholder, f"{_name}_", _in_place(_name))


def make(
    trace: Trace, area: Area, device: torch.device, cls: type[Placeholder] = Placeholder
) -> Placeholder:
    if torch.is_inference_mode_enabled():  # whose tensors cannot be views of ordinary ones
        with torch.inference_mode(False):
            return make(trace, area, device, cls)
    memory, (offset, shape, strides), dtype = area
    with torch._C.DisableTorchFunction():
        made: Placeholder = _wrapper(cls, shape, strides, offset, dtype=dtype, device=device)
    made._area, made._trace, made._device = area, trace, device
    if memory.sources:
        trace.made.append(weakref.ref(made))
    return made


def source(trace: Trace, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Placeholder:
    """Make a placeholder for a whole published tensor."""
    return make(trace, trace.source(name, shape, dtype), CPU)


def stand_in(trace: Trace, tensor: Tensor) -> Placeholder:
    """Make a placeholder for a tensor of the live model, with the methods of its class."""
    made = make(trace, trace.own(tensor), tensor.device, _derived(type(tensor)))
    made.requires_grad = tensor.requires_grad
    return made


@cache
def _derived(base: type[Tensor]) -> type[Placeholder]:
    if base is Tensor:
        return Placeholder

    class PassesForBase(type(base)):  # type: ignore[misc]
        """Equals the base class, since vLLM picks a loader by `type(parameter) in (...)`."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is base

        def __hash__(cls) -> int:
            return hash(base)

    return PassesForBase(base.__name__, (base, Placeholder), {"__module__": base.__module__})


def _indexed(view: View, index: tuple[Any, ...]) -> View | None:
    """Index a view by integers and slices. Returns None for any other index, or a wrong one."""
    if len(index) > len(view.shape):
        return None
    offset, shape, strides = view.offset, [], []
    for pick, size, stride in zip(index, view.shape, view.strides, strict=False):
        if type(pick) is int and -size <= pick < size:
            offset += pick % size * stride
        elif type(pick) is slice and (pick.step is None or pick.step > 0):
            start, stop, step = pick.indices(size)
            offset += start * stride
            shape.append(len(range(start, stop, step)))
            strides.append(stride * step)
        else:
            return None
    done = len(index)
    return View(offset, (*shape, *view.shape[done:]), (*strides, *view.strides[done:]))
