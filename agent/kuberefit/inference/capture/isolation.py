"""Keeps a loader's dry run away from the live model, which may be serving.

A loader can reach live tensors by a path that the shadow does not copy. So they are swapped for
placeholders in every torch call, also in the threads that the loader starts. The same happens to a
scratch tensor of the loader's own, once that has been given a placeholder's values.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kuberefit.inference.capture import placeholder
from kuberefit.inference.capture.consulted import recording
from kuberefit.inference.capture.shapes import map_tensors
from kuberefit.inference.capture.trace import Trace, current, is_straggler, set_current

_RESHAPING = {"t_", "transpose_", "squeeze_", "unsqueeze_"}


class _GuardMode(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._trace.finished and not is_straggler():
            return func(*args, **kwargs or {})
        given, kwargs = map_tensors(self._swap, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if args and given[0] is not args[0] and isinstance(args[0], Tensor):
            if name in ("__set__", "__delete__") or name in _RESHAPING:
                raise self._trace.refuse("rebinds a tensor that it reaches through a global")
            if name == "__get__" and func.__self__ is torch._C.TensorBase.data:
                return given[0]
            if name in vars(placeholder.Placeholder):
                func = getattr(placeholder.Placeholder, name)
        if func in (torch.tensor, torch.as_tensor) and isinstance(given[0], list | tuple):
            given = map_tensors(_number, given)
        return func(*given, **kwargs)

    def _swap(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, placeholder.Placeholder):
            return tensor
        if id(tensor) in self._trace.untouchable:
            raise self._trace.refuse(f"uses a {type(tensor).__name__} that cannot be shadowed")
        area = self._trace.find(tensor)
        return tensor if area is None else placeholder.make(self._trace, area, tensor.device)


def _number(tensor: Tensor) -> Tensor:
    """Make a placeholder real, since torch reads a list of tensors with dispatch turned off."""
    if isinstance(tensor, placeholder.Placeholder):
        return tensor._real("builds a tensor from values")
    return tensor


@contextmanager
def isolated(trace: Trace) -> Iterator[None]:
    """Guard this thread, and those that it starts or hands work to."""
    outer = current()
    set_current(trace)
    try:
        with _hooks.installed(), _GuardMode(trace), recording(trace.executed):
            yield
    finally:
        set_current(outer)


def _guarded(work: Callable[..., Any], trace: Trace) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = current()
        set_current(trace)
        try:
            with _GuardMode(trace), recording(trace.executed):
                return work(*args, **kwargs)
        finally:
            set_current(outer)

    return run


def _start(start: Callable[..., None]) -> Callable[..., None]:
    def hook(thread: threading.Thread) -> None:
        if trace := current():
            thread.run = _guarded(thread.run, trace)  # type: ignore[method-assign]
        start(thread)

    return hook


def _submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    def hook(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (trace := current()):
            return submit(pool, work, *args, **kwargs)
        set_current(None)  # a worker that starts now may serve others later
        try:
            return submit(pool, _guarded(work, trace), *args, **kwargs)
        finally:
            set_current(trace)

    return hook


def _assign(assign: Callable[..., None]) -> Callable[..., None]:
    def hook(module: torch.nn.Module, name: str, value: Any) -> None:
        if (trace := current()) and id(module) in trace.untouchable:
            raise trace.refuse("sets an attribute of a module that it reaches through a global")
        assign(module, name, value)

    return hook


class _Hooks:
    """Patches threads, pools and Module.__setattr__, so that the guard follows the loader."""

    # Python has no other means to pass state to a new thread. Other threads go straight through.
    _PLACES = (
        (threading.Thread, "start", _start),
        (ThreadPoolExecutor, "submit", _submit),
        (torch.nn.Module, "__setattr__", _assign),
    )

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for owner, name, wrap in self._PLACES if self._users == 1 else ():
                self._undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, wrap(getattr(owner, name)))
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


_hooks = _Hooks()
