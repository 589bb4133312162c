"""Works out the shapes and dtypes of an operator's results.

Most of torch's meta kernels are in Python, and the first one to run imports its compiler, which
takes seconds. So the common operators are worked out here, and only the rest go to them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.capture.trace import over, view_of
from kuberefit.tiles.views import View, dense_strides

aten = torch.ops.aten
_LIKE = {aten.clone, aten._to_copy, aten.empty_like, aten.zeros_like, aten.ones_like}
_LIKE |= {aten.full_like}
_REDUCTIONS = {aten.amax, aten.amin, aten.sum, aten.mean, aten.all, aten.any}
_REDUCTIONS |= {aten.linalg_vector_norm, aten.argmax, aten.argmin, aten.max, aten.min}


def each_tensor(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from each_tensor(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


def _meta(tensor: Tensor) -> Tensor:
    return meta_at(view_of(tensor), tensor.dtype)


def order(view: View) -> list[int]:
    """List the dimensions from outermost to innermost in memory."""
    if 0 in view.strides:
        return list(range(len(view.shape)))
    return sorted(
        range(len(view.shape)), key=lambda dim: (-view.strides[dim], view.shape[dim] == 1)
    )


def dense_in(shape: tuple[int, ...], dims: Sequence[int]) -> View:
    """Make a dense view of `shape` whose dimensions lie in memory in the order `dims`."""
    strides = dict(zip(dims, dense_strides(tuple(shape[dim] for dim in dims)), strict=True))
    return View(0, shape, tuple(strides[dim] for dim in range(len(shape))))


def results(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make meta tensors like those that `func` returns. Raises if that depends on values."""
    tensors = list(each_tensor((args, kwargs)))
    if func.overloadpacket in _LIKE:
        first = tensors[0]
        packed = kwargs.get("memory_format") == torch.contiguous_format
        dims = range(first.ndim) if packed else order(view_of(first))
        return meta_at(dense_in(tuple(first.shape), dims), kwargs.get("dtype") or first.dtype)
    if torch.Tag.pointwise in func.tags:
        shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
        full = [view_of(tensor) for tensor in tensors if tensor.shape == shape]
        view = dense_in(shape, order(full[0]) if full else range(len(shape)))
        return map_tensors(lambda sample: meta_at(view, sample.dtype), _sample(func, args, kwargs))
    if func.overloadpacket in _REDUCTIONS:
        shape = _reduced(func, args, kwargs)
        return map_tensors(
            lambda s: meta_at(View.dense(shape), s.dtype), _sample(func, args, kwargs)
        )
    if func is aten.index.Tensor:
        args = (args[0], [part for index in args[1] for part in _unmasked(index)])
    args, kwargs = map_tensors(_meta, (args, kwargs))
    return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def meta_at(view: View, dtype: torch.dtype) -> Tensor:
    return over(torch.UntypedStorage(1 << 50, device="meta"), view, dtype)


def _sample(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `func` on inputs of one element each, for the dtype of its result."""

    def one(tensor: Tensor) -> Tensor:
        return torch.ones((1,) * tensor.ndim, dtype=tensor.dtype, device="cpu")

    args, kwargs = map_tensors(one, (args, kwargs))
    return func(*args, **kwargs)


def _reduced(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
    shape, dims = args[0].shape, named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    gone = {dim % max(len(shape), 1) for dim in dims}
    if named.get("keepdim"):
        return tuple(1 if dim in gone else n for dim, n in enumerate(shape))
    return tuple(n for dim, n in enumerate(shape) if dim not in gone)


def _unmasked(index: Tensor | None) -> Sequence[Tensor | None]:
    """Turn a mask into indices, since a meta kernel cannot count its flags."""
    if type(index) is Tensor and index.dtype == torch.bool:
        return index.nonzero(as_tuple=True)
    return [index]
