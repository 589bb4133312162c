"""Applies torch's operators to placeholders. Each makes a view, a lazy copy, or a traced step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.capture import shapes, tables
from kuberefit.inference.capture.shapes import each_tensor, map_tensors
from kuberefit.inference.capture.trace import (
    Area,
    Call,
    Effect,
    Memory,
    MemoryKind,
    Trace,
    TracedStep,
    TracedTensor,
    Untraceable,
    constant_of,
    current,
    is_plain,
    is_straggler,
    view_of,
)
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.views import MAX_PIECES, View

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# In-place operators that do not read what they overwrite.
_REPLACING = {"copy_", "fill_", "zero_", "index_put_", "index_copy_", "index_fill_", "scatter_"}
_REPLACING |= {"masked_scatter_", "put_", "normal_", "uniform_"}
_SHAPED_LIKE = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_SHAPED_LIKE |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
_INDEX_DTYPES = (torch.int32, torch.int64)
_NOTHING = View(0, (0,), (1,))


class OperatorCall(NamedTuple):
    """One call of an operator. `first` is the first placeholder among its arguments."""

    first: TracedTensor
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def trace(self) -> Trace:
        return self.first._trace

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(_facts(self.func).names, self.args, strict=False)) | self.kwargs


class _Facts(NamedTuple):
    name: str
    names: tuple[str, ...]
    mutated: tuple[str, ...]
    composite: bool
    returns_tensors: bool


@cache
def _facts(func: Any) -> _Facts:
    schema = func._schema
    return _Facts(
        schema.name.removeprefix("aten::"),
        tuple(argument.name for argument in schema.arguments),
        tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
        all("Tensor" in str(result.type) for result in schema.returns),
    )


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    facts = _facts(func)
    if facts.composite:  # these arrive whole in inference mode
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    tensors = list(each_tensor((args, kwargs)))
    traced = [tensor for tensor in tensors if isinstance(tensor, TracedTensor)]
    if any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors):
        return NotImplemented  # the wrapper goes first, and comes back with what it holds
    if any(tensor._trace.finished for tensor in traced):
        if facts.mutated and is_straggler():
            raise Untraceable("writes to the model after its capture has ended")
        args, kwargs = map_tensors(_outlived, (args, kwargs))
        return func(*args, **kwargs)
    call = OperatorCall(traced[0], func, args, kwargs)
    if func.is_view or func is aten._unsafe_view.default:
        return view(traced[0], lambda meta: func(meta, *args[1:], **kwargs))
    if torch.Tag.inplace_view in func.tags or "c10d" in func.namespace:
        raise call.trace.refuse(f"calls {facts.name}")
    if not facts.mutated and all(call.trace.known(tensor._area) for tensor in traced):
        return _on_values(call)
    result = _SPECIAL[func](call) if func in _SPECIAL else NotImplemented
    return _compute(call) if result is NotImplemented else result


def area_of(trace: Trace, tensor: Tensor) -> Area | None:
    """Return the tensor's area in the trace, or None for a real tensor with true values."""
    if isinstance(tensor, TracedTensor):
        return tensor._area
    return trace.find(tensor)


def values(tensor: TracedTensor, what: str) -> Tensor:
    """Return a real tensor to read: the true values where they are known, or else a guess."""
    trace, area = tensor._trace, tensor._area
    if trace.finished:
        revived = _outlived(tensor)
        return values(revived, what) if isinstance(revived, TracedTensor) else revived
    if trace.known(area):
        return area.live()
    return torch.tensor(trace.unknown(what)).to(area.dtype).expand(area.view.shape)


def number(tensor: TracedTensor) -> Tensor:
    """Make the placeholder that stands for the Python number that `item` returns."""
    trace, area = tensor._trace, tensor._area
    trace.numbers = True
    dtype = torch.float64 if area.dtype.is_floating_point else torch.int64
    result = Area(Memory(MemoryKind.SCRATCH, dtype), View.dense(()), dtype)
    call = Call(aten._local_scalar_dense.default, (area,), {})
    trace.record(TracedStep(Effect.COMPUTE, (area,), (), call=call, results=(result,)))
    return tensor._sibling(result, CPU)


def copy(trace: Trace, target: Area, source: Area) -> None:
    if source.view.shape != target.view.shape:
        spread = source.view.broadcast(target.view.shape)
        if spread is None:
            trace.misfit = source, target
            raise RuntimeError(
                f"a tensor of shape {list(source.view.shape)} does not fit one of shape "
                f"{list(target.view.shape)}"
            )
        source = source._replace(view=spread)
    trace.record(TracedStep(Effect.COPY, (source,), (target,)))


def fill(trace: Trace, target: Area, value: complex) -> None:
    trace.record(TracedStep(Effect.FILL, (), (target,), value=value))


def _outlived(tensor: Tensor) -> Tensor:
    """Replace a placeholder that a loader kept from an earlier trace by its parameter."""
    if not isinstance(tensor, TracedTensor) or not tensor._trace.finished:
        return tensor
    if tensor._area.memory.kind is not MemoryKind.MODEL:
        raise Untraceable("keeps a tensor from one load for the next")
    live, trace = tensor._area.live(), current()
    return live if trace is None else tensor._for_model(trace, live)


def view(base: TracedTensor, take: Callable[[Tensor], Any]) -> Any:
    """Return the views that `take` makes of a meta tensor, as views of `base`."""
    trace, (memory, own, dtype) = base._trace, base._area

    def wrap(taken: Tensor) -> Tensor:
        area = Area(memory, view_of(taken), taken.dtype)
        if taken.is_conj() or taken.is_neg():
            raise trace.refuse("takes a conjugate view")
        if memory.sources and not area.view.empty:
            size = math.prod(memory.shape) * memory.dtype.itemsize
            if area.view.end * area.dtype.itemsize > size:
                raise RuntimeError("a view is out of bounds for the tensor's storage")
        return base._sibling(area, base.device)

    return map_tensors(wrap, take(shapes.meta_at(own, dtype)))


def _on_values(call: OperatorCall) -> Any:
    def real(tensor: Tensor) -> Tensor:
        what = f"calls {_facts(call.func).name}, whose result depends on values"
        return values(tensor, what) if isinstance(tensor, TracedTensor) else tensor

    args, kwargs = map_tensors(real, (call.args, call.kwargs))
    return call.func(*args, **kwargs)


def _compute(call: OperatorCall, reads: Sequence[Area] | None = None) -> Any:
    trace, facts, named = call.trace, _facts(call.func), call.named
    mutated = list(each_tensor([named.get(name) for name in facts.mutated]))
    in_place = facts.mutated == ("self",) and call.func.namespace == "aten"
    replaces = not in_place or (facts.name in _REPLACING and not named.get("accumulate"))
    if reads is None:
        inputs = [value for name, value in named.items() if name not in facts.mutated]
        reads = _areas(trace, inputs)
        # Reading more than the operator does costs little, and `replaces` says that it is not so.
        reads += [r for r in _areas(trace, mutated) if not replaces or r.memory.sources]
    if facts.name in _SHAPED_LIKE:
        reads = [area._replace(view=_NOTHING) for area in reads]
    if not facts.returns_tensors:
        if mutated:
            raise trace.refuse(f"calls {facts.name}")
        return _on_values(call)
    if all(result.alias_info for result in call.func._schema.returns):
        writes = tuple(_target(trace, tensor) for tensor in mutated)
        if any(area.view.empty for area in writes) and "out" in facts.mutated:
            raise trace.refuse(f"has {facts.name} resize its output")
        trace.record(TracedStep(Effect.COMPUTE, tuple(reads), writes, replaces, call=_noted(call)))
        results = tuple(named[name] for name in facts.mutated)[: len(call.func._schema.returns)]
        return results[0] if len(results) == 1 else results or None
    try:
        results = shapes.results(call.func, call.args, call.kwargs)
    except Exception:
        # Whether the operator or its arguments are at fault shows on real values.
        if mutated:
            raise trace.refuse(f"calls {facts.name}") from None
        return _on_values(call)
    writes = tuple(_target(trace, tensor) for tensor in mutated)
    made: list[Area] = []
    devices = [tensor.device for tensor in each_tensor(list(named.values()))]
    device = named.get("device") or next((d for d in devices if d.type != "cpu"), devices[0])

    def wrap(result: Tensor) -> Tensor:
        memory = Memory(MemoryKind.SCRATCH, result.dtype, operands=tuple(reads))
        made.append(Area(memory, view_of(result), result.dtype))
        return call.first._sibling(made[-1], device)

    results = map_tensors(wrap, results)
    step = TracedStep(Effect.COMPUTE, tuple(reads), writes, replaces, call=_noted(call))
    trace.record(step._replace(results=tuple(made)))
    return results


def _noted(call: OperatorCall) -> Call | None:
    def noted(tensor: Tensor) -> Area | Tensor:
        return area_of(call.trace, tensor) or constant_of(tensor)

    # A run on real sources is neither compared with another nor worked out.
    return (
        None if call.trace.real else Call(call.func, *map_tensors(noted, (call.args, call.kwargs)))
    )


def _ask(call: OperatorCall) -> Any:
    """Trace a question whose answer is yes or no."""
    trace = call.trace
    for_a_number = call.func is aten._local_scalar_dense.default and call.first.dtype != torch.bool
    # An answer may make the loader raise, which strands whoever waits for a thread of its own.
    if trace.answers is None or for_a_number or trace.on_loaders_thread():
        return NotImplemented
    step = TracedStep(Effect.ASK, tuple(_areas(trace, call.args)), (), call=_noted(call))
    trace.record(step)
    return trace.answers(trace, step)


def _areas(trace: Trace, value: object) -> list[Area]:
    return [area for tensor in each_tensor(value) if (area := area_of(trace, tensor))]


def _target(trace: Trace, tensor: Tensor) -> Area:
    return area_of(trace, tensor) or trace.adopt(tensor)


def _copy(call: OperatorCall) -> Any:
    target, source = call.args[:2]
    if not isinstance(source, Tensor):
        return NotImplemented
    area = area_of(call.trace, source)
    if area is None:
        if is_plain(source) and (name := call.trace.real.get(source.untyped_storage())):
            memory = Memory(MemoryKind.SOURCE, source.dtype, sources=(name,))
        else:
            source = constant_of(source)
            memory = Memory(MemoryKind.SCRATCH, source.dtype, constant=source)
        area = Area(memory, view_of(source), source.dtype)
    copy(call.trace, _target(call.trace, target), area)
    return target


def _copy_each(call: OperatorCall) -> None:
    for pair in zip(*call.args[:2], strict=True):
        _copy(call._replace(args=pair))


def _fill(call: OperatorCall) -> Any:
    target, value = call.args[0], call.named.get("value", 0)
    if isinstance(value, Tensor):
        if value.ndim or area_of(call.trace, value):
            return _copy(call)
        value = value.item()
    fill(call.trace, _target(call.trace, target), value)
    return target


def _rearrange(call: OperatorCall) -> Any:
    """Trace `clone` and `to`. Nothing is read until the result is, and then only that part."""
    (base,), options = call.args, call.kwargs
    area, dtype = base._area, options.get("dtype") or base.dtype
    layout = options.get("memory_format") or torch.preserve_format
    if not area.memory.sources or layout not in (torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    order = shapes.order(area.view) if layout == torch.preserve_format else range(base.ndim)
    parent = area._replace(view=area.view.permute(order))
    shape = parent.view.shape
    memory = Memory(
        MemoryKind.COPY, dtype, shape, area.memory.sources, ((Box.whole(shape), parent),)
    )
    dense = shapes.dense_in(area.view.shape, order)
    device = options.get("device") or base.device
    return call.first._sibling(Area(memory, dense, dtype), device)


def _join(call: OperatorCall) -> Any:
    """Trace `cat` and `stack` of sources as a lazy copy."""
    tensors, dim = call.args[0], call.named.get("dim", 0)
    if call.func is aten.stack.default:
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    first, areas = tensors[0], _areas(call.trace, tensors)
    if not -first.ndim <= dim < first.ndim or len(areas) < len(tensors):
        return NotImplemented
    dim %= first.ndim
    kinds = {(t.dtype, t.device, t.ndim, t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}
    if len(kinds) > 1 or not all(area.memory.sources for area in areas):
        return NotImplemented
    parts, length = [], 0
    for area in areas:
        corner = tuple(length if d == dim else 0 for d in range(first.ndim))
        parts.append((Box(corner, area.view.shape), area))
        length += area.view.shape[dim]
    shape = (*first.shape[:dim], length, *first.shape[dim + 1 :])
    sources = tuple(dict.fromkeys(name for area in areas for name in area.memory.sources))
    call.trace.joined.append(sources)
    memory = Memory(MemoryKind.COPY, first.dtype, shape, sources, tuple(parts))
    return call.first._sibling(Area(memory, View.dense(shape), first.dtype), first.device)


class _Index(NamedTuple):
    """One index tensor of known values, in the first argument of a call."""

    area: Area
    dim: int
    picks: Ints

    def picked(self, exactly: bool) -> list[Area]:
        """Find the slices that it picks. Unless `exactly`, one stands for very many."""
        if not self.picks.size:
            return [self.area._replace(view=_NOTHING)]
        spans = tables.spans(np.unique(self.picks))
        if len(spans) > MAX_PIECES and not exactly:
            spans = [range(spans[0].start, spans[-1].stop)]
        area = self.area
        return [area._replace(view=tables.within(area.view, self.dim, span)) for span in spans]


def _index(call: OperatorCall) -> _Index | None:
    named, area = call.named, area_of(call.trace, call.args[0])
    if area is None or not area.view.shape:
        return None
    indices = named.get("indices") or [None] * (named["dim"] % call.args[0].ndim) + [named["index"]]
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return None
    ((dim, index),) = given
    if (table := area_of(call.trace, index)) is not None:
        if not call.trace.known(table):
            return None
        index = table.live()
    size, mask = area.view.shape[dim], index.dtype == torch.bool
    if index.is_meta or not (index.shape == (size,) if mask else index.dtype in _INDEX_DTYPES):
        return None
    picks = (index.nonzero().flatten() if mask else index).numpy(force=True).astype(np.int64)
    if picks.size and not -size <= picks.min() <= picks.max() < size:
        raise IndexError(f"an index is out of bounds for dimension {dim} with size {size}")
    return _Index(area, dim, np.asarray(picks % max(size, 1)))


def _by_tables(
    trace: Trace,
    area: Area,
    by_dim: dict[int, Ints],
    order: Sequence[int],
    picked: Sequence[Area] = (),
) -> Area | None:
    """Make a lazy copy of sources in which some dimensions are indexed, if it can be followed."""
    shape = tuple(len(by_dim[d]) if d in by_dim else n for d, n in enumerate(area.view.shape))
    sources = area.memory.sources
    if not (trace.follows_tables and sources) or 0 in shape or sum(shape) > tables.MAX_ENTRIES:
        return None
    trace.indexed, dense = True, tuple(shape[dim] for dim in order)
    parts = ((Box.whole(dense), area._replace(view=area.view.permute(order))),)
    own = tuple(map(by_dim.get, order))
    memory = Memory(MemoryKind.COPY, area.dtype, dense, sources, parts, own, operands=tuple(picked))
    return Area(memory, shapes.dense_in(shape, order), area.dtype)


def _flip(call: OperatorCall) -> Any:
    area, dims = call.first._area, call.named["dims"]
    shape = area.view.shape
    valid = {dim % len(shape) for dim in dims if -len(shape) <= dim < len(shape)}
    if not dims or len(valid) < len(dims) or sum(shape) > tables.MAX_ENTRIES:
        return NotImplemented
    backwards = {dim: np.arange(shape[dim] - 1, -1, -1) for dim in valid}
    made = _by_tables(call.trace, area, backwards, shapes.order(area.view))
    return NotImplemented if made is None else call.first._sibling(made, call.first.device)


def _gather(call: OperatorCall) -> Any:
    if (index := _index(call)) is None:
        return NotImplemented
    (area, dim, picks), picked = index, index.picked(exactly=False)
    plain, shape = range(len(area.view.shape)), area.view.shape
    # index_select gives a contiguous result, and an index keeps the order of its input.
    order = shapes.order(area.view) if call.func is aten.index.Tensor else list(plain)
    made = None
    if picks.ndim == 1 or (call.func is aten.index.Tensor and order == list(plain)):
        made = _by_tables(call.trace, area, {dim: picks.ravel()}, order, picked)
    if made is None:
        return _compute(call, picked)
    if picks.ndim != 1:
        made = made._replace(view=View.dense((*shape[:dim], *picks.shape, *shape[dim + 1 :])))
    return call.first._sibling(made, call.args[0].device)


def _scatter(call: OperatorCall) -> Any:
    index = None if call.named.get("accumulate") else _index(call)
    if index is None or index.area.memory.kind is not MemoryKind.MODEL:
        return NotImplemented
    trace, picked = call.trace, index.picked(exactly=True)
    reads = _areas(trace, [call.named.get("values"), call.named.get("source")])
    ordered = _in_order(trace, index, reads[0]) if reads and len(picked) <= MAX_PIECES else None
    if ordered is None:
        trace.record(TracedStep(Effect.COMPUTE, tuple(reads), tuple(picked), call=_noted(call)))
        return call.args[0]
    start = 0
    for target in picked:
        length = target.view.shape[index.dim]
        copy(trace, target, ordered._replace(view=ordered.view.narrow(index.dim, start, length)))
        start += length
    return call.args[0]


def _in_order(trace: Trace, index: _Index, values: Area) -> Area | None:
    """Sort the values of a scatter by their destinations, if no two have the same one."""
    (target, dim, picks), shape = index, index.area.view.shape
    if picks.ndim != 1 or len(np.unique(picks)) < len(picks) or values.dtype != target.dtype:
        return None
    if (view := values.view.broadcast((*shape[:dim], len(picks), *shape[dim + 1 :]))) is None:
        return None
    return _by_tables(trace, values._replace(view=view), {dim: picks.argsort()}, range(len(shape)))


_SPECIAL: dict[Any, Callable[[OperatorCall], Any]] = {
    aten.copy_.default: _copy,
    aten._foreach_copy_.default: _copy_each,
    aten.fill_.Scalar: _fill,
    aten.fill_.Tensor: _fill,
    aten.zero_.default: _fill,
    aten.clone.default: _rearrange,
    aten._to_copy.default: _rearrange,
    aten.cat.default: _join,
    aten.stack.default: _join,
    aten._local_scalar_dense.default: _ask,
    aten.equal.default: _ask,
    aten.allclose.default: _ask,
    aten.flip.default: _flip,
    aten.index.Tensor: _gather,
    aten.index_select.default: _gather,
    aten.index_put_.default: _scatter,
    aten.index_copy_.default: _scatter,
}
