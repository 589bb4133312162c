"""Tracks where a rank's local tensors lie in a full tensor, as that is cut, joined or reshaped.

Every function here maps disjoint parts to disjoint parts, and none touches a value.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.errors import UnsupportedReshard
from kuberefit.store.checkpoints import TOKEN_TABLE
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.views import dense_strides

# A reshape that leaves more parts than this is cheaper on a local copy of them.
MANY_PARTS = 256
Dims = tuple[int, ...]


class Part(NamedTuple):
    """A box of the full tensor, as a strided view of something that the rank has."""

    box: Box
    # The number of a local tensor, or a computation on local tensors.
    local: int | Callable[[Values], Tensor]
    # In elements. `start` counts from the local tensor's own first element.
    start: int
    strides: tuple[int, ...]
    casts: tuple[torch.dtype, ...] = ()

    @classmethod
    def computed(cls, box: Box, compute: Callable[[Values], Tensor]) -> Part:
        return cls(box, compute, 0, dense_strides(box.shape))


@dataclass(frozen=True, slots=True)
class LocalParts:
    """A full tensor's dtype and shape, and the parts of it that this rank holds."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: tuple[Part, ...]


class Values:
    """Gives the parts' contents at one moment. Each computation runs once."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._tensors = tensors
        self._computed: dict[Callable[[Values], Tensor], Tensor] = {}

    def __getitem__(self, part: Part) -> Tensor:
        box, local, start, strides, casts = part
        if isinstance(local, int):
            tensor = self._tensors[local]
        elif local in self._computed:
            tensor = self._computed[local]
        else:
            tensor = self._computed[local] = local(self).contiguous()
        if start or tensor.shape != box.shape or tensor.stride() != strides:
            tensor = tensor.as_strided(box.shape, strides, int(tensor.storage_offset()) + start)
        for dtype in casts:
            tensor = tensor.to(dtype)
        return tensor


def take(parts: Iterable[Part], dim: int, indices: range) -> Iterator[Part]:
    for part in parts:
        low = part.box.offset[dim]
        first = bisect.bisect_left(indices, low)
        if count := bisect.bisect_left(indices, low + part.box.shape[dim]) - first:
            stride = part.strides[dim]
            box = Box(_put(part.box.offset, dim, first), _put(part.box.shape, dim, count))
            start = part.start + (indices[first] - low) * stride
            strides = _put(part.strides, dim, stride * indices.step)
            yield Part(box, part.local, start, strides, part.casts)


def split(parts: Iterable[Part], dim: int, sizes: Sequence[int]) -> list[list[Part]]:
    edges = list(itertools.accumulate(sizes, initial=0))
    chunks: list[list[Part]] = [[] for _ in sizes]
    for part in parts:
        low = part.box.offset[dim]
        high = low + part.box.shape[dim]
        for nth in range(bisect.bisect(edges, low) - 1, bisect.bisect_left(edges, high)):
            chunks[nth] += take([part], dim, range(edges[nth], edges[nth + 1]))
    return chunks


def shift(parts: Iterable[Part], dim: int, by: int) -> Iterator[Part]:
    for part in parts:
        offset, shape = part.box
        yield part._replace(box=Box(_put(offset, dim, offset[dim] + by), shape))


def permute(parts: Iterable[Part], order: Sequence[int]) -> Iterator[Part]:
    """Reorder the parts' dims. Dims of size one may be left out of `order`."""
    for part in parts:
        offset, shape, strides = (
            tuple(dims[dim] for dim in order) for dims in (*part.box, part.strides)
        )
        yield Part(Box(offset, shape), part.local, part.start, strides, part.casts)


def broadcast(parts: Sequence[Part], old: Dims, new: Dims) -> Iterator[Part]:
    padded = (1,) * (len(new) - len(old)) + old
    for part in reshape(parts, old, padded):
        shape, strides = part.box.shape, part.strides
        for dim, (before, after) in enumerate(zip(padded, new, strict=True)):
            if before != after:
                shape, strides = _put(shape, dim, after), _put(strides, dim, 0)
        yield part._replace(box=Box(part.box.offset, shape), strides=strides)


def crop(part: Part, box: Box) -> Part:
    skipped = zip(box.offset, part.box.offset, part.strides, strict=True)
    return part._replace(box=box, start=part.start + sum((a - b) * n for a, b, n in skipped))


def fuse(parts: Sequence[Part]) -> Part | None:
    """Join parts into one contiguous local copy, or return None unless they fill a box."""
    low = [min(axis) for axis in zip(*(part.box.offset for part in parts), strict=True)]
    high = [max(axis) for axis in zip(*(part.box.end for part in parts), strict=True)]
    box = Box.between(low, high)
    if sum(part.box.volume for part in parts) != box.volume:
        return None

    def compute(values: Values) -> Tensor:
        whole = values[parts[0]].new_empty(box.shape)
        for part in parts:
            whole[part.box.within(box)] = values[part]
        return whole

    return Part.computed(box, compute)


def reshape(parts: Sequence[Part], old: Dims, new: Dims) -> Sequence[Part]:
    if old == new or not parts:
        return parts
    groups = list(_groups(old, new))
    reshaped = (piece for part in parts for piece in _reshape(part, old, new, groups))
    first = list(itertools.islice(reshaped, len(parts) + MANY_PARTS))
    if len(first) == len(parts) + MANY_PARTS and (fused := fuse(parts)):
        return list(_reshape(fused, old, new, groups))
    return [*first, *reshaped]


class _Span(NamedTuple):
    """A part as some consecutive dims see it."""

    offset: Dims
    shape: Dims
    strides: Dims
    start: int


def _groups(old: Dims, new: Dims) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of old and new dims that hold the same number of elements."""
    i = j = 0
    while i < len(old) or j < len(new):
        first_i, first_j = i, j
        if new[j : j + 1] == (1,):
            j += 1
        elif old[i] == 1:
            i += 1
        else:
            i, j = i + 1, j + 1
            while (a := math.prod(old[first_i:i])) != (b := math.prod(new[first_j:j])):
                i, j = (i + 1, j) if a < b else (i, j + 1)
        yield slice(first_i, i), slice(first_j, j)


def _reshape(
    part: Part, old: Dims, new: Dims, groups: Sequence[tuple[slice, slice]]
) -> Iterator[Part]:
    offset, shape = part.box
    choices = []
    for before, after in groups:
        span = _Span(offset[before], shape[before], part.strides[before], 0)
        if old[before] == new[after]:
            choices.append([span])
        else:
            runs = _flatten(span, old[before])
            choices.append([piece for run in runs for piece in _unflatten(*run, new[after])])
    for spans in itertools.product(*choices):
        offsets, shapes, strides, starts = zip(*spans, strict=True)
        box = Box(sum(offsets, ()), sum(shapes, ()))
        yield Part(box, part.local, part.start + sum(starts), sum(strides, ()), part.casts)


def _flatten(span: _Span, sizes: Dims) -> list[tuple[int, int, int, int]]:
    """Return the first index, length, start and stride of each of the span's flat runs."""
    runs, inner = [(0, 1, 0, 1)], 1
    for low, count, step, size in reversed(list(zip(*span[:3], sizes, strict=True))):
        _, length, _, stride = runs[0]
        if length == inner and (inner == 1 or step == length * stride):
            runs = [(low * inner, count * inner, 0, step if inner == 1 else stride)]
        else:
            runs = [
                ((low + nth) * inner + first, length, start + nth * step, stride)
                for nth in range(count)
                for first, length, start, stride in runs
            ]
        inner *= size
    return runs


def _unflatten(first: int, length: int, start: int, stride: int, sizes: Dims) -> Iterator[_Span]:
    """Cut a flat run into boxes: the end of a row, whole rows, and the beginning of one."""
    if not sizes:
        yield _Span((), (), (), start)
        return
    inner = math.prod(sizes[1:])
    while length:
        row, within = divmod(first, inner)
        rows = 0 if within else length // inner
        each = min(length, inner - within)
        for span in _unflatten(within, each, start, stride, sizes[1:]):
            shape, strides = (rows or 1, *span.shape), (inner * stride, *span.strides)
            yield _Span((row, *span.offset), shape, strides, span.start)
        done = each * (rows or 1)
        first, length, start = first + done, length - done, start + done * stride


def _put(dims: Dims, dim: int, value: int) -> Dims:
    return (*dims[:dim], value, *dims[dim + 1 :])


def unpadded(layouts: Mapping[str, LocalParts], tokens: int) -> dict[str, LocalParts]:
    return {
        name: _first_rows(name, layout, tokens) if TOKEN_TABLE.search(name) else layout
        for name, layout in layouts.items()
    }


def require_rows(name: str, shape: Dims, tokens: int) -> None:
    if shape[:1] < (tokens,):
        raise UnsupportedReshard(
            f"{name} has the shape {list(shape)}, so fewer rows than vocab_size={tokens}."
        )


def _first_rows(name: str, layout: LocalParts, tokens: int) -> LocalParts:
    require_rows(name, layout.shape, tokens)
    parts = tuple(take(layout.parts, 0, range(tokens)))
    return LocalParts(layout.dtype, (tokens, *layout.shape[1:]), parts)
