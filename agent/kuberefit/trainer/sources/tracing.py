"""Runs `convert` on full-shaped placeholders, each of which knows the parts this rank holds.

A loader is traced backwards, from what it writes to what it must read. Here the question is where
this rank's parts end up, so each operation carries the parts forwards.

Whatever only moves elements becomes geometry. Arithmetic becomes a local computation, provided
that the rank holds all that each of its results depends on.

`convert` may read anything, such as a scale that a schedule changes. Whatever it reads can only
show in the operations that it applies, so a replay that compares those proves a trace still true.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.sources import layout
from kuberefit.trainer.sources.layout import LocalParts, Part, Values

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

aten = torch.ops.aten


class _Operation(NamedTuple):
    """What was applied to placeholders, with a LocalParts in the place of each tensor."""

    call: tuple[Any, list[Any], dict[str, Any]]
    result: Any


@dataclass
class Conversion:
    """The trace of one call of `convert`."""

    layouts: dict[str, LocalParts] = field(default_factory=dict)
    # For each result, the given names that reach it.
    origins: dict[str, frozenset[str]] = field(default_factory=dict)
    # False once a tensor from elsewhere takes part: it may differ at the next call.
    repeatable: bool = True
    given: dict[str, Tensor] = field(default_factory=dict)
    _operations: list[_Operation] = field(default_factory=list)
    # During a replay, how many of the operations have been repeated.
    _repeated: int | None = None

    @classmethod
    def identity(cls, layouts: dict[str, LocalParts]) -> Conversion:
        return cls(layouts, {name: frozenset([name]) for name in layouts})

    @property
    def used(self) -> frozenset[str]:
        """The given names that reach a result."""
        return frozenset().union(*self.origins.values())

    def repeats(self, convert: Convert) -> bool:
        """Call `convert` again, with no geometry, and tell whether it does just what it did."""
        self._repeated = 0
        try:
            converted = _call(convert, self.given)
        except RefitError:
            return False  # A new trace gives the cause, if there is one.
        layouts = [(name, self.layout_of(tensor)) for name, tensor in converted.items()]
        return self.repeatable and layouts == list(self.layouts.items())

    def apply(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._repeated is None:
            self._operations.append(_Operation((func, args, kwargs), _apply(func, args, kwargs)))
            return self._operations[-1].result
        known = self._operations[self._repeated : self._repeated + 1]
        if not known or known[0].call != (func, args, kwargs):
            self.repeatable = False
            raise RefitError("convert has left its trace.")
        self._repeated += 1
        return known[0].result

    def unwrap(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self.unwrap(item) for item in argument]
        return self.layout_of(argument) if isinstance(argument, Tensor) else argument

    def layout_of(self, tensor: Tensor) -> LocalParts:
        if isinstance(tensor, SourcePlaceholder):
            return tensor.local
        if tensor.is_meta or hasattr(tensor, "placements"):
            raise UnsupportedReshard(
                "convert used a DTensor or a meta tensor of its own. Add it to the weights, and "
                "take it from convert's argument."
            )
        self.repeatable = False
        parts = (Part.computed(Box.whole(tensor.shape), lambda _: tensor.detach()),)
        return LocalParts(tensor.dtype, tuple(tensor.shape), parts if tensor.numel() else ())


class SourcePlaceholder(Tensor):
    """Stands for a full tensor with no data, and knows the parts that this rank holds."""

    local: LocalParts
    origins: frozenset[str]
    within: Conversion
    # Whether no other tensor shares its memory, so that it may be changed in place.
    is_unshared = False
    # Whether it was made only to receive another rank's tensor.
    is_room = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, local: LocalParts, origins: frozenset[str], within: Conversion
    ) -> SourcePlaceholder:
        self = Tensor._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=CPU)
        self.local, self.origins, self.within = local, origins, within
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.dtype}, {list(self.shape)})"

    # torch's own `data` would make another placeholder, and its assignment would change nothing.
    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, other: Tensor) -> None:
        if other is not self:
            raise UnsupportedReshard(
                "convert assigns to a tensor's data. Use the new tensor itself."
            )

    def held_elsewhere(self) -> SourcePlaceholder:
        """Make a placeholder of the same form, of which this rank holds nothing."""
        room = SourcePlaceholder(replace(self.local, parts=()), self.origins, self.within)
        room.is_room = True
        return room

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operands = [x for x in _flat([*args, *kwargs.values()]) if isinstance(x, cls)]
        trace, origins = operands[0].within, frozenset().union(*(x.origins for x in operands))
        in_place = _out_of_place(func) if getattr(args[0], "is_unshared", False) else None
        try:
            named = {key: trace.unwrap(value) for key, value in kwargs.items()}
            result = trace.apply(in_place or func, [trace.unwrap(value) for value in args], named)
        except _NeedsGather as reason:
            raise UnsupportedReshard(
                f"convert applies {func.overloadpacket.__name__} to {min(origins)}, which {reason}"
            ) from None
        if in_place:
            args[0].local, args[0].origins = _cast(result, args[0].dtype), origins
            return args[0]
        if func.is_view:
            args[0].is_unshared = False
        if isinstance(result, LocalParts):
            made = cls(result, origins, trace)
            made.is_unshared = func is aten.clone.default or torch.Tag.pointwise in func.tags
            return made
        return type(result)(cls(layout, origins, trace) for layout in result)


def _out_of_place(func: Any) -> Any:
    """Return the element-wise operation that computes what `func` writes in place, if any."""
    name = func.overloadpacket.__name__
    if not (name.endswith("_") and torch.Tag.pointwise in func.tags):
        return None
    return getattr(getattr(aten, name[:-1], None), func._overloadname, None)


def _flat(arguments: list[Any]) -> list[Any]:
    return [x for value in arguments for x in (value if isinstance(value, list) else [value])]


def trace(convert: Convert, layouts: Mapping[str, LocalParts]) -> Conversion:
    result = Conversion()
    with torch.inference_mode(False):
        for name, x in layouts.items():
            result.given[name] = SourcePlaceholder(x, frozenset([name]), result)
    for name, tensor in _call(convert, result.given).items():
        result.layouts[name] = result.layout_of(tensor)
        result.origins[name] = getattr(tensor, "origins", frozenset())
    return result


def _call(convert: Convert, given: dict[str, Tensor]) -> Mapping[str, Tensor]:
    # Inference mode would hand us composite operations whole.
    with torch.inference_mode(False), torch.no_grad():
        try:
            converted = convert(dict(given))
        except RefitError:
            raise
        except Exception as error:
            raise UnsupportedReshard(f"convert failed on placeholders: {error!r}") from error
    if not isinstance(converted, Mapping):
        raise UnsupportedReshard(f"convert must return a dict, not a {type(converted).__name__}.")
    for name, tensor in converted.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise UnsupportedReshard(
                f"convert must map names to tensors, but gave {name!r} a {type(tensor).__name__}."
            )
    return converted


class _NeedsGather(Exception):
    """An operation cannot be done on shards. Its text ends "convert applies OP to NAME, which"."""


def _apply(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply `func`, with a LocalParts in the place of each tensor in its arguments and result."""
    if "c10d" in func.namespace:
        raise _NeedsGather("it may not send to other ranks.")
    if func._schema.is_mutable:
        raise _NeedsGather("it may not change in place. Build new tensors, with cat or stack.")
    rule = _RULES.get(func) or _RULES.get(func.overloadpacket)
    if rule and (result := rule(*args, **kwargs)) is not None:
        return result
    if torch.Tag.data_dependent_output in func.tags:
        raise _NeedsGather("has no values yet. Compute with tensors, and do not branch on them.")
    if func.overloadpacket in _RESHAPES and func is not aten.view.dtype:
        return _reshape(args[0], _on_meta(func, args, kwargs).shape)
    if func.overloadpacket in _FILLS:
        return _fill(func, args, kwargs)
    return _compute(func, args, kwargs)


def _with(x: LocalParts, shape: Iterable[int], parts: Iterable[Part]) -> LocalParts:
    shape = tuple(shape)
    return LocalParts(x.dtype, shape, () if 0 in shape else tuple(parts))


def _resized(x: LocalParts, dim: int, size: int, parts: Iterable[Part]) -> LocalParts:
    return _with(x, (*x.shape[:dim], size, *x.shape[dim + 1 :]), parts)


def _dim(x: LocalParts, dim: int) -> int:
    return range(len(x.shape))[dim]


def _reshape(x: LocalParts, shape: Sequence[int]) -> LocalParts:
    return _with(x, shape, layout.reshape(x.parts, x.shape, tuple(shape)))


def _permute(x: LocalParts, order: Sequence[int]) -> LocalParts:
    return _with(x, (x.shape[dim] for dim in order), layout.permute(x.parts, order))


def _transpose(x: LocalParts, first: int = 0, second: int = -1) -> LocalParts:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _slice(
    x: LocalParts, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> LocalParts:
    dim = _dim(x, dim)
    indices = range(x.shape[dim])[start:end:step]
    return _resized(x, dim, len(indices), layout.take(x.parts, dim, indices))


def _drop(x: LocalParts, dim: int) -> LocalParts:
    gone = _dim(x, dim)
    return _permute(x, [other for other in range(len(x.shape)) if other != gone])


def _squeeze(x: LocalParts, dim: int) -> LocalParts:
    return _drop(x, dim) if x.shape and x.shape[dim] == 1 else x


def _select(x: LocalParts, dim: int, index: int) -> LocalParts:
    index = range(x.shape[dim])[index]
    return _drop(_slice(x, dim, index, index + 1), dim)


def _split(x: LocalParts, sizes: int | Sequence[int], dim: int = 0) -> list[LocalParts]:
    dim = _dim(x, dim)
    size = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, size - at) for at in range(0, size, sizes or 1)] or [0]
    if sum(sizes) != size:
        raise ValueError(f"The sizes {list(sizes)} do not add up to {size}")
    chunks = layout.split(x.parts, dim, sizes)
    return [_resized(x, dim, n, chunk) for n, chunk in zip(sizes, chunks, strict=True)]


def _unbind(x: LocalParts, dim: int = 0) -> list[LocalParts]:
    return [_drop(row, dim) for row in _split(x, [1] * x.shape[dim], dim)]


def _expand(x: LocalParts, shape: Sequence[int], implicit: bool = False) -> LocalParts:
    shape = tuple(_meta(x).expand(shape).shape)
    return _with(x, shape, layout.broadcast(x.parts, x.shape, shape))


def _cast(x: LocalParts, dtype: torch.dtype | None = None, **_: Any) -> LocalParts:
    if dtype is None or dtype == x.dtype:
        return x
    return LocalParts(dtype, x.shape, tuple(p._replace(casts=(*p.casts, dtype)) for p in x.parts))


def _cat(xs: Sequence[LocalParts], dim: int = 0) -> LocalParts:
    whole = _on_meta(aten.cat.default, (xs, dim), {})
    dim %= whole.ndim
    parts: list[Part] = []
    at = 0
    for x in xs:
        if 0 not in x.shape:
            parts += layout.shift(_cast(x, whole.dtype).parts, dim, at)
            at += x.shape[dim]
    return LocalParts(whole.dtype, tuple(whole.shape), tuple(parts))


def _stack(xs: Sequence[LocalParts], dim: int = 0) -> LocalParts:
    dim = range(len(xs[0].shape) + 1)[dim]
    return _cat([_reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])) for x in xs], dim)


def _repeat(x: LocalParts, counts: Sequence[int]) -> LocalParts:
    x = _reshape(x, (1,) * (len(counts) - len(x.shape)) + x.shape)
    for dim, count in enumerate(counts):
        x = _cat([x] * count, dim) if count else _slice(x, dim, 0, 0)
    return x


def _pad(x: LocalParts, widths: Sequence[int], value: float = 0) -> LocalParts:
    for nth, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = _dim(x, -1 - nth)
        left, right = (
            _fill(aten.full_like.default, (_resized(x, dim, max(width, 0), ()), value), {})
            for width in (before, after)
        )
        kept = _slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        x = _cat([left, kept, right], dim)
    return x


def _index_select(x: LocalParts, dim: int, index: LocalParts) -> LocalParts | None:
    try:
        (part,) = index.parts
        numbers = Values({})[part]
    except (ValueError, KeyError):
        return None  # The indices are themselves weights.
    if numbers.ndim != 1:
        return None
    if numbers.dtype in (torch.bool, torch.uint8):
        numbers = numbers.nonzero()[:, 0]
    rows = [range(x.shape[dim])[number] for number in numbers.tolist()]
    runs = (list(run) for _, run in itertools.groupby(enumerate(rows), lambda at: at[1] - at[0]))
    slices = [_slice(x, dim, run[0][1], run[-1][1] + 1) for run in runs]
    picked = _cat(slices or [_slice(x, dim, 0, 0)], dim)
    if len(picked.parts) > layout.MANY_PARTS and (fused := layout.fuse(picked.parts)):
        return _with(picked, picked.shape, [fused])
    return picked


def _index(x: LocalParts, indices: Sequence[LocalParts | None]) -> LocalParts | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _index_select(x, *given[0]) if len(given) == 1 else None


def _fill(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> LocalParts:
    """Make a constant tensor, such as padding, which every rank can hold."""
    like = _on_meta(func, args, kwargs)
    rest = args[1:] if func.overloadpacket.__name__.endswith("_like") else ((), *args[2:])
    value = func(torch.empty((), dtype=args[0].dtype), *rest, **{**kwargs, "device": "cpu"})
    part = Part(Box.whole(like.shape), lambda _: value, 0, (0,) * like.ndim)
    return LocalParts(like.dtype, tuple(like.shape), (part,) if like.numel() else ())


def _compute(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise _NeedsGather("would differ from rank to rank.")
    leaves, structure = tree_flatten((args, kwargs))
    operands = [leaf for leaf in leaves if isinstance(leaf, LocalParts)]
    likes, result = tree_flatten(_on_meta(func, args, kwargs))

    def compute(parts: Sequence[Part], nth: int, values: Values) -> Tensor:
        tensors = [values[part] for part in parts]
        device = max((tensor.device for tensor in tensors), key=lambda at: at.type != "cpu")
        real = (tensor.to(device) for tensor in tensors)
        filled = [next(real) if isinstance(leaf, LocalParts) else leaf for leaf in leaves]
        real_args, real_kwargs = tree_unflatten(filled, structure)
        output: Tensor = tree_leaves(func(*real_args, **real_kwargs))[nth]
        return output

    layouts = []
    for nth, like in enumerate(likes):
        shape = tuple(like.shape)
        if torch.Tag.pointwise in func.tags or (
            func is aten.view.dtype and shape == operands[0].shape
        ):
            inputs = _elementwise(operands, shape)
        elif func is aten.view.dtype:
            inputs = _reinterpreted(operands[0], shape)
        elif func is aten.bucketize.Tensor:
            tables = [given for _, given in _whole(operands[1:], shape)]
            inputs = [(p.box, [p, *table]) for p in operands[0].parts for table in tables]
        elif func.overloadpacket in _REDUCTIONS and (dims := _argument(func, args, kwargs, "dim")):
            inputs = _reduced(operands[0], dims, shape)
        else:
            inputs = _whole(operands, shape)
        parts = (Part.computed(box, partial(compute, given, nth)) for box, given in inputs)
        layouts.append(LocalParts(like.dtype, shape, () if 0 in shape else tuple(parts)))
    return tree_unflatten(layouts, result)


def _elementwise(
    operands: Sequence[LocalParts], shape: tuple[int, ...]
) -> list[tuple[Box, list[Part]]]:
    """Return the boxes of the result for which the rank holds every operand, with those parts."""
    spread = [list(layout.broadcast(x.parts, x.shape, shape)) for x in operands]
    met: list[tuple[Box, list[Part]]] = [(Box.whole(shape), [])]
    for parts in spread:
        met = [
            (common, [*given, part])
            for box, given in met
            for part in parts
            if (common := box.intersect(part.box))
        ]
    if sum(box.volume for box, _ in met) < min(sum(p.box.volume for p in x) for x in spread):
        raise _NeedsGather("is not sharded like the other operand. Gather them before you publish.")
    # A scalar stays one, because torch's type promotion tells it from a tensor.
    return [
        (
            box,
            [
                layout.crop(p, box) if x.shape else x.parts[0]
                for x, p in zip(operands, given, strict=True)
            ],
        )
        for box, given in met
    ]


def _argument(func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> list[int]:
    """Return an operation's argument as a list, which is empty if it was not given."""
    names = (argument.name for argument in func._schema.arguments)
    value = (dict(zip(names, args, strict=False)) | kwargs).get(name)
    return [value] if isinstance(value, int) else list(value or ())


def _reduced(
    x: LocalParts, dims: list[int], shape: tuple[int, ...]
) -> list[tuple[Box, list[Part]]]:
    """Return the boxes of a reduction's result, each with a part that has all that goes into it."""
    gone = {dim % max(len(x.shape), 1) for dim in dims}
    kept = [dim for dim in range(len(x.shape)) if dim not in gone or len(shape) == len(x.shape)]
    groups: dict[Box, list[Part]] = {}
    for part in x.parts:
        offset = tuple(0 if dim in gone else part.box.offset[dim] for dim in kept)
        sizes = tuple(1 if dim in gone else part.box.shape[dim] for dim in kept)
        groups.setdefault(Box(offset, sizes), []).append(part)
    inputs = []
    for box, parts in groups.items():
        joined = parts[0] if len(parts) == 1 else layout.fuse(parts)
        if joined is None or any(joined.box.shape[dim] < x.shape[dim] for dim in gone if x.shape):
            return _whole([x], shape)
        inputs.append((box, [joined]))
    return inputs


def _reinterpreted(x: LocalParts, shape: tuple[int, ...]) -> list[tuple[Box, list[Part]]]:
    """Return the boxes of a view in a dtype of another size, if no part ends within an element."""
    inputs = []
    for part in x.parts:
        offset, sizes = part.box
        (start, cut), (size, left) = (divmod(n[-1] * shape[-1], x.shape[-1]) for n in part.box)
        if cut or left:
            return _whole([x], shape)
        dense = Part.computed(part.box, partial(_copy_of, part))
        inputs.append((Box((*offset[:-1], start), (*sizes[:-1], size)), [dense]))
    return inputs


def _copy_of(part: Part, values: Values) -> Tensor:
    return values[part].clone(memory_format=torch.contiguous_format)


def _whole(operands: Sequence[LocalParts], shape: tuple[int, ...]) -> list[tuple[Box, list[Part]]]:
    if not any(x.parts for x in operands):
        return []
    given = []
    for x in operands:
        part = x.parts[0] if len(x.parts) == 1 else layout.fuse(x.parts) if x.parts else None
        if part is None or part.box.volume != math.prod(x.shape):
            raise _NeedsGather(
                "this rank holds only a part of. A sharded tensor can be cut, joined, reshaped, "
                "cast, computed on element by element, or reduced along dims that no shard cuts. "
                "Gather it before you publish."
            )
        given.append(part)
    return [(Box.whole(shape), given)]


def _meta(x: LocalParts) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _on_meta(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(LocalParts, _meta, (args, kwargs))
    return func(*args, **kwargs)


_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze}
_REDUCTIONS = {
    *(aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.argmax, aten.argmin),
    *(aten.sum, aten.mean, aten.linalg_vector_norm, aten.any, aten.all),
}
_FILLS = {
    *(aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.zeros_like, aten.ones_like, aten.full_like),
}
# A rule that returns None leaves the operation to be computed.
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.alias, aten.clone, aten.detach, aten._to_copy], _cast),
    **dict.fromkeys([aten.split, aten.split_with_sizes], _split),
    **dict.fromkeys([aten.t, aten.transpose], _transpose),
    aten.cat: _cat,
    aten.constant_pad_nd: _pad,
    aten.expand: _expand,
    aten.index: _index,
    aten.index_select: _index_select,
    aten.permute: _permute,
    aten.repeat: _repeat,
    aten.select: _select,
    aten.slice: _slice,
    aten.squeeze.dim: _squeeze,
    aten.stack: _stack,
    aten.unbind: _unbind,
}
