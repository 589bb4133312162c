"""The memories that a traced function works on, and how a copy leads back to its sources."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.capture.tracing.overlap import in_bytes
from kuberefit.geometry.box import Box
from kuberefit.geometry.view import View, footprint, place


class MemoryKind(enum.Enum):
    SOURCE = enum.auto()  # a published tensor
    COPY = enum.auto()  # sources rearranged or cast, by clone, to, cat or a copying reshape
    MODEL = enum.auto()  # a storage of the live model
    SCRATCH = enum.auto()  # anything computed


@dataclass(eq=False, slots=True)
class Memory:
    kind: MemoryKind
    dtype: torch.dtype
    # A source or a copy is dense in this shape.
    shape: tuple[int, ...] = ()
    # The sources that a source or a copy is made of.
    sources: tuple[str, ...] = ()
    # What a copy holds in each of its boxes.
    parts: tuple[tuple[Box, Area], ...] = ()
    storage: torch.UntypedStorage | None = None
    # The areas of the model that scratch was computed from.
    upstream: frozenset[Area] = frozenset()
    # What the operator that made it read.
    operands: tuple[Area, ...] = ()
    written: bool = False


class Area(NamedTuple):
    memory: Memory
    view: View
    dtype: torch.dtype

    @property
    def bytes(self) -> View:
        return in_bytes(self.view, self.dtype.itemsize)

    def live(self) -> Tensor:
        """The live model's own elements."""
        assert self.memory.storage is not None
        return over(self.memory.storage, self.view, self.dtype)


class Flow(NamedTuple):
    """Elements of a source that land in `target` after a cast to each of `casts` in turn."""

    source: Area
    target: View
    casts: tuple[torch.dtype, ...] = ()

    @property
    def name(self) -> str:
        return self.source.memory.sources[0]


def view_of(tensor: Tensor) -> View:
    return View(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def strided(tensor: Tensor, view: View) -> Tensor:
    """Another view of the tensor's storage."""
    return tensor.as_strided(view.shape, view.strides, view.offset)


def over(storage: torch.UntypedStorage, view: View, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, view.offset, view.shape, view.strides)


def flows(area: Area, target: View) -> list[Flow] | None:
    """How `area` comes from sources, paired with `target`. None if it is more than a copy."""
    memory = area.memory
    if memory.written or not memory.sources:
        return None
    if memory.kind is MemoryKind.SOURCE:
        return [Flow(area, target)]
    parents = _parents(area, target)
    if parents is None:
        return None
    found = []
    for parent, part in parents:
        above = flows(parent, part)
        if above is None:
            return None
        cast = () if parent.dtype == memory.dtype else (memory.dtype,)
        found += [flow._replace(casts=flow.casts + cast) for flow in above]
    return found


def sources_under(area: Area) -> list[Area]:
    """The areas of sources whose values can show in `area`."""
    if area.view.empty:
        return []
    if area.memory.kind is MemoryKind.SOURCE:
        return [area]
    parents = _parents(area, area.view) if area.memory.parts else []
    above = [p for _, p in area.memory.parts] if parents is None else [p for p, _ in parents]
    return [source for parent in above for source in sources_under(parent)]


def _parents(area: Area, target: View) -> list[tuple[Area, View]] | None:
    memory = area.memory
    lattices = place(area.view, memory.shape, target) if area.dtype == memory.dtype else None
    if lattices is None:
        return None
    found = []
    for box, parent in memory.parts:
        for part in (part for lattice in lattices for part in lattice.clip(box)):
            view, paired = part.views(parent.view, box.offset)
            found.append((parent._replace(view=view), paired))
    return found


def boxes_of(area: Area) -> tuple[tuple[Box, ...], int]:
    """Boxes of a source that cover `area`, and the distinct bytes that it reads."""
    memory, view, dtype = area
    own, seen = memory.dtype.itemsize, dtype.itemsize
    if seen >= own:
        boxes, count = footprint(view.subdivide(seen // own) if seen > own else view, memory.shape)
        return boxes, count * own
    boxes, count = footprint(view, (*memory.shape, own // seen))
    return tuple(Box(offset[:-1], shape[:-1]) for offset, shape in boxes), count * seen
